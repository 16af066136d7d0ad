import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unity_ppo.config.loader import load_config, load_config_data
from unity_ppo.config.overrides import Override
from unity_ppo.config.yaml_reader import parse_yaml
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.tools.config_generator import render_yaml
from unity_ppo.tools.env_probe import BehaviorProfile

SHORT_PROBE_FLAGS = ["--seconds=0.2", "--env=unity-ppo-sim"]


def generate_and_load_config(profiles, *overrides):
    text = render_yaml(load_config(None, overrides).settings, profiles)
    configuration = load_config_data(parse_yaml(text.encode(), "draft"))
    assert configuration.warnings == []
    return configuration.settings, text


def test_settings_match_each_behaviors_sensors_and_teams(cli):
    scene = {
        "Cooperative: 1": {"sensors": [[8]], "branches": [3], "teams": [0, 1], "group_size": 2},
        "Camera": {"sensors": [{"frame": [8, 12, 1]}], "continuous": 20},
    }
    cli("init", *SHORT_PROBE_FLAGS, "--num-envs=3", "--env-args", "--behaviors", json.dumps(scene))
    configuration = load_config("agent.yaml")
    settings = configuration.settings
    visual_behavior, cooperative_behavior = map(settings.get_behavior_settings, sorted(scene))
    assert configuration.warnings == []
    assert (cooperative_behavior.trainer_type, visual_behavior.trainer_type) == ("poca", "ppo")
    assert cooperative_behavior.self_play
    network_settings = visual_behavior.network_settings
    assert (network_settings.vis_encode_type, network_settings.hidden_units) == ("match3", 256)
    assert settings.env_settings.env_args == ["--behaviors", json.dumps(scene)]
    assert (settings.env_settings.num_envs, settings.engine_settings.no_graphics) == (3, False)
    assert "Launching 1 x" not in cli.stderr
    schema_path = Path("agent.yaml").read_text().splitlines()[0].rpartition("=")[2]
    assert "behaviors" in json.loads(Path(schema_path).read_bytes())["properties"]


def test_random_policy_respects_action_masks_and_no_file_is_overwritten(cli):
    """The player exits on a masked action."""
    cli("init", "configs/custom.yaml", *SHORT_PROBE_FLAGS, "--env-args", "--scene", "masks")
    original_text = Path("configs/custom.yaml").read_text()
    assert "Restarting" not in cli(
        "init", "configs/custom.yaml", *SHORT_PROBE_FLAGS, expected_code=2
    )
    assert "already exists" in cli.stderr
    assert Path("configs/custom.yaml").read_text() == original_text
    assert not load_config("configs/custom.yaml").settings.behaviors["Masks"].self_play


def test_buffer_size_scales_with_the_agent_count():
    profiles = {
        "B": BehaviorProfile(BehaviorSpec((ObservationSpec((4,)),), 2), max_active_agents=100)
    }
    overrides = [
        Override("env_settings.env_path", "G", ""),
        Override("env_settings.num_envs", 10, ""),
    ]
    settings, _ = generate_and_load_config(profiles, *overrides)
    assert settings.behaviors["B"].hyperparameters.buffer_size == 32_768


@pytest.mark.parametrize(
    ("branches", "env_seconds", "trainer_type", "auto_keys"),
    [
        ((), 0.01, "ppo", []),
        ((), 10, "sac", ["steps_per_update"]),
        ((2,), 10, "ppo", ["num_epoch"]),
    ],
)
def test_slow_environment_gets_settings_that_use_the_idle_learner(
    branches, env_seconds, trainer_type, auto_keys
):
    spec = BehaviorSpec((ObservationSpec((4,)),), 2, branches)
    profile = BehaviorProfile(spec, step_count=1000, env_seconds=env_seconds)
    settings, text = generate_and_load_config({"B": profile})
    behavior = settings.behaviors["B"]
    assert behavior.trainer_type == trainer_type
    assert [key for key, value in behavior.hyperparameters if value == "auto"] == auto_keys
    assert ("slow, at about 100 steps/s" in text) == bool(auto_keys)


def test_probe_measures_the_time_of_the_players_physics(cli):
    """A decision of 12 agents has 5 ticks, so at most 600 steps fit in a second."""
    cli("init", *SHORT_PROBE_FLAGS, "--num-envs=1", "--env-args", "--tick-ms=4", "--agents=12")
    assert load_config("agent.yaml").settings.behaviors["3DBall"].is_off_policy


def test_suggestions_are_valid_once_uncommented():
    _, text = generate_and_load_config(
        {"B": BehaviorProfile(BehaviorSpec((ObservationSpec((4,)),), 2), step_count=5000)}
    )
    text = text.replace("# memory:", "memory:").replace("# curiosity:", "curiosity:")
    behavior = load_config_data(parse_yaml(text, "draft")).settings.behaviors["B"]
    assert behavior.network_settings.memory
    assert set(behavior.reward_signals.enabled_signals) == {"extrinsic", "curiosity"}


@given(st.text(min_size=1, max_size=30) | st.sampled_from(["<<", "null", "a\nb: c", "# x", "1e3"]))
def test_names_from_the_environment_round_trip_as_strings(name):
    profiles = {name: BehaviorProfile(BehaviorSpec((ObservationSpec((4,), name),), 2))}
    overrides = [
        Override("env_settings.env_path", "G", ""),
        Override("env_settings.env_args", [name], ""),
    ]
    settings, _ = generate_and_load_config(profiles, *overrides)
    assert (list(settings.behaviors), settings.env_settings.env_args) == ([name], [name])
