"""Unity players behind the interfaces of Gymnasium, PettingZoo and Stable-Baselines3."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Sb3VecEnv", "UnityParallelEnv", "UnityVectorEnv"]
_MODULE_NAMES = dict(zip(__all__, ["sb3", "parallel_env", "vector_env"], strict=True))
if TYPE_CHECKING:
    from unity_ppo.adapters.parallel_env import UnityParallelEnv
    from unity_ppo.adapters.sb3 import Sb3VecEnv
    from unity_ppo.adapters.vector_env import UnityVectorEnv


def __getattr__(name: str) -> Any:
    """Import each adapter on first use, because PettingZoo and Stable-Baselines3 are optional."""
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
