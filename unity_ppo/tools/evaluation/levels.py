"""Selects participants that are evenly spaced in rating, and exports them as difficulty levels."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from unity_ppo import atomic
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.export.compatibility import check_compatibility, get_engine
from unity_ppo.export.unity_project import UnityProjectPath
from unity_ppo.runs.directory import escape_file_name
from unity_ppo.runs.replaced_files import back_up_file
from unity_ppo.tools.evaluation.evaluator import EvaluatedModel
from unity_ppo.tools.evaluation.participants import Participant, combine_models
from unity_ppo.tools.evaluation.ratings import Ratings

logger = logging.getLogger(__name__)
_LEVEL_NAMES = {2: ["easy", "hard"], 3: ["easy", "medium", "hard"]}


def select_levels(ratings: np.ndarray, level_count: int) -> list[int]:
    """Return `level_count` distinct indices of `ratings`, from the lowest to the highest rating.

    The intermediate ones minimise the squared distance from evenly spaced ratings.
    """
    order = ratings.argsort(kind="stable")
    targets = np.linspace(ratings.min(), ratings.max(), level_count)[1:-1]
    _, columns = linear_sum_assignment((targets[:, None] - ratings[order[1:-1]]) ** 2)
    return order[[0, *sorted(columns + 1), -1]].tolist()


class LevelExporter:
    """Copies `level_count` of `participants` to the Unity project `to`, or else to `levels/`.

    The constructor raises InputError for invalid arguments, so that no match is played in vain.
    """

    def __init__(
        self, participants: Sequence[Participant], level_count: int, to: str | Path | None
    ) -> None:
        if not 2 <= level_count <= len(participants):
            limits = f"between 2 and the number of models, {len(participants)}"
            raise InputError(f"--levels must be {limits}, got {level_count}.")
        numbered_names = [f"level-{index + 1}" for index in range(level_count)]
        self._participants, self._names = (
            participants,
            _LEVEL_NAMES.get(level_count, numbered_names),
        )
        run = participants[0].models[0].run
        self._directory = run.path if run else Path()
        self._project = UnityProjectPath.from_path(to) if to else None
        if self._project:
            self._resolve_paths([_make_file_name("<Behavior>", name) for name in self._names])
            _check_project_engine(combine_models(participants), self._project)

    def export_levels(
        self, ratings: Ratings, behavior_names: Mapping[EvaluatedModel, str]
    ) -> list[dict[str, Any]]:
        """Write the rated files unchanged, and return the report's `levels`, weakest first."""
        indices = select_levels(ratings.values, len(self._names))
        levels: list[dict[str, Any]] = []
        contents: dict[Path, bytes] = {}
        for name, index, previous_index in zip(
            self._names, indices, [None, *indices], strict=False
        ):
            participant, difference = self._participants[index], None
            models = {behavior_names.get(item, item.behavior): item for item in participant.models}
            file_names = [_make_file_name(escape_file_name(key), name) for key in models]
            paths = dict(zip(models, self._resolve_paths(file_names), strict=True))
            contents |= {paths[key]: model.policy.file.content for key, model in models.items()}
            if previous_index is not None:
                difference = ratings.estimate_difference(index, previous_index).to_dict()
                if difference["interval"][0] <= 0:
                    message = "The level %s is not significantly stronger than %s. %s"
                    hint = "Raise --episodes, or lower --levels."
                    logger.warning(message, name, levels[-1]["name"], hint)
            level = {"name": name, "participant": participant.name, "difference": difference}
            levels.append(level | {"paths": {key: str(path) for key, path in paths.items()}})
        for path, content in contents.items():
            back_up_file(self._directory, path, content)
            atomic.write_bytes(path, content)
        return levels

    def _resolve_paths(self, file_names: list[str]) -> list[Path]:
        if self._project:
            return self._project.resolve_output_paths(file_names)
        return [self._directory / "levels" / name for name in file_names]


def _make_file_name(behavior: str, level: str) -> str:
    return f"{behavior}-{level}.onnx"


def _check_project_engine(models: Sequence[EvaluatedModel], project: UnityProjectPath) -> None:
    """Raise InputError if the project's package version is known and cannot run a model."""
    if not (version := project.package_version):
        return
    engine = get_engine(PackageVersion(version))
    for model in models:
        if failures := check_compatibility(model.policy.file, engine).failures:
            message = f"{model.path} is incompatible with the project"
            raise InputError(f"{message}: {'; '.join(failures)}.")
