"""The events that a run passes to Python callbacks, and logging to Weights & Biases."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar

from unity_ppo import atomic
from unity_ppo.config.run import RunSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import MetricSummary

logger = logging.getLogger(__name__)
E = TypeVar("E")
_SummaryCallback = Callable[["Summarized"], Any]
# By default, wandb also uploads console output, code, the command line and machine information.
_WANDB_PRIVACY_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "host": "",
    "silent": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_UPLOADED_KEYS = {"behaviors", "default_settings", "environment_parameters", "engine_settings"}


class StopTraining(Exception):
    """Raised by a callback to make `train` save, export and return."""


@dataclass(frozen=True)
class EpisodeEnded:
    """The argument of `on_episode`. `decisions` is the episode's length."""

    behavior: str
    step: int
    reward: float
    group_reward: float
    decisions: int


@dataclass(frozen=True)
class Summarized:
    """The argument of `on_summary`. The keys of `metrics` are TensorBoard tags."""

    behavior: str
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Callbacks:
    """A run's callbacks. `summary_sinks` are logging services that also receive each summary."""

    on_episode: Callable[[EpisodeEnded], Any] | None = None
    on_summary: _SummaryCallback | None = None
    summary_sinks: list[_SummaryCallback] = field(default_factory=list)
    sample_sinks: list[Callable[[str, MetricSummary], None]] = field(default_factory=list)
    """Functions that receive a behavior's name and its summary, with the unaggregated values."""
    stop_event: Event = field(default_factory=Event)

    def invoke_callback(self, callback: Callable[[E], Any] | None, event: E) -> None:
        """Call `callback` with `event`, and request a stop if it raises `StopTraining`."""
        try:
            if callback:
                callback(event)
        except StopTraining:
            self.stop_event.set()


def import_wandb() -> Any:
    """Return the wandb module. Raises InputError if it is not installed."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
    except ImportError:
        wandb = None  # type: ignore[assignment]
    # A directory named wandb is importable as a namespace package.
    if not hasattr(wandb, "init"):
        raise InputError('--wandb requires the `wandb` extra: install ".[wandb]" from the clone.')
    return wandb


@contextmanager
def open_wandb_logger(settings: RunSettings, run: RunDirectory) -> Iterator[_SummaryCallback]:
    """Open a Weights & Biases run, and yield a function that logs a summary to it."""
    wandb_run, defined_behaviors = _init_wandb_run(settings, run), set[str]()

    def log_summary(summary: Summarized) -> None:
        name, values = summary.behavior, summary.metrics | {"step": summary.step}
        try:
            if name not in defined_behaviors:  # Each behavior has a separate step axis.
                defined_behaviors.add(name)
                wandb_run.define_metric(f"{name}/*", step_metric=f"{name}/step")
            wandb_run.log({f"{name}/{tag}": value for tag, value in values.items()})
        except Exception as error:  # A logging failure must not end the run.
            logger.warning("Cannot log a summary to Weights & Biases: %s", error)

    with wandb_run:
        yield log_summary


def _init_wandb_run(settings: RunSettings, run: RunDirectory) -> Any:
    wandb, id_path = import_wandb(), run.log_directory / "wandb_id.txt"
    if not id_path.is_file():
        atomic.write_bytes(id_path, secrets.token_hex(8).encode())
    entity, _, project = (settings.wandb or "").rpartition("/")
    config = settings.model_dump(mode="json", include=_UPLOADED_KEYS)
    env_keys = {"gym_id", "num_envs", "seed"}
    config["env_settings"] = settings.env_settings.model_dump(include=env_keys)
    try:
        wandb_run = wandb.init(
            entity=entity or None,
            project=project,
            name=settings.checkpoint_settings.run_id,
            id=id_path.read_text(),
            resume="allow",
            reinit="create_new",
            dir=run.log_directory,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(**_WANDB_PRIVACY_SETTINGS),
        )
    except wandb.Error as error:
        hint = "Without an account, set WANDB_MODE=offline."
        raise InputError(f"Weights & Biases: {error}\n{hint}") from None
    location = "offline" if wandb_run.offline else wandb_run.url
    logger.info("Logging to Weights & Biases, %s.", location)
    return wandb_run
