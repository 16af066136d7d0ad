"""Runs updates on the meta device, which follows a GPU's code path and needs no GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    HYBRID_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
    needs_cuda,
)
from unity_ppo.algorithms import ppo
from unity_ppo.algorithms.cuda_graph import capture_cuda_graph
from unity_ppo.algorithms.device import DeviceConfig

META_CONFIG = DeviceConfig(torch.device("meta"), torch.float32, 1)
SIGNAL = {"network_settings": {"hidden_units": 4, "num_layers": 1, "normalize": True}}
CASES = {
    "vectors": (HYBRID_SPEC, {}),
    "camera and attention": (ALL_SENSORS_SPEC, {}),
    "LSTM and POCA": (HYBRID_SPEC, {"network_settings": RECURRENT_NETWORK, "trainer_type": "poca"}),
    "reward signals and cloning": (
        HYBRID_SPEC,
        {
            "reward_signals": {
                "extrinsic": {},
                "curiosity": SIGNAL,
                "rnd": SIGNAL,
                "gail": SIGNAL | {"demo_path": "x", "use_actions": True, "use_vail": True},
            },
            "behavioral_cloning": {"demo_path": "x", "num_epoch": 1},
        },
    ),
}


class DeviceChecker(TorchDispatchMode):
    """Rejects mixed devices, float64, and synchronisation between two optimiser steps.

    Meta tensors have no data, so an operator that reads the device gets a constant result.
    """

    def __init__(self):
        super().__init__()
        self.step_count, self._synchronizations = 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.__name__.partition(".")[0], kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        target = kwargs.get("device")
        if not (any(tensor.is_meta for tensor in tensors) or target == META_CONFIG.device):
            return operator(*args, **kwargs)
        if name not in ("_to_copy", "copy_"):
            # A CPU scalar is passed to a kernel by value.
            is_mixed = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
            assert not is_mixed, f"{name} has an argument on the wrong device"
        if "_fused_adam" in name:
            assert not (self.step_count and self._synchronizations), (
                f"the host synchronises for {self._synchronizations}"
            )
            self.step_count, self._synchronizations = self.step_count + 1, []
            return None
        result = self._run_operator(name, operator, args, kwargs)
        dtypes = [leaf.dtype for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False)]
        assert torch.float64 not in dtypes, f"{name} puts float64 on the device"
        return result

    def _run_operator(self, name, operator, args, kwargs):
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            if args[0].is_meta or not kwargs.get("non_blocking"):
                self._synchronizations.append(f"a blocking copy to {kwargs['device']}")
            if args[0].is_meta:
                return torch.ones_like(args[0], device="cpu")
        is_masked = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1])
        )
        is_upload = name == "lift_fresh" or (name == "copy_" and args[1].is_cpu and args[1].ndim)
        if is_masked or is_upload or name in ("_local_scalar_dense", "nonzero", "equal"):
            self._synchronizations.append(name)
        if name in ("_local_scalar_dense", "equal"):
            return True
        if name == "nonzero":
            return args[0].new_empty((1, args[0].ndim), dtype=torch.int64)
        return operator(*args, **kwargs)


def prepare_update(case, device_config):
    """Return an algorithm on `device_config` and a rollout, for two epochs of one minibatch."""
    spec, overrides = CASES[case]
    network_settings = overrides.get("network_settings", SMALL_NETWORK)
    network_settings = network_settings | {"normalize": True, "num_layers": 1}
    (rollout,) = collect_rollouts(
        make_algorithm(spec, network_settings=network_settings), spec, make_regular_steps(6)
    )
    overrides = overrides | {
        "network_settings": network_settings,
        "hyperparameters": {"batch_size": 16, "num_epoch": 2, "max_grad_norm": 1},
    }
    return make_algorithm(spec, device_config, rollout, **overrides), rollout


def run_checked_update(case):
    """Return the number of optimiser steps in an update that `DeviceChecker` accepts."""
    with DeviceChecker() as checker:
        algorithm, rollout = prepare_update(case, META_CONFIG)
        algorithm.update(rollout, 0)
    return checker.step_count


@pytest.mark.parametrize(("case", "step_count"), [*zip(CASES, [2, 2, 2, 9], strict=True)])
def test_epochs_stay_on_the_device_without_synchronization(case, step_count):
    assert run_checked_update(case) == step_count


@pytest.mark.parametrize(
    ("spec", "network_settings"),
    [(ALL_SENSORS_SPEC, SMALL_NETWORK), (HYBRID_SPEC, RECURRENT_NETWORK)],
)
def test_sac_stays_on_the_device_without_synchronization(spec, network_settings):
    settings = {"trainer_type": "sac", "network_settings": network_settings | {"num_layers": 1}}
    settings["hyperparameters"] = {"batch_size": 6, "steps_per_update": 10}
    (rollout,) = collect_rollouts(make_algorithm(spec, **settings), spec, make_regular_steps(6))
    with DeviceChecker() as checker:
        make_algorithm(spec, META_CONFIG, **settings).update(rollout, 100)
    assert checker.step_count == 4


@pytest.mark.parametrize(
    ("apply_fault", "expected_message"),
    [
        (lambda ratio: ratio[torch.arange(len(ratio))], "index .* wrong device"),
        (lambda ratio: ratio * ratio.max().item(), "synchronises for .*_local_scalar_dense"),
        (lambda ratio: ratio * len(ratio.tolist()), "synchronises for .*copy to cpu"),
        (lambda ratio: ratio * torch.ones(1).to(ratio.device), "synchronises for .*copy to meta"),
        (lambda ratio: ratio.double().float(), "float64"),
    ],
)
def test_checker_detects_a_fault_in_the_loss(monkeypatch, apply_fault, expected_message):
    compute_loss = ppo.compute_policy_loss
    monkeypatch.setattr(
        ppo, "compute_policy_loss", lambda ratio, *args: compute_loss(apply_fault(ratio), *args)
    )
    with pytest.raises(AssertionError, match=expected_message):
        run_checked_update("vectors")


@needs_cuda
@pytest.mark.parametrize("case", CASES)
def test_cuda_detects_no_synchronization_in_the_epochs(case):
    device_config = DeviceConfig(torch.device("cuda"), torch.bfloat16, 1, capture_cuda_graph)
    algorithm, rollout = prepare_update(case, device_config)
    # Capturing a graph synchronises, so every shape must have been captured.
    for _ in range(8):
        algorithm.update(rollout, 0)
    optimize = algorithm.optimize

    def optimize_without_synchronization(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimize(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    algorithm.optimize = optimize_without_synchronization
    assert algorithm.update(rollout, 0)["Policy/Entropy"] > 0
