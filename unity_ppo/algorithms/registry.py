"""Maps each `trainer_type` to the class that implements it."""

from collections.abc import Callable

import torch

from unity_ppo.algorithms.a2c import A2C
from unity_ppo.algorithms.base import Algorithm, DemonstrationLoader
from unity_ppo.algorithms.custom import load_custom_algorithm
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.ppo import PPO
from unity_ppo.algorithms.reward_weighted_regression import RewardWeightedRegression
from unity_ppo.algorithms.sac import SAC
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec

AlgorithmFactory = Callable[
    [BehaviorSpec, BehaviorSettings, DeviceConfig, DemonstrationLoader], Algorithm
]
_BUILT_IN_ALGORITHMS: dict[str, AlgorithmFactory] = {
    "ppo": PPO,
    "poca": PPO,
    "sac": SAC,
    "a2c": A2C,
    "reinforce": A2C,
    "replay": RewardWeightedRegression,
}


def create_algorithm(
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    device_config: DeviceConfig,
    load_demonstrations: DemonstrationLoader,
) -> Algorithm:
    """Return a new instance of `settings.algorithm`, or else of the class of `trainer_type`."""
    factory = _BUILT_IN_ALGORITHMS[settings.trainer_type]
    if settings.algorithm:
        factory = load_custom_algorithm(settings.algorithm, settings.algorithm_settings)
        # A CUDA graph would skip the class's Python code, and its own layers expect float32.
        device_config.capture_graph, device_config.dtype = None, torch.float32
    return factory(spec, settings, device_config, load_demonstrations)
