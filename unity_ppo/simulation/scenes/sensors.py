"""Probes of each sensor type. Most have an optimal return of 10 and a random return of 5."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch
from unity_ppo.simulation.scenes.cue_matching import CueMatchingTask
from unity_ppo.simulation.specs import BehaviorParameters, SensorSpec, make_vector_sensor

# The image is not square, so that swapped axes are detected.
_HEIGHT, _WIDTH = 20, 24
_MAX_ENTITIES = 5
NAN_INTERVAL = 200
_GRID_SHAPE = (3, 3, 1)
_OBJECT_COUNTS = np.array([2, 6])


def make_images(sides: np.ndarray, channel_count: int) -> np.ndarray:
    """Return black images with 1 - c / 5 in channel c of the top left (0) or right (1) quadrant."""
    column_mask = np.arange(_WIDTH) // (_WIDTH // 2) == sides[:, None]
    images = np.zeros((len(sides), _HEIGHT, _WIDTH, channel_count))
    images[:, : _HEIGHT // 2] = column_mask[:, None, :, None] * (1 - np.arange(channel_count) / 5)
    return images


class Camera(CueMatchingTask):
    """Classify which side of an RGB image is bright."""

    behavior = BehaviorParameters(
        "Camera", (SensorSpec("CameraSensor", (_HEIGHT, _WIDTH, 3), png=True),), branches=(2,)
    )

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        sides = self.discrete_cues[indices, 0]
        return [make_images(sides, sensor.frame[-1]) for sensor in self.behavior.sensors]


class Images(Camera):
    """The `Camera` task, with the image in each of the other encodings."""

    behavior = BehaviorParameters(
        "Images",
        (
            SensorSpec("Floats", (_HEIGHT, _WIDTH, 3)),
            SensorSpec("Grey", (_HEIGHT, _WIDTH, 1), png=True),
            SensorSpec("Grid", (_HEIGHT, _WIDTH, 5), png=True),
            SensorSpec("StackingSensor_size2_Grey", (_HEIGHT, _WIDTH, 1), stacks=2, png=True),
            SensorSpec("StackingSensor_size2_Grid", (_HEIGHT, _WIDTH, 2), stacks=2, png=True),
        ),
        branches=(2,),
    )


class Buffer(CueMatchingTask):
    """Match the cue of the flagged entity among one to five. An entity is (flag, one-hot cue)."""

    behavior = BehaviorParameters(
        "Buffer", (SensorSpec("BufferSensor", (_MAX_ENTITIES, 3)),), branches=(2,)
    )

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        entities = np.eye(3)[self.rng.integers(1, 3, (len(indices), _MAX_ENTITIES))]
        entity_counts = self.rng.integers(1, _MAX_ENTITIES + 1, len(indices))
        flagged_entities = np.hstack([np.ones((len(indices), 1)), self.encode_cues(indices)])
        entities[np.arange(len(indices)), self.rng.integers(entity_counts)] = flagged_entities
        entities[np.arange(_MAX_ENTITIES) >= entity_counts[:, None]] = 0
        return [entities]


class Goal(CueMatchingTask):
    """The goal signal selects whether to match the vector observation (0) or to invert it (1)."""

    behavior = BehaviorParameters(
        "Goal", (SensorSpec("GoalSensor", (2,), goal=True), make_vector_sensor(2)), branches=(2,)
    )

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        goals = self.rng.integers(2, size=len(indices))
        return [np.eye(2)[goals], np.eye(2)[goals ^ self.discrete_cues[indices, 0]]]


class Faulty(CueMatchingTask):
    """Agent 0 observes NaN on every 200th step, and receives an infinite reward on step 100.

    The parameter `broken` sets the number of agents that observe NaN on every step.
    """

    behavior = BehaviorParameters("Faulty", (make_vector_sensor(1),), continuous=1)

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        cues = self.continuous_cues[indices]
        if self.state.step_count % NAN_INTERVAL == 0:
            cues[indices == 0] = np.nan
        cues[indices < self.state.side_channels.get_parameter("broken", default=0)] = np.nan
        return [cues]

    def on_pre_step(self, agents: AgentBatch) -> None:
        if self.state.step_count == NAN_INTERVAL // 2:
            agents.rewards[0] = np.inf


class Mimic(CueMatchingTask):
    """A hybrid-action imitation task. The optimal return is 10 and the random one at most 4.17."""

    behavior = BehaviorParameters("Mimic", (make_vector_sensor(4),), continuous=1, branches=(3,))

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.hstack([self.continuous_cues[indices], self.encode_cues(indices)])]


class Grid(CueMatchingTask):
    """A probe of the scale of one-channel grid observations.

    Classify whether two (action 0) or six (action 1) random cells are occupied. A GridSensor with
    one tag and a stacked custom grid observe the same cells. A policy trained on values scaled by
    1/3 misclassifies two objects as six when it runs in Unity. The random return is 5 and the
    optimal return is 10.
    """

    behavior = BehaviorParameters(
        "Grid",
        (
            SensorSpec("GridSensor-OneHot", _GRID_SHAPE, png=True, grid=True),
            SensorSpec("StackingSensor_size2_Food", _GRID_SHAPE, stacks=2, png=True, grid=True),
        ),
        branches=(2,),
    )

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        ranks = self.rng.random((len(indices), np.prod(_GRID_SHAPE))).argsort(axis=1)
        is_occupied = ranks < _OBJECT_COUNTS[self.discrete_cues[indices]]
        return [is_occupied.reshape(-1, *_GRID_SHAPE)] * 2
