"""Selects the checkpoints from which a fork continues."""

from pathlib import Path

from unity_ppo.config.run import CheckpointSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory


def find_fork_source(options: CheckpointSettings) -> RunDirectory | None:
    """Return the run that `fork_from` names, or None if the run is no new fork."""
    if not options.fork_from or options.resume:
        return None
    run = RunDirectory.from_id_or_path(options.fork_from, options.results_dir)
    if not run.list_latest_checkpoints():
        raise InputError(f"fork_from: {run.make_not_found_error('checkpoint')}")
    return run


def find_fork_checkpoints(options: CheckpointSettings) -> dict[str, Path]:
    """Return each behavior's checkpoint for `fork_from` and `fork_step`, or {} without a fork."""
    if not (run := find_fork_source(options)):
        return {}
    try:
        return find_nearest_checkpoints(run, options.fork_step or "last")
    except InputError as error:
        raise InputError(f"fork_step: {error}") from None


def find_nearest_checkpoints(run: RunDirectory, label: str) -> dict[str, Path]:
    """Return every behavior's checkpoint for `label`, which is `last`, `best` or a step.

    Behaviors are saved at different steps. One behavior must have a checkpoint at the step, and
    the others use their nearest step.
    """
    paths, errors = {}, {}
    for name in run.get_model_paths():
        try:
            paths[name] = run.resolve_checkpoint(name, label)[0]
        except InputError as error:
            errors[name] = str(error)
        if label == "best" and not paths[name].is_file():
            raise InputError(f"{paths[name]} does not exist. Choose last or a step.")
    if not paths:
        raise InputError(" ".join(errors.values()))
    for name, message in errors.items():
        if not (steps := run.list_saved_steps(name)):
            raise InputError(message)
        target_step = int(label.replace(",", "").replace("_", ""))
        nearest_step = min(steps, key=lambda step: abs(step - target_step))
        paths[name] = run.get_checkpoint_path(name, nearest_step)
    return paths
