"""Atomic file writes: a file either has its complete new content or is unchanged."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PARTIAL_SUFFIX = ".partial"
_STALE_AFTER_SECONDS = 3600


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception."""
    # Unity imports no file whose name starts with a dot. The token separates concurrent writers.
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial_path
        _replace_with_retries(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, and flush it to disk."""
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def delete_stale_partial_files(directory: Path) -> None:
    """Delete killed writers' temporary files. Recent ones may belong to a running `export`."""
    for path in directory.rglob(f"*{_PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _STALE_AFTER_SECONDS:
                path.unlink()


def _replace_with_retries(source: Path, target: Path) -> None:
    # On Windows, this fails while a virus scanner or Unity's importer has either file open.
    for delay_seconds in (0.05, 0.2, 1, 4):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_seconds)
    source.replace(target)


def write_json(path: Path, data: Any) -> None:
    """Write `data` to `path` atomically, as indented JSON."""
    write_bytes(path, json.dumps(data, indent=4).encode())
