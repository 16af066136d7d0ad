"""Runs the requested evaluations, with the settings of the model's run and any overrides."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unity_ppo.config import trust
from unity_ppo.config.loader import get_overridden_env_key, load_config_data
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import RunSettings
from unity_ppo.config.validation import validate_settings
from unity_ppo.config.yaml_reader import get_nested_value, merge_settings, read_yaml_file
from unity_ppo.console import ConsoleReporter
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.processes import StopCondition
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.model_references import ALL_CHECKPOINTS, ModelReference
from unity_ppo.tools.environment import open_collector
from unity_ppo.tools.evaluation.evaluator import EvaluatedModel, Evaluator, Side
from unity_ppo.tools.evaluation.participants import (
    Participant,
    combine_models,
    load_participants,
    load_side,
)
from unity_ppo.tools.evaluation.results import (
    CounterMap,
    ResultKey,
    import_t_quantile,
    summarize_comparison,
    summarize_results,
)

logger = logging.getLogger(__name__)

# A nonzero `capture_frame_rate` would remove the real-time limit, even at time scale 1.
_FRAME_RATE_SETTINGS = {"time_scale": 1, "capture_frame_rate": 0, "target_frame_rate": 60}
_RENDER_SETTINGS = _FRAME_RATE_SETTINGS | {"width": 1280, "height": 720, "no_graphics": False}
_UNSAVED_ENV_DESCRIPTIONS = {"python": "on an object from Python", "http": "over HTTP"}
_TRAINING_TIME_SCALE = 20.0


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `eval`. The field names must equal the argparse destinations."""

    models: Sequence[str]
    against: Sequence[str]
    results_dir: Path
    checkpoint: str | None
    episodes: int
    deterministic: bool
    compare_time_scales: bool
    separately: bool
    round_robin: bool
    levels: int | None
    to: str | Path | None
    overrides: Sequence[Override]
    watch: bool = False
    video: Path | None = None

    @property
    def is_rendered(self) -> bool:
        return bool(self.watch or self.video)

    @property
    def is_round_robin(self) -> bool:
        return self.round_robin or self.levels is not None

    @property
    def has_matches(self) -> bool:
        return bool(self.against) or self.is_round_robin


class _EvaluationPass(NamedTuple):
    settings: RunSettings
    participant_index: int
    sides: list[Side]
    episode_count: int


@dataclass(frozen=True)
class _EvaluationContext:
    options: EvaluationOptions
    settings: RunSettings
    env_object: Any
    stop: StopCondition
    console: ConsoleReporter


def run_evaluation(
    options: EvaluationOptions, env_object: Any = None, quiet: bool = False
) -> dict[str, Any]:
    """Evaluate in `env_object` or the run's environment, and return the report of `eval --json`."""
    _validate_options(options)
    participants = _load_participants(options)
    opponents = load_side(options.against, options.results_dir)
    models = [*combine_models(participants), *opponents]
    if env_object is not None and options.compare_time_scales:
        raise InputError("`compare_time_scales` requires a build or the editor, not an object.")
    settings = _load_settings(models[0], options, env_object is not None)
    _validate_environment(options, settings, models)
    # Models with equal shapes and equal seeds would sample the same random numbers.
    rng = np.random.default_rng(settings.env_settings.seed)
    for model in models:
        model.policy.reseed(int(rng.integers(1, 2**31)))

    with ConsoleReporter(settings.debug, quiet, stderr=True) as console:
        stop = StopCondition(settings.max_time)
        context = _EvaluationContext(options, settings, env_object, stop, console)
        if options.is_round_robin:
            report = _run_round_robin(context, participants)
        else:
            report = _evaluate_participants(context, participants, opponents)
        trust.grant_permissions(trust.list_permissions(settings))
    return {"seed": settings.env_settings.seed, "deterministic": options.deterministic} | report


def _load_participants(options: EvaluationOptions) -> list[Participant]:
    references = [ModelReference.parse(name, options.checkpoint) for name in options.models]
    first, *others = references
    if options.is_round_robin and not (others or first.checkpoint or first.is_file):
        references = [ModelReference(first.name, ALL_CHECKPOINTS)]
    separately = options.separately or options.is_round_robin
    return load_participants(references, options.results_dir, separately)


def _load_settings(
    model: EvaluatedModel, options: EvaluationOptions, has_env_object: bool
) -> RunSettings:
    data = _read_run_settings(model.run) if model.run and not has_env_object else {}
    if has_env_object and options.has_matches:
        # In a PettingZoo environment with one behavior, `self_play` makes each agent a team.
        data = {"default_settings": {"self_play": {}}}
    if not (has_env_object or get_overridden_env_key(options.overrides)):
        if origin := _UNSAVED_ENV_DESCRIPTIONS.get(model.policy.metadata.get("source", "")):
            hint = "Pass --gym, --env or --editor, or `env` to `unity_ppo.evaluate`."
            raise InputError(f"{model.path} was trained {origin}. {hint}")
        if not model.run and (gym_id := model.policy.metadata.get("gym_id")):
            data = {"env_settings": {"gym_id": gym_id, "num_envs": 8}}
    # Use a random seed, because the training seed would repeat the first training episodes.
    data = merge_settings(data, {"env_settings": {"seed": -1}, "lockstep": True})
    if options.is_rendered:
        render_data = {"env_settings": {"num_envs": 1}, "engine_settings": _RENDER_SETTINGS}
        data = merge_settings(data, render_data)
    settings = load_config_data(data, options.overrides).settings
    source_path = model.run.find_configuration() if model.run else model.path
    permissions = trust.list_saved_permissions(settings, options.overrides)
    trust.require_permissions(permissions, source_path)
    env_count = min(settings.env_settings.num_envs, options.episodes)
    return settings.with_overrides("env_settings", num_envs=env_count)


def _read_run_settings(run: RunDirectory) -> dict[str, Any]:
    """Read the settings at the last lessons of `run`, except `behaviors`, which may use SAC."""
    saved_data, status = read_yaml_file(run.find_configuration()), run.read_status()
    sections = ("env_settings", "engine_settings", "environment_parameters")
    data, values = {key: value for key, value in saved_data.items() if key in sections}, {}
    for name, parameter in validate_settings(RunSettings, data).environment_parameters.items():
        index = get_nested_value(status, name, "lesson_num")
        index = min(max(index, 0), len(parameter.lessons) - 1) if isinstance(index, int) else 0
        values[name] = parameter.lessons[index].value.unseeded_value
    return data | {"environment_parameters": values}


def _validate_options(options: EvaluationOptions) -> None:
    if not options.models:
        raise InputError("`models` must name at least one run or ONNX file.")
    if options.episodes < 1:
        raise InputError(f"--episodes must be at least 1, got {options.episodes}.")
    if options.to and options.levels is None:
        raise InputError("--to requires --levels. To export one model, use `unity-ppo export`.")
    if options.is_round_robin and (options.against or options.compare_time_scales):
        raise InputError("A round robin cannot have --against or --compare-time-scales.")


def _validate_environment(options: EvaluationOptions, settings: RunSettings, models: Side) -> None:
    is_gym = bool(settings.env_settings.gym_id)
    if is_gym and (options.has_matches or options.compare_time_scales):
        flags = "--against, --round-robin, --levels and --compare-time-scales"
        raise InputError(f"{flags} require Unity, not Gymnasium.")
    if options.video and not is_gym:
        raise InputError("--video requires --gym. For Unity, use --watch and a screen recorder.")
    if options.video and options.video.suffix.lower() != ".mp4":
        raise InputError(f"--video must have the extension .mp4, got {options.video}.")
    for model in models:
        if options.deterministic and not model.policy.file.has_deterministic_outputs:
            raise InputError(f"--deterministic: {model.path} has no deterministic action outputs.")


def _run_round_robin(
    context: _EvaluationContext, participants: list[Participant]
) -> dict[str, Any]:
    # The imports are deferred, because other evaluations do not need SciPy's optimisers.
    from unity_ppo.tools.evaluation.levels import LevelExporter
    from unity_ppo.tools.evaluation.round_robin import RoundRobin, validate_participants

    options, exporter = context.options, None
    validate_participants(participants)
    if options.levels is not None:
        exporter = LevelExporter(participants, options.levels, options.to)
    round_robin = RoundRobin(participants, options.episodes, options.deterministic)
    with open_collector(context.settings, context.stop, context.env_object) as collector:
        round_robin.play_pairs(collector, context.stop, context.console)
    ratings = round_robin.compute_ratings()
    report = {"complete": round_robin.is_complete} | round_robin.summarize_results(ratings)
    if exporter and ratings and round_robin.is_complete:
        report["levels"] = exporter.export_levels(ratings, round_robin.behavior_names)
    return report


def _evaluate_participants(
    context: _EvaluationContext, participants: list[Participant], opponents: Side
) -> dict[str, Any]:
    counters: list[CounterMap] = [defaultdict(list) for _ in participants]
    passes = _plan_passes(context, participants, opponents)
    report = {"complete": _run_passes(context, passes, counters)}
    if len(participants) == 1:
        return report | summarize_results(counters[0], opponents)
    names = (participant.name for participant in participants)
    return report | summarize_comparison(list(zip(names, counters, strict=True)), opponents)


def _plan_passes(
    context: _EvaluationContext, participants: list[Participant], opponents: Side
) -> Iterator[_EvaluationPass]:
    """Yield a pass per participant, time scale and side order. Swapping cancels a team bias."""
    options, settings = context.options, context.settings
    time_scale, seed = settings.engine_settings.time_scale, settings.env_settings.seed
    compared_scales = [_TRAINING_TIME_SCALE if time_scale == 1 else time_scale, 1.0]
    time_scales = compared_scales if options.compare_time_scales else [time_scale]
    swapped_count = options.episodes // 2 if opponents else 0
    swap_flags = [False, True] if swapped_count else [False]
    combinations = itertools.product(range(len(participants)), time_scales, swap_flags)
    for pass_index, (index, scale, is_swapped) in enumerate(combinations):
        # Each pass has a different seed, because the intervals assume independent episodes.
        pass_seed = (seed + (pass_index << 16)) % 2**31
        pass_settings = settings.with_overrides("env_settings", seed=pass_seed)
        pass_settings = pass_settings.with_overrides("engine_settings", time_scale=scale)
        sides = [participants[index].models, *([opponents] if opponents else [])]
        if is_swapped:
            yield _EvaluationPass(pass_settings, index, sides[::-1], swapped_count)
        else:
            yield _EvaluationPass(pass_settings, index, sides, options.episodes - swapped_count)


def _run_passes(
    context: _EvaluationContext, passes: Iterable[_EvaluationPass], counters: list[CounterMap]
) -> bool:
    """Add to each participant's `counters`, and return whether all `passes` completed."""
    for evaluation_pass in passes:
        try:
            evaluator, is_complete = _run_pass(context, evaluation_pass)
        except UnityPpoError as error:
            if not any(counters):
                raise
            logger.warning("%s", error)
            return False
        settings, participant_index, *_ = evaluation_pass
        has_time_scale = context.env_object is None and not settings.env_settings.gym_id
        time_scale = settings.engine_settings.time_scale if has_time_scale else None
        for (behavior, model), counter in evaluator.counters.items():
            counters[participant_index][ResultKey(behavior, model, time_scale)].append(counter)
        if not is_complete:
            return False
    return True


def _run_pass(
    context: _EvaluationContext, evaluation_pass: _EvaluationPass
) -> tuple[Evaluator, bool]:
    """Return the evaluator of `evaluation_pass`, and whether it completed before a stop."""
    options, stop = context.options, context.stop
    settings, _, sides, episode_count = evaluation_pass
    env_context: AbstractContextManager[Any] = nullcontext(context.env_object)
    if options.is_rendered and (gym_id := settings.env_settings.gym_id):
        from unity_ppo.tools.evaluation.rendering import open_rendered_env

        env_context = open_rendered_env(gym_id, options.video)
    with env_context as env_object, open_collector(settings, stop, env_object) as collector:
        import_t_quantile()  # The import overlaps the start-up of the players.
        evaluator = Evaluator(collector, sides, episode_count, options.deterministic)
        iter_rows = evaluator.iter_progress_rows
        return evaluator, evaluator.run_episodes(collector, stop, context.console, iter_rows)
