"""The settings and the search space of `unity-ppo sweep`."""

import math
import random
from typing import Any

from pydantic import Field, model_validator

from unity_ppo.config.fields import (
    Integer,
    NonEmptyString,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
)


class SearchDimension(SettingsModel):
    """The search space of one setting. A list is shorthand for `grid`."""

    grid: list[Any] | None = Field(default=None, min_length=1)
    """Values that are each evaluated, in every combination with the other grids."""
    choice: list[Any] | None = Field(default=None, min_length=1)
    """Values from which one is sampled uniformly."""
    uniform: tuple[float, float] | None = None
    """The [low, high] range from which a number is sampled uniformly."""
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    """The [low, high] range from which a number is sampled log-uniformly."""
    integer: tuple[Integer, Integer] | None = None
    """The inclusive [low, high] range from which an integer is sampled."""

    @model_validator(mode="before")
    @classmethod
    def _convert_list_to_grid(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"grid": data}

    @model_validator(mode="after")
    def _check_single_distribution(self) -> "SearchDimension":
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError(f"must be a list, or one of {', '.join(type(self).model_fields)}")
        return self

    def sample_value(self, rng: random.Random) -> Any:
        """Sample a value with `rng`. Floats are rounded to three digits for readability."""
        if self.uniform:
            low, high = sorted(self.uniform)
            digit_count = 2 - math.floor(math.log10(high - low or 1))
            return min(high, max(low, round(rng.uniform(low, high), digit_count)))
        if self.log_uniform:
            return float(f"{math.exp(rng.uniform(*map(math.log, self.log_uniform))):.3g}")
        return rng.randint(*sorted(self.integer)) if self.integer else rng.choice(self.choice or [])


class SweepSettings(SettingsModel):
    """The settings of `unity-ppo sweep`."""

    search: dict[NonEmptyString, SearchDimension] = Field(default={})
    """The search space of each setting, by its `--set` key."""
    samples: PositiveInt = 8
    """Number of samples of the random keys, if any. Each is combined with the entire grid."""
    seeds: PositiveInt = 1
    """Number of trials per configuration, each with a different seed."""
    asha: bool = False
    """Stop the lower-ranked half of the trials at 1/8, 1/4 and 1/2 of max_steps."""
    metric: NonEmptyString | None = None
    """The tag to maximise. The default is the mean agent plus group return, or self-play's ELO."""
    cpus_per_trial: PositiveFloat = 2
    """Number of CPU cores reserved per trial, which limits the number of concurrent trials."""
    gpus_per_trial: NonNegativeFloat = 0
    """Number of GPUs reserved per trial. A fraction, such as 0.25, lets trials share a GPU."""
