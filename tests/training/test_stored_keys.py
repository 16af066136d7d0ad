import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.networks import encoders
from unity_ppo.networks.backbone import Backbone
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints.keys import OPTIMIZER_STATE_NAMES, to_stored_key
from unity_ppo.training.checkpoints.manager import CheckpointManager
from unity_ppo.training.messages import RunConfig

SIGNAL = {"network_settings": SMALL_NETWORK}
GAIL = SIGNAL | {"demo_path": "unused"}
ALL_FEATURES = {
    "network_settings": RECURRENT_NETWORK | {"mixture_components": 2},
    "reward_signals": {
        "extrinsic": {},
        "curiosity": SIGNAL,
        "rnd": SIGNAL,
        "gail": GAIL | {"use_vail": True},
    },
    "behavioral_cloning": {"demo_path": "unused"},
}


@pytest.fixture(scope="module")
def demonstrations():
    (rollout,) = collect_rollouts(
        make_algorithm(ALL_SENSORS_SPEC, network_settings=SMALL_NETWORK),
        ALL_SENSORS_SPEC,
        make_regular_steps(9),
    )
    return rollout


@pytest.fixture
def make_manager(tmp_path, demonstrations):
    """Return a factory of managers with `ALL_FEATURES`, updated by `overrides`."""

    def create_manager(**overrides):
        behavior = ALL_FEATURES | overrides
        algorithm = make_algorithm(ALL_SENSORS_SPEC, demonstrations=demonstrations, **behavior)
        config = RunConfig(RunSettings(default_settings=behavior), RunDirectory(tmp_path), {})
        return CheckpointManager(config, "B", algorithm.modules, algorithm.optimizers)

    return create_manager


@pytest.fixture
def load_dict(tmp_path, make_manager):
    """Return a function that starts a manager from `data`, and returns its state and warnings."""

    def load_data(data, **overrides):
        torch.save(data, path := tmp_path / "initial.pt")
        manager = make_manager(init_path=str(path), **overrides)
        warnings = manager.restore_initial_state().warnings
        return manager.make_checkpoint(), warnings

    return load_data


def make_random_dict(manager):
    checkpoint = manager.clone_state()
    states = (tensors for state in checkpoint.optimizers.values() for tensors in state.values())
    for tensors in (checkpoint.weights, *states):
        for tensor in tensors.values():
            tensor.random_(2) if tensor.dtype == torch.bool else tensor.random_(100)
    return checkpoint.to_dict()


def test_stored_keys_are_pinned(make_manager):
    """After renaming an attribute, add it to `STORED_NAMES`. Never change a line of the file."""
    keys, state_names, optimizer_names = set(), set(), set()
    for overrides in (
        {"trainer_type": "poca", "hyperparameters": {"optimizer": "soap"}},
        {"hyperparameters": {"optimizer": "adamax"}},
    ):
        checkpoint = make_manager(**overrides).make_checkpoint()
        keys |= checkpoint.weights.keys()
        for name, state in checkpoint.optimizers.items():
            optimizer_names.add(name)
            state_names |= state.keys()
            prefix = {"policy": "", "cloning": "actor."}.get(name, f"{name}.")
            keys |= {prefix + key for tensors in state.values() for key in tensors}
    # Layer indices and PyTorch's own parameter names are excluded.
    actual_keys = {re.sub(r"\.\d+|\.(weight|bias)\w*$", "", key) for key in keys}
    assert actual_keys == set((Path(__file__).parent / "stored_keys.txt").read_text().split())
    resnet = encoders.make_image_encoder(ObservationSpec((1, 15, 15)), "resnet", 8)
    assert "2.layers.1.weight" in {to_stored_key(resnet, path) for path in resnet.state_dict()}
    assert state_names == OPTIMIZER_STATE_NAMES
    assert optimizer_names == {"policy", "cloning", "curiosity", "rnd", "gail"}


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_every_tensor_is_restored(make_manager, load_dict, trainer_type):
    overrides = {"trainer_type": trainer_type, "hyperparameters": {"optimizer": "soap"}}
    data = make_random_dict(make_manager(**overrides))
    checkpoint, warnings = load_dict(data, **overrides)
    torch.testing.assert_close(checkpoint.weights, data["weights"])
    torch.testing.assert_close(checkpoint.optimizers, data["optimizers"])
    assert warnings == []


@pytest.mark.parametrize(
    ("section", "key"),
    [
        (["weights"], "actor.unknown"),
        (["weights"], "critic.unknown.weight"),
        (["weights"], "heads.rnd.unknown"),
        (["weights"], "gail.unknown.weight"),
        (["weights"], "unknown.weight"),
        (["optimizers"], "unknown"),
        (["optimizers", "policy"], "unknown"),
        (["optimizers", "cloning", "means"], "unknown.weight"),
    ],
)
def test_unknown_key_is_an_error(make_manager, load_dict, section, key):
    data = parent = make_manager().make_checkpoint().to_dict()
    for name in section:
        parent = parent[name]
    parent[key] = torch.zeros(1) if "." in key else {}
    with pytest.raises(InputError, match=re.escape(key) + r"\.$"):
        load_dict(data)


@pytest.mark.parametrize(
    ("overrides", "reinitialized_modules"),
    [
        ({"reward_signals": {"extrinsic": {}}, "behavioral_cloning": None}, None),
        ({"reward_signals": {"gail": GAIL}}, "gail"),
        (
            {"reward_signals": {"rnd": {"network_settings": SMALL_NETWORK | {"num_layers": 1}}}},
            "rnd",
        ),
        ({"hyperparameters": {"optimizer": "rmsprop"}}, None),
        ({"trainer_type": "poca", "reward_signals": {"extrinsic": {}}}, "critic, heads.extrinsic"),
    ],
)
def test_changed_settings_are_not_an_error(
    make_manager, load_dict, overrides, reinitialized_modules
):
    data = make_random_dict(make_manager())
    checkpoint, warnings = load_dict(data, **overrides)
    assert checkpoint.weights["actor.log_deviation"].equal(data["weights"]["actor.log_deviation"])
    assert len(warnings) == bool(reinitialized_modules)
    assert all(f" {reinitialized_modules}, " in warning for warning in warnings)


class CustomEncoder(nn.Module):
    """Uses an attribute name and a stored name from `STORED_NAMES`, and a built-in module."""

    def __init__(self, shapes, hidden_units):
        super().__init__()
        self.body, self.backbone = nn.Linear(3, 3), nn.Linear(3, hidden_units)
        self.builtin = Backbone(ALL_SENSORS_SPEC, NetworkSettings(**SMALL_NETWORK))

    def forward(self, sensors):
        return self.backbone(self.body(sensors[-1]))


def test_custom_encoder_keeps_its_names(make_manager, load_dict, monkeypatch):
    monkeypatch.setitem(encoders.registered_encoders, "custom:Encoder", CustomEncoder)
    network_settings = SMALL_NETWORK | {"encoder": "custom:Encoder"}
    data = make_random_dict(make_manager(network_settings=network_settings))
    prefix = "actor.body.encoder.module."
    names = [key.removeprefix(prefix) for key in data["weights"] if key.startswith(prefix)]
    assert names == list(CustomEncoder([], 8).state_dict())
    checkpoint, _ = load_dict(data, network_settings=network_settings)
    torch.testing.assert_close(checkpoint.weights, data["weights"])
