"""Runs models in ONNX Runtime, which takes half of PyTorch's time at rollout batch sizes."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnxruntime

from unity_ppo.envs.base import Actions, PolicyOutput, convert_to_float
from unity_ppo.export import contract, rollout_format
from unity_ppo.export.rollout_format import Backend

onnxruntime.disable_telemetry_events()

# With images or entities, the intermediate tensors of more rows would not fit in the CPU's cache.
_CHUNK_ROW_COUNT = 32
_NOISE_BLOCK_VALUE_COUNT = 4096


def check_acting_device(device: str) -> None:
    """Raise InputError if inference cannot run on `device`. Only `cuda` imports PyTorch."""
    if device != "cpu":
        from unity_ppo.export.torch_runtime import check_device

        check_device(device)


def open_session(model: bytes, optimize: bool = True) -> Any:
    """Return a single-threaded InferenceSession for `model`. `optimize` enables graph rewrites."""
    options = onnxruntime.SessionOptions()
    # Additional threads would busy-wait between calls, on cores that the players need.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are also raised as exceptions.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The fallback would only print to standard output.
    keywords = {"providers": ["CPUExecutionProvider"], "enable_fallback": False}
    return onnxruntime.InferenceSession(model, options, **keywords)


class Session(Protocol):
    """A loaded model."""

    input_shapes: dict[str, tuple[int, ...]]
    """The shape of each input by name, without the batch axis."""

    def run_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs for `inputs`, both by name. An image can be uint8."""


class OnnxSession:
    """A session with Unity's input names. `seed` applies if `model` has no seed attributes."""

    def __init__(self, model: bytes, seed: int | None = None, optimize: bool = True) -> None:
        if seed is not None:
            onnxruntime.set_seed(seed)
        self._session = session = open_session(model, optimize)
        self.input_shapes = {node.name: tuple(node.shape[1:]) for node in session.get_inputs()}
        self._output_names = [node.name for node in session.get_outputs()]
        self.memory_size = self.input_shapes.get(contract.MEMORY_INPUT, [0])[-1]
        self._image_names = [name for name, shape in self.input_shapes.items() if len(shape) == 3]
        self._has_only_vectors = all(
            len(shape) == 1 for name, shape in self.input_shapes.items() if name.startswith("obs_")
        )

    def run(
        self,
        observations: Sequence[np.ndarray],
        action_mask: np.ndarray,
        state: np.ndarray | None,
        **extra_inputs: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """Return the outputs by name. Arguments for which the model has no input are ignored."""
        arrays = {f"obs_{index}": values for index, values in enumerate(observations)}
        arrays |= {contract.MASK_INPUT: action_mask, contract.MEMORY_INPUT: state, **extra_inputs}
        return self._run_chunk({name: arrays[name] for name in self.input_shapes})

    def run_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        row_count, size = len(inputs["obs_0"]), _CHUNK_ROW_COUNT
        if self._has_only_vectors or row_count <= size:
            return self._run_chunk(inputs)
        chunks = [
            self._run_chunk({name: values[start : start + size] for name, values in inputs.items()})
            for start in range(0, row_count, size)
        ]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _run_chunk(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in self._image_names:
            inputs[name] = convert_to_float(inputs[name])
        names = self._output_names
        return dict(zip(names, self._session.run(names, inputs), strict=True))


class _NoiseStream:
    """The values of the noise input `name`, which are sampled for many rows at a time."""

    def __init__(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> None:
        self._is_normal, self._rng = name == rollout_format.NORMAL_NOISE_INPUT, rng
        self._block, self._offset = np.empty((0, *shape), np.float32), 0

    def take_rows(self, row_count: int) -> np.ndarray:
        if self._offset + row_count > len(self._block):
            self._block, self._offset = self._sample_block(row_count), 0
        self._offset += row_count
        return self._block[self._offset - row_count : self._offset]

    def _sample_block(self, row_count: int) -> np.ndarray:
        row_shape = self._block.shape[1:]
        batch_count = math.ceil(_NOISE_BLOCK_VALUE_COUNT / (row_count * math.prod(row_shape)))
        shape = (batch_count * row_count, *row_shape)
        if self._is_normal:
            return self._rng.standard_normal(shape, np.float32)
        # This takes a third of Generator.gumbel's time. The offset keeps the result below 70.
        return -np.log(self._rng.standard_exponential(shape) + 1e-30).astype(np.float32)


class RolloutPolicy:
    """Runs a serialized rollout `model`. `device` applies if it was serialized for PyTorch."""

    def __init__(self, model: bytes, device: str = "cpu") -> None:
        backend, seed = rollout_format.read_trailer(model)
        self._session: Session
        if backend == Backend.TORCH:
            from unity_ppo.export.torch_runtime import TorchSession

            self._session = TorchSession(model, device)
        else:
            # Only a custom encoder can contain a sampling node, to which this seed applies.
            self._session = OnnxSession(model, seed % 2**31, backend == Backend.OPTIMIZED_ONNX)
        shapes, rng = self._session.input_shapes, np.random.default_rng(seed)
        self._observation_names = list(filter(contract.OBSERVATION_INPUT.fullmatch, shapes))
        self._has_mask = contract.MASK_INPUT in shapes
        noise_names = [name for name in rollout_format.NOISE_INPUTS if name in shapes]
        self._noise_streams = {name: _NoiseStream(name, shapes[name], rng) for name in noise_names}

    def act(
        self, observations: Sequence[np.ndarray], mask: np.ndarray, state: np.ndarray | None = None
    ) -> tuple[Actions, PolicyOutput]:
        """Return the actions and the policy outputs to store. `state` is updated in place."""
        inputs = dict(zip(self._observation_names, observations, strict=True))
        row_count = len(mask)
        if self._has_mask:
            inputs[contract.MASK_INPUT] = mask
        if state is not None:
            inputs[contract.MEMORY_INPUT] = state
        for name, stream in self._noise_streams.items():
            inputs[name] = stream.take_rows(row_count)
        outputs = self._session.run_inputs(inputs)
        if state is not None:
            state[:] = outputs[contract.MEMORY_OUTPUT]
        empty_actions = np.empty((row_count, 0), np.int64)
        discrete_actions = outputs.get(contract.DISCRETE_OUTPUT, empty_actions)
        actions = Actions(outputs.get(contract.CONTINUOUS_OUTPUT, empty_actions), discrete_actions)
        raw_actions = outputs.get(rollout_format.SAMPLE_OUTPUT, empty_actions)
        log_probs = outputs[rollout_format.LOG_PROBS_OUTPUT]
        return actions, PolicyOutput(raw_actions, discrete_actions, log_probs)


def reseed_model(model: bytes, rng: np.random.Generator) -> bytes:
    """Return the rollout `model` with a seed from `rng`, so that sessions sample independently."""
    backend, _ = rollout_format.read_trailer(model)
    return model + rollout_format.make_trailer(backend, int(rng.integers(1 << 63)))
