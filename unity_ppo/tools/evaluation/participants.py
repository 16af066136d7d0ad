"""Loads the models that `eval` names, and groups them into the participants that it compares."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from unity_ppo.errors import InputError
from unity_ppo.export.policy import Policy
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.model_references import ALL_CHECKPOINTS, ModelReference, list_step_models
from unity_ppo.tools.evaluation.evaluator import EvaluatedModel, Side

MAX_PARTICIPANT_COUNT = 64


class Participant(NamedTuple):
    """The models that are evaluated together, with at most one per behavior."""

    name: str
    models: Side


def load_participants(
    references: Sequence[ModelReference], results_dir: Path, separately: bool
) -> list[Participant]:
    """Return one participant per reference and step, or a single one that has all the models.

    Without `separately`, references are combined if they supply different behaviors.
    """
    groups = [_list_model_paths(reference, results_dir) for reference in references]
    if (count := sum(map(len, groups))) > MAX_PARTICIPANT_COUNT:
        message = f"`eval` compares at most {MAX_PARTICIPANT_COUNT} models, got {count}."
        raise InputError(f"{message} Select steps as RUN@STEP.")
    participants = [
        Participant(name, [_read_model(*entry) for entry in entries])
        for group in groups
        for name, entries in group.items()
    ]
    behavior_sets = {frozenset(model.behavior for model in item.models) for item in participants}
    if separately or len(participants) > len(references) or len(behavior_sets) == 1:
        return participants
    return [Participant(" ".join(map(str, references)), combine_models(participants))]


def load_side(names: Sequence[str], results_dir: Path) -> Side:
    """Return the models of all the files and runs in `names`, which form one side of a match."""
    references = list(map(ModelReference.parse, names))
    if any(reference.checkpoint == ALL_CHECKPOINTS for reference in references):
        raise InputError(f"--against requires a single checkpoint, not `{ALL_CHECKPOINTS}`.")
    return combine_models(load_participants(references, results_dir, separately=True))


def combine_models(participants: Sequence[Participant]) -> Side:
    """Return the models of all `participants`."""
    return list(itertools.chain.from_iterable(item.models for item in participants))


class _ModelPath(NamedTuple):
    path: Path
    behavior: str | None = None
    run: RunDirectory | None = None


def _list_model_paths(reference: ModelReference, results_dir: Path) -> dict[str, list[_ModelPath]]:
    """Return the models of each participant of `reference`, by participant name."""
    if reference.is_file:
        return {reference.name: [_ModelPath(Path(reference.name))]}
    run = reference.find_run(results_dir)
    if reference.checkpoint == ALL_CHECKPOINTS:
        return {f"{reference.name}@{step}": paths for step, paths in _align_steps(run).items()}
    paths = {name: reference.find_run_model(run, name) for name in run.get_model_paths()}
    return {str(reference): [_ModelPath(path, name, run) for name, path in paths.items()]}


def _align_steps(run: RunDirectory) -> dict[int, list[_ModelPath]]:
    """Return a model of every behavior for each step of the behavior that retains the most.

    Behaviors count steps separately, so each supplies the nearest fraction of its last step.
    """
    models = {name: list_step_models(run, name) for name in run.get_model_paths()}
    if empty_names := [name for name, paths in models.items() if not paths]:
        raise InputError(f"{run.path} has no retained steps of {', '.join(empty_names)}.")
    reference_steps = max(models.values(), key=len)

    def find_nearest_model(name: str, step: int) -> _ModelPath:
        target_step = step * max(models[name]) / max(1, *reference_steps)
        nearest_step = min(models[name], key=lambda candidate: abs(candidate - target_step))
        return _ModelPath(models[name][nearest_step], name, run)

    return {step: [find_nearest_model(name, step) for name in models] for step in reference_steps}


def _read_model(path: Path, behavior: str | None, run: RunDirectory | None) -> EvaluatedModel:
    """Load `path`. Without `behavior`, infer it and `run` from the metadata and the path."""
    policy = Policy.read(path)
    if behavior is None:
        directory = path.absolute().parent
        parents = map(RunDirectory, (directory, directory.parent))
        run = next((parent for parent in parents if parent.config_path.is_file()), None)
        is_checkpoint = run and path.stem.startswith(f"{directory.name}-") and run.path != directory
        file_name = directory.name if is_checkpoint else path.stem
        behavior = policy.metadata.get("behavior", unquote(file_name))
    return EvaluatedModel(path, behavior, policy, run)
