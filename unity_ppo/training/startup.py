"""Validates and locks the run directory, and defers writes until startup can no longer fail."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from unity_ppo.config.run import CheckpointSettings, RunSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import LATEST_CHECKPOINT_NAME, RunDirectory
from unity_ppo.runs.forks import find_fork_checkpoints, find_fork_source
from unity_ppo.runs.saved_settings import find_run_to_resume

logger = logging.getLogger(__name__)


def find_initial_checkpoint(settings: RunSettings, behavior: str) -> Path | None:
    """Select a checkpoint by `resume`, `fork_from`, `init_path` or `initialize_from`, in order."""
    if settings.get_behavior_settings(behavior).is_frozen:
        return None
    options = settings.checkpoint_settings
    resume_path = RunDirectory.from_run_id(options).get_latest_checkpoint_path(behavior)
    if options.resume and any(resume_path.parent.glob("*.pt")):
        return resume_path
    init_path = settings.get_behavior_settings(behavior).init_path
    if fork_path := find_fork_checkpoints(options).get(behavior):
        return fork_path
    if source_run := _find_initial_run(options):
        if not init_path and not source_run.get_behavior_directory(behavior).is_dir():
            behavior_names = ", ".join(source_run.get_model_paths())
            message = f"{source_run.path} has no behavior `{behavior}`, only {behavior_names}."
            hint = "To use one of them, set `init_path` to its checkpoint.pt."
            raise InputError(f"initialize_from: {message} {hint}")
        if not init_path or Path(init_path).name == init_path:
            return source_run.get_behavior_directory(behavior) / (
                init_path or LATEST_CHECKPOINT_NAME
            )
    return Path(init_path) if init_path else None


def _find_initial_run(options: CheckpointSettings) -> RunDirectory | None:
    """Return the run that `initialize_from` names, or None if it is unset or unused."""
    if not options.initialize_from or options.resume:
        return None
    return RunDirectory.from_id_or_path(options.initialize_from, options.results_dir)


def require_same_source(path: Path, saved_source: dict[str, str], source: dict[str, str]) -> None:
    """Raise InputError if `saved_source` and `source` describe different environments."""
    saved_env, env = saved_source.get("gym_id", "Unity"), source.get("gym_id", "Unity")
    # An environment object has no identifier, so only its shapes are compared.
    if saved_env != env and "python" not in (saved_source.get("source"), source.get("source")):
        hint = "Use another --run-id, with --initialize-from to keep the policy."
        message = f"{path} was trained on {saved_env}, so it cannot be resumed on {env}."
        raise InputError(f"{message} {hint}")


def resolve_run_directory(options: CheckpointSettings) -> RunDirectory:
    """Return the run directory. Raises InputError if `resume` or `force` is needed but unset."""
    if options.resume:
        return find_run_to_resume(options)
    run = RunDirectory.from_run_id(options)
    if run.is_used() and not options.force:
        hint = "Use --resume to continue it, --force to rename it, or another --run-id."
        raise InputError(f"{run.path} already contains a run. {hint}")
    return run


def check_paths(settings: RunSettings, source: dict[str, str]) -> None:
    """Raise InputError if the run directory or an initial checkpoint is unusable."""
    options = settings.checkpoint_settings
    if options.fork_from and options.initialize_from and not options.resume:
        raise InputError("Set only one of fork_from and initialize_from.")
    if options.fork_step and not options.fork_from:
        raise InputError("fork_step requires fork_from, the run to fork, and a new --run-id.")
    if source_run := _find_initial_run(options) or find_fork_source(options):
        key = "initialize_from" if options.initialize_from else "fork_from"
        if not source_run.list_latest_checkpoints():
            hint = source_run.suggest_run_id()
            raise InputError(f"{key}: {source_run.path} has no checkpoint.{hint}")
        if source_run.path.resolve() == RunDirectory.from_run_id(options).path.resolve():
            raise InputError(f"{key} is the current run, {source_run.path}. Change --run-id.")
    run, fork_paths = resolve_run_directory(options), find_fork_checkpoints(options)
    if continued_run := run if options.resume else find_fork_source(options):
        _check_continued_run(continued_run, settings, source)
    for name, behavior in settings.all_behaviors.items():
        is_listed = name in settings.behaviors
        if name in fork_paths:
            continue
        if not is_listed and (options.initialize_from or continued_run):
            continue  # The path depends on the behavior's name, which is not known yet.
        path = find_initial_checkpoint(settings, name) if is_listed else behavior.init_path
        if path and not (Path(path).is_file() or path in run.list_latest_checkpoints()):
            raise InputError(f"{name}: the initial checkpoint {path} does not exist.")
        if path and not options.resume and run.path.resolve() in Path(path).resolve().parents:
            raise InputError(f"{name}: init_path {path} is in the current run. Change --run-id.")


def _check_continued_run(run: RunDirectory, settings: RunSettings, source: dict[str, str]) -> None:
    """Raise InputError if `run` has another environment, or none of the configured behaviors."""
    if saved_source := run.read_status().get("metadata"):
        require_same_source(run.path, saved_source, source)
    saved_names = run.get_model_paths().keys()
    if saved_names and not settings.default_settings and saved_names.isdisjoint(settings.behaviors):
        message = f"{run.path} has checkpoints of {', '.join(saved_names)}, but `behaviors` lists"
        hint = "Omit the YAML file to use the saved settings, or start a new run."
        raise InputError(f"{message} only {', '.join(settings.behaviors)}. {hint}")


def find_unfinished_behaviors(settings: RunSettings, run: RunDirectory) -> set[str]:
    """Return the saved behaviors below `max_steps`, which a resumed run must wait for."""
    return {
        name
        for name, status in run.read_status().items()
        if "final_checkpoint" in status
        and (behavior := settings.behaviors.get(name, settings.default_settings))
        and status["final_checkpoint"]["steps"] < behavior.max_steps
    }


@contextmanager
def lock_run_directory(options: CheckpointSettings) -> Iterator[RunDirectory]:
    """Lock and yield the run directory. With --force, rename an existing run to `.old-<n>`."""
    run = RunDirectory.from_run_id(options)
    run.path.parent.mkdir(parents=True, exist_ok=True)
    # The lock is outside the directory, since Windows cannot rename one with an open file.
    lock = filelock.FileLock(run.path.with_name(f".{run.path.name}.lock"))
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another trainer is writing {run.path}. Use another --run-id.") from None
    with acquired_lock:
        if run.is_used() and not options.resume:
            suffixes = (f".old-{index}" for index in itertools.count(1))
            paths = (run.path.with_name(run.path.name + suffix) for suffix in suffixes)
            backup_path = run.path.rename(next(path for path in paths if not path.exists()))
            logger.info("Moved the existing run to %s", backup_path)
        yield run


class StartTransaction:
    """Defers writes until the behaviors are known to be compatible with their checkpoints."""

    def __init__(self) -> None:
        self.is_committed = False
        self._deferred_actions: list[Callable[[], object]] = []

    def defer(self, action: Callable[[], object]) -> None:
        """Call `action` on commit, or immediately if the transaction is committed."""
        self._deferred_actions.append(action)
        if self.is_committed:
            self.commit()

    def commit(self) -> None:
        """Run the deferred actions in order."""
        while self._deferred_actions:
            self._deferred_actions.pop(0)()
        self.is_committed = True

    def is_rejection(self, error: BaseException) -> bool:
        """Return whether `error` rejects the run's input before the commit."""
        return isinstance(error, InputError) and not self.is_committed


@contextmanager
def begin_startup(run: RunDirectory, is_resuming: bool) -> Iterator[StartTransaction]:
    """Yield a `StartTransaction`, and roll back the player logs if a resume is rejected."""
    transaction, initial_stats = StartTransaction(), _stat_tree(run.log_directory)
    run.log_directory.mkdir(parents=True, exist_ok=True)
    try:
        yield transaction
    except InputError as error:
        if is_resuming and transaction.is_rejection(error):
            # A failure here must not hide the original error.
            with suppress(OSError):
                _roll_back_logs(run.log_directory, initial_stats)
        raise


def _stat_tree(directory: Path) -> dict[Path, os.stat_result]:
    paths = [directory, *directory.rglob("*")] if directory.is_dir() else []
    return {path: path.lstat() for path in paths}


def _roll_back_logs(directory: Path, initial_stats: dict[Path, os.stat_result]) -> None:
    """Revert a launch's renamed Player-<i>.log files, new files and appended stderr output."""
    stats = _stat_tree(directory)
    for path in sorted(stats.keys() - initial_stats.keys(), reverse=True):
        original_path = path.with_name(f"{path.name.partition('.')[0]}.log")
        initial_stat = initial_stats.get(original_path)
        if initial_stat and _is_same_version(initial_stat, stats[path]):
            path.replace(original_path)
        elif path.is_dir():
            path.rmdir()
        else:
            path.unlink()
    for path in directory.rglob("*.stderr.log"):
        if not _is_same_version(initial_stats[path], path.lstat()):
            os.truncate(path, initial_stats[path].st_size)
            os.utime(path, ns=(initial_stats[path].st_atime_ns, initial_stats[path].st_mtime_ns))


def _is_same_version(old_stat: os.stat_result, new_stat: os.stat_result) -> bool:
    return (old_stat.st_size, old_stat.st_mtime_ns) == (new_stat.st_size, new_stat.st_mtime_ns)
