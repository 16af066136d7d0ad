"""The self-play settings of one behavior."""

from pydantic import Field, model_validator

from unity_ppo.config.fields import PathString, PositiveInt, SettingsModel, UnitInterval


class SelfPlaySettings(SettingsModel):
    """The settings of self-play."""

    ignores_unknown_keys = True

    save_steps: PositiveInt = 20_000
    """Number of the learning team's steps between policy snapshots."""
    team_change: PositiveInt | None = None
    """Number of the learning team's steps between team changes. The default is 5 x `save_steps`."""
    swap_steps: PositiveInt = 2000
    """Number of the opponent's steps after which a new opponent is sampled."""
    window: PositiveInt = 10
    """Number of snapshots in the opponent pool."""
    play_against_latest_model_ratio: UnitInterval = 0.5
    """The probability that an opponent from the self-play pool is the current policy."""
    initial_elo: float = 1200
    """The initial ELO rating."""
    opponents: list[PathString] = Field(default=[])
    """Fixed models for this behavior's opposing teams: ONNX files, runs, or RUN@CHECKPOINT."""
    fixed_opponent_ratio: UnitInterval = 0.5
    """The probability that the opponent is one of `opponents`. 1 disables the self-play pool."""
    frozen: bool = False
    """Do not train or export this behavior. All of its agents use `opponents`."""

    @model_validator(mode="after")
    def _check_frozen(self) -> "SelfPlaySettings":
        if self.frozen and not self.opponents:
            raise ValueError("`frozen` requires at least one model in `opponents`")
        return self

    @property
    def team_change_interval(self) -> int:
        return self.team_change or 5 * self.save_steps
