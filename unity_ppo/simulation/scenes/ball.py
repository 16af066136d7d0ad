"""A simulation of Unity's 3DBall: tilt a platform to keep a ball on it."""

from dataclasses import replace

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor

_TICK_SECONDS = 0.02
_GRAVITY = 9.81
_TILT_PER_TICK = np.radians(2)
_TILT_LIMIT = 2 * np.arcsin(0.25)  # The angle at which the quaternion component is 0.25.
_RESTING_HEIGHT = 1.5  # The distance from the pivot to the centre of a resting ball.
_PLATFORM_HALF_WIDTH = 3.0
_DRAG = 1.0  # The fraction of velocity lost per second of contact with the platform.


class Ball(AgentScript):
    """The optimal return is 100 (1000 decisions of 0.1), and the random return is about 1.

    The ball slides with drag and does not bounce. The axes are Unity's, with y up.
    """

    behavior = BehaviorParameters(
        "3DBall", (make_vector_sensor(8),), continuous=2, max_step=5000, decision_period=5
    )
    default_agent_count = 12

    def initialize_state(self, agent_count: int) -> None:
        # Each array has one column per agent. The rows of `_tilt` are the angles about z and x.
        self._tilt = np.zeros((2, agent_count))
        self._position, self._velocity, self._normal = np.zeros((3, 3, agent_count))
        self._drag: float | np.ndarray = _DRAG

    def begin_episode(self, indices: np.ndarray) -> None:
        self._tilt[:, indices] = np.radians(self.rng.uniform(-10, 10, (2, len(indices))))
        self._position[::2, indices] = self.rng.uniform(-1.5, 1.5, (2, len(indices)))
        self._position[1, indices] = 4
        self._velocity[:, indices] = 0

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.concatenate([np.sin(self._tilt / 2), self._position, self._velocity]).T[indices]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        self._tilt += _TILT_PER_TICK * _clip_magnitude(agents.continuous_actions.T[:2], 1)
        self._tilt = _clip_magnitude(self._tilt, _TILT_LIMIT)
        self._move_ball()
        agents.rewards.fill(0.1)
        distance = np.abs(self._position)
        fallen_indices = (np.maximum(distance[0], distance[2]) > _PLATFORM_HALF_WIDTH).nonzero()[0]
        if len(fallen_indices):
            agents.rewards[fallen_indices] = -1
            agents.end_episode(fallen_indices)

    def _move_ball(self) -> None:
        position, velocity, normal = self._position, self._velocity, self._normal
        sine, cosine = np.sin(self._tilt), np.cos(self._tilt)
        normal[0], normal[1], normal[2] = -sine[0], cosine[0] * cosine[1], cosine[0] * sine[1]
        velocity[1] -= _GRAVITY * _TICK_SECONDS
        position += velocity * _TICK_SECONDS
        penetration = np.maximum(_RESTING_HEIGHT - (position * normal).sum(0), 0)
        position += penetration * normal
        normal_speed = np.minimum((velocity * normal).sum(0), 0)
        drag = self._drag * _TICK_SECONDS
        velocity -= (penetration > 0) * (normal_speed * normal + drag * velocity)


class WindyBall(Ball):
    """`Ball` after a scene change: it also observes the wind, and a third action sets the drag.

    The wind is a constant acceleration along x and z. Each episode samples both uniformly, with a
    magnitude of up to `max_wind`, in m/s². The third action scales the drag by a factor from 0 to
    2, so with no wind and that action at 0, the scene equals `Ball`.
    """

    behavior = replace(Ball.behavior, sensors=(make_vector_sensor(10),), continuous=3)
    max_wind = 0.5

    def initialize_state(self, agent_count: int) -> None:
        super().initialize_state(agent_count)
        self._wind = np.zeros((2, agent_count))

    def begin_episode(self, indices: np.ndarray) -> None:
        super().begin_episode(indices)
        self._wind[:, indices] = self.max_wind * self.rng.uniform(-1, 1, (2, len(indices)))

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.hstack([*super().collect_observations(indices), self._wind.T[indices]])]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        self._velocity[::2] += self._wind * _TICK_SECONDS
        self._drag = _DRAG * (1 + _clip_magnitude(agents.continuous_actions[:, 2], 1))
        super().apply_actions(agents, indices)


class StrongWindBall(WindyBall):
    """`WindyBall` with a wind in which a policy from `Ball` often fails."""

    max_wind = 2.0


def _clip_magnitude(values: np.ndarray, limit: float) -> np.ndarray:
    # This is several times faster than np.clip on small arrays.
    return np.minimum(np.maximum(values, -limit), limit)
