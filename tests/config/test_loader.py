import re
from pathlib import Path

import pytest

from tests.command import posix_only
from unity_ppo.cli.main import parse_arguments
from unity_ppo.config.loader import load_config
from unity_ppo.errors import InputError

BASE_YAML = """\
behaviors:
  Ball:
    trainer_type: ppo
    max_steps: 5e6
    hyperparameters:
      learning_rate: 3e-4
      batch_size: 64
env_settings:
  seed: 1
"""
FALLBACK_YAML = """\
behaviors: {Ball: {max_steps: 100, time_horizon: 7}}
env_settings: {env_path: Ball, num_envs: 20, env_args: [--level, 2]}
fallback:
  env_settings: {gym_id: CartPole-v1}
  behaviors: {Ball: {max_steps: 5}}
"""


@pytest.fixture
def load_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_yaml(text, *flags):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        options = parse_arguments(["train", "c.yaml", *flags])
        return load_config(options.config, options.overrides)

    return load_yaml


def test_defaults_match_ml_agents():
    settings = load_config(None).settings
    behavior, env = settings.get_behavior_settings("Any"), settings.env_settings
    hyperparameters, network_settings = behavior.hyperparameters, behavior.network_settings
    assert (behavior.max_steps, behavior.time_horizon, behavior.summary_freq) == (500000, 64, 50000)
    assert (hyperparameters.batch_size, hyperparameters.buffer_size, hyperparameters.num_epoch) == (
        1024,
        10240,
        3,
    )
    assert (
        hyperparameters.learning_rate,
        hyperparameters.beta,
        hyperparameters.epsilon,
        hyperparameters.lambd,
    ) == (3e-4, 5e-3, 0.2, 0.95)
    assert (
        network_settings.hidden_units,
        network_settings.num_layers,
        network_settings.normalize,
    ) == (128, 2, False)
    assert (env.base_port, env.editor_port, env.timeout_wait, env.num_envs) == (5005, 5004, 60, 1)
    assert 0 <= env.seed < 10_000


@pytest.mark.parametrize(
    "content",
    [
        BASE_YAML.replace("\n", "\r\n"),
        BASE_YAML.encode("utf-8-sig"),
        BASE_YAML.encode("utf-16"),
        BASE_YAML.replace("5e6", "5_000_000").replace("3e-4", '"0.0003"'),
        BASE_YAML.replace("5e6", "5.0e+6") + "default_settings:\nenvironment_parameters:\n",
        BASE_YAML.replace("batch_size: 64", "<<: {batch_size: 64, learning_rate: 1}"),
    ],
)
def test_encodings_and_number_formats_load_identically(load_yaml, content):
    behavior = load_yaml(content).settings.behaviors["Ball"]
    assert (behavior.max_steps, behavior.hyperparameters.learning_rate) == (5_000_000, 3e-4)
    assert load_yaml(content) == load_yaml(BASE_YAML)


def test_scalars_are_parsed_by_field_type(load_yaml):
    settings = load_yaml("checkpoint_settings: {run_id: 010, force: 'false'}").settings
    assert (settings.checkpoint_settings.run_id, settings.checkpoint_settings.force) == (
        "010",
        False,
    )


def test_python_tags_are_not_executed(load_yaml, tmp_path):
    with pytest.raises(InputError):
        load_yaml("debug: !!python/object/apply:os.mkdir [created]")
    assert not (tmp_path / "created").exists()


def test_flags_override_file_and_file_overrides_defaults(load_yaml):
    text = "env_settings: {env_path: a, seed: 1, num_envs: 2}\nengine_settings: {no_graphics: true}"
    settings = load_yaml(text, "--seed", "9", "--time-sc=3", "--env-args", "--seed", "x").settings
    env, engine = settings.env_settings, settings.engine_settings
    assert (env.seed, env.num_envs, env.env_args) == (9, 2, ["--seed", "x"])
    assert (engine.no_graphics, engine.time_scale, engine.width) == (True, 3, 84)


def test_set_applies_to_one_behavior_or_all(load_yaml):
    text = "default_settings: {time_horizon: 5}\nbehaviors: {A: {max_steps: 1}, B.v2: }"
    flags = ["--max-steps=1e3", "--set", "behaviors.B.v2.time_horizon=9", "--deterministic"]
    settings = load_yaml(text, *flags, "--set", "environment_parameters.mass=2").settings
    behaviors = [settings.get_behavior_settings(name) for name in ("A", "B.v2", "Unlisted")]
    assert [behavior.time_horizon for behavior in behaviors] == [5, 9, 5]
    assert all(
        behavior.max_steps == 1000 and behavior.network_settings.deterministic
        for behavior in behaviors
    )
    assert settings.model_dump()["environment_parameters"] == {"mass": 2}


def test_null_removes_a_section(load_yaml):
    text = "behaviors: {A: {self_play: {window: 3}, hyperparameters: {beta: 1}}}"
    settings = load_yaml(text, "--set=self_play=null", "--set=hyperparameters=null").settings
    assert settings.behaviors["A"].hyperparameters.beta == 5e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gym=CartPole-v1", "--time-scale=3"], "Gymnasium ignores"),
        (["--no-graphics"], "The editor ignores"),
        (["--max-steps=600"], "no update will run"),
        (["--load"], "Use --resume"),
    ],
)
def test_settings_without_effect_warn(load_yaml, flags, message):
    (warning,) = load_yaml(BASE_YAML, *flags).warnings
    assert message in warning


def test_saved_settings_omit_force(load_yaml):
    content = load_yaml(BASE_YAML, "--force").settings.to_yaml()
    assert not load_yaml(content).settings.checkpoint_settings.force


def test_schedules_inherit_learning_rate_schedule_unless_default_settings_exists(load_yaml):
    text = "behaviors: {A: {hyperparameters: {learning_rate_schedule: constant}}}\n"
    for extra_yaml, expected in (("", "constant"), ("default_settings: {max_steps: 1}", "linear")):
        hyperparameters = load_yaml(text + extra_yaml).settings.behaviors["A"].hyperparameters
        assert (hyperparameters.beta_schedule, hyperparameters.epsilon_schedule) == (
            expected,
            expected,
        )


@pytest.mark.parametrize(
    ("file_settings", "flags", "expected_resume"),
    [
        ("resume: true", ["--initialize-from=a"], False),
        ("initialize_from: a", ["--resume"], True),
        ("", ["--resume", "--initialize-from=a"], True),
        ("resume: true, initialize_from: a", [], True),
    ],
)
def test_precedence_of_resume_and_initialize_from(load_yaml, file_settings, flags, expected_resume):
    settings = load_yaml(f"checkpoint_settings: {{{file_settings}}}", *flags).settings
    assert settings.checkpoint_settings.resume == expected_resume


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("batch_size", "batchsize", "c.yaml:7: behaviors.Ball.hyperparameters.batchsize: unknown"),
        ("batch_size", "batchsize", "Did you mean `batch_size`?"),
        ("max_steps", "beta", "It belongs under `behaviors.<name>.hyperparameters`"),
        ("behaviors", "behaviours", "c.yaml:1: behaviours: unknown key. Did you mean `behaviors`"),
        ("64", "6.4", "c.yaml:7: behaviors.Ball.hyperparameters.batch_size: should be a valid int"),
        ("64", "20000", "batch_size (20000) exceeds buffer_size (10240)"),
        ("3e-4", "0,0003", "learning_rate: should be a valid number, but is '0,0003'"),
        ("3e-4", "nan", "learning_rate: should be a finite number"),
        ("ppo", "PPO", "Did you mean `ppo`?"),
        ("max_steps: 5e6", "behavioral_cloning: {}", "behavioral_cloning.demo_path: is required"),
        ("max_steps: 5e6", "network_settings: {memory: {memory_size: 7}}", "multiple of 2"),
        (
            "max_steps: 5e6",
            "network_settings: {memory: {sequence_length: 65}}",
            "exceeds batch_size",
        ),
        ("max_steps: 5e6", "network_settings: {encoder: a b}", "should be `module:Class`"),
        ("batch_size", "learning_rate", "c.yaml:7: learning_rate: already set at c.yaml:6"),
        ("type: ", "type:\xa0", "non-breaking spaces"),
        ("    max", "\tmax", "Indent with spaces"),
        ("seed: 1", 'env_path: "C:\\Users\\me"', "single quotes"),
        ("seed: 1", 'env_path: "C:\\temp\\build"', "single quotes"),
        ("seed: 1", "num_envs: 2", "num_envs > 1 requires a build"),
    ],
)
def test_invalid_file_error_has_location_and_cause(load_yaml, old_text, new_text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_yaml(BASE_YAML.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-envs", "0"], "--num-envs: env_settings.num_envs: should be greater than 0"),
        (["--set", "behaviors.ball.max_steps=1"], "Did you mean `Ball`?"),
        (["--set", "hyperparameters.lambda=1"], "Did you mean `lambd`?"),
        (["--set", "max_steps"], "expected KEY=VALUE"),
        (["--env=a", "--editor"], "only one of"),
        (["--num_envs=2"], "Did you mean `--num-envs`?"),
        (["--run-id=.."], "inside results_dir"),
    ],
)
def test_invalid_flags_are_rejected(load_yaml, flags, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_yaml(BASE_YAML, *flags)


def test_keys_that_ml_agents_ignores_only_warn(load_yaml):
    config = load_yaml("behaviors:\n  A:\n    network_settings:\n      hiden_units: 4")
    assert config.warnings == [
        "c.yaml:4: behaviors.A.network_settings.hiden_units: ignored: unknown key. "
        "Did you mean `hidden_units`?"
    ]


EXPONENTIAL_ALIAS_YAML = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(25)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPONENTIAL_ALIAS_YAML, "more than 100,000 values"),
        ("a: &a [*a]", "nested deeper"),
        ("[" * 5000, "nested deeper"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("# größe".encode("cp1252"), "Save the file as UTF-8"),
        ("", "expected a mapping"),
    ],
    ids=range(6),
)
def test_oversized_or_malformed_yaml_is_rejected(load_yaml, text, message):
    with pytest.raises(InputError, match=message):
        load_yaml(text)


def test_fallback_is_used_only_if_the_build_is_missing(load_yaml, tmp_path):
    config = load_yaml(FALLBACK_YAML, "--num-envs=3")
    env, behavior = config.settings.env_settings, config.settings.behaviors["Ball"]
    assert (config.missing_build_path, env.gym_id, env.env_path) == ("Ball", "CartPole-v1", None)
    assert (env.num_envs, behavior.max_steps, behavior.time_horizon) == (3, 5, 7)
    (tmp_path / "Ball").touch()
    config = load_yaml(FALLBACK_YAML)
    assert (config.missing_build_path, config.settings.behaviors["Ball"].max_steps) == (None, 100)


@pytest.mark.parametrize("flag", ["--env=Ball", "--set=env_settings.env_path=Ball", "--editor"])
def test_environment_flag_disables_fallback(load_yaml, flag):
    config = load_yaml(FALLBACK_YAML, flag)
    assert (config.missing_build_path, config.settings.env_settings.gym_id) == (None, None)


def test_error_in_an_unused_fallback_is_reported(load_yaml):
    with pytest.raises(InputError, match=r"c\.yaml:5: .*max_step: unknown"):
        load_yaml(FALLBACK_YAML.replace("max_steps: 5", "max_step: 5"), "--editor")


def test_local_file_has_precedence_over_bundled_file(load_yaml, tmp_path):
    assert load_config("walker.yaml").settings.env_settings.num_envs == 20
    (tmp_path / "walker.yaml").write_text(BASE_YAML)
    assert list(load_config("walker.yaml").settings.behaviors) == ["Ball"]
    with pytest.raises(InputError, match=r"Did you mean `reacher\.yaml`"):
        load_config("reachr.yaml")


@pytest.mark.parametrize("name", ["walker", "3dball", "reacher", "cartpole"])
def test_saved_settings_round_trip(load_yaml, name):
    settings = load_config(f"{name}.yaml").settings
    assert load_yaml(settings.to_yaml()).settings.model_dump() == (settings.model_dump())


@pytest.mark.parametrize(
    ("env_path", "expected"),
    [
        ("~/a", Path.home() / "a"),
        # Windows expands the tilde even for a user who does not exist.
        pytest.param("~nobody-here/a", "~nobody-here/a", marks=posix_only),
    ],
)
def test_tilde_expands_only_to_an_existing_home_directory(load_yaml, env_path, expected):
    assert Path(load_yaml(BASE_YAML, f"--env={env_path}").settings.env_settings.env_path) == Path(
        expected
    )
