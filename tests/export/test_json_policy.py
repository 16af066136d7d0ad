"""The JSON policy reproduces the actor's outputs in the example client."""

import json

import numpy as np
import pytest
import torch

from examples import chase
from tests.algorithms.helpers import ALL_SENSORS_SPEC, SMALL_NETWORK
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.export.json_policy import to_json_policy
from unity_ppo.networks.actor import Actor

SPEC = BehaviorSpec((ObservationSpec((2,)), ObservationSpec((1,))), continuous=2, branches=(2, 3))


def test_example_client_samples_mixture_components_like_the_actor():
    torch.manual_seed(0)
    settings = NetworkSettings(hidden_layers=[7, 5], normalize=True, mixture_components=3)
    actor, observation = Actor(SPEC, settings), [0.5, -40.0, 2.0]
    actor.normalizer.update(torch.randn(9, 3) * 3 + 1)
    actor.log_std.data.normal_()
    actor.component_head.bias.data = torch.tensor([1.0, 0, -1])
    json_policy = json.loads(json.dumps(to_json_policy(actor, settings)))
    with torch.no_grad():
        mixture = actor([torch.tensor([observation])], torch.ones(1, 5))[0].continuous
    expected_parameters = torch.stack([mixture.means[0] / 3, actor.log_std.detach() - np.log(3)], 2)
    chase.random.seed(0)
    samples = np.array(
        [chase.sample_gaussian_parameters(json_policy, observation) for _ in range(2000)]
    )
    matches = np.abs(samples[:, None] - expected_parameters.numpy()).max((2, 3)) < 1e-5
    assert matches.sum() == 2000
    assert matches.mean(0) == pytest.approx(mixture.logits[0].softmax(0).numpy(), abs=0.03)


def test_discrete_logits_match_the_actor():
    settings = NetworkSettings(hidden_layers=[4], activation="relu")
    actor, observation = Actor(SPEC, settings), [0.5, -4.0, 2.0]
    json_policy = to_json_policy(actor, settings)
    (layer,) = json_policy["layers"]
    activations = [max(0, value) for value in chase.apply_linear(layer, observation)]
    logits = chase.apply_linear(json_policy["discrete"], activations)
    expected_logits = torch.cat(actor([torch.tensor([observation])], torch.ones(1, 5))[0].logits, 1)
    assert logits == pytest.approx(expected_logits[0].tolist(), abs=1e-5)
    assert (layer["activation"], json_policy["discrete"]["branches"]) == ("relu", [2, 3])


@pytest.mark.parametrize(
    ("spec", "overrides", "message"),
    [(SPEC, {"memory": {}}, "memory"), (ALL_SENSORS_SPEC, SMALL_NETWORK, "images")],
)
def test_unsupported_networks_are_rejected(spec, overrides, message):
    with pytest.raises(InputError, match=message):
        to_json_policy(Actor(spec, NetworkSettings(**overrides)), NetworkSettings(**overrides))
