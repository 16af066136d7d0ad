"""Backs up the files that an export replaces."""

import logging
from hashlib import sha256
from pathlib import Path

from unity_ppo import atomic

logger = logging.getLogger(__name__)


def back_up_file(directory: Path, path: Path, content: bytes) -> None:
    """Copy `path`, which may be the only copy, to `directory`/replaced unless it is `content`."""
    if path.is_file() and (old_content := path.read_bytes()) != content:
        digest = sha256(old_content).hexdigest()[:8]
        backup_path = directory / "replaced" / f"{path.stem}-{digest}{path.suffix}"
        atomic.write_bytes(backup_path, old_content)
        logger.info("The replaced file is backed up as %s.", backup_path)
