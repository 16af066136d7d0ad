"""Times one update on a CPU or a GPU, without players, with baseline and default execution.

The baseline is the ML-Agents loss, run eagerly in float32.
"""

import argparse
import dataclasses
import json
import time
from collections import Counter

import numpy as np
import torch
from tables import print_table
from unity_examples import SHAPES

from unity_ppo.algorithms.base import Algorithm
from unity_ppo.algorithms.device import DeviceConfig, select_device_config
from unity_ppo.algorithms.registry import create_algorithm
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import TorchSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, make_default_batch
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.processes import count_usable_cores
from unity_ppo.simulation.scenes.shapes import parse_scene
from unity_ppo.storage.rollout import Rollout
from unity_ppo.storage.rollout_buffer import RolloutBuffer

AGENT_COUNT = 24
MEMORY_SETTINGS = {"sequence_length": 64, "memory_size": 128}
CURIOSITY_SETTINGS = {"strength": 0.02, "network_settings": {"hidden_units": 256}}


def make_settings(
    batch_size: int, buffer_size: int, network: dict, **overrides: object
) -> BehaviorSettings:
    sizes = {"batch_size": batch_size, "buffer_size": buffer_size}
    return BehaviorSettings(hyperparameters=sizes, network_settings=network, **overrides)


# These sizes come from Unity's configurations for the examples.
CASES = {
    "3DBall": make_settings(64, 12000, {"normalize": True}),
    "Walker": make_settings(2048, 20480, {"normalize": True, "hidden_units": 256, "num_layers": 3}),
    "VisualFoodCollector": make_settings(1024, 10240, {}),
    "Hallway": make_settings(128, 1024, {"memory": MEMORY_SETTINGS}),
    "Sorter": make_settings(512, 40960, {}),
    "DungeonEscape": make_settings(1024, 10240, {"hidden_units": 256}, trainer_type="poca"),
    "Pyramids": make_settings(
        128,
        2048,
        {"hidden_units": 512},
        reward_signals={"extrinsic": {}, "curiosity": CURIOSITY_SETTINGS},
    ),
}


def make_spec(name: str) -> BehaviorSpec:
    behavior = parse_scene(json.dumps({name: SHAPES[name]}))[0].behavior
    shapes = (sensor.shape for sensor in behavior.sensors)
    sensors = (
        ObservationSpec((shape[2], *shape[:2]) if len(shape) == 3 else shape) for shape in shapes
    )
    return BehaviorSpec(tuple(sensors), behavior.continuous, behavior.branches)


def make_random_rollout(algorithm: Algorithm, name: str) -> Rollout:
    actor, generator = algorithm.actor, np.random.default_rng(0)
    spec, steps = actor.spec, CASES[name].hyperparameters.buffer_size
    runner = PolicyRunner(name, spec, actor.recurrent_core.size)
    policy = SerializedPolicy(RolloutModelSerializer(actor, False).serialize(0))
    runner.set_policies(PolicyAssignment(0, policy))
    group_size, agents = SHAPES[name].get("group_size", 0), np.arange(AGENT_COUNT)
    buffer = RolloutBuffer(spec, steps, bool(group_size))
    while buffer.step_count < steps:
        observations = [
            generator.integers(256, size=(AGENT_COUNT, *sensor.shape), dtype=np.uint8)
            if sensor.is_image
            else generator.random((AGENT_COUNT, *sensor.shape), np.float32)
            for sensor in spec.sensors
        ]
        batch = make_default_batch(spec, agents, observations)._replace(
            reward=generator.random(AGENT_COUNT, np.float32),
            terminated=generator.random(AGENT_COUNT) < (0 if group_size else 0.01),
            group=agents // group_size + 1 if group_size else agents * 0,
        )
        buffer.add_batch(batch, runner.act(batch)[1].policy_output)
    return buffer.pop_rollout()


def measure_update_time(
    name: str, device_config: DeviceConfig, repeat_count: int
) -> tuple[float, bool]:
    """Return the median update time in seconds after a warm-up, and whether bfloat16 was used."""
    torch.manual_seed(0)
    algorithm = create_algorithm(make_spec(name), CASES[name], device_config, None)
    rollout, durations = make_random_rollout(algorithm, name), []
    for _ in range(repeat_count + 1):
        start_time = time.perf_counter()
        statistics = algorithm.update(rollout, 0)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations[1:])), bool(statistics.get("Policy/Reduced Precision"))


def profile_operators(name: str, device_config: DeviceConfig) -> str:
    """Return the five operators with the most CPU time in an update, with their percentages."""
    algorithm = create_algorithm(make_spec(name), CASES[name], device_config, None)
    rollout = make_random_rollout(algorithm, name)
    with torch.profiler.profile() as profile:
        algorithm.update(rollout, 0)
    durations = Counter({event.key: event.self_cpu_time_total for event in profile.key_averages()})
    fractions = (
        (key.removeprefix("aten::"), duration / durations.total())
        for key, duration in durations.most_common(5)
    )
    return ", ".join(f"`{key}` {fraction:.0%}" for key, fraction in fractions)


def select_default_config(name: str, device: str | None) -> DeviceConfig:
    """Return the configuration with which `train` would learn the case `name` on `device`."""
    settings, core_count = TorchSettings(device=device), count_usable_cores() // 2 or 1
    return select_device_config(settings, CASES[name], make_spec(name), core_count)


def measure_default_update(name: str, device: str | None, repeat_count: int) -> tuple[float, str]:
    """Return the median seconds of an update with default settings, and its device and dtype."""
    device_config = select_default_config(name, device)
    seconds, is_bfloat16 = measure_update_time(name, device_config, repeat_count)
    return seconds, f"{device_config.device}, {'bfloat16' if is_bfloat16 else 'float32'}"


def measure_row(name: str, device: str | None, repeat_count: int) -> list[str]:
    """Return the table row that compares baseline and default execution of the case `name`."""
    baseline_config = dataclasses.replace(
        select_default_config(name, device),
        dtype=torch.float32,
        capture_graph=None,
        use_one_dnn=False,
    )
    baseline_seconds, _ = measure_update_time(name, baseline_config, repeat_count)
    seconds, description = measure_default_update(name, device, repeat_count)
    speedup = f"{baseline_seconds / seconds:.1f}x"
    return [name, f"{baseline_seconds:.3f}", f"{seconds:.3f}", description, speedup]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="the torch device (default: CUDA if available)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="list the slowest operators")
    options = parser.parse_args()
    if options.profile:
        header = ["Example", "Operators"]
        rows = (
            [name, profile_operators(name, select_default_config(name, options.device))]
            for name in options.cases
        )
    else:
        header = ["Example", "Eager float32, s", "Default, s", "Device", "Speedup"]
        rows = (measure_row(name, options.device, options.repeats) for name in options.cases)
    print_table(header, rows)


if __name__ == "__main__":
    main()
