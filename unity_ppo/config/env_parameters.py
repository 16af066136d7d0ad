"""Environment parameters: constants, samplers and curricula."""

from typing import Any, Literal

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from unity_ppo.config.fields import Float32, Int32, NonEmptyString, NonNegativeInt, SettingsModel

_SAMPLER_KEYS = {
    "constant": {"value"},
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirangeuniform": {"intervals"},
}
_FLOAT32_ADAPTER = TypeAdapter(Float32)


class SamplerParameters(SettingsModel):
    """The seed and the distribution parameters of a sampler."""

    seed: Int32 = -1
    """The sampler's seed. -1 uses the run's seed plus the number of preceding lessons."""
    value: Float32 = 0
    """The value of a `constant` sampler."""
    min_value: Float32 = 0
    """The lower bound of a `uniform` sampler."""
    max_value: Float32 = 1
    """The upper bound of a `uniform` sampler."""
    mean: Float32 = 1
    """The mean of a `gaussian` sampler."""
    st_dev: Float32 = Field(default=1, ge=0)
    """The standard deviation of a `gaussian` sampler."""
    intervals: list[tuple[Float32, Float32]] = Field(default=[(0, 1)], min_length=1)
    """The [minimum, maximum] pairs of a `multirangeuniform` sampler."""


class Sampler(SettingsModel):
    """A distribution of parameter values. A number is shorthand for a `constant` sampler."""

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"] | None = None
    """The distribution from which Unity samples a value each time the parameter is read."""
    sampler_parameters: SamplerParameters = SamplerParameters()

    @model_validator(mode="before")
    @classmethod
    def _convert_number_to_constant(cls, data: Any) -> Any:
        if isinstance(data, dict | Sampler):
            return data
        if isinstance(data, list):
            hint = "Set one value for each run, or sample from the values with `multirangeuniform`"
            raise ValueError(f"is a list, but must be a number, sampler or `curriculum`. {hint}")
        try:
            value = _FLOAT32_ADAPTER.validate_python(data)
        except ValidationError:
            message = f"should be a finite number or a sampler, but is {data!r:.60}"
            raise ValueError(message) from None
        return {"sampler_type": "constant", "sampler_parameters": {"value": value}}

    @model_validator(mode="after")
    def _check_sampler_parameters(self) -> "Sampler":
        parameters = self.sampler_parameters
        if self.sampler_type is None:
            if not getattr(self, "curriculum", None):
                raise ValueError("requires a number, a `sampler_type` or a `curriculum`")
        else:
            valid_keys = _SAMPLER_KEYS[self.sampler_type]
            if unknown_keys := parameters.model_fields_set - {"seed", *valid_keys}:
                message = f"`{self.sampler_type}` takes {', '.join(sorted(valid_keys))} and seed"
                raise ValueError(f"{message}, not {min(unknown_keys)}")
        for low, high in [(parameters.min_value, parameters.max_value), *parameters.intervals]:
            if low > high:
                raise ValueError(f"the minimum {low:g} exceeds the maximum {high:g}")
        return self

    @property
    def unseeded_value(self) -> Any:
        """The sampler's YAML value, without the seed."""
        data = self.model_dump(mode="json")
        if isinstance(data, dict):
            data.get("sampler_parameters", {}).pop("seed", None)
        return data

    def __str__(self) -> str:
        if not isinstance(data := self.unseeded_value, dict) or not self.sampler_type:
            return str(data)
        pairs = (f"{key} {value}" for key, value in data["sampler_parameters"].items())
        return f"{self.sampler_type} ({', '.join(pairs)})"

    @model_serializer(mode="wrap")
    def _serialize_yaml_value(self, serialize: SerializerFunctionWrapHandler) -> Any:
        data = serialize(self)
        if self.sampler_type is None:
            return {key: data[key] for key in ("curriculum", "start_lesson") if data.get(key)}
        if self.sampler_type == "constant":
            return self.sampler_parameters.value
        keys = sorted({"seed", *_SAMPLER_KEYS[self.sampler_type]})
        parameters = {key: data["sampler_parameters"][key] for key in keys}
        return {"sampler_type": self.sampler_type, "sampler_parameters": parameters}


class CompletionCriteria(SettingsModel):
    """The condition that completes a lesson."""

    ignores_unknown_keys = True

    behavior: NonEmptyString
    """The behavior whose results are measured."""
    measure: Literal["reward", "progress", "elo", "group_reward", "statistic"] = "reward"
    """The metric that is compared with `threshold`."""
    statistic: NonEmptyString | None = None
    """The key that the scene passes to StatsRecorder. `measure: statistic` requires it."""
    threshold: float = 0
    """The value that the measure must strictly exceed."""
    min_lesson_length: NonNegativeInt = 0
    """Minimum number of completed episodes in the lesson, and the window size of the mean."""
    signal_smoothing: bool = True
    """Smooth the measure as 0.75 x the current mean + 0.25 x its previous value."""
    require_reset: bool = False
    """Reset all players when the next lesson begins."""

    @field_validator("measure", mode="before")
    @classmethod
    def _normalize_elo_spelling(cls, measure: Any) -> Any:
        return "elo" if measure in ("Elo", "ELO") else measure

    @model_validator(mode="after")
    def _check_measure(self) -> "CompletionCriteria":
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            message = "a `progress` threshold must be a fraction of max_steps from 0 to 1"
            raise ValueError(f"{message}, got {self.threshold:g}")
        if (self.measure == "statistic") != bool(self.statistic):
            raise ValueError("`measure: statistic` and the key `statistic` must be set together")
        return self


class Lesson(SettingsModel):
    """One stage of a curriculum."""

    name: str = ""
    """The name that is logged when the lesson begins."""
    value: Sampler
    """The parameter's value during the lesson: a number or a sampler."""
    completion_criteria: CompletionCriteria | None = None
    """The condition for advancing to the next lesson. Every lesson except the last requires it."""


class EnvParameter(Sampler):
    """An environment parameter: a number, a sampler or a curriculum."""

    curriculum: list[Lesson] | None = Field(default=None, min_length=1)
    """The lessons, in order."""
    start_lesson: NonNegativeInt | NonEmptyString = Field(default=0, union_mode="left_to_right")
    """The first lesson, by index from 0 or by name. A resumed run keeps a later lesson."""

    @model_validator(mode="after")
    def _check_curriculum(self) -> "EnvParameter":
        if self.curriculum and self.sampler_type:
            raise ValueError("set either `curriculum` or `sampler_type`")
        for index, lesson in enumerate((self.curriculum or [])[:-1]):
            if not lesson.completion_criteria:
                raise ValueError(f"lesson `{lesson.name or index}` requires `completion_criteria`")
        if self.start_lesson and not self.curriculum:
            raise ValueError("`start_lesson` requires a `curriculum`")
        names = [lesson.name for lesson in self.curriculum or []]
        if self.start_lesson not in (0, *range(len(names)), *names):
            choices = ", ".join([f"0 to {len(names) - 1}", *filter(None, names)])
            raise ValueError(f"`start_lesson` must be one of {choices}, got {self.start_lesson!r}")
        return self

    def get_initial_lesson(self, saved_index: int) -> int:
        """Return the index of `start_lesson` or `saved_index`, whichever is the later lesson."""
        names, lesson = [lesson.name for lesson in self.lessons], self.start_lesson
        start_index = lesson if isinstance(lesson, int) else names.index(lesson)
        return max(start_index, min(saved_index, len(names) - 1))

    @property
    def lessons(self) -> list[Lesson]:
        return self.curriculum or [Lesson(value=self)]
