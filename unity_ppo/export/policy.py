"""Runs inference with an exported model, following Unity's conventions."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unity_ppo.envs.base import Actions, BehaviorSpec
from unity_ppo.errors import InputError
from unity_ppo.export import contract
from unity_ppo.export.compatibility import find_contract_errors
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.runtime import OnnxSession
from unity_ppo.export.state_cache import RecurrentStateCache


class Policy:
    """A model from unity-ppo or mlagents-learn, with each agent's recurrent state, if any."""

    def __init__(self, file: OnnxModel) -> None:
        self.file, self.metadata = file, file.metadata
        self.shapes = [sensor.shape for sensor in file.spec.sensors]
        """Each sensor's observation shape for one agent. Images are (channels, height, width)."""
        self.reset()

    @classmethod
    def read(cls, path: Path) -> "Policy":
        """Load the ONNX model at `path`. Raise InputError if it violates Unity's contract."""
        model = OnnxModel.read(path)
        if "obs_0" not in model.inputs:
            raise InputError(f"{path} has no input `obs_0`, which ML-Agents 2.0 and later export.")
        if errors := list(find_contract_errors(model)):
            raise InputError(f"{path} is not a runnable model: {'; '.join(errors)}.")
        if model.spec.branches and model.get_integers(contract.VERSION) == (2,):
            raise InputError(f"{path} outputs logits, as in ML-Agents 1.x, instead of actions.")
        return cls(model)

    def is_compatible(self, spec: BehaviorSpec) -> bool:
        """Return whether the model has the observation shapes and action sizes of `spec`."""
        model_spec = self.file.spec
        expected_sizes = [sensor.shape for sensor in spec.sensors], spec.continuous, spec.branches
        return (self.shapes, model_spec.continuous, model_spec.branches) == expected_sizes

    def act(
        self,
        observations: Any,
        mask: Any = None,
        agents: Sequence[Hashable] | None = None,
        deterministic: bool = False,
    ) -> Actions:
        """Return actions for `observations`: one array per sensor, with one row per agent.

        A single sensor's array requires no list, and uint8 images are divided by 255. `mask`
        concatenates the branches, and 1 allows an action. `agents` contains the key of each row's
        recurrent state, and defaults to the row indices.
        """
        is_single = len(self.shapes) == 1 and np.ndim(observations) == len(self.shapes[0]) + 1
        arrays = [np.asarray(values) for values in ([observations] if is_single else observations)]
        row_count = len(arrays[0]) if arrays and arrays[0].ndim else 0
        if [array.shape for array in arrays] != [(row_count, *shape) for shape in self.shapes]:
            raise InputError(
                f"The model expects the shapes {self.shapes} after the batch axis, but "
                f"`observations` has the shapes {[array.shape for array in arrays]}."
            )
        for index, array in enumerate(arrays):
            if array.ndim != 4 or array.dtype != np.uint8:
                arrays[index] = array.astype(np.float32)
        mask_shape = (row_count, *self._session.input_shapes.get(contract.MASK_INPUT, (0,)))
        action_mask = np.broadcast_to(1 if mask is None else mask, mask_shape).astype(np.float32)
        agent_ids = range(row_count) if agents is None else list(agents)
        if len(agent_ids) != row_count:
            raise InputError(f"`agents` has {len(agent_ids)} keys for {row_count} rows.")
        return self.act_on_batch(arrays, action_mask, agent_ids, [False] * row_count, deterministic)

    def act_on_batch(
        self,
        observations: Sequence[np.ndarray],
        action_mask: np.ndarray,
        agents: Sequence[Hashable],
        ended: Sequence[bool],
        deterministic: bool,
    ) -> Actions:
        """Return actions for a batch. An agent's recurrent state is reset after an `ended` row."""
        state = self._state_cache.get_states(agents, ended) if self._session.memory_size else None
        outputs = self._session.run(observations, action_mask, state)
        if state is not None:
            self._state_cache.set_states(outputs[contract.MEMORY_OUTPUT])
        if deterministic and not self.file.has_deterministic_outputs:
            raise InputError("`deterministic` is set, but the model has no deterministic outputs.")
        prefix, empty_shape = contract.DETERMINISTIC_PREFIX * deterministic, (len(agents), 0)
        return Actions(
            outputs.get(prefix + contract.CONTINUOUS_OUTPUT, np.empty(empty_shape, np.float32)),
            outputs.get(prefix + contract.DISCRETE_OUTPUT, np.empty(empty_shape, np.int64)),
        )

    def reset(self, agents: Iterable[Hashable] | None = None) -> None:
        """Reset the recurrent state of `agents` (default: all) when their episodes have ended."""
        if agents is None:
            self._state_cache = RecurrentStateCache(self.file.memory_size)
        for agent in () if agents is None else agents:
            self._state_cache.delete_state(agent)

    def reseed(self, seed: int) -> None:
        """Create a new inference session that samples actions with `seed`."""
        self._session = OnnxSession(self.file.content, seed=seed)

    @cached_property
    def _session(self) -> OnnxSession:
        return OnnxSession(self.file.content)


def to_barracuda_layout(observations: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Reorder each (batch, entities, features) array like Barracuda, which swaps the last axes."""
    return [
        array.reshape(len(array), *array.shape[:0:-1]).transpose(0, 2, 1)
        if array.ndim == 3
        else array
        for array in observations
    ]
