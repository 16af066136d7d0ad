"""Uploads a portable copy of a run, in the layout of `mlagents-push-to-hf`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import METRICS_FILE
from unity_ppo.runs.models import find_model
from unity_ppo.tools.hub import portable_files
from unity_ppo.tools.hub.client import check_repo_id, open_hub_client
from unity_ppo.tools.hub.model_card import render_model_card
from unity_ppo.tools.hub.portable_files import EVENT_FILE_PREFIX
from unity_ppo.tools.hub.portable_settings import read_portable_settings
from unity_ppo.training.checkpoints.format import load_checkpoint_dict, load_latest_valid_checkpoint

logger = logging.getLogger(__name__)
# An earlier push's files that match these would otherwise appear to belong to the new run.
_REPLACED_PATTERNS = [f"*/{EVENT_FILE_PREFIX}*", f"*/{METRICS_FILE}", "*-best.onnx", "*-best.pt"]


def push_run(run: RunDirectory, repo_id: str, is_private: bool, commit_message: str) -> str:
    """Upload `run` to `repo_id`, which is created if necessary, and return its URL."""
    with open_hub_client(repo_id) as client, TemporaryDirectory() as directory:
        write_repository(run, repo_id, Path(directory))
        url = client.create_repo(repo_id, private=is_private or None, exist_ok=True)
        # `create_repo` does not change the visibility of an existing repository.
        if is_private and not client.model_info(repo_id).private:
            raise InputError(f"--private: {repo_id} exists and is public. Nothing was uploaded.")
        client.upload_folder(
            repo_id=repo_id,
            folder_path=directory,
            commit_message=commit_message,
            delete_patterns=_REPLACED_PATTERNS,
        )
    return str(url)


def write_repository(run: RunDirectory, repo_id: str, output_directory: Path) -> None:
    """Write the files that `push_run` uploads to `output_directory`, which must be empty."""
    check_repo_id(repo_id)
    if not run.list_latest_checkpoints():
        raise run.make_not_found_error("checkpoint")
    if any(output_directory.glob("*")):
        raise InputError(f"{output_directory} is not empty.")
    for run_path, content in _iter_files(run, repo_id):
        relative_path = run_path.relative_to(run.path)
        (path := output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        logger.info("%s (%s bytes)", relative_path.as_posix(), f"{len(content):,}")


def _iter_files(run: RunDirectory, repo_id: str) -> Iterator[tuple[Path, bytes]]:
    """Yield the path under `run.path` and the portable content of each file of the repository."""
    settings, status = read_portable_settings(run.find_configuration()), run.read_status()
    behaviors = list(run.get_model_paths())
    yield run.path / "README.md", render_model_card(repo_id, behaviors, settings, status).encode()
    yield run.config_path, yaml.safe_dump(settings, sort_keys=False).encode()
    yield run.path / "config.json", json.dumps(settings, indent=2).encode()
    yield run.status_path, portable_files.serialize_portable_status(status)
    for behavior in behaviors:
        yield from _iter_behavior_files(run, behavior)


def _iter_behavior_files(run: RunDirectory, behavior: str) -> Iterator[tuple[Path, bytes]]:
    checkpoint_path, model_path = run.resolve_checkpoint(behavior, "last")
    checkpoint = load_latest_valid_checkpoint(checkpoint_path)
    for warning in checkpoint.warnings:
        logger.warning("%s", warning)
    yield checkpoint_path, portable_files.serialize_portable_checkpoint(checkpoint.data)
    yield model_path, portable_files.serialize_portable_model(find_model(run, behavior))
    checkpoint_path, model_path = run.resolve_checkpoint(behavior, "best")
    if run.has_unity_ppo_weights(behavior) and checkpoint_path.is_file():
        best_data = load_checkpoint_dict(checkpoint_path)
        yield checkpoint_path, portable_files.serialize_portable_checkpoint(best_data)
        yield model_path, portable_files.serialize_portable_model(model_path)
    directory = run.get_behavior_directory(behavior)
    if (metrics_path := directory / METRICS_FILE).is_file():
        yield metrics_path, portable_files.serialize_portable_metrics(metrics_path)
    event_paths = directory.glob(f"{EVENT_FILE_PREFIX}*")
    for name, content in portable_files.iter_portable_event_files(event_paths):
        yield directory / name, content
