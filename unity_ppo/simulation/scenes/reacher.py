"""A simulation based on Unity's Reacher: keep a hand inside a goal that moves in a circle."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor

TICK_SECONDS = 0.02
GRAVITY = 9.81
MAX_TORQUE = 30.0
DAMPING = 3.0
ORBIT_RADIUS = 1.0
ORBIT_DEPTH = 1.3
GOAL_RADIUS = 0.45
MAX_GOAL_SPEED = 1.0


class Reacher(AgentScript):
    """Each of 1000 decisions has a reward of 0.04 while the hand is inside the goal.

    The arm is a double spherical pendulum: two rods of length 1, with masses of 1 at the elbow
    and the hand, in SI units. The actions are torques about x and z on the upper and the lower rod.
    The random return is under 2 and the optimal return is 40.

    | Observation indices | Values |
    |---|---|
    | 0 to 12 | the elbow's position; the upper rod's rotation and angular velocity; its velocity |
    | 13 to 25 | the same for the hand and the lower rod |
    | 26 to 32 | the goal's position, the offset from the hand to it, and its angular speed |
    """

    behavior = BehaviorParameters(
        "Reacher", (make_vector_sensor(33),), continuous=4, max_step=4000, decision_period=4
    )
    default_agent_count = 20

    def initialize_state(self, agent_count: int) -> None:
        # The dimensions are rod, axis and agent. `_rod_velocities` is the derivative of `_rods`.
        self._rods, self._rod_velocities = np.zeros((2, 2, 3, agent_count))
        self._goal_angle, self._goal_speed = np.zeros((2, agent_count))
        self._goal = np.full((3, agent_count), -ORBIT_DEPTH)

    def begin_episode(self, indices: np.ndarray) -> None:
        self._rods[..., indices] = [[0], [-1], [0]]
        self._rod_velocities[..., indices] = 0
        self._goal_angle[indices] = self.rng.uniform(0, 2 * np.pi, len(indices))
        self._goal_speed[indices] = self.rng.uniform(-MAX_GOAL_SPEED, MAX_GOAL_SPEED, len(indices))
        self._update_goal_position()

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        rods, velocities = self._rods, self._rod_velocities
        x, y, z = rods.swapaxes(0, 1)
        # Each quaternion is the shortest rotation from the downward direction to the rod.
        rotations = np.stack([-z, np.zeros_like(y), x, 1 - y + 1e-9], axis=1)
        rotations /= np.sqrt((rotations * rotations).sum(1, keepdims=True))
        yzx, zxy = [1, 2, 0], [2, 0, 1]
        angular_velocities = rods[:, yzx] * velocities[:, zxy] - rods[:, zxy] * velocities[:, yzx]
        positions = rods.cumsum(0)
        features = [positions, rotations, angular_velocities, velocities.cumsum(0)]
        arm_features = np.concatenate(features, axis=1).reshape(26, -1)
        goal_features = [self._goal, self._goal - positions[1], [self._goal_speed]]
        return [np.concatenate([arm_features, *goal_features]).T[indices]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        self._integrate_arm(MAX_TORQUE * agents.continuous_actions.T.clip(-1, 1))
        self._goal_angle += self._goal_speed * TICK_SECONDS
        self._update_goal_position()
        offset = self._goal - self._rods[0] - self._rods[1]
        agents.rewards += 0.01 * ((offset * offset).sum(0) < GOAL_RADIUS**2)

    def _update_goal_position(self) -> None:
        self._goal[0] = ORBIT_RADIUS * np.cos(self._goal_angle)
        self._goal[2] = ORBIT_RADIUS * np.sin(self._goal_angle)

    def _integrate_arm(self, torques: np.ndarray) -> None:
        rods, velocities = self._rods, self._rod_velocities
        torque_x, torque_z = torques[::2], torques[1::2]
        x, y, z = rods.swapaxes(0, 1)
        # A torque on a rod is a force of torque x rod at its distal end, and the opposite force at
        # its proximal end. Damping is a torque against the rod's angular velocity.
        forces = -DAMPING * velocities
        forces[:, 0] -= torque_z * y
        forces[:, 1] += torque_z * x - torque_x * z
        forces[:, 2] += torque_x * y
        elbow_force = forces[0] - forces[1]
        velocities[0] += TICK_SECONDS * elbow_force
        velocities[1] += TICK_SECONDS * (forces[1] - elbow_force)
        # Gravity accelerates both masses equally, so it affects the lower rod only through tension.
        velocities[0, 1] -= TICK_SECONDS * GRAVITY

        # Solve for the impulses along the rods that keep both lengths constant during this tick.
        stretch_rate = (velocities * (rods + TICK_SECONDS / 2 * velocities)).sum(1)
        cosine = (rods[0] * rods[1]).sum(0)
        lower_tension = (stretch_rate[1] + cosine * stretch_rate[0]) / (2 - cosine * cosine)
        upper_impulse = (stretch_rate[0] + cosine * lower_tension) * rods[0]
        lower_impulse = lower_tension * rods[1]
        velocities[0] += lower_impulse - upper_impulse
        velocities[1] += upper_impulse - 2 * lower_impulse
        rods += TICK_SECONDS * velocities
        rods /= np.sqrt((rods * rods).sum(1, keepdims=True))
