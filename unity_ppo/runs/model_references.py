"""Resolves a model reference, which is an ONNX file, a run, or `RUN@CHECKPOINT`, to model paths."""

import re
from pathlib import Path
from typing import NamedTuple

from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory, escape_file_name, is_model_path
from unity_ppo.runs.models import find_model

ALL_CHECKPOINTS = "all"
_CHECKPOINT_SUFFIX = re.compile(rf"(.+)@(last|best|{ALL_CHECKPOINTS}|\d[\d,_]*)")


class ModelReference(NamedTuple):
    """A file or run `name`. `checkpoint` is `last`, `best`, `all`, a step, or None for a file."""

    name: str
    checkpoint: str | None = None

    @classmethod
    def parse(cls, text: str, default_checkpoint: str | None = None) -> "ModelReference":
        """Split the `@CHECKPOINT` suffix from `text`, unless `text` is an existing path."""
        if not Path(text).exists() and (match := _CHECKPOINT_SUFFIX.fullmatch(text)):
            reference = cls(match[1], match[2])
        else:
            reference = cls(text, default_checkpoint)
        if reference.is_file and reference.checkpoint:
            raise InputError(f"A checkpoint requires a run, but {reference.name} is a file.")
        return reference

    @property
    def is_file(self) -> bool:
        return is_model_path(Path(self.name))

    def find_run(self, results_dir: str | Path) -> RunDirectory:
        """Return the run that `name` identifies. Raise InputError if it has no model."""
        run = RunDirectory.from_path_or_id(self.name, results_dir)
        if not run.get_model_paths():
            raise run.make_not_found_error("model")
        return run

    def find_run_model(self, run: RunDirectory, behavior: str) -> Path:
        """Return the ONNX path of `behavior` in `run`, at `checkpoint`."""
        return find_model(run, behavior, self.checkpoint or "last")

    def __str__(self) -> str:
        return f"{self.name}@{self.checkpoint}" if self.checkpoint else self.name


def find_referenced_models(text: str, results_dir: str, behavior: str | None) -> list[Path]:
    """Return the model of `behavior` that `text` references. For None, return those it can be."""
    reference = ModelReference.parse(text)
    if reference.is_file:
        return [Path(reference.name)]
    run = reference.find_run(results_dir)
    names = list(run.get_model_paths())
    if len(names) == 1 or behavior in names:
        return [reference.find_run_model(run, behavior if behavior in names else names[0])]
    if behavior is None:
        return [run.get_model_path(name) for name in names]
    message = f"{run.path} has no behavior `{behavior}`, only {', '.join(names)}."
    raise InputError(f"{message} To use one of them, list its .onnx file.")


def list_step_models(run: RunDirectory, behavior: str) -> dict[int, Path]:
    """Return the ONNX path of each retained step of `behavior`, in ascending order of steps."""
    paths = run.get_behavior_directory(behavior).glob("*.onnx")
    labels = {path.stem.removeprefix(f"{escape_file_name(behavior)}-"): path for path in paths}
    return dict(sorted((int(label), path) for label, path in labels.items() if label.isdecimal()))
