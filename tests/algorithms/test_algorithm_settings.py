"""Tests of the defaults and validation of algorithm settings."""

import numpy as np
import pytest

from tests.batches import make_random_batch
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.loader import load_config_data, load_saved_config
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.storage.memory_estimate import MemoryEstimator


def test_defaults_depend_on_the_trainer_type_of_each_behavior():
    behaviors = {"A": {"trainer_type": "a2c", "hyperparameters": {"buffer_size": 80}}, "P": {}}
    config_data = {"default_settings": {"hyperparameters": {"lambd": 0.9}}, "behaviors": behaviors}
    behavior_settings = load_config_data(config_data).settings.behaviors.values()
    a2c, ppo = (settings.hyperparameters for settings in behavior_settings)
    assert (a2c.optimizer, a2c.shared_critic, a2c.lambd, a2c.batch_size) == (
        "rmsprop",
        True,
        0.9,
        80,
    )
    assert (ppo.optimizer, ppo.shared_critic, ppo.num_epoch) == ("adam", False, 3)
    assert BehaviorSettings(trainer_type="a2c").hyperparameters.lambd == 1


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"network_settings": {"dropout": 0.1}}, "dropout"),
        ({"hyperparameters": {"returns": "monte_carlo"}}, "requires `a2c`"),
        ({"trainer_type": "replay", "network_settings": {"memory": {}}}, "single steps"),
        (
            {"hyperparameters": {"num_epoch": 0}},
            "num_epoch: should be greater than 0, or `auto`",
        ),
        ({"hyperparameters": {"num_epoch": "all"}}, "or `auto`, but is 'all'"),
        ({"trainer_type": "replay", "hyperparameters": {"num_epoch": "auto"}}, "requires `ppo`"),
        ({"replay": {"return_range": [1, 0]}}, "low < high"),
    ],
)
def test_incompatible_settings_are_rejected(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_config_data({"behaviors": {"B": overrides}})


@pytest.mark.parametrize(
    ("trainer_type", "expected_sizes"),
    [("a2c", (512, 512)), ("reinforce", (1024, 1024)), ("replay", (256, 2048))],
)
def test_algorithm_defaults_apply_with_default_settings(trainer_type, expected_sizes):
    behaviors = {"B": {"trainer_type": trainer_type}}
    config = load_config_data({"default_settings": {"max_steps": 10**5}, "behaviors": behaviors})
    hyperparameters = config.settings.behaviors["B"].hyperparameters
    assert (hyperparameters.batch_size, hyperparameters.buffer_size) == expected_sizes
    assert not config.warnings


@pytest.mark.parametrize("trainer_type", ["a2c", "reinforce", "replay"])
def test_saved_hyperparameters_override_all_algorithm_defaults(trainer_type):
    saved_values = BehaviorSettings().model_dump()["hyperparameters"]
    saved_values |= {"batch_size": 10240, "num_epoch": 1}
    behaviors = {"B": {"trainer_type": trainer_type, "hyperparameters": saved_values}}
    settings = load_saved_config({"behaviors": behaviors}).settings.behaviors["B"]
    assert settings.model_dump()["hyperparameters"] == saved_values


def test_ppo_behavior_overrides_a2c_defaults_and_warns_about_ignored_keys():
    network_settings = {"hidden_layers": [32, 8]}
    defaults = {
        "trainer_type": "a2c",
        "hyperparameters": {"buffer_size": 512},
        "network_settings": network_settings,
    }
    overrides = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 64},
        "network_settings": {"hidden_units": 9},
    }
    config = load_config_data({"default_settings": defaults, "behaviors": {"P": overrides}})
    hyperparameters = config.settings.behaviors["P"].hyperparameters
    assert (
        hyperparameters.batch_size,
        hyperparameters.buffer_size,
        hyperparameters.num_epoch,
        hyperparameters.optimizer,
    ) == (
        64,
        512,
        3,
        "adam",
    )
    (warning,) = config.warnings
    assert "P.network_settings.hidden_units: ignored" in warning


def test_replay_buffer_that_exceeds_memory_is_rejected():
    spec = BehaviorSpec((ObservationSpec((3, 256, 256)),), 1)
    settings = BehaviorSettings(
        trainer_type="replay", hyperparameters={"buffer_size": 1024}, replay={"capacity": 10**8}
    )
    with pytest.raises(InputError, match=r"Lower replay\.capacity"):
        MemoryEstimator().add_behavior(
            "B", spec, make_random_batch(spec, 1, np.random.default_rng(0)), settings
        )
