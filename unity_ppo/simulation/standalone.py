"""Runs a scene without a trainer, to evaluate exported models or to record its heuristic."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from unity_ppo.simulation.academy import Academy, AgentInfoBatch, AgentScript, Scene
from unity_ppo.simulation.codec import SensorWriter
from unity_ppo.simulation.specs import BehaviorParameters
from unity_ppo.simulation.wire_format import WireFormat
from unity_ppo.unity_protocol import BrainParameters, DemoMetadata, DemoRecord

_METADATA_SIZE = 33


def _serialize_delimited(message: Any) -> bytes:
    """Return `message` with a varint length prefix, by removing the tag from a bytes field."""
    wrapper = DemoRecord()
    wrapper.action_info.continuous_actions = message.SerializeToString()
    return wrapper.action_info.SerializeToString()[1:]


class DemoRecorder:
    """Writes agent 0's trajectory to a .demo file, as Unity's Demonstration Recorder does."""

    def __init__(self, behavior: BehaviorParameters, wire_format: WireFormat) -> None:
        self._behavior = behavior
        self._writers = [SensorWriter(sensor, wire_format) for sensor in behavior.sensors]
        self._records: list[Any] = []
        self._zero_action = np.zeros(behavior.continuous), np.zeros(len(behavior.branches), int)
        self._previous_action = self._zero_action

    def record_step(
        self, infos: AgentInfoBatch, actions: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        """Record agent 0's info with its previous action, and store `actions` for the next one."""
        for index in np.flatnonzero(infos.indices == 0):
            record = DemoRecord()
            info = record.agent_info
            info.reward, info.done = float(infos.rewards[index]), infos.is_done
            info.max_step_reached = infos.is_truncated
            for writer, values in zip(self._writers, infos.observations, strict=True):
                writer.write_observations([info], values[[index]], infos.frame_counts[[index]])
            continuous_actions, discrete_actions = self._previous_action
            record.action_info.continuous_actions = continuous_actions.astype("<f4").tobytes()
            record.action_info.discrete_actions.extend(discrete_actions.tolist())
            self._records.append(record)
            self._previous_action = self._zero_action
            if actions is not None:
                self._previous_action = actions[0][index], actions[1][index]

    def write_demo(self, path: Path) -> None:
        """Write the metadata, the brain parameters and the records to `path`."""
        behavior = self._behavior
        metadata = DemoMetadata(api_version=1, number_steps=len(self._records))
        metadata.number_episodes = 1 + sum(record.agent_info.done for record in self._records)
        action_spec = {
            "num_continuous_actions": behavior.continuous,
            "num_discrete_actions": len(behavior.branches),
            "discrete_branch_sizes": behavior.branches,
        }
        parameters = BrainParameters(brain_name=behavior.get_wire_name(0), action_spec=action_spec)
        chunks = map(_serialize_delimited, [parameters, *self._records])
        header = _serialize_delimited(metadata).ljust(_METADATA_SIZE, b"\0")
        path.write_bytes(b"".join([header, *chunks, metadata.SerializeToString()]))


def _run_episodes(
    scene: Scene,
    agent_count: int | None,
    episode_count: int,
    decide_actions: Callable[[AgentScript, AgentInfoBatch], None],
) -> dict[str, float]:
    """Average each agent's first episodes, since the first to end overall would be the shortest."""
    academy = Academy(scene, agent_count, np.random.default_rng(0))
    side_channels = academy.state.side_channels
    statistics: dict[str, list[float]] = defaultdict(list)
    side_channels.on_statistic = lambda tag, value: statistics[tag].append(float(value))
    scripts = {agents.script.behavior.name: agents.script for agents in academy.agent_batches}
    episodes_per_agent = -(-episode_count // sum(script.agent_count for script in scripts.values()))
    returns: dict[str, list[list[float]]] = {
        name: [[] for _ in range(script.agent_count)] for name, script in scripts.items()
    }
    academy.reset()
    while any(len(history) < episodes_per_agent for history in chain(*returns.values())):
        for infos in academy.collect_infos():
            name = infos.behavior_name.partition("?")[0]
            decide_actions(scripts[name], infos)
            for index, value in zip(infos.indices, infos.episode_returns, strict=False):
                returns[name][index].append(value)
        academy.apply_actions()
        side_channels.pop_messages()
    mean_returns = {
        name: fmean(value for history in histories for value in history[:episodes_per_agent])
        for name, histories in returns.items()
    }
    return mean_returns | {tag: fmean(values) for tag, values in statistics.items()}


def evaluate_models(
    scene: Scene, models: Mapping[str, Path], episode_count: int, package_version: str = "3.0.0"
) -> dict[str, float]:
    """Run `models` in `scene`, and return the mean return by behavior and each statistic's mean."""
    from unity_ppo.simulation.inference import ModelRunner

    is_barracuda = not WireFormat.from_version(package_version).has_channels_first_shape
    runners = {name: ModelRunner(path, is_barracuda) for name, path in models.items()}

    def decide_actions(script: AgentScript, infos: AgentInfoBatch) -> None:
        runners[script.behavior.name].decide_actions(script.behavior, infos)

    return _run_episodes(scene, None, episode_count, decide_actions)


def record_demo(
    scene: Scene, path: Path, episode_count: int, package_version: str = "3.0.0"
) -> None:
    """Record the heuristic of one agent of the first behavior of `scene` to the .demo `path`."""
    recorder = DemoRecorder(scene[0].behavior, WireFormat.from_version(package_version))

    def decide_actions(script: AgentScript, infos: AgentInfoBatch) -> None:
        actions = None if infos.is_done else script.get_expert_actions(infos.indices)
        recorder.record_step(infos, actions)
        if actions:
            infos.set_actions(infos.indices, *actions)

    _run_episodes(scene[:1], 1, episode_count, decide_actions)
    recorder.write_demo(path)
