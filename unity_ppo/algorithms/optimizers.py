"""The Adam, Adamax, RMSProp and SOAP optimisers, built on PyTorch's functional forms.

Constructing a torch.optim.Optimizer imports the compiler stack, which doubles start-up time. These
optimisers also key their state by parameter name, independently of the PyTorch release.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.adamax import adamax
from torch.optim.rmsprop import rmsprop

StateDict = dict[str, Tensor]
# A scalar is a float, or a tensor in a CUDA graph, which would keep a float's captured value.
Scalar = Any

_CRITIC_PREFIXES = ("critic.", "heads.")
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "eps": 1e-8, "weight_decay": 0}
_SOAP_BETA2 = 0.99
_PRECONDITIONER_INTERVAL = 20
# SOAP's cost is cubic in the size of a weight dimension. Larger dimensions are not rotated.
_MAX_ROTATED_SIZE = 512
_AXIS_NAMES = {-2: "row", -1: "column"}


class Optimizer(ABC):
    """Updates the trainable parameters of `network`, with optional gradient clipping."""

    moment_names: ClassVar[tuple[str, ...]]
    is_capturable: ClassVar[bool] = False

    def __init__(self, network: nn.Module, max_grad_norm: float | None = None) -> None:
        trainable_items = filter(lambda item: item[1].requires_grad, network.named_parameters())
        parameters: StateDict = {name: value for name, value in trainable_items if value.numel()}
        self._parameters, self._max_grad_norm = parameters, max_grad_norm
        self.state = {
            key: {name: torch.zeros_like(value) for name, value in parameters.items()}
            for key in self.moment_names
        }
        """The update rule's state, keyed by state name and then by parameter name."""
        self.state["steps"] = {name: value.new_zeros(()) for name, value in parameters.items()}

    @property
    def mutated_tensors(self) -> list[list[Tensor]]:
        """The tensors that a step mutates: one list of parameters, and one for each state name."""
        return [list(group.values()) for group in (self._parameters, *self.state.values()) if group]

    def minimize(
        self, losses: Iterable[Tensor], learning_rate: Scalar, critic_learning_rate: Scalar = None
    ) -> None:
        """Take one step on the sum of `losses`. A generator keeps only one in memory at a time."""
        self.step(losses, learning_rate, critic_learning_rate)
        self.update_preconditioner()

    def step(
        self, losses: Iterable[Tensor], learning_rate: Scalar, critic_learning_rate: Scalar = None
    ) -> None:
        """Run the part of `minimize` that a CUDA graph can capture."""
        parameters = self._parameters
        for parameter in parameters.values():
            parameter.grad = None
        for loss in losses:
            loss.backward()
        for parameter in parameters.values():
            # A custom encoder can contain an unused layer.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self._max_grad_norm:
            nn.utils.clip_grad_norm_(parameters.values(), self._max_grad_norm)
        with torch.no_grad():
            if critic_learning_rate is None:
                self.apply_update(parameters, learning_rate)
                return
            critic_names = [name for name in parameters if name.startswith(_CRITIC_PREFIXES)]
            actor_parameters = dict(parameters)
            critic_parameters = {name: actor_parameters.pop(name) for name in critic_names}
            self.apply_update(actor_parameters, learning_rate)
            self.apply_update(critic_parameters, critic_learning_rate)

    @abstractmethod
    def apply_update(self, parameters: StateDict, learning_rate: Scalar) -> None:
        """Update `parameters` in place from their gradients."""

    def load_state(self, state: dict[str, StateDict]) -> None:
        """Copy `state` in place, unless it has the state names of a different update rule."""
        for key, tensors in self.state.items() if state.keys() == self.state.keys() else ():
            for name, tensor in tensors.items():
                if name in state[key]:
                    tensor.copy_(state[key][name])

    def update_preconditioner(self) -> None:  # noqa: B027
        """Run the work after each step that a CUDA graph cannot capture."""

    def get_tensor_lists(self, parameters: StateDict) -> list[Any]:
        """Return one list each of `parameters`, their gradients, each moment and step counts."""
        values, keys = list(parameters.values()), (*self.moment_names, "steps")
        state = ([self.state[key][name] for name in parameters] for key in keys)
        return [values, [value.grad for value in values], *state]


def _apply_fused_adam(tensor_lists: list[Any], learning_rate: Scalar, beta2: float) -> None:
    values, gradients, exp_avg, exp_avg_sq, steps = tensor_lists
    if not values:
        return
    options: dict[str, Any] = _ADAM_OPTIONS | {"beta2": beta2, "amsgrad": False, "maximize": False}
    # `torch.optim.adam.adam` adds Python overhead to these two calls. The CPU would also convert a
    # number to a tensor once for each parameter.
    torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
    torch._fused_adam_(
        values, gradients, exp_avg, exp_avg_sq, [], steps, lr=learning_rate, **options
    )


class Adam(Optimizer):
    """Adam, with PyTorch's default coefficients and its fused kernel."""

    moment_names, is_capturable = ("means", "squares"), True

    def apply_update(self, parameters: StateDict, learning_rate: Scalar) -> None:
        _apply_fused_adam(self.get_tensor_lists(parameters), learning_rate, beta2=0.999)


class Adamax(Optimizer):
    """Adamax, the infinity-norm variant of Adam."""

    moment_names = "means", "peaks"

    def apply_update(self, parameters: StateDict, learning_rate: Scalar) -> None:
        adamax(*self.get_tensor_lists(parameters), lr=learning_rate, beta2=0.999, **_ADAM_OPTIONS)


class RMSProp(Optimizer):
    """RMSProp without momentum or centring."""

    moment_names = ("squares",)

    def apply_update(self, parameters: StateDict, learning_rate: Scalar) -> None:
        values, grads, squares, steps = self.get_tensor_lists(parameters)
        options: dict[str, Any] = {"alpha": 0.99, "eps": 1e-5, "weight_decay": 0, "momentum": 0}
        rmsprop(values, grads, squares, [], [], steps, lr=learning_rate, centered=False, **options)


class SOAP(Optimizer):
    """SOAP (arXiv 2409.11321): Adam in the eigenbasis of each linear layer's gradient covariance.

    Observations and hidden units are strongly correlated, so Adam converges slowly in most
    directions of the standard basis. A parameter named `matrices` is a stack of layers' weights.
    """

    moment_names, is_capturable = ("turned_means", "turned_squares"), True

    def __init__(self, network: nn.Module, max_grad_norm: float | None = None) -> None:
        super().__init__(network, max_grad_norm)
        self._step_counter = itertools.count()
        for axis, axis_name in _AXIS_NAMES.items():
            bases = {
                name: torch.diag_embed(value.new_ones(*value.shape[:-2], value.shape[axis]))
                for name, value in self._parameters.items()
                if (value.ndim == 2 and "weight" in name) or name.endswith(".matrices")
                if 1 < value.shape[axis] <= _MAX_ROTATED_SIZE
            }
            self.state[f"{axis_name}_bases"] = bases
            self.state[f"{axis_name}_moments"] = {name: 0 * basis for name, basis in bases.items()}

    def load_state(self, state: dict[str, StateDict]) -> None:
        super().load_state(state)
        # Steps are counted on the host, since reading state["steps"] would synchronise with a GPU.
        self._step_counter = itertools.count(max(map(int, self.state["steps"].values()), default=0))

    def apply_update(self, parameters: StateDict, learning_rate: Scalar) -> None:
        values, gradients, *adam_state = self.get_tensor_lists(parameters)
        for name, gradient in zip(parameters, gradients, strict=True):
            add_product = Tensor.addmm_ if gradient.ndim == 2 else Tensor.baddbmm_
            if (moments := self.state["row_moments"].get(name)) is not None:
                add_product(moments, gradient, gradient.mT, beta=_SOAP_BETA2)
            if (moments := self.state["column_moments"].get(name)) is not None:
                add_product(moments, gradient.mT, gradient, beta=_SOAP_BETA2)
        deltas = list(map(torch.zeros_like, values))
        projections = list(map(self._project, parameters, gradients))
        _apply_fused_adam([deltas, projections, *adam_state], learning_rate, _SOAP_BETA2)
        for name, value, delta in zip(parameters, values, deltas, strict=True):
            value += self._project(name, delta, inverse=True)

    @torch.no_grad()
    def update_preconditioner(self) -> None:
        """Move each basis towards its second moments' eigenvectors by one power iteration."""
        if next(self._step_counter) % _PRECONDITIONER_INTERVAL:
            return
        for name, exp_avg in self.state["turned_means"].items():
            unrotated_avg = self._project(name, exp_avg, inverse=True)
            exp_avg_sq = self.state["turned_squares"][name]
            for axis, axis_name in _AXIS_NAMES.items():
                if (basis := self.state[f"{axis_name}_bases"].get(name)) is not None:
                    product = self.state[f"{axis_name}_moments"][name] @ basis
                    # The second term preserves directions in which all gradients were 0.
                    product = product / (product.abs().max() + 1e-30) + 1e-6 * basis
                    order = (product * basis).sum(-2, keepdim=True).argsort(descending=True)
                    exp_avg_sq.copy_(exp_avg_sq.take_along_dim(order.transpose(axis, -1), axis))
                    basis.copy_(torch.linalg.qr(product.take_along_dim(order, -1)).Q)
            exp_avg.copy_(self._project(name, unrotated_avg))

    def _project(self, name: str, matrix: Tensor, inverse: bool = False) -> Tensor:
        if (row_basis := self.state["row_bases"].get(name)) is not None:
            matrix = (row_basis if inverse else row_basis.mT) @ matrix
        if (column_basis := self.state["column_bases"].get(name)) is not None:
            matrix = matrix @ (column_basis.mT if inverse else column_basis)
        return matrix


OPTIMIZERS: dict[str, Any] = {"adam": Adam, "adamax": Adamax, "rmsprop": RMSProp, "soap": SOAP}
