"""The base model and the constrained value types with which settings are declared."""

import contextlib
import os
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)


class SettingsModel(BaseModel):
    """An immutable section of the settings, in which a null value selects the default."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    # True where mlagents-learn ignores unknown keys. Existing files have them, so they only warn.
    ignores_unknown_keys: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_null_and_ignored_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        return {
            key: value
            for key, value in data.items()
            if (value is not None if key in cls.model_fields else not cls.ignores_unknown_keys)
        }


def _parse_scientific_notation(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _parse_duration(value: Any) -> Any:
    seconds_by_unit = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
    if isinstance(value, str) and (unit_seconds := seconds_by_unit.get(value[-1:])):
        with contextlib.suppress(ValueError):
            return float(value[:-1]) * unit_seconds
    return value


def _reject_control_characters(text: str) -> str:
    if any(character < " " for character in text):
        raise ValueError(f"{text!r} has a control character. Put Windows paths in single quotes")
    return text


Integer = Annotated[int, BeforeValidator(_parse_scientific_notation)]
PositiveInt = Annotated[Integer, Field(gt=0)]
NonNegativeInt = Annotated[Integer, Field(ge=0)]
IntOrUnlimited = Annotated[Integer, Field(ge=-1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
Duration = Annotated[PositiveFloat, BeforeValidator(_parse_duration)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
NonEmptyString = Annotated[str, Field(min_length=1), AfterValidator(_reject_control_characters)]
ClassName = Annotated[str, Field(pattern=r"^[\w.]+:[\w.<>]+$")]
# Unlike Path.expanduser, this leaves a name such as ~backup unchanged.
PathString = Annotated[NonEmptyString, AfterValidator(lambda text: os.path.expanduser(text))]  # noqa: PTH111
# These are the ranges of a side channel's int32 and float32.
Int32 = Annotated[Integer, Field(ge=-1, lt=2**31)]
Float32 = Annotated[float, Field(gt=-3e38, lt=3e38)]


def _validate_number_or_auto(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        expectation = error.errors()[0]["msg"].removeprefix("Input ").split(", unable to")[0]
        raise ValueError(f"{expectation}, or `auto`, but is {value!r:.60}") from None


NUMBER_OR_AUTO = WrapValidator(_validate_number_or_auto)
"""Reports one error for a union of a number and `auto`, instead of one for each member."""


def interpolate_linear(start: float, end: float, progress: float) -> float:
    """Interpolate from `start` at `progress` 0 to `end` at 1, and return `end` beyond 1."""
    return end + (start - end) * max(0, 1 - progress)


class LinearSchedule(SettingsModel):
    """A value that changes linearly from `start` to `end`, and then stays constant."""

    start: float
    """The value at step 0."""
    end: float
    """The value at and after step `steps`."""
    steps: PositiveInt = 100_000
    """Number of steps over which the value changes from `start` to `end`."""

    def get_value(self, step: int) -> float:
        """Return the scheduled value at `step`."""
        return interpolate_linear(self.start, self.end, step / self.steps)
