"""Parses exported settings with mlagents, and compares them with its reading of the original."""

import pytest
import yaml
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.settings import RunOptions, TrainerSettings

from unity_ppo.config.loader import load_config_data
from unity_ppo.config.mlagents_format import MlAgentsConfigWriter

CONFIG = """
behaviors:
  Team:
    trainer_type: poca
    hyperparameters: {batch_size: 32, learning_rate: 1.0e-5, learning_rate_schedule: constant}
    network_settings: {memory: {sequence_length: 8}, vis_encode_type: resnet, num_layers: 3}
    self_play: {window: 3, initial_elo: 1000}
    even_checkpoints: true
  Imitator:
    trainer_type: ppo
    hyperparameters: {shared_critic: true}
    reward_signals:
      extrinsic: {gamma: 0.9}
      curiosity: {strength: 0.1, network_settings: {hidden_units: 7}}
      rnd: {learning_rate: 0.5}
      gail: {demo_path: a.demo, use_vail: true}
    behavioral_cloning: {demo_path: a.demo, steps: 5}
env_settings: {env_path: build, env_args: [--flag], num_envs: 2, seed: 3, timeout_wait: 9}
engine_settings: {no_graphics: true, time_scale: 2}
environment_parameters:
  mass: 2
  size: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [4, 5]]}}
  level:
    curriculum:
      - name: first
        value: {sampler_type: gaussian, sampler_parameters: {mean: 3, seed: 4}}
        completion_criteria: {behavior: Team, measure: progress, threshold: 0.1}
      - {name: second, value: 2}
"""


def convert_config(data):
    """Return mlagents' reading of the exported `data`, and the export's warnings."""
    writer = MlAgentsConfigWriter()
    text = yaml.safe_dump(writer.convert_settings(load_config_data(data).settings, {}))
    return RunOptions.from_dict(yaml.safe_load(text)), writer.warnings


@pytest.fixture(autouse=True)
def mlagents_defaults(monkeypatch):
    register_trainer_plugins()
    monkeypatch.setattr(TrainerSettings, "default_override", None)


def test_exported_settings_equal_the_original_settings():
    options, warnings = convert_config(yaml.safe_load(CONFIG))
    expected_options = RunOptions.from_dict(yaml.safe_load(CONFIG))
    assert options.as_dict() == expected_options.as_dict()
    assert warnings == []


def test_settings_that_mlagents_lacks_are_replaced_with_a_warning():
    criteria = {"behavior": "B", "measure": "statistic", "statistic": "wins"}
    lessons = [{"value": 1, "completion_criteria": criteria}, {"value": 2}]
    data = {
        "behaviors": {"B": {"trainer_type": "a2c", "stop_at_reward": 3}},
        "environment_parameters": {"level": {"curriculum": lessons}},
    }
    options, warnings = convert_config(data)
    assert options.behaviors["B"].trainer_type == "ppo"
    for name in ("`a2c`", "B.stop_at_reward", "B.hyperparameters.optimizer", "measure: statistic"):
        assert any(name in warning for warning in warnings)
