"""Conversion between Gymnasium spaces and sensors, continuous actions and discrete branches."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from unity_ppo.envs.base import SAMPLE_LIMIT, Actions, BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError

_LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class SpaceAdapter:
    """Maps each leaf of a Dict or Tuple space to one sensor or a slice of actions, in order."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._leaves = leaves = list(_iter_leaves(observation_space, ("observation",)))
        self._action_space = action_space
        action_leaves = [leaf for _, leaf in _iter_leaves(action_space, ("action",))]
        bounds = [pair for leaf in action_leaves for pair in _iter_bounds(leaf)]
        sensors = [ObservationSpec(_get_shape(leaf), _format_path(path)) for path, leaf in leaves]
        self.spec = BehaviorSpec(
            sensors=tuple(sensors),
            continuous=len(bounds),
            branches=tuple(size for leaf in action_leaves for size in _get_branch_sizes(leaf)),
            bounds=() if set(bounds) <= {(-1, 1)} else tuple(bounds),
        )

    def convert_observations(self, batch: Any, env_count: int) -> list[np.ndarray]:
        """Return one array per sensor from a vector environment's `batch` of observations."""
        return [_to_array(leaf, _get_leaf(batch, path), env_count) for path, leaf in self._leaves]

    def stack_observations(self, observations: Sequence[Any]) -> list[np.ndarray]:
        """Return one array per sensor from a sequence of unbatched `observations`."""
        return [
            _to_array(leaf, [_get_leaf(row, path) for row in observations], len(observations))
            for path, leaf in self._leaves
        ]

    def convert_actions(self, actions: Actions) -> Any:
        """Return `actions` as a batched value of the action space."""
        return _build_action(self._action_space, [actions.continuous, actions.discrete])


def _get_leaf(observation: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, path[1:], observation)


def _get_shape(leaf: Any) -> tuple[int, ...]:
    if _is_image(leaf):
        return _to_channels_first(np.zeros((1, *leaf.shape), np.uint8)).shape[1:]
    return (spaces.flatdim(leaf),)


def _to_array(leaf: Any, raw_values: Any, row_count: int) -> np.ndarray:
    if _is_image(leaf):
        return np.array(_to_channels_first(np.asarray(raw_values)), np.uint8, order="C")
    values = np.asarray(raw_values).reshape(row_count, -1)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        pairs = zip((values - np.ravel(leaf.start)).T, _get_branch_sizes(leaf), strict=True)
        values = np.hstack([column[:, None] == np.arange(size) for column, size in pairs])
    return values.astype(np.float32)


def _to_channels_first(images: np.ndarray) -> np.ndarray:
    """Move the channels, the smaller of axes -3 and -1, to axis 1, and merge stacked frames."""
    if images.ndim > 3 and images.shape[-1] <= images.shape[-3]:
        images = np.moveaxis(images, -1, -3)
    return images.reshape(len(images), -1, *images.shape[-2:])


def _build_action(space: Any, columns: list[np.ndarray]) -> Any:
    """Build a batched value of `space`, consuming the leading `columns` (continuous, discrete)."""
    if isinstance(space, spaces.Dict):
        return {key: _build_action(subspace, columns) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_action(subspace, columns) for subspace in space)
    index, size = int(not isinstance(space, spaces.Box)), int(np.prod(space.shape))
    values, columns[index] = columns[index][:, :size], columns[index][:, size:]
    values = values.reshape(-1, *space.shape)
    if not isinstance(space, spaces.Box):
        return (values + getattr(space, "start", 0)).astype(space.dtype)
    if not np.issubdtype(space.dtype, np.floating):
        values = values.round()
    # Scaling can overshoot a bound by a rounding error.
    return values.astype(space.dtype).clip(space.low, space.high)


def _iter_leaves(space: spaces.Space, path: tuple) -> Iterator[tuple[tuple, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iter_leaves(subspace, (*path, key))
    elif isinstance(space, _LEAF_TYPES):
        yield path, space
    else:
        raise InputError(
            f"`{_format_path(path)}` is a {type(space).__name__} space. The supported spaces are "
            "Box, Discrete, MultiDiscrete, MultiBinary, and Dict or Tuple of them."
        )


def _format_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _get_branch_sizes(leaf: spaces.Space) -> list[int]:
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, spaces.MultiDiscrete):
        return leaf.nvec.ravel().tolist()
    return [2] * spaces.flatdim(leaf) if isinstance(leaf, spaces.MultiBinary) else []


def _iter_bounds(leaf: spaces.Space) -> Iterator[tuple[float, float]]:
    if not isinstance(leaf, spaces.Box):
        return
    for low, high in zip(leaf.low.ravel().tolist(), leaf.high.ravel().tolist(), strict=True):
        # Replace infinite bounds, which some environments represent by the largest float.
        if low < -1e30:
            low = min(high - 2 * SAMPLE_LIMIT, -SAMPLE_LIMIT) if high < 1e30 else -SAMPLE_LIMIT
        yield low, high if high < 1e30 else max(low + 2 * SAMPLE_LIMIT, SAMPLE_LIMIT)


def _is_image(leaf: Any) -> bool:
    is_multidimensional_box = isinstance(leaf, spaces.Box) and len(leaf.shape) >= 2
    return is_multidimensional_box and leaf.dtype == np.uint8 and leaf.high.flat[0] == 255
