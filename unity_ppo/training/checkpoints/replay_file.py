"""Saves SAC's replay buffer on a background thread, and loads it when a run resumes."""

import os
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from unity_ppo import atomic
from unity_ppo.errors import WriteError
from unity_ppo.storage.transition_buffer import TransitionBuffer

REPLAY_FILE_NAME = "replay_buffer.npz"


class ReplayBufferFile:
    """An archive at `path` with the blocks of `buffer`, oldest first. ZIP adds the checksums."""

    def __init__(self, path: Path, buffer: TransitionBuffer) -> None:
        self._path, self._buffer = path, buffer
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []

    def load_rows(self, path: Path) -> list[str]:
        """Fill the buffer from the file at `path`, or leave it empty and return a warning."""
        try:
            with np.load(path, allow_pickle=False) as archive:
                for name in archive.files:
                    self._buffer.add_block(archive[name])
        except Exception as error:  # A corrupt file can raise almost any exception type.
            self._buffer.clear()
            cause = (
                "is missing" if isinstance(error, FileNotFoundError) else f"is invalid ({error})"
            )
            return [f"{path} {cause}, so the replay buffer starts empty."]
        return []

    def submit_save(self) -> None:
        """Start a save, unless one is queued. Raises the WriteError of an earlier save."""
        if len(self._buffer) and sum(not future.done() for future in self._futures) < 2:
            self._futures.append(self._executor.submit(self._write_archive))
        while self._futures and self._futures[0].done():
            self._futures.pop(0).result()

    def wait_for_saves(self) -> None:
        """Wait until all saves have ended. Raises WriteError if the last one failed."""
        futures, self._futures = self._futures, []
        for future in futures[-1:]:
            future.result()

    def _write_archive(self) -> None:
        try:
            with atomic.replace_atomically(self._path) as path, path.open("wb") as file:
                with (
                    zipfile.ZipFile(file, "w") as archive,
                    closing(self._buffer.iter_blocks()) as blocks,
                ):
                    for index, rows in enumerate(blocks):
                        with archive.open(f"{index}.npy", "w") as member:
                            np.lib.format.write_array(member, rows, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError(f"Cannot save {self._path}: {error.strerror}.") from None
