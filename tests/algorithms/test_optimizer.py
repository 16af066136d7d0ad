import copy
import functools

import pytest
import torch

from unity_ppo.algorithms.optimizers import OPTIMIZERS, SOAP, Adam, RMSProp

REFERENCE_OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "rmsprop": functools.partial(torch.optim.RMSprop, eps=1e-5),
}


@pytest.mark.parametrize("optimizer_name", REFERENCE_OPTIMIZERS)
def test_matches_pytorchs_optimizer_across_a_reload(optimizer_name):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(3, 2), torch.randn(5, 3)
    reference_layer = copy.deepcopy(layer)
    optimizer = OPTIMIZERS[optimizer_name](layer, 0.5)
    reference_optimizer = REFERENCE_OPTIMIZERS[optimizer_name](reference_layer.parameters(), lr=0.1)
    for _ in range(5):
        optimizer, state = OPTIMIZERS[optimizer_name](layer, 0.5), optimizer.state
        optimizer.load_state(state)
        optimizer.minimize((layer(batch).square().sum() for batch in inputs.split(3)), 0.1)
        reference_optimizer.zero_grad()
        reference_layer(inputs).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(reference_layer.parameters(), 0.5)
        reference_optimizer.step()
    torch.testing.assert_close(layer.state_dict(), reference_layer.state_dict())


def test_state_of_a_different_update_rule_is_not_loaded():
    layer = torch.nn.Linear(3, 2)
    adam, rmsprop = Adam(layer), RMSProp(layer)
    adam.minimize([layer(torch.ones(3)).sum()], 0.1)
    rmsprop.load_state(adam.state)
    assert adam.state["squares"]["weight"].all()
    assert not rmsprop.state["squares"]["weight"].any()


@pytest.mark.parametrize("optimizer_name", ["adam", "adamax", "soap"])
def test_critic_has_a_separate_learning_rate(optimizer_name):
    """The size of the first step of these update rules equals the learning rate."""
    layers = {name: torch.nn.Linear(1, 1, bias=False) for name in ("actor", "critic", "heads")}
    network = torch.nn.ModuleDict(layers)
    initial_weights = torch.cat([layer.weight.detach() for layer in layers.values()])
    OPTIMIZERS[optimizer_name](network).minimize(
        [layer.weight.sum() for layer in layers.values()], 0.1, 0.3
    )
    final_weights = torch.cat([layer.weight.detach() for layer in layers.values()])
    assert (initial_weights - final_weights).flatten().tolist() == pytest.approx(
        [0.1, 0.3, 0.3], rel=1e-4
    )


def test_soap_finds_the_eigenbasis_of_correlated_inputs_and_converges_faster():
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(8, 8)).Q
    inputs = torch.randn(4096, 8) * torch.logspace(0, -2, 8) @ rotation.T
    target_weight = torch.randn(4, 8)
    errors = {}
    for optimizer_name in ("adam", "soap"):
        layer = torch.nn.Linear(8, 4, bias=False)
        optimizer = OPTIMIZERS[optimizer_name](layer)
        for _ in range(600):
            batch = inputs[torch.randint(len(inputs), (64,))]
            optimizer.minimize([(layer(batch) - batch @ target_weight.T).square().mean()], 0.03)
        errors[optimizer_name] = (layer.weight - target_weight).norm().item()
    basis, moments = (
        optimizer.state[f"column_{state_name}"]["weight"] for state_name in ("bases", "moments")
    )
    assert abs(basis[:, 0] @ torch.linalg.eigh(moments).eigenvectors[:, -1]) > 0.99
    assert errors["soap"] < errors["adam"] / 3


def test_soap_resumes_exactly_after_a_reload():
    torch.manual_seed(0)
    uninterrupted_layer, batches = torch.nn.Linear(3, 2), torch.randn(30, 5, 3)
    resumed_layer = copy.deepcopy(uninterrupted_layer)
    for layer in (uninterrupted_layer, resumed_layer):
        optimizer = SOAP(layer)
        for index, batch in enumerate(batches):
            if layer is resumed_layer and index == 7:
                optimizer, state = SOAP(layer), optimizer.state
                optimizer.load_state(state)
            optimizer.minimize([layer(batch).square().sum()], 0.1)
    torch.testing.assert_close(
        resumed_layer.state_dict(), uninterrupted_layer.state_dict(), rtol=0, atol=0
    )


def test_soap_updates_a_stack_of_matrices_like_separate_layers():
    torch.manual_seed(0)
    inputs, targets = torch.randn(2, 30, 4).double(), torch.randn(2, 30, 3).double()
    stack = torch.nn.ParameterDict({"matrices": torch.randn(2, 4, 3).double()})
    layers = torch.nn.ParameterDict(
        {f"weight{index}": matrix.clone() for index, matrix in enumerate(stack["matrices"].data)}
    )
    for module in (stack, layers):
        optimizer = OPTIMIZERS["soap"](torch.nn.Sequential(module))
        for _ in range(45):
            matrices = torch.cat([value.view(-1, 4, 3) for value in module.values()])
            optimizer.minimize([(inputs @ matrices - targets).square().sum()], 0.02)
    expected = torch.stack(list(layers.values()))
    torch.testing.assert_close(stack["matrices"], expected, atol=1e-3, rtol=0)
