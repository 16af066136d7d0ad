"""Exports a run's checkpoints as models, to the run directory or to a Unity project."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from unity_ppo import atomic
from unity_ppo.config.yaml_reader import get_nested_value
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.export.compatibility import check_compatibility, get_engine
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.unity_project import UnityProjectPath
from unity_ppo.runs.directory import RunDirectory, escape_file_name
from unity_ppo.runs.forks import find_nearest_checkpoints
from unity_ppo.runs.replaced_files import back_up_file
from unity_ppo.training.checkpoints.format import (
    Checkpoint,
    CorruptCheckpointError,
    LoadedCheckpoint,
    is_from_mlagents,
    load_latest_valid_checkpoint,
)
from unity_ppo.training.checkpoints.mlagents_export import export_mlagents_run

logger = logging.getLogger(__name__)
_SERIALIZERS = {"onnx": Checkpoint.export_onnx, "json": Checkpoint.to_json_policy}
_MLAGENTS_FORMAT = "mlagents"


@dataclass(frozen=True)
class ExportOptions:
    """The options of `export_run`. `to` is a destination path, and defaults to the run."""

    encoder: str | None = None
    package_version: str | None = None
    format: str = "onnx"
    checkpoint: str | None = None
    """`last`, `best` or a step. None exports both the last and the best model."""
    to: str | Path | None = None
    """With the format `mlagents`, the id or path of the new run."""


def export_run(run: RunDirectory, options: ExportOptions) -> dict[str, Path]:
    """Export each behavior and return its model's path. Writes nothing if any export fails."""
    if options.format not in (formats := (*_SERIALIZERS, _MLAGENTS_FORMAT)):
        raise InputError(f"`format` must be {' or '.join(formats)}, not {options.format!r}.")
    if not run.list_latest_checkpoints():
        raise run.make_not_found_error("checkpoint")
    label = options.checkpoint or "last"
    if options.format == _MLAGENTS_FORMAT:
        # `mlagents-learn --resume` requires a checkpoint of every behavior.
        files = _load_files(find_nearest_checkpoints(run, label))
        return export_mlagents_run(run, files, options.to)
    destination = UnityProjectPath.from_path(options.to) if options.to else None
    if destination and not options.package_version:
        options = dataclasses.replace(options, package_version=destination.package_version)

    files = _load_checkpoints(run, label)
    model_paths = {name: run.resolve_checkpoint(name, label)[1] for name in files}
    contents = [_make_model(name, files[name], model_paths[name], options) for name in files]
    if destination:
        file_names = [f"{escape_file_name(name)}.{options.format}" for name in files]
        paths = destination.resolve_output_paths(file_names)
        for file, path in zip(files.values(), paths, strict=True):
            if not is_from_mlagents(file.data):
                _check_gymnasium_destination(file.checkpoint, destination, path)
    else:
        paths = [path.with_suffix(f".{options.format}") for path in model_paths.values()]
    for name, path, content in zip(files, paths, contents, strict=True):
        if destination:
            back_up_file(run.path, path, content)
        atomic.write_bytes(path, content)
        if not (destination or options.checkpoint):
            _write_best_model(run, name, options)
    return dict(zip(files, paths, strict=True))


def _load_checkpoints(run: RunDirectory, checkpoint: str) -> dict[str, LoadedCheckpoint]:
    """Load `checkpoint` for each behavior that has it. Behaviors are saved at different steps."""
    paths, errors = {}, []
    for name in run.get_model_paths():
        try:
            paths[name] = run.resolve_checkpoint(name, checkpoint)[0]
        except InputError as error:
            errors.append(str(error))
    if not paths:
        raise InputError(" ".join(errors))
    for message in errors:
        logger.warning("%s", message)
    return _load_files(paths)


def _load_files(paths: dict[str, Path]) -> dict[str, LoadedCheckpoint]:
    files = {name: load_latest_valid_checkpoint(path) for name, path in paths.items()}
    for warning in (warning for file in files.values() for warning in file.warnings):
        logger.warning("%s", warning)
    return files


def _make_model(name: str, file: LoadedCheckpoint, path: Path, options: ExportOptions) -> bytes:
    if options.to and options.format == "onnx" and is_from_mlagents(file.data):
        model = OnnxModel.read(path)
        engine = get_engine(PackageVersion(options.package_version))
        if failures := check_compatibility(model, engine).failures:
            raise InputError(f"{name} is incompatible with the project: {'; '.join(failures)}.")
        return model.content
    return _serialize_model(file.checkpoint, options)


def _check_gymnasium_destination(state: Checkpoint, project: UnityProjectPath, path: Path) -> None:
    """Raise InputError if a Gymnasium model would replace another environment's model."""
    if not (gym_id := state.source.get("gym_id")):
        return
    message = f"{state.behavior} was trained on Gymnasium's {gym_id}, not in Unity"
    if missing_build := state.source.get("fallback_for"):
        message += f", as the fallback for the missing build {missing_build}"
    hint = "Train on the Unity scene with --env or --editor, or name a new file in --to."
    if path.exists() and _read_gym_id(path) != gym_id:
        raise InputError(f"{message}. It cannot replace {path}. {hint}")
    if missing_build and path != project.path:
        raise InputError(f"{message}. {hint}")


def _read_gym_id(path: Path) -> str | None:
    """Return `gym_id` from the metadata of the model at `path`, or None for any other file."""
    try:
        if path.suffix.lower() == ".json":
            return get_nested_value(json.loads(path.read_bytes()), "metadata", "gym_id")
        return OnnxModel.read(path).metadata.get("gym_id")
    except (InputError, ValueError):
        return None


def _write_best_model(run: RunDirectory, behavior: str, options: ExportOptions) -> None:
    checkpoint_path, model_path = run.resolve_checkpoint(behavior, "best")
    path = model_path.with_suffix(f".{options.format}")
    try:
        atomic.write_bytes(path, _serialize_model(Checkpoint.read(checkpoint_path), options))
    except CorruptCheckpointError as error:
        if path.exists():
            logger.warning("%s %s is unchanged.", error, path.name)


def _serialize_model(state: Checkpoint, options: ExportOptions) -> bytes:
    settings, source, version = state.network_settings, state.source, options.package_version
    # Importing runs code, so the name must come from `options`, never from the checkpoint.
    if settings.encoder:
        if not options.encoder:
            message = f"{state.behavior} was trained with the encoder {settings.encoder!r}."
            raise InputError(f"{message} Pass --encoder module:Class to allow importing it.")
        settings = settings.model_copy(update={"encoder": options.encoder})
    source = source | {"package_version": version} if version else source
    state = dataclasses.replace(state, network_settings=settings, source=source)
    return _SERIALIZERS[options.format](state)
