"""Finds the trained model of a run, even after mlagents-learn has overwritten it."""

import logging
from contextlib import suppress
from pathlib import Path

from unity_ppo.errors import InputError
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.runs.directory import RunDirectory

logger = logging.getLogger(__name__)


def find_model(run: RunDirectory, behavior: str, checkpoint: str = "last") -> Path:
    """Return the ONNX path of `behavior` at `checkpoint`, which is `last`, `best` or a step."""
    path = run.resolve_checkpoint(behavior, checkpoint)[1]
    if checkpoint != "last" or not run.has_unity_ppo_weights(behavior) or is_unity_ppo_model(path):
        return path
    fallbacks = (file.with_suffix(".onnx") for file in run.list_fallback_checkpoints(behavior))
    for candidate in filter(is_unity_ppo_model, (*fallbacks, run.get_best_model_path(behavior))):
        logger.warning("%s is not the model that unity-ppo wrote. Using %s.", path, candidate)
        return candidate
    return path


def is_unity_ppo_model(path: Path) -> bool:
    """Return whether `path` is a readable ONNX model that unity-ppo exported."""
    with suppress(InputError):
        return "run_id" in OnnxModel.read(path).metadata
    return False
