"""A scene whose behaviors are specified by `--behaviors`, for testing a configuration."""

import json

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.scenes.cue_matching import CueMatchingTask
from unity_ppo.simulation.specs import BehaviorParameters, SensorSpec


class _CustomShapesTask(CueMatchingTask):
    """Every sensor contains the tiled cues. Each team is divided into groups of `group_size`."""

    episode_length = 100
    group_size = 0

    def begin_episode(self, indices: np.ndarray) -> None:
        super().begin_episode(indices)
        # Stagger the first episodes, since the areas of a Unity scene do not end simultaneously.
        if self.state.step_count == 0:
            area_indices = indices // (len(self.behavior.teams) * max(1, self.group_size))
            self.action_counts[indices] = area_indices * 37 % self.episode_length

    def on_pre_step(self, agents: AgentBatch) -> None:
        if self.group_size:
            team_count = len(self.behavior.teams)
            area_indices = agents.all_indices // (team_count * self.group_size)
            agents.group_ids[:] = area_indices * team_count + agents.all_indices % team_count + 1

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        discrete_cues = (self.discrete_cues[indices] + 0.5) / self.behavior.branches
        cues = np.hstack([self.continuous_cues[indices] / 2 + 0.5, discrete_cues])
        return [self._render_cues(cues, sensor.frame) for sensor in self.behavior.sensors]

    def _render_cues(self, cues: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 3:
            columns = np.rint(cues[:, np.arange(shape[1]) * cues.shape[1] // shape[1]] * 255) / 255
            return np.broadcast_to(columns[:, None, :, None], (len(cues), *shape))
        features = cues[:, np.arange(shape[-1]) % cues.shape[1]]
        if len(shape) == 1:
            return features
        entity_counts = self.rng.integers(1, shape[0] + 1, (len(cues), 1, 1))
        return features[:, None] * (np.arange(shape[0])[:, None] < entity_counts)


def parse_scene(text: str) -> list[type[AgentScript]]:
    """Parse JSON such as {"Name": {"sensors": [[8], {"frame": [84, 84, 3], "png": true}], ...}}."""
    scripts: list[type[AgentScript]] = []
    for name, fields in json.loads(text).items():
        sensors = []
        for index, sensor in enumerate(fields.pop("sensors")):
            options = sensor if isinstance(sensor, dict) else {"frame": sensor}
            sensors.append(SensorSpec(f"Sensor{index}", tuple(options.pop("frame")), **options))
        attributes = {"group_size": fields.pop("group_size", 0)}
        options = {key: tuple(item) if type(item) is list else item for key, item in fields.items()}
        attributes["behavior"] = BehaviorParameters(name, tuple(sensors), **options)
        scripts.append(type(name, (_CustomShapesTask,), attributes))
    return scripts
