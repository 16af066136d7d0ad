"""Replays a gradient step as one CUDA graph, since launch overhead dominates small kernels."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from unity_ppo.algorithms.optimizers import Optimizer

logger = logging.getLogger(__name__)
StepFunction = Callable[..., Tensor]
"""A function whose arguments are tensors or None, in nested lists and tuples."""
_Capture = tuple[Callable[[], None], Tensor]
GraphCaptureFunction = Callable[[Callable[[], Tensor], torch.device], _Capture]
"""A function that captures a callable's kernels and returns a replay function and its output."""

_WARM_UP_RUN_COUNT = 3
# GPU reductions are non-deterministic, and Adam scales a near-zero gradient to a full-size step.
_TOLERANCE = 0.05
# Each graph keeps the memory of one step, and LSTM shapes change as episode lengths do.
_MAX_GRAPH_COUNT = 6


def capture_cuda_graph(function: Callable[[], Tensor], device: torch.device) -> _Capture:
    """Capture `function` on `device`, and return the replay function and its output tensor."""
    with torch.cuda.device(device):
        # Libraries allocate memory on first use, which is not permitted during a capture.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUN_COUNT):
                function()
        torch.cuda.current_stream().wait_stream(stream)
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            # The outer context restores the stream even if the capture fails.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                result = function()
        except RuntimeError:
            # The generator could remain in capture mode, in which sampling raises an error.
            generator.graphsafe_set_state(generator_state)
            raise
    return graph.replay, result


def make_graph_step(
    step: StepFunction,
    optimizer: Optimizer,
    capture: GraphCaptureFunction | None,
    buffers: Iterable[Tensor] = (),
) -> StepFunction:
    """Return `step` as a graph if possible. It may mutate `optimizer`'s tensors and `buffers`."""
    if not (capture and optimizer.is_capturable):
        return step
    state = optimizer.mutated_tensors + [
        [buffer] for buffer in buffers if buffer.is_floating_point()
    ]
    return CudaGraphStep(step, state, capture)


class CudaGraphStep:
    """Captures a `step` that mutates only `state`, in place. Each list in `state` has one dtype."""

    def __init__(
        self, step: StepFunction, state: list[list[Tensor]], capture: GraphCaptureFunction
    ) -> None:
        self._step, self._state, self._capture_graph = step, state, capture
        self._first_inputs: dict[tuple, tuple] = {}
        self._graphs: OrderedDict[tuple, StepFunction] = OrderedDict()
        self._has_failed = False

    def __call__(self, *inputs: Any) -> Tensor:
        signature = tuple((tensor.shape, tensor.dtype) for tensor in _iter_tensors(inputs))
        if signature in self._graphs:
            self._graphs.move_to_end(signature)
            return self._graphs[signature](*inputs)
        if signature in self._first_inputs:
            self._capture_step(signature, inputs)
        elif not self._has_failed:
            if _is_memory_half_full(self._state[0][0].device):
                self._graphs.clear()
            self._first_inputs[signature] = _clone_tensors(inputs)
        return self._step(*inputs)

    def _capture_step(self, signature: tuple, inputs: tuple) -> None:
        """Capture on one minibatch and validate on another, to detect stale inputs."""
        static_inputs, snapshot = self._first_inputs.pop(signature), self._flatten_state()
        try:
            expected_deltas = self._compute_deltas(self._step, inputs, snapshot)
            # An update that overflows is rolled back, and cannot validate the graph.
            if not all(tensor.isfinite().all() for tensor in expected_deltas):
                return
            device, static_tensors = snapshot[0].device, list(_iter_tensors(static_inputs))
            with _fork_generators(device):
                replay, result = self._capture_graph(lambda: self._step(*static_inputs), device)

            def replay_step(*new_inputs: Any) -> Tensor:
                torch._foreach_copy_(static_tensors, list(_iter_tensors(new_inputs)))
                replay()
                return result.clone()

            actual_deltas = self._compute_deltas(replay_step, inputs, snapshot)
            for actual_delta, expected_delta in zip(actual_deltas, expected_deltas, strict=True):
                if not (actual_delta - expected_delta).norm() <= _TOLERANCE * expected_delta.norm():
                    raise RuntimeError(f"graph and eager results differ by over {_TOLERANCE:.0%}")
            self._graphs[signature] = replay_step
            if len(self._graphs) > _MAX_GRAPH_COUNT:
                self._graphs.popitem(last=False)
        except RuntimeError as error:
            self._has_failed = True
            self._first_inputs.clear()
            self._graphs.clear()
            # Ending a failed capture raises a second error, which is less informative.
            cause = str(error.__context__ or error).partition("\n")[0]
            logger.warning("The CUDA graph is not used, so updates are slower: %s", cause)
        finally:
            self._restore_state(snapshot)

    def _compute_deltas(
        self, step: StepFunction, inputs: tuple, snapshot: list[Tensor]
    ) -> list[Tensor]:
        self._restore_state(snapshot)
        # The eager and the replayed step draw the same random numbers.
        with _fork_generators(snapshot[0].device):
            result = step(*inputs)
        return [result, *map(torch.sub, self._flatten_state(), snapshot)]

    @torch.no_grad()
    def _flatten_state(self) -> list[Tensor]:
        return [torch.cat([tensor.flatten() for tensor in group]) for group in self._state]

    @torch.no_grad()
    def _restore_state(self, snapshot: list[Tensor]) -> None:
        for group, flat_values in zip(self._state, snapshot, strict=True):
            sizes = [tensor.numel() for tensor in group]
            for tensor, saved_values in zip(group, flat_values.split(sizes), strict=True):
                tensor.copy_(saved_values.view(tensor.shape))


def _is_memory_half_full(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return 2 * torch.cuda.memory_reserved(device) > total_bytes


def _fork_generators(device: torch.device) -> AbstractContextManager:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _iter_tensors(items: Iterable) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif item is not None:
            yield from _iter_tensors(item)


def _clone_tensors(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(map(_clone_tensors, item))
    return None if item is None else item.clone()
