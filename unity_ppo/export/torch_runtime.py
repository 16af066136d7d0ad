"""Serializes the rollout module for PyTorch, and runs it on a GPU as CUDA graphs."""

import copy
import operator
import pickle
import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, fx, nn

from unity_ppo.errors import InputError


def check_device(device: str) -> None:
    """Raise InputError if `device` is `cuda` and PyTorch cannot use it."""
    if device == "cuda" and not torch.cuda.is_available():
        cause = "detects no GPU" if torch.version.cuda else "was built without CUDA"
        message = f"Cannot run inference on `{device}`: PyTorch {torch.__version__} {cause}."
        raise InputError(f"{message} Use --acting-device cpu.")


class _BufferTracer(fx.Tracer):
    # Unpickling traces again with this class. A buffer must not become a constant then.
    proxy_buffer_attributes = True


class TorchModuleSerializer:
    """Serializes the trace of `module`, which runs without the code of a custom encoder."""

    def __init__(self, module: nn.Module, inputs: dict[str, Tensor]) -> None:
        with torch.no_grad():
            graph = _BufferTracer().trace(module)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        self._module, trace = module, copy.deepcopy(fx.GraphModule(module, graph)).to("meta")
        parameters = trace.named_parameters(remove_duplicate=False)
        buffers = trace.named_buffers(remove_duplicate=False)
        self._weight_names = [name for name, _ in (*parameters, *buffers)]
        shapes = {name: tuple(tensor.shape[1:]) for name, tensor in inputs.items()}
        self._structure = pickle.dumps((trace, shapes, self._weight_names))

    def serialize_parts(self) -> list[bytes]:
        """Return the buffers whose concatenation is the trace with the current weights."""
        tensors = (operator.attrgetter(name)(self._module) for name in self._weight_names)
        weights = [tensor.numpy(force=True) for tensor in tensors]
        return [pickle.dumps((self._structure, weights), protocol=5)]


class _PaddedCall:
    """Runs `module` on static host buffers with `row_count` rows, and the dtypes of `inputs`."""

    def __init__(
        self, module: nn.Module, device: str, inputs: dict[str, np.ndarray], row_count: int
    ) -> None:
        self._module, self._device, self._is_cuda = module, device, device == "cuda"
        self._inputs = {
            name: self._allocate_buffer(torch.tensor(values[:1]), row_count)
            for name, values in inputs.items()
        }
        self._outputs = {
            name: self._allocate_buffer(tensor, row_count)
            for name, tensor in self._compute_outputs().items()
        }
        self._input_arrays = {name: tensor.numpy() for name, tensor in self._inputs.items()}
        self._output_arrays = {name: tensor.numpy() for name, tensor in self._outputs.items()}
        self._run = self._capture_graph() if self._is_cuda else self._fill_outputs

    def run_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        row_count = len(inputs["obs_0"])
        for name, array in self._input_arrays.items():
            array[:row_count] = inputs[name]
        self._run()
        return {name: array[:row_count].copy() for name, array in self._output_arrays.items()}

    def _allocate_buffer(self, example: Tensor, row_count: int) -> Tensor:
        shape = (row_count, *example.shape[1:])
        return torch.zeros(shape, dtype=example.dtype, device="cpu", pin_memory=self._is_cuda)

    @torch.no_grad()
    def _compute_outputs(self) -> dict[str, Tensor]:
        inputs = {}
        for name, buffer in self._inputs.items():
            tensor = buffer.to(self._device, non_blocking=True)
            inputs[name] = tensor / 255 if tensor.dtype == torch.uint8 else tensor
        # By default, cuDNN rounds the float32 of convolutions and LSTMs to 10 bits.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return self._module(inputs)

    def _fill_outputs(self) -> None:
        for name, tensor in self._compute_outputs().items():
            self._outputs[name].copy_(tensor, non_blocking=True)

    def _capture_graph(self) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # A script that calls `train` can use CUDA in other threads.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._fill_outputs()

        def replay_graph() -> None:
            graph.replay()
            stream.synchronize()

        return replay_graph


class _Executor:
    """A module on `device`, with a `_PaddedCall` for each power of 2 that a batch has required."""

    def __init__(self, structure: bytes, device: str) -> None:
        trace, self.input_shapes, names = pickle.loads(structure)
        self._module, self._device = trace.to_empty(device=device), device
        self._tensors = [operator.attrgetter(name)(self._module) for name in names]
        self._loaded_weights: list[Tensor] | None = None
        self._calls: dict[tuple, _PaddedCall] = {}

    def run_inputs(
        self, weights: list[Tensor], inputs: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        if weights is not self._loaded_weights:
            for tensor, values in zip(self._tensors, weights, strict=True):
                tensor.detach().copy_(values)
            self._loaded_weights = weights
        row_count = 1 << (len(inputs["obs_0"]) - 1).bit_length()
        key = (row_count, *(values.dtype for values in inputs.values()))
        if key not in self._calls:
            self._calls[key] = _PaddedCall(self._module, self._device, inputs, row_count)
        return self._calls[key].run_inputs(inputs)


# Policies with one structure share an executor, so that an update captures no CUDA graph.
_executors = WeakValueDictionary[tuple[bytes, str, int], _Executor]()


class TorchSession:
    """A `Session` for a `model` from `TorchModuleSerializer`, which must be trusted."""

    def __init__(self, model: bytes, device: str) -> None:
        check_device(device)
        structure, weights = pickle.loads(model)
        key = structure, device, threading.get_ident()
        self._executor = _executors[key] = _executors.get(key) or _Executor(structure, device)
        self._weights = [torch.tensor(array, device=device) for array in weights]
        self.input_shapes: dict[str, tuple[int, ...]] = self._executor.input_shapes

    def run_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._executor.run_inputs(self._weights, inputs)
