"""Runs a plan's unfinished trials in Ray Tune actors, and records their results."""

import logging
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from unity_ppo.collectors.ray.cluster import change_directory
from unity_ppo.collectors.remote.subprocess_launcher import compute_worker_count
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.loader import LoadedConfig
from unity_ppo.config.run import CheckpointSettings, RunSettings
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import ELO, LESSON_PREFIX, MEAN_RETURN, REWARD
from unity_ppo.text import format_suggestion
from unity_ppo.tools.sweep.plan import ScorePoint, SweepPlan, SweepStore, TrialConfig, TrialResult
from unity_ppo.training.callbacks import Callbacks, Summarized
from unity_ppo.training.train import ApiOptions, train

logger = logging.getLogger(__name__)

_MIN_SUMMARY_COUNT, _MAX_SUMMARIES_WITHOUT_METRIC = 16, 4
# Tune can stop a trial only between calls to `step`.
_STEP_TIMEOUT_SECONDS = 0.5
_PORT_RANGE_SIZE = 20_000
_ENDED_STATES = ("finished", "stopped")


class TrialSpec(NamedTuple):
    """The arguments of one trial."""

    settings: RunSettings
    metric: str | None
    working_directory: str
    has_started: bool
    """Whether the trial started in this sweep. A node may have an older run of the same name."""


class TuneTrainable(tune.Trainable):
    """Trains in a separate thread, so that a trial that Tune stops still saves a checkpoint."""

    def setup(self, config: dict[str, Any], specs: dict[str, TrialSpec]) -> None:
        spec = specs[config["name"]]
        change_directory(spec.working_directory)
        self._settings, self._metric = _make_launch_settings(spec), spec.metric
        self._results: SimpleQueue[dict[str, float]] = SimpleQueue()
        self._latest_points: dict[str, ScorePoint] = {}
        self._missing_metric_count = 0
        self._callbacks = Callbacks(on_summary=self._on_summary)
        options = ApiOptions(callbacks=self._callbacks, quiet=True)
        self._executor = ThreadPoolExecutor(1)
        self._future = self._executor.submit(train, LoadedConfig(self._settings, []), options)

    def step(self) -> dict[str, Any]:
        has_exited = self._future.done()
        try:
            return dict(self._results.get(not has_exited, _STEP_TIMEOUT_SECONDS))
        except Empty:
            if not has_exited:
                return {"waiting": True}
        error = self._future.exception()
        message = str(error) if isinstance(error, UnityPpoError) else repr(error) if error else ""
        return {"done": True, "has_exited": True, "error_message": message}

    def cleanup(self) -> None:
        self._callbacks.stop_event.set()
        self._executor.shutdown()

    def _on_summary(self, summary: Summarized) -> None:
        behavior = self._settings.get_behavior_settings(summary.behavior)
        if point := make_score_point(summary, behavior, self._metric):
            self._latest_points[summary.behavior] = point
            fractions, scores, _ = zip(*self._latest_points.values(), strict=True)
            self._results.put(make_result(ScorePoint(fmean(fractions), fmean(scores), point.stage)))
        elif self._metric and not self._latest_points and REWARD in summary.metrics:
            self._missing_metric_count += 1
            if self._missing_metric_count >= _MAX_SUMMARIES_WITHOUT_METRIC:
                hint = format_suggestion(self._metric, summary.metrics)
                raise InputError(f"No summary has the metric `{self._metric}`.{hint}")


def make_score_point(
    summary: Summarized, behavior: BehaviorSettings, metric: str | None
) -> ScorePoint | None:
    """Return the summary's value of `metric`, or of the behavior's default metric."""
    score = summary.metrics.get(metric or (ELO if behavior.self_play else MEAN_RETURN))
    if score is None:
        return None
    stage = sum(lesson for tag, lesson in summary.metrics.items() if tag.startswith(LESSON_PREFIX))
    return ScorePoint(min(summary.step / behavior.max_steps, 1), score, int(stage))


def make_result(point: ScorePoint) -> dict[str, float]:
    """Return `point` for Tune, with a `rank` that orders by stage first and by score second."""
    return point._asdict() | {"rank": point.stage + math.atan(point.score) / math.pi}


def _make_launch_settings(spec: TrialSpec) -> RunSettings:
    """Cap `summary_freq` for scoring, and set `resume` if the trial has a checkpoint."""
    data, options = spec.settings.model_dump(), spec.settings.checkpoint_settings
    for behavior in filter(None, [*data["behaviors"].values(), data["default_settings"]]):
        max_interval = max(1, behavior["max_steps"] // _MIN_SUMMARY_COUNT)
        behavior["summary_freq"] = min(behavior["summary_freq"], max_interval)
    run = RunDirectory.from_run_id(options, options.run_id)
    has_checkpoint = spec.has_started and bool(run.list_latest_checkpoints())
    data["checkpoint_settings"] |= {"resume": has_checkpoint, "force": not has_checkpoint}
    return RunSettings.model_validate(data)


class _ResultCallback(tune.Callback):
    def __init__(self, store: SweepStore, metric: str | None) -> None:
        self._store, self._metric = store, metric

    def on_trial_result(self, trial: Any, result: Any, **_: Any) -> None:
        if "score" in result:
            history = self._store.read_result(name := trial.config["name"]).history
            # A killed trial repeats the steps since its last checkpoint, so drop their points.
            history = [point for point in history if point.progress < result["progress"]]
            history.append(ScorePoint(result["progress"], result["score"], result["stage"]))
            self._store.write_result(name, TrialResult(history=history))

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        state = "finished" if trial.last_result.get("has_exited") else "stopped"
        self._record_final_state(trial, state, trial.last_result.get("error_message") or "")

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        self._record_final_state(trial, "failed", f"Ray reported an error: {trial.get_error()}")

    def _record_final_state(self, trial: Any, state: Any, error: str) -> None:
        history = self._store.read_result(name := trial.config["name"]).history
        if not (error or history):
            metric = f"`{self._metric}`" if self._metric else "a mean return or an ELO rating"
            error = f"No summary had {metric}."
        result = TrialResult(state="failed" if error else state, history=history, problem=error)
        self._store.write_result(name, result)
        if error:
            logger.warning("%s failed. %s", name, error)
        else:
            progress, score, _ = history[-1]
            logger.info("%s %s at %.0f%%, with score %.3f.", name, state, 100 * progress, score)


def run_trials(plan: SweepPlan, store: SweepStore, options: CheckpointSettings) -> None:
    """Run the unfinished and failed trials of `plan`, and write their results to `store`."""
    specs = {}
    for index, (name, config, seed) in enumerate(plan.iter_trials()):
        if config.settings and (result := store.read_result(name)).state not in _ENDED_STATES:
            trial_options = options.model_copy(update={"run_id": f"{options.run_id}/{name}"})
            settings = _make_trial_settings(index, config, seed, plan, trial_options)
            has_started = bool(result.history)
            specs[name] = TrialSpec(settings, plan.sweep.metric, str(Path.cwd()), has_started)
    logger.info("%d trials remaining. Ctrl-C saves them, and --resume resumes them.", len(specs))
    if not specs:
        return
    # Each trial writes separate logs, and Tune's new console output ignores `verbose`.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_AIR_NEW_OUTPUT="0")
    # A `step` that receives no summary returns no score.
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        trainable = tune.with_parameters(TuneTrainable, specs=specs)
        tune.Tuner(
            tune.with_resources(trainable, _get_trial_resources(plan)),
            param_space={"name": tune.grid_search(list(specs))},
            tune_config=tune.TuneConfig(
                scheduler=_make_asha_scheduler(plan, store) if plan.sweep.asha else None,
                trial_dirname_creator=lambda trial: trial.config["name"],
            ),
            run_config=tune.RunConfig(
                storage_path=temporary_directory,
                verbose=0,
                callbacks=[_ResultCallback(store, plan.sweep.metric)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _make_trial_settings(
    index: int, config: TrialConfig, seed: int, plan: SweepPlan, options: CheckpointSettings
) -> RunSettings:
    data: dict[str, Any] = dict(config.settings or {}) | {"ray": None}
    env = data["env_settings"]
    port = env["base_port"] + index * env["num_envs"] % _PORT_RANGE_SIZE
    seed = env["seed"] if "env_settings.seed" in config.values else seed
    data["env_settings"] = env | {"seed": seed, "base_port": min(port, 65535 - env["num_envs"])}
    run_location = options.model_dump(include={"results_dir", "run_id"})
    data["checkpoint_settings"] = data["checkpoint_settings"] | run_location
    # Ray leaves the GPUs visible to a trial that requests none.
    if not (plan.sweep.gpus_per_trial or data["torch_settings"]["device"]):
        data["torch_settings"] = data["torch_settings"] | {"device": "cpu"}
    settings = RunSettings.model_validate(data)
    if not settings.env_settings.env_path or settings.env_settings.collectors or settings.lockstep:
        return settings
    # The default would divide the whole machine's cores, in each of the concurrent trials.
    collector_count = compute_worker_count(settings.env_settings, plan.sweep.cpus_per_trial)
    return settings.with_overrides("env_settings", collectors=collector_count)


def _get_trial_resources(plan: SweepPlan) -> dict[str, float]:
    """Limit the request to one node's capacity, since Tune would otherwise wait indefinitely."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    max_cpus, max_gpus = (max(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    if plan.sweep.gpus_per_trial > max_gpus:
        raise InputError(f"gpus_per_trial exceeds the largest node's GPU count, {max_gpus:g}.")
    return {"cpu": min(plan.sweep.cpus_per_trial, max_cpus), "gpu": plan.sweep.gpus_per_trial}


def _make_asha_scheduler(plan: SweepPlan, store: SweepStore) -> Any:
    """Replay the ended trials in `store`, so that ASHA compares them with trials after a resume."""
    # The last rung is at `max_t` = 0.5. A rung at 1 would mark finished trials as stopped.
    scheduler: Any = ASHAScheduler("progress", "rank", "max", 0.5, 0.125, 2, stop_last_trials=False)
    for name, *_ in plan.iter_trials():
        if (result := store.read_result(name)).state in _ENDED_STATES:
            scheduler.on_trial_add(None, trial := SimpleNamespace(trial_id=name))
            for point in result.history:
                scheduler.on_trial_result(None, trial, make_result(point))
    return scheduler
