"""Validates an episode that a client has posted, and converts it to arrays."""

import hashlib
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from unity_ppo.collectors.nan_guard import MAX_MAGNITUDE
from unity_ppo.config.serve import ServeSettings
from unity_ppo.envs.base import SAMPLE_LIMIT

_Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
# Without fail_fast, each invalid value in a large episode would produce a separate error.
_Row = Annotated[list[_Number], Field(fail_fast=True)]
_Rows = Annotated[list[_Row], Field(fail_fast=True)]
# `_MAX_ACTION` exceeds any sampled action, and keeps (action / standard deviation) ** 2 finite.
_MAX_ACTION = 1e6


class RequestError(Exception):
    """A rejected request, with its HTTP `status` and the `field` that caused the error."""

    def __init__(self, status: int, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.status, self.field = status, field


class _EpisodeRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    id: str = Field(min_length=1, max_length=128)
    version: str = Field(max_length=128)
    observations: _Rows
    continuous: _Rows | None = None
    discrete: _Rows | None = None
    masks: _Rows | None = None
    rewards: _Row = Field(min_length=1)
    truncated: bool = False
    expert: bool = False


class EpisodeArrays(NamedTuple):
    """A validated episode. Each array has one row per step, plus a terminal row."""

    id: str
    version: str
    truncated: bool
    expert: bool
    observations: np.ndarray
    action_mask: np.ndarray
    raw_continuous_actions: np.ndarray
    discrete_actions: np.ndarray
    reward: np.ndarray

    def compute_digest(self) -> bytes:
        content = b"".join(array.tobytes() for array in self[4:])
        return hashlib.blake2b(content, digest_size=8).digest()


def parse_episode(body: bytes, settings: ServeSettings) -> EpisodeArrays:
    """Parse the JSON `body`. Raise `RequestError` if it does not match `settings`."""
    try:
        request = _EpisodeRequest.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))[:200] or "body"
        raise RequestError(422, field, first_error["msg"]) from None
    step_count, branch_sizes = len(request.rewards), np.array(settings.branches, np.int64)
    has_final_observation = len(request.observations) == step_count + 1
    if request.truncated and not has_final_observation:
        reason = f"a truncated episode requires the final observation: {step_count + 1} rows"
        raise RequestError(422, "observations", reason)
    row_count = step_count + has_final_observation
    observations = _parse_matrix(request, "observations", row_count, settings.observations)
    continuous = _parse_matrix(request, "continuous", step_count, settings.continuous)
    discrete = _parse_matrix(request, "discrete", step_count, len(branch_sizes))
    mask = np.ones((step_count, branch_sizes.sum()), np.float32)
    if request.masks is not None:
        mask = _parse_matrix(request, "masks", *mask.shape)
    _check_elements("masks", (mask == 0) | (mask == 1), "must be 0 or 1")
    reason = f"must have a magnitude of at most {_MAX_ACTION:g}"
    _check_elements("continuous", abs(continuous) <= _MAX_ACTION, reason)
    is_in_range = (discrete >= 0) & (discrete < branch_sizes) & (discrete % 1 == 0)
    reason = f"must be a 0-based index for branch sizes {settings.branches}"
    _check_elements("discrete", is_in_range, reason)
    discrete = discrete.astype(np.int64)
    selected_mask = np.take_along_axis(mask, discrete + branch_sizes.cumsum() - branch_sizes, 1)
    _check_elements("discrete", selected_mask == 1, "is disabled by `masks`")

    columns = [mask, continuous * np.float32(SAMPLE_LIMIT), discrete]
    return EpisodeArrays(
        *(request.id, request.version, request.truncated, request.expert),
        observations if has_final_observation else _repeat_last_row(observations),
        *map(_repeat_last_row, columns),
        np.array([0, *request.rewards], np.float32),
    )  # type: ignore[call-arg]


def _parse_matrix(
    request: _EpisodeRequest, field: str, row_count: int, column_count: int
) -> np.ndarray:
    rows = getattr(request, field) or []
    if not (rows or column_count):
        return np.zeros((row_count, 0), np.float32)
    if len(rows) != row_count:
        raise RequestError(422, field, f"has {len(rows)} rows, expected {row_count}")
    for index, row in enumerate(rows):
        if len(row) != column_count:
            reason = f"has length {len(row)}, expected {column_count}"
            raise RequestError(422, f"{field}.{index}", reason)
    return np.array(rows, np.float32)


def _check_elements(field: str, is_valid: np.ndarray, reason: str) -> None:
    if not is_valid.all():
        raise RequestError(422, ".".join(map(str, [field, *np.argwhere(~is_valid)[0]])), reason)


def _repeat_last_row(rows: np.ndarray) -> np.ndarray:
    """Add a terminal row. Its action is unused, and so is its observation after termination."""
    return np.concatenate([rows, rows[-1:]])
