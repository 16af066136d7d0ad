"""A sweep's plan and trial results, stored as JSON, and the ranking of its configurations.

Tune's resume is not used: it unpickles the sweep directory, which can execute arbitrary code.
"""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from unity_ppo import atomic
from unity_ppo.config.loader import LoadedConfig
from unity_ppo.config.overrides import Override, UnknownKeyError
from unity_ppo.config.run import RunSettings
from unity_ppo.config.sweep import SweepSettings
from unity_ppo.config.yaml_reader import convert_python_value
from unity_ppo.errors import InputError
from unity_ppo.text import format_columns

_MAX_TRIAL_COUNT = 10_000
# One summary may cover few episodes, so a score is the mean over this final fraction of a trial.
_SCORED_FRACTION = 0.25
ModelT = TypeVar("ModelT", bound=BaseModel)
ConfigLoader = Callable[[Sequence[Override]], LoadedConfig]


class TrialConfig(BaseModel):
    """One point of the search space. If `values` are invalid, `problem` is the error message."""

    values: dict[str, Any]
    settings: dict[str, Any] | None = None
    problem: str = ""


class SweepPlan(BaseModel):
    """The contents of `sweep.json`."""

    format_version: Literal[1] = 1
    sweep: SweepSettings
    seed: int
    variants: list[TrialConfig]

    def iter_trials(self) -> Iterator[tuple[str, TrialConfig, int]]:
        """Yield (name, config, seed), ordered by seed. All configurations use the same seeds."""
        for seed_index in range(self.sweep.seeds):
            # Player i uses seed + i, so consecutive trial seeds would overlap.
            seed = (self.seed + 10_000 * seed_index) % 2**31
            for index, config in enumerate(self.variants):
                yield f"trial-{index}-{seed_index}", config, seed


class ScorePoint(NamedTuple):
    """A score at the fraction `progress` of `max_steps`, after `stage` completed lessons."""

    progress: float
    score: float
    stage: int = 0


class TrialResult(BaseModel):
    """The contents of a trial's JSON file. `problem` is the error message of a failed trial."""

    state: Literal["unfinished", "finished", "stopped", "failed"] = "unfinished"
    history: list[ScorePoint] = []
    problem: str = ""


def make_plan(settings: RunSettings, loader: ConfigLoader) -> SweepPlan:
    """Combine each sample of the random keys in `settings.sweep.search` with every grid point."""
    sweep, seed = settings.sweep, settings.env_settings.seed
    grids = {key: dimension.grid for key, dimension in sweep.search.items() if dimension.grid}
    distributions = {key: dimension for key, dimension in sweep.search.items() if key not in grids}
    sample_count = sweep.samples if distributions else 1
    trial_count = sample_count * sweep.seeds * math.prod(map(len, grids.values()))
    if not 1 < trial_count <= _MAX_TRIAL_COUNT:
        problem = f"A sweep requires 2 to {_MAX_TRIAL_COUNT:,} trials, got {trial_count:,}."
        raise InputError(f"{problem} Set the trial count with --search KEY=A,B,C and --seeds.")
    rng, configs = random.Random(seed), []
    for _ in range(sample_count):
        samples = {key: dimension.sample_value(rng) for key, dimension in distributions.items()}
        for point in itertools.product(*grids.values()):
            configs.append(_make_config(dict(zip(grids, point, strict=True)) | samples, loader))
    if not any(config.settings for config in configs):
        raise InputError(configs[0].problem)
    return SweepPlan(sweep=sweep, seed=seed, variants=configs)


def make_search_overrides(values: dict[str, Any]) -> list[Override]:
    """Convert `values` to overrides whose origin is `--search`."""
    located_values = convert_python_value(values, "--search")
    return [Override(key, located_values[key], "--search") for key in values]


def _make_config(values: dict[str, Any], loader: ConfigLoader) -> TrialConfig:
    try:
        config = loader(make_search_overrides(values))
    except UnknownKeyError:
        raise
    except InputError as error:
        return TrialConfig(values=values, problem=str(error))
    # With an ignored search key, the sweep would compare identical trials.
    if warnings := [warning for warning in config.warnings if warning.startswith("--search")]:
        raise InputError(warnings[0])
    if config.settings.serve or not config.settings.env_settings.is_launchable:
        raise InputError("A sweep requires a build (--env) or --gym.")
    return TrialConfig(values=values, settings=config.settings.model_dump(mode="json"))


class SweepStore:
    """Reads and writes the plan and the trial results in a sweep's `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.plan_path = directory, directory / "sweep.json"

    def read_plan(self) -> SweepPlan:
        """Return the saved plan. Raise InputError if it is missing or corrupt."""
        if not self.plan_path.exists():
            raise InputError(f"There is no sweep to resume in {self.directory}.")
        return _read_json(SweepPlan, self.plan_path)

    def write_plan(self, plan: SweepPlan) -> None:
        """Write `plan` atomically."""
        atomic.write_bytes(self.plan_path, plan.model_dump_json(indent=1).encode())

    def read_result(self, trial_name: str) -> TrialResult:
        """Return the saved result of `trial_name`, or an empty, unfinished result."""
        path = self._get_result_path(trial_name)
        return _read_json(TrialResult, path) if path.exists() else TrialResult()

    def write_result(self, trial_name: str, result: TrialResult) -> None:
        """Write the `result` of `trial_name` atomically."""
        atomic.write_bytes(self._get_result_path(trial_name), result.model_dump_json().encode())

    def _get_result_path(self, trial_name: str) -> Path:
        return self.directory / "run_logs" / f"{trial_name}.json"


def _read_json(model_class: type[ModelT], path: Path) -> ModelT:
    try:
        return model_class.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is corrupt, or requires a newer unity-ppo version.") from None


class RankedConfig:
    """The configuration at `index` in the plan, and statistics of its `results`, one per seed."""

    def __init__(self, index: int, config: TrialConfig, results: list[TrialResult]) -> None:
        self.index, self.config, self.results = index, config, results
        self._histories = histories = [result.history for result in results if result.history]
        self.scores = list(map(_compute_final_score, histories))
        self.mean_stage = fmean(history[-1].stage for history in histories) if histories else 0
        self.finished_count = sum(result.state == "finished" for result in results)

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Scores are comparable only at equal progress and stage. Faster learning breaks ties."""
        if not self._histories:
            return (-1,)
        # A trial without a history counts as no progress.
        total_progress = math.fsum(history[-1].progress for history in self._histories)
        progress = 1 if self.finished_count else round(total_progress / len(self.results), 2)
        overall_mean = fmean(point.score for history in self._histories for point in history)
        return self.finished_count, progress, self.mean_stage, fmean(self.scores), overall_mean


def _compute_final_score(history: list[ScorePoint]) -> float:
    min_progress = history[-1].progress * (1 - _SCORED_FRACTION)
    final_points = (point for point in history if point.progress > min_progress)
    return fmean(point.score for point in final_points if point.stage == history[-1].stage)


def rank_configs(plan: SweepPlan, store: SweepStore) -> list[RankedConfig]:
    """Return the configurations of `plan`, sorted from best to worst."""
    results = [store.read_result(name) for name, *_ in plan.iter_trials()]
    configs, stride = enumerate(plan.variants), len(plan.variants)
    entries = (RankedConfig(index, config, results[index::stride]) for index, config in configs)
    return sorted(entries, key=lambda entry: entry.sort_key, reverse=True)


def format_ranking(ranking: list[RankedConfig]) -> str:
    """Format `ranking` as the table in `ranking.txt`."""
    rows = ([str(rank), *_format_cells(entry)] for rank, entry in enumerate(ranking, 1))
    return format_columns([["Rank", "Trials", *ranking[0].config.values, "Score", "Runs"], *rows])


def _format_cells(entry: RankedConfig) -> Iterator[str]:
    yield f"trial-{entry.index}-*"
    yield from (json.dumps(value).replace('"', "") for value in entry.config.values.values())
    std_text = f" +/- {stdev(entry.scores):.3f}" if len(entry.scores) > 1 else ""
    lesson_text = f" after {entry.mean_stage:.3g} lessons" if entry.mean_stage else ""
    yield f"{fmean(entry.scores):.3f}{std_text}{lesson_text}" if entry.scores else "-"
    state_counts = Counter(result.state for result in entry.results).items()
    state_text = ", ".join(f"{trial_count} {state}" for state, trial_count in state_counts)
    yield "not valid" if entry.config.problem else state_text
