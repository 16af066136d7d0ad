"""The settings of `unity-ppo serve`."""

from pydantic import Field, model_validator

from unity_ppo.config.fields import (
    LinearSchedule,
    NonEmptyString,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
    UnitInterval,
)


class ExplorationScaleSchedule(LinearSchedule):
    """The schedule of the clients' sampling temperature."""

    start: PositiveFloat = 1
    """The scale at step 0."""
    end: PositiveFloat = 1
    """The scale at and after step `steps`."""


class ExpertProbabilitySchedule(LinearSchedule):
    """The schedule of the probability that a client uses its scripted expert."""

    start: UnitInterval = 0
    """The probability at step 0."""
    end: UnitInterval = 0
    """The probability at and after step `steps`."""


class ServeSettings(SettingsModel):
    """The settings of `unity-ppo serve`."""

    observations: PositiveInt = Field(le=100_000)
    """Size of the observation vector."""
    continuous: NonNegativeInt = Field(default=0, le=10_000)
    """Number of continuous actions."""
    branches: list[PositiveInt] = Field(default=[])
    """The size of each discrete action branch."""
    host: NonEmptyString = "127.0.0.1"
    """The address to listen on. A non-loopback address requires the variable UNITY_PPO_TOKEN."""
    port: PositiveInt = Field(default=5080, le=65535)
    """The port to listen on."""
    allowed_origins: list[NonEmptyString] = Field(default=[])
    """The origins that CORS allows, such as http://localhost:8000 for a WebGL build."""
    max_episode_mib: PositiveInt = Field(default=16, le=1024)
    """Maximum size of a posted episode, in MiB."""
    exploration_scale: ExplorationScaleSchedule = ExplorationScaleSchedule()
    """Clients multiply standard deviations by this scale, and divide discrete logits by it."""
    expert_chance: ExpertProbabilitySchedule = ExpertProbabilitySchedule()
    """The probability that a client runs an episode with its scripted expert."""
    adopt_every: PositiveInt = 1
    """Number of episodes that a client runs before it requests new weights."""

    @model_validator(mode="after")
    def _check_actions(self) -> "ServeSettings":
        if not (self.continuous or self.branches):
            raise ValueError("requires `continuous`, `branches` or both")
        if (action_count := sum(self.branches)) > 10_000:
            raise ValueError(f"the sum of branches must be at most 10,000, got {action_count}")
        return self
