"""Registers `Reporting<ID>` environments, which write a simulated player's progress log."""

import itertools
from pathlib import Path

import gymnasium

from unity_ppo.simulation.progress_log import ProgressLog

_log_indices = itertools.count()


def make_progress_log() -> ProgressLog:
    """Return a progress log with a unique index in the `reports` directory."""
    return ProgressLog(Path("reports"), next(_log_indices))


class ReportingWrapper(gymnasium.Wrapper):
    """Writes each step and episode return to a progress log."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._progress_log, self._return = make_progress_log(), 0.0

    def step(self, action: object) -> tuple:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._return += reward
        self._progress_log.record_decisions(
            1, [float(self._return)] if terminated or truncated else []
        )
        self._progress_log.record_wait(0)
        self._return *= not (terminated or truncated)
        return result

    def close(self) -> None:
        self._progress_log.write_line()


def make_env(name: str) -> gymnasium.Env:
    """Create the Gymnasium environment `name` with a `ReportingWrapper`."""
    return ReportingWrapper(gymnasium.make(name))


def get_gym_id(name: str) -> str:
    """Return the registered id of the reporting variant of the environment `name`."""
    return f"{__name__}:Reporting{name}"


for _name in ("CartPole-v1", "Walker2d-v5", "Hopper-v5", "HalfCheetah-v5", "Ant-v5"):
    gymnasium.register(
        f"Reporting{_name}",
        f"{__name__}:make_env",
        order_enforce=False,
        disable_env_checker=True,
        kwargs={"name": _name},
    )
