"""Compares the CPU's fast paths with the code that GPUs and the exporter run."""

import pytest
import torch
from torch import nn

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.networks import attention, cpu_paths, encoders
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.networks.inputs import NetworkInputs, TeammateInputs

ROW_COUNT = 20


@pytest.fixture(autouse=True)
def use_small_groups(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(cpu_paths, "_GROUP_ROW_COUNT", 6)


def compute_values_and_gradients(network, inputs):
    values = network.predict_values(inputs)
    loss = (values * torch.linspace(-1, 2, values.numel()).view_as(values)).sum()
    parameters = list(network.critic.parameters())
    return values, torch.autograd.grad(loss, parameters, materialize_grads=True)


def assert_paths_match(network, inputs):
    actual = compute_values_and_gradients(network, inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_paths, "_GROUP_ROW_COUNT", ROW_COUNT)
        for module in (attention, encoders):
            patch.setattr(module, "is_cpu_tensor", lambda _: False)
        expected = compute_values_and_gradients(network, inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def make_network(shapes, trainer_type="ppo", **network_settings):
    spec = BehaviorSpec(tuple(map(ObservationSpec, shapes)), continuous=2)
    network_settings |= {"hidden_units": 8}
    settings = BehaviorSettings(trainer_type=trainer_type, network_settings=network_settings)
    return ActorCritic(spec, settings)


def make_mask(slot_count):
    """Return a mask in which some rows are empty, one is full, and some have gaps."""
    is_present = torch.arange(slot_count) < torch.arange(ROW_COUNT)[:, None] % 4
    is_present[::7, 0], is_present[1], is_present[5] = False, False, True
    return is_present


def record_item_counts(module):
    item_counts = []
    module.register_forward_pre_hook(lambda _, arguments: item_counts.append(arguments[2]))
    return item_counts


def test_lengths_end_at_the_last_present_slot():
    is_present = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 0, 1]], dtype=torch.bool)
    assert cpu_paths.compute_lengths(is_present).tolist() == [0, 1, 2, 3]


def test_lengths_of_many_slots_are_rounded_up():
    is_present = torch.arange(50) < torch.tensor([[0], [1], [3], [4], [49]])
    assert cpu_paths.compute_lengths(is_present).tolist() == [0, 3, 3, 6, 50]


def test_padded_entities_are_skipped_without_changing_results():
    network = make_network([(3,), (12, 2), (4, 5)])
    item_counts = record_item_counts(network.critic.backbone.encoder.entity_encoder.attention)
    buffers = [
        (1 + torch.rand(ROW_COUNT, count, size)) * make_mask(count)[:, :, None]
        for count, size in ((12, 2), (4, 5))
    ]
    features = [torch.randn(ROW_COUNT, 3), *buffers]
    assert_paths_match(network, NetworkInputs(features, torch.ones(ROW_COUNT, 0)))
    assert item_counts == [2, 4, 6, 16, 16]


def test_absent_teammates_are_skipped_without_changing_results():
    network = make_network([(3,)], "poca")
    item_counts, slot_count = record_item_counts(network.critic.attention), ROW_COUNT * 5
    teammates = TeammateInputs(
        make_mask(5), [torch.randn(slot_count, 3)], torch.randn(slot_count, 2)
    )
    inputs = NetworkInputs([torch.randn(ROW_COUNT, 3)], torch.ones(ROW_COUNT, 0), None, teammates)
    assert_paths_match(network, inputs)
    assert item_counts == [1, 3, 4, 6, 6]


@pytest.mark.parametrize(
    ("encoder_type", "width"),
    [("simple", 28), ("simple", 27), ("nature_cnn", 44), ("resnet", 16), ("fully_connected", 4)],
)
def test_image_encoders_match_their_layers(encoder_type, width):
    network = make_network([shape := (3, width + 1, width)], vis_encode_type=encoder_type)
    images = torch.rand(2, *shape).contiguous(memory_format=torch.channels_last)
    assert_paths_match(network, NetworkInputs([torch.ones(2, 0), images], torch.ones(2, 0)))


def test_folded_convolution_equals_the_layer_without_calling_it(monkeypatch):
    layer, images = nn.Conv2d(3, 5, 4, 2), torch.rand(2, 7, 8, 3).permute(0, 3, 1, 2)
    expected = layer(images)
    monkeypatch.setattr(layer, "forward", None)
    torch.testing.assert_close(cpu_paths.apply_convolution(layer, images), expected)
