"""Tests that existing ML-Agents configuration files load, and tests of `unity-ppo check`."""

import re

import pytest
import yaml

from tests.fixtures import get_fixture_path
from unity_ppo.cli.main import main
from unity_ppo.config.loader import load_config, load_config_data
from unity_ppo.config.overrides import Override
from unity_ppo.config.yaml_reader import parse_yaml
from unity_ppo.errors import InputError

CURRICULUM_YAML = """\
behaviors: {Ball: {}}
environment_parameters:
  mass:
    curriculum:
      - name: Light
        value: {sampler_type: uniform, sampler_parameters: {min_value: 1, max_value: 2}}
        completion_criteria:
          behavior: Ball
          measure: reward
          threshold: 3e1
      - value: 5
"""


def load_yaml(text, *assignments):
    return load_config_data(
        parse_yaml(text, "c.yaml"),
        [Override.from_assignment(assignment) for assignment in assignments],
    )


def list_signal_names(text, *assignments):
    return list(
        load_yaml(text, *assignments)
        .settings.get_behavior_settings("A")
        .reward_signals.enabled_signals
    )


def test_check_reports_invalid_files_and_its_output_round_trips(capsys):
    files = sorted(get_fixture_path("configs").rglob("*.yaml"))
    assert main(["check", *map(str, files)]) == 2
    stdout, stderr = capsys.readouterr()
    invalid_files = [path for path in files if f"{path} is valid" not in stderr]
    assert ["list" in path.name for path in invalid_files] == [True]
    assert "environment_parameters.difficulty: is a list" in stderr
    assert "environment_parameters.task: is a list" in stderr
    assert "Missing: the demonstrations demos/player" in stderr
    assert r"Missing: the build ..\..\build_headless\Fighting Game (1).exe" in stderr
    assert "Warning: " not in "".join(line for line in stderr.splitlines() if "official" in line)
    documents = list(yaml.safe_load_all(stdout))
    assert len(documents) == len(files) - 1
    for document in documents:
        assert yaml.safe_load(load_yaml(yaml.safe_dump(document)).settings.to_yaml()) == document


def test_flat_format_and_python_tags_keep_their_values():
    flat_config = load_config(str(get_fixture_path("configs/community/legacy_flat_self_play.yaml")))
    behavior = flat_config.settings.behaviors["Football"]
    assert (
        behavior.max_steps,
        behavior.hyperparameters.batch_size,
        behavior.hyperparameters.beta,
    ) == (
        1e8,
        2048,
        5e-3,
    )
    assert (
        behavior.network_settings.memory,
        behavior.self_play.team_change_interval,
        flat_config.warnings,
    ) == (
        None,
        250_000,
        [],
    )
    tagged_settings = load_config(
        str(get_fixture_path("configs/community/saved_run_python_tags.yaml"))
    ).settings
    assert list(tagged_settings.behaviors) == ["SearcherAgent"]


def test_flat_behavior_key_replaces_the_entire_default_value():
    text = """
        default: {trainer: ppo, use_recurrent: true, memory_size: 8,
          reward_signals: {curiosity: {encoding_size: 5}}}
        A: {use_recurrent: false, reward_signals: {extrinsic: {gamma: 0.5}}}
    """
    settings = load_yaml(text).settings
    behavior = settings.get_behavior_settings("A")
    default_behavior = settings.get_behavior_settings("Other")
    assert (list_signal_names(text), behavior.network_settings.memory_size) == (["extrinsic"], 0)
    assert default_behavior.reward_signals.curiosity.network_settings.hidden_units == 5
    assert default_behavior.network_settings.memory_size == 8
    with pytest.raises(InputError, match=r"c\.yaml:4: .*Did you mean `time_horizon`"):
        load_yaml(text.replace("use_recurrent: false", "time_horizn: 3"))


def test_python_tags_are_not_executed(tmp_path):
    with pytest.raises(InputError, match="debug: should be a valid boolean"):
        load_yaml(f"debug: !!python/object/apply:os.mkdir ['{tmp_path / 'created'}']")
    assert not (tmp_path / "created").exists()


def test_listed_reward_signals_are_enabled():
    assert list_signal_names("behaviors: {A: {reward_signals: }}") == ["extrinsic"]
    assert list_signal_names("behaviors: {A: {reward_signals: {rnd: {}}}}") == ["rnd"]
    assert list_signal_names("behaviors: {A: {reward_signals: {extrinsic: , rnd: {}}}}") == [
        "extrinsic",
        "rnd",
    ]
    assert list_signal_names(
        "{default_settings: {}, behaviors: {A: {reward_signals: {rnd: {}}}}}"
    ) == [
        "extrinsic",
        "rnd",
    ]
    assert list_signal_names("behaviors: {A: {}}", "reward_signals.rnd.strength=1") == [
        "extrinsic",
        "rnd",
    ]


def test_empty_signal_has_its_defaults_and_set_null_removes_it():
    text = "behaviors: {A: {reward_signals: {extrinsic: , curiosity: }}}"
    assert list_signal_names(text) == ["extrinsic", "curiosity"]
    assert list_signal_names(text, "reward_signals.curiosity=null") == ["extrinsic"]


def test_misspelled_lesson_behavior_warns_with_default_settings():
    (warning,) = load_yaml(
        "default_settings: {}\n" + CURRICULUM_YAML.replace(": Ball", ": Bal")
    ).warnings
    assert "Did you mean `Ball`?" in warning


def test_behavior_can_disable_an_inherited_section():
    text = """
        default_settings: {self_play: {}, network_settings: {memory: {}}}
        behaviors: {A: {self_play: null}}
    """
    behavior = load_yaml(text).settings.behaviors["A"]
    assert (behavior.self_play, behavior.network_settings.memory_size) == (None, 128)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("behavior: Ball", "behavior: ball", "c.yaml:8: environment_parameters.mass.curriculum.0."),
        ("behavior: Ball", "behavior: ball", "no behavior `ball`, only Ball. Did you mean `Ball`?"),
        ("reward", "elo", "`Ball` has no `self_play`"),
        ("reward", "progress", "from 0 to 1"),
        ("reward", "statistic", "must be set together"),
        ("min_value: 1", "min_value: 3", "the minimum 3 exceeds the maximum 2"),
        ("min_value", "mean", "`uniform` takes max_value, min_value and seed, not mean"),
        ("uniform", "unifrom", "Did you mean `uniform`?"),
        (
            "value: 5",
            "value: five",
            "c.yaml:11: environment_parameters.mass.curriculum.1.value: should",
        ),
        ("- value: 5", "- value: 5\n      - value: 6", "lesson `1` requires `completion_criteria`"),
    ],
)
def test_invalid_environment_parameters_are_rejected(old_text, new_text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_yaml(CURRICULUM_YAML.replace(old_text, new_text))


def test_unknown_key_in_criteria_warns_with_a_suggestion():
    (warning,) = load_yaml(CURRICULUM_YAML.replace("threshold", "treshold")).warnings
    assert re.fullmatch(r"c\.yaml:10: .*ignored.*Did you mean `threshold`\?", warning)
