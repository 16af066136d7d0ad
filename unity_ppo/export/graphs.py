"""Builds an actor's ONNX models: for Unity, for rollout collection and for the HTTP collector."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

from unity_ppo import __version__
from unity_ppo.config.behavior import EpsilonGreedySettings
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.serve import ServeSettings
from unity_ppo.export import contract
from unity_ppo.export.json_policy import to_json_policy
from unity_ppo.export.rollout_format import (
    BRANCH_NOISE_INPUT,
    COMPONENT_NOISE_INPUT,
    LOG_PROBS_OUTPUT,
    NORMAL_NOISE_INPUT,
    SAMPLE_OUTPUT,
    Backend,
    make_trailer,
)
from unity_ppo.export.rollout_tracer import RolloutTrace, make_value_info
from unity_ppo.export.torch_runtime import TorchModuleSerializer
from unity_ppo.export.tracer import TracedModule
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.distributions import (
    ActionDistribution,
    ContinuousDistribution,
    GaussianMixture,
)

_TRACE_BATCH_SIZE = 3
# This is below MASKED_LOGIT, so padding is not sampled even if a whole branch is masked.
_PADDING_LOGIT = -1e30


class PolicyGraph(nn.Module):
    """An actor with Unity's inputs and outputs."""

    exploration: Tensor

    def __init__(self, actor: Actor, deterministic: bool, for_barracuda: bool = False) -> None:
        super().__init__()
        self.register_buffer("exploration", actor.log_std.new_zeros(1))
        self.actor, self._deterministic, self.for_barracuda = actor, deterministic, for_barracuda
        self.input_shapes = contract.get_input_shapes(actor.spec, actor.recurrent_core.size)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        distribution, state = self.run_actor(inputs)
        continuous, discrete = distribution.mode() if self._deterministic else distribution.sample()
        outputs = self._make_outputs(continuous, discrete)
        if state is not None:
            outputs[contract.MEMORY_OUTPUT] = state
        return outputs | self._make_outputs(*distribution.mode(), contract.DETERMINISTIC_PREFIX)

    def run_actor(self, inputs: Mapping[str, Tensor]) -> tuple[ActionDistribution, Tensor | None]:
        """Return the action distribution and the next recurrent state for Unity's `inputs`."""
        spec, tensors = self.actor.spec, {name: inputs[name] for name in self.input_shapes}
        action_mask = tensors.pop(contract.MASK_INPUT, None)
        state = tensors.pop(contract.MEMORY_INPUT, None)
        observations = [
            # Barracuda writes a BufferSensor's rows into a tensor whose axes are stored swapped.
            values.permute(0, 2, 1).reshape(-1, *sensor.shape)
            if self.for_barracuda and sensor.is_entities
            else values
            for sensor, values in zip(spec.sensors, tensors.values(), strict=True)
        ]
        vectors, non_vectors = spec.partition_vectors(observations)
        # Without vector observations, the actor ignores the tensor at index 0.
        vector_input = torch.cat(vectors, 1) if vectors else non_vectors[0]
        return self.actor.forward([vector_input, *non_vectors], action_mask, state)

    def make_example_inputs(self) -> dict[str, Tensor]:
        """Return the input tensors for tracing, by name."""
        shapes, make_ones = self.input_shapes.items(), self.exploration.new_ones
        return {name: make_ones(_TRACE_BATCH_SIZE, *shape) for name, shape in shapes}

    def _make_outputs(self, continuous: Any, discrete: Any, prefix: str = "") -> dict[str, Tensor]:
        outputs = {}
        if continuous is not None:
            outputs[prefix + contract.CONTINUOUS_OUTPUT] = self.actor.scale_actions(continuous)
        if discrete is not None:
            outputs[prefix + contract.DISCRETE_OUTPUT] = discrete
        return outputs


def serialize_unity_model(graph: PolicyGraph, metadata: Mapping[str, str]) -> bytes:
    """Return the ONNX model of `graph`, with the constants that Unity reads and `metadata`."""
    constants = contract.make_constants(graph.actor.spec, graph.actor.recurrent_core.size)
    model = _build_model(graph, TracedModule(graph, graph.make_example_inputs()), None, constants)
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


class RolloutGraph(PolicyGraph):
    """Adds `log_probs` and `sample` to the outputs. It samples with noise that is an input."""

    branch_columns: Tensor
    """The index of each branch's logits among all logits, padded to the largest branch."""
    padding_bias: Tensor

    def __init__(self, actor: Actor, deterministic: bool, epsilon_greedy: bool) -> None:
        super().__init__(actor, deterministic)
        self._epsilon_greedy = epsilon_greedy
        sizes, indices = actor.action_indices.new_tensor(actor.spec.branches), actor.action_indices
        is_action = indices < sizes[:, None]
        self.register_buffer("branch_columns", is_action.flatten().cumsum(0) - 1)
        self.register_buffer("padding_bias", torch.where(is_action, 0, _PADDING_LOGIT))
        # A single branch has no branch axis, which saves three Reshape nodes.
        self._branch_shape = tuple(is_action.squeeze(0).shape)
        self._has_padding = not is_action.all()

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        distribution, state = self.run_actor(inputs)
        if self._epsilon_greedy:
            distribution = distribution.apply_epsilon_greedy(self.exploration)
        outputs = {} if state is None else {contract.MEMORY_OUTPUT: state}
        continuous, discrete, log_probs = None, None, []
        if gaussian := distribution.continuous:
            outputs[SAMPLE_OUTPUT] = continuous = self._sample_continuous(gaussian, inputs)
            log_probs.append(gaussian.log_probs(continuous))
        if distribution.logits:
            discrete, branch_log_probs = self._sample_branches(distribution.logits, inputs)
            log_probs.append(branch_log_probs)
        outputs[LOG_PROBS_OUTPUT] = torch.cat(log_probs, 1)
        return outputs | self._make_outputs(continuous, discrete)

    def make_example_inputs(self) -> dict[str, Tensor]:
        inputs = super().make_example_inputs()
        component_count, action_count = self.actor.log_std.shape
        shapes: dict[str, tuple[int, ...]] = {}
        if self.actor.spec.continuous:
            shapes[NORMAL_NOISE_INPUT] = (action_count,)
        if self.actor.component_head:
            shapes[COMPONENT_NOISE_INPUT] = (component_count,)
        if self.actor.spec.branches:
            shapes[BRANCH_NOISE_INPUT] = self._branch_shape
        for name, shape in () if self._deterministic else shapes.items():
            inputs[name] = self.exploration.new_zeros(_TRACE_BATCH_SIZE, *shape)
        return inputs

    def _sample_continuous(
        self, gaussian: ContinuousDistribution, inputs: Mapping[str, Tensor]
    ) -> Tensor:
        if self._deterministic:
            return gaussian.mean
        if isinstance(gaussian, GaussianMixture):
            scores = gaussian.logits + inputs[COMPONENT_NOISE_INPUT]
            gaussian = gaussian.select_component(torch.argmax(scores, 1, True))
        return gaussian.apply_noise(inputs[NORMAL_NOISE_INPUT])

    def _sample_branches(
        self, branch_logits: list[Tensor], inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the actions and log-probabilities of all branches, by the Gumbel-max method."""
        logits = torch.cat(branch_logits, 1)
        if self._has_padding:
            logits = torch.index_select(logits, 1, self.branch_columns)
        logits = logits.reshape(-1, *self._branch_shape)
        if self._has_padding:
            logits = logits + self.padding_bias
        axis, shape = len(self._branch_shape), (-1, len(branch_logits))
        log_probs = torch.log_softmax(logits, axis)
        scores = log_probs if self._deterministic else log_probs + inputs[BRANCH_NOISE_INPUT]
        actions = torch.argmax(scores, axis, True)
        return actions.reshape(shape), torch.gather(log_probs, axis, actions).reshape(shape)


class RolloutModelSerializer:
    """Traces `actor` once, and serializes its rollout model after each update.

    The model is for ONNX Runtime if `acting_device` is `cpu`, and for PyTorch otherwise.
    """

    def __init__(
        self,
        actor: Actor,
        deterministic: bool,
        exploration: EpsilonGreedySettings | None = None,
        acting_device: str = "cpu",
    ) -> None:
        self._exploration_settings = exploration
        self._graph = graph = RolloutGraph(actor, deterministic, exploration is not None)
        trace_class = RolloutTrace if acting_device == "cpu" else TorchModuleSerializer
        self._trace = trace_class(graph, graph.make_example_inputs())
        onnx_backend = Backend.OPTIMIZED_ONNX if actor.spec.has_images else Backend.ONNX
        self._backend = onnx_backend if acting_device == "cpu" else Backend.TORCH

    def serialize(self, seed: int, step: int = 0) -> bytes:
        """Return the model with the current weights, the sampling `seed` and epsilon at `step`."""
        if self._exploration_settings:
            self._graph.exploration.fill_(self._exploration_settings.get_value(step))
        return b"".join([*self._trace.serialize_parts(), make_trailer(self._backend, seed)])


def _build_model(
    graph: PolicyGraph, trace: TracedModule, seed: int | None, constants: dict[str, Any]
) -> ModelProto:
    nodes, weights = trace.convert_graph(seed)
    inputs = [make_value_info(*item) for item in graph.make_example_inputs().items()]
    # Barracuda looks up a constant among the initializers, and Sentis only among the outputs.
    outputs = []
    for name, value in constants.items():
        weights.append(numpy_helper.from_array(value, name))
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape))
    outputs += [make_value_info(*item) for item in trace.example_outputs.items()]
    return helper.make_model(
        helper.make_graph(nodes, "policy", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", contract.OPSET)],
        ir_version=contract.IR_VERSION,
        # Barracuda uses different import code for the producer names `pytorch` and `tf2onnx`.
        producer_name="unity-ppo",
        producer_version=__version__,
    )


class _LogProbGraph(PolicyGraph):
    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        distribution = self.run_actor(inputs)[0].apply_temperature(self.exploration)
        return {"log_probs": distribution.log_probs(inputs["sample"], inputs["choices"])}

    def make_example_inputs(self) -> dict[str, Tensor]:
        spec, make_zeros = self.actor.spec, self.exploration.new_zeros
        raw_actions = make_zeros(_TRACE_BATCH_SIZE, spec.continuous)
        discrete_actions = make_zeros(_TRACE_BATCH_SIZE, len(spec.branches), dtype=torch.int64)
        return super().make_example_inputs() | {"sample": raw_actions, "choices": discrete_actions}


class HttpModelSerializer:
    """Serializes a model that computes the log-probabilities of the actions of HTTP clients."""

    def __init__(self, actor: Actor, settings: NetworkSettings, serve: ServeSettings) -> None:
        self._network_settings, self._serve_settings = settings, serve
        self._graph = _LogProbGraph(actor, False)
        self._trace = TracedModule(self._graph, self._graph.make_example_inputs())

    def serialize(self, seed: int, step: int) -> bytes:
        """Return the model at `step`. Its only metadata is the JSON that the clients fetch."""
        scale = self._serve_settings.exploration_scale.get_value(step)
        self._graph.exploration.fill_(scale)
        response = {
            "step": step,
            "exploration_scale": scale,
            "expert_chance": self._serve_settings.expert_chance.get_value(step),
            "adopt_every": self._serve_settings.adopt_every,
            "policy": to_json_policy(self._graph.actor, self._network_settings),
        }
        model = _build_model(self._graph, self._trace, seed, {})
        helper.set_model_props(model, {"offer": json.dumps(response)})
        return model.SerializeToString()
