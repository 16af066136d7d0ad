"""A fast PPO trainer for Unity ML-Agents and Gymnasium."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from unity_ppo import mlagents_envs_patches
from unity_ppo.errors import InputError, UnityPpoError

__version__ = "0.3.0"

# gRPC reads these on import. Players start with exec, so fork handlers only log warnings.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# ONNX Runtime otherwise reports usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

mlagents_envs_patches.install_patches()

__all__ = [
    "EpisodeEnded",
    "InputError",
    "Policy",
    "Result",
    "StopTraining",
    "Summarized",
    "UnityPpoError",
    "evaluate",
    "export_run",
    "load_policy",
    "train",
]
if TYPE_CHECKING:
    from unity_ppo.api import Result, evaluate, export_run, load_policy, train
    from unity_ppo.export.policy import Policy
    from unity_ppo.training.callbacks import EpisodeEnded, StopTraining, Summarized


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the CLI and its child processes start quickly."""
    for module in ("training.callbacks", "export.policy", "api") if name in __all__ else ():
        if attribute := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return attribute
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
