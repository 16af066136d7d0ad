"""Downloads either trainer's run, and keeps only validated data that selects no code."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from unity_ppo import atomic
from unity_ppo.errors import InputError
from unity_ppo.export.model_file import MAX_BYTES
from unity_ppo.runs.directory import LATEST_CHECKPOINT_NAME, RunDirectory
from unity_ppo.runs.metrics import METRICS_FILE
from unity_ppo.tools.hub import portable_files
from unity_ppo.tools.hub.client import open_hub_client
from unity_ppo.tools.hub.portable_files import EVENT_FILE_PREFIX
from unity_ppo.tools.hub.portable_settings import read_portable_settings, remove_code_settings
from unity_ppo.training.checkpoints.format import load_checkpoint_dict

logger = logging.getLogger(__name__)
MAX_FILE_COUNT = 1000
# One path component that is valid on every system, and is neither hidden nor `..`.
_NAME = r'(?!\.)[^<>:"/\\|?*\x00-\x1f]*[^<>:"/\\|?*\x00-\x1f. ]'
_RUN_FILE_PATTERN = re.compile(
    rf"README\.md|configuration\.yaml|run_logs/training_status\.json|{_NAME}\.onnx"
    rf"|{_NAME}/({re.escape(LATEST_CHECKPOINT_NAME)}|{_NAME}-best\.pt|{re.escape(METRICS_FILE)}"
    rf"|{re.escape(EVENT_FILE_PREFIX)}{_NAME})"
)


def pull_run(repo_id: str, run: RunDirectory, revision: str | None) -> None:
    """Download `repo_id` at `revision` to `run`, which appears only once it is complete."""
    _check_destination(run)
    run.path.parent.mkdir(parents=True, exist_ok=True)
    # A rename is atomic only within one file system.
    with TemporaryDirectory(prefix=".pull-", dir=run.path.parent) as directory:
        source, target = (RunDirectory(Path(directory, name)) for name in ("download", "run"))
        _download_files(repo_id, revision, source.path)
        for path, content in _iter_validated_files(source, repo_id):
            atomic.write_bytes(target.path / path.relative_to(source.path), content)
        if not (any(target.path.glob("*.onnx")) or target.list_latest_checkpoints()):
            raise InputError(f"{repo_id} has no valid ONNX model or checkpoint.")
        _check_destination(run)
        target.path.rename(run.path)


def _check_destination(run: RunDirectory) -> None:
    if os.path.lexists(run.path):
        raise InputError(f"{run.path} already exists. Pass another --run-id.")


def _download_files(repo_id: str, revision: str | None, directory: Path) -> None:
    with open_hub_client(repo_id) as client:
        info = client.model_info(repo_id, revision=revision, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        names = list(filter(_RUN_FILE_PATTERN.fullmatch, sizes))
        if not any(name.endswith((".onnx", ".pt")) for name in names):
            raise InputError(f"{repo_id} has no <Behavior>.onnx or <Behavior>/checkpoint.pt.")
        if len(names) > MAX_FILE_COUNT:
            raise InputError(f"{repo_id} has {len(names):,} run files, over {MAX_FILE_COUNT:,}.")
        if large_names := [name for name in names if sizes[name] > MAX_BYTES]:
            raise InputError(f"{repo_id}: {large_names[0]} is larger than the limit of 2 GiB.")
        logger.info("Downloading %d of the %d files of %s.", len(names), len(sizes), repo_id)
        for name in names:
            # The commit hash keeps the files consistent if the branch changes meanwhile.
            client.hf_hub_download(repo_id, name, revision=info.sha, local_dir=directory)


def _iter_validated_files(source: RunDirectory, repo_id: str) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and the rewritten content of each valid file, and warn about the others."""
    for path in sorted([*source.path.glob("[!.]*"), *source.path.glob("[!.]*/*")]):
        if path.is_dir():
            event_paths = path.glob(f"{EVENT_FILE_PREFIX}*")
            for name, content in portable_files.iter_portable_event_files(event_paths):
                yield path / name, content
        elif not path.name.startswith(EVENT_FILE_PREFIX):
            try:
                yield path, _rewrite_file(source, path)
            except InputError as error:
                logger.warning("Skipped a file: %s", str(error).replace(str(source.path), repo_id))


def _rewrite_file(source: RunDirectory, path: Path) -> bytes:
    if path.suffix == ".onnx":
        return portable_files.serialize_portable_model(path)
    if path.suffix == ".pt":
        return portable_files.serialize_portable_checkpoint(load_checkpoint_dict(path))
    if path.name == METRICS_FILE:
        return portable_files.serialize_portable_metrics(path)
    if path == source.status_path:
        return portable_files.serialize_portable_status(source.read_status())
    if path == source.config_path:
        settings = read_portable_settings(path)
        if lines := "".join(f"\n  {line}" for line in remove_code_settings(settings)):
            message = "Removed these settings, which import code. Set them again to train:%s"
            logger.warning(message, lines)
        return yaml.safe_dump(settings, sort_keys=False).encode()
    return path.read_bytes()  # This is README.md, which can state the licence.
