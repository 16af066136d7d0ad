"""Converts a behavior's observations and actions to and from Gymnasium spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from unity_ppo.envs.base import Actions, BehaviorSpec
from unity_ppo.errors import InputError


class SpaceConverter:
    """The spaces of one agent of `behavior`. `dtypes` has the dtype of each sensor."""

    def __init__(self, behavior: str, spec: BehaviorSpec, dtypes: Sequence[np.dtype]) -> None:
        self._behavior, self._spec = behavior, spec
        self._branch_sizes = np.array(spec.branches, np.int64)
        # An agent with Vector Observation Space Size 0 can still have a sensor of that size.
        self._sensor_indices: dict[str, int] = {}
        for index, sensor in enumerate(spec.sensors):
            if sensor.size:
                is_duplicate = sensor.name in self._sensor_indices
                self._sensor_indices[sensor.name + f"_{index}" * is_duplicate] = index
        self._is_box = spec.has_only_vectors or len(self._sensor_indices) == 1
        self.observation_space = self._make_observation_space(dtypes)
        self.action_space = self._make_action_space()

    def format_observations(self, arrays: list[np.ndarray]) -> Any:
        """Return a copy of `arrays`, one per sensor, as a batch of `observation_space`."""
        if self._is_box:
            return np.concatenate([arrays[index] for index in self._sensor_indices.values()], 1)
        return {name: arrays[index].copy() for name, index in self._sensor_indices.items()}

    def parse_actions(self, actions: Any, row_count: int) -> Actions:
        """Validate a batch of `action_space`, and clip its continuous actions to [-1, 1]."""
        spec = self._spec
        if not (spec.continuous and spec.branches):
            actions = {"continuous" if spec.continuous else "discrete": actions}
        elif not (isinstance(actions, Mapping) and set(actions) == {"continuous", "discrete"}):
            raise self._make_error("must be a dictionary with the keys `continuous` and `discrete`")
        continuous, discrete = make_zero_actions(spec, row_count)
        if spec.continuous:
            values = self._convert_to_matrix(actions["continuous"], continuous.shape)
            if np.isnan(values).any():
                raise self._make_error("contain NaN")
            continuous[:] = np.minimum(np.maximum(values, -1.0), 1.0)
        if spec.branches:
            values = self._convert_to_matrix(actions["discrete"], discrete.shape)
            is_valid = (values >= 0) & (values < self._branch_sizes) & (values == values.round())
            if not is_valid.all():
                raise self._make_error(f"contain the invalid index {values[~is_valid][0]}")
            discrete[:] = values
        return Actions(continuous, discrete)

    def format_sample_mask(self, action_mask: np.ndarray) -> Any:
        """Return one agent's `action_mask` as the `mask` argument of `action_space.sample`."""
        masks = np.split(action_mask.astype(np.int8), self._branch_sizes.cumsum()[:-1])
        mask = masks[0] if len(masks) == 1 else tuple(masks)
        return {"continuous": None, "discrete": mask} if self._spec.continuous else mask

    def _make_observation_space(self, dtypes: Sequence[np.dtype]) -> spaces.Space:
        if self._spec.has_only_vectors:
            return _make_box((self._spec.vector_size,), np.dtype(np.float32))
        boxes: dict[str, spaces.Space] = {
            name: _make_box(self._spec.sensors[index].shape, dtypes[index])
            for name, index in self._sensor_indices.items()
        }
        return next(iter(boxes.values())) if self._is_box else spaces.Dict(boxes)

    def _make_action_space(self) -> spaces.Space:
        continuous_size, branches = self._spec.continuous, self._spec.branches
        subspaces: dict[str, spaces.Space] = {}
        if continuous_size:
            subspaces["continuous"] = spaces.Box(-1, 1, (continuous_size,), np.float32)
        if len(branches) == 1:
            subspaces["discrete"] = spaces.Discrete(branches[0])
        elif branches:
            subspaces["discrete"] = spaces.MultiDiscrete(list(branches))
        return spaces.Dict(subspaces) if len(subspaces) == 2 else next(iter(subspaces.values()))

    def _convert_to_matrix(self, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.asarray(values, np.float32)
        except (TypeError, ValueError):
            raise self._make_error("must be numeric arrays of equal shape") from None
        if array.shape != shape and (*array.shape, 1) != shape:
            raise self._make_error(f"must have the shape {shape}, but have {array.shape}")
        return array.reshape(shape)

    def _make_error(self, problem: str) -> InputError:
        space_hint = f"An agent's action space is {self.action_space}."
        return InputError(f"{self._behavior}: the actions {problem}. {space_hint}")


def select_observation(observations: Any, index: int) -> Any:
    """Return row `index` of `observations`, which is an array or a dictionary of arrays."""
    if isinstance(observations, dict):
        return {name: values[index] for name, values in observations.items()}
    return observations[index]


def make_zero_actions(spec: BehaviorSpec, row_count: int) -> Actions:
    """Return `row_count` rows of actions for `spec`, in which every value is 0."""
    continuous = np.zeros((row_count, spec.continuous), np.float32)
    return Actions(continuous, np.zeros((row_count, len(spec.branches)), np.int64))


def replace_masked_actions(
    discrete_actions: np.ndarray, action_mask: np.ndarray, branches: Sequence[int]
) -> bool:
    """Replace each masked action in place by its branch's first enabled one. Return if any was."""
    has_masked_action, start = False, 0
    for branch, size in enumerate(() if action_mask.all() else branches):
        branch_mask, start = action_mask[:, start : start + size], start + size
        is_masked = branch_mask[np.arange(len(branch_mask)), discrete_actions[:, branch]] == 0
        if is_masked.any():
            discrete_actions[is_masked, branch] = branch_mask[is_masked].argmax(1)
            has_masked_action = True
    return has_masked_action


def _make_box(shape: tuple[int, ...], dtype: np.dtype) -> spaces.Box:
    if dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
