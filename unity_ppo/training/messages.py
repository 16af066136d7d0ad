"""The data that the run loop and the learner process exchange."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from unity_ppo.config.run import RunSettings
from unity_ppo.runs.directory import RunDirectory


@dataclass(frozen=True)
class RunConfig:
    """A run's settings and directory. `source` describes the environment, for the metadata."""

    settings: RunSettings
    run: RunDirectory
    source: dict[str, str]
    learner_core_count: int = 1
    """The number of cores that one learner may use."""

    def with_package_version(self, version: str | None) -> "RunConfig":
        """Return a copy whose `source` has the Unity package `version`, if there is one."""
        return replace(self, source=self.source | {"package_version": version}) if version else self


@dataclass(frozen=True)
class TrainerState:
    """The run loop's state that a checkpoint stores. All values are plain data."""

    reward: float | None = None
    """The estimate of the mean return, including the group reward."""
    curriculum: dict[str, Any] = field(default_factory=dict)
    learning_team: int | None = None
    self_play: dict[str, Any] = field(default_factory=dict)
    best_model_state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RestoreResult:
    """The initial training state. `step`, `progress` and `best` are set only when resuming."""

    path: Path | None = None
    warnings: list[str] = field(default_factory=list)
    step: int = 0
    progress: TrainerState = field(default_factory=TrainerState)
    best: TrainerState | None = None
    """The progress stored with the best checkpoint."""


class LearnerInitResult(NamedTuple):
    """A new learner's restored state, and its rollout model and those of its snapshots."""

    restore_result: RestoreResult
    rollout_model: bytes
    snapshots: list[bytes]
    device_name: str


class UpdateResult(NamedTuple):
    """The policy version that an update produced, with its metrics and duration."""

    version: int
    rollout_model: bytes
    metrics: dict[str, float]
    seconds: float
    rolled_back: bool = False
