"""Builds specs, and starts networks from one another's checkpoints."""

import torch

from tests.algorithms.helpers import make_algorithm
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints.manager import CheckpointManager
from unity_ppo.training.messages import RunConfig

NETWORK = {"hidden_units": 8, "normalize": True, "vis_encode_type": "match3"}


def make_spec(continuous=2, branches=(), **shapes):
    """Return a spec with one sensor per keyword. A name that contains `Goal` is a goal signal."""
    sensors = (
        ObservationSpec(shape if isinstance(shape, tuple) else (shape,), name, "Goal" in name)
        for name, shape in shapes.items()
    )
    return BehaviorSpec(tuple(sensors), continuous, branches)


def make_manager(directory, spec, network=(), demonstrations=None, **behavior):
    """Return an algorithm for `spec` and its checkpoint manager. `network` updates `NETWORK`."""
    behavior["network_settings"] = NETWORK | dict(network)
    algorithm = make_algorithm(spec, demonstrations=demonstrations, **behavior)
    config = RunConfig(RunSettings(default_settings=behavior), RunDirectory(directory), {})
    return algorithm, CheckpointManager(config, "B", algorithm.modules, algorithm.optimizers)


@torch.no_grad()
def save_source(directory, spec, network=(), **behavior):
    """Save and return an algorithm in which no tensor has its initial value."""
    algorithm, manager = make_manager(directory, spec, network, **behavior)
    checkpoint = manager.make_checkpoint()
    for key, tensor in checkpoint.weights.items():
        if not tensor.is_floating_point():
            tensor.fill_(1_000_000)
        elif key.endswith((".deviation", ".scale", ".largest_group")):
            tensor.uniform_(2, 3)
        else:
            fan_in = tensor.shape[1:].numel() if tensor.ndim > 1 else 4
            tensor += 0.4 * torch.randn_like(tensor) / max(fan_in, 1) ** 0.5
    for state in checkpoint.optimizers.values():
        for tensors in state.values():
            for tensor in tensors.values():
                tensor.fill_(1)
    (directory / "source.pt").write_bytes(checkpoint.serialize())
    return algorithm


def load_target(directory, spec, network=(), **behavior):
    """Return an algorithm that starts from `save_source`'s file, its state and its warnings."""
    behavior = {"init_path": str(directory / "source.pt")} | behavior
    algorithm, manager = make_manager(directory, spec, network, **behavior)
    warnings = manager.restore_initial_state().warnings
    return algorithm, manager.make_checkpoint(), warnings
