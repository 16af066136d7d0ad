"""The agent settings that a scene declares, corresponding to fields of Unity's Inspector."""

from dataclasses import dataclass


class ProtocolError(Exception):
    """The trainer sent data that the protocol or the scene does not allow."""


@dataclass(frozen=True)
class SensorSpec:
    """An observation whose `frame` shape is (size,), (entities, features) or (H, W, C)."""

    name: str
    frame: tuple[int, ...]
    stacks: int = 1
    png: bool = False
    goal: bool = False
    grid: bool = False  # True for a GridSensorBase, whose PNG encoding differs from a camera's.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the frames concatenated along the last axis, oldest first."""
        return (*self.frame[:-1], self.frame[-1] * self.stacks)


def make_vector_sensor(size: int) -> SensorSpec:
    """Return the sensor of `size` floats that Unity creates for `CollectObservations`."""
    return SensorSpec(f"VectorSensor_size{size}", (size,))


@dataclass(frozen=True)
class BehaviorParameters:
    """Behavior Parameters and a Decision Requester, which `decision_period=0` disables."""

    name: str
    sensors: tuple[SensorSpec, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()
    max_step: int = 0
    decision_period: int = 1
    act_between_decisions: bool = True
    # `decision_steps` and `teams` are assigned to the agents round-robin.
    decision_steps: tuple[int, ...] = (0,)
    teams: tuple[int, ...] = (0,)

    def get_wire_name(self, team: int) -> str:
        """Return the fully qualified behavior name that the protocol uses for `team`."""
        return f"{self.name}?team={team}"
