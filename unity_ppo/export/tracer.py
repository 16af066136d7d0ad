"""Converts a torch module to an opset 9 graph by tracing it with torch.fx.

PyTorch's default exporter cannot target opset 9, and its deprecated exporter emits different
operators in each release. This tracer converts each call to the operators of Unity's models.
"""

import operator
from typing import Any

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor, fx, nn

from unity_ppo.errors import InputError
from unity_ppo.export import converters
from unity_ppo.export.converters import GraphBuilder, NodeContext, TensorRef


class TracedModule:
    """The trace of a module whose `forward` takes and returns a dict of tensors by name."""

    tracer_class = fx.Tracer

    def __init__(self, module: nn.Module, inputs: dict[str, Tensor]) -> None:
        tracer = self.tracer_class()
        tracer.proxy_buffer_attributes = True
        try:
            with torch.no_grad():
                self._module, graph = module, tracer.trace(module)
        except Exception as error:  # Only a custom encoder can raise, with any exception type.
            raise InputError(f"torch.fx cannot trace the encoder for export: {error}") from None
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        *self._nodes, output = graph.nodes
        self._outputs: dict[str, fx.Node] = output.args[0]
        # One run on `inputs` determines the shapes. It must not advance the training RNG.
        interpreter = fx.Interpreter(module, graph=graph)
        self._examples = interpreter.env
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            # Interpreter.run creates a tqdm bar, whose semaphore would outlive the learner process.
            for node in graph.nodes:
                is_input = node.op == "placeholder"
                self._examples[node] = inputs if is_input else interpreter.run_node(node)
        self.example_outputs: dict[str, Tensor] = self._examples[output]

    def convert_graph(self, seed: int | None = None) -> tuple[list[NodeProto], list[TensorProto]]:
        """Return the ONNX nodes and current weights. `seed` makes the sampling reproducible."""
        return self._convert_nodes(GraphBuilder(seed))

    def _convert_nodes(self, builder: GraphBuilder) -> tuple[list[NodeProto], list[TensorProto]]:
        output_names = {node: name for name, node in self._outputs.items()}
        values: dict[fx.Node, Any] = {}
        for node in self._nodes:
            name = output_names.get(node, f"_{node.name}")
            context = NodeContext(builder, name, self._examples[node], str(node.target))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = self._convert_node(node, context, args, kwargs)
            except converters.UnsupportedOperatorError as error:
                description = self._describe_node(node)
                raise InputError(f"Cannot export {description} to Unity: {error}.") from None
        # A tensor that is used as two outputs requires an Identity node for its second name.
        for name, node in self._outputs.items():
            if values[node].name != name:
                builder.add_node("Identity", name, values[node])
        return builder.nodes, list(builder.constants.values())

    def _convert_node(self, node: fx.Node, context: NodeContext, args: tuple, kwargs: dict) -> Any:
        path, example = context.module_path, context.example_output
        if node.op == "placeholder":
            return {name: TensorRef(name, tuple(tensor.shape)) for name, tensor in example.items()}
        if node.op == "get_attr":
            return context.builder.add_constant(path, operator.attrgetter(path)(self._module))
        if node.op == "call_module":
            return converters.convert_layer(context, self._module.get_submodule(path), *args)
        if node.target is operator.getitem and not isinstance(args[0], TensorRef):
            return args[0][args[1]]
        if isinstance(example, int | float | torch.Size):
            return example  # Sizes are constant after tracing.
        function_name = getattr(node.target, "__name__", path)
        return converters.convert_function(context, function_name, args, kwargs)

    def _describe_node(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return f"the layer `{type(self._module.get_submodule(str(node.target))).__name__}`"
        return f"the operator `{getattr(node.target, '__name__', node.target)}`"
