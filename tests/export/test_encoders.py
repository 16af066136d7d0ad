"""A custom encoder is exported, or rejected with an error that names the unsupported operator."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.batches import make_observation_tensors, make_random_batch
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.export.exporter import export_model
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.export.runtime import OnnxSession, RolloutPolicy
from unity_ppo.networks import encoders
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import PocaCritic
from unity_ppo.networks.inputs import NetworkInputs, TeammateInputs

SPEC = BehaviorSpec(
    (
        ObservationSpec((2, 8, 6)),
        ObservationSpec((4,)),
        ObservationSpec((3, 5)),
        ObservationSpec((1,), is_goal=True),
    ),
    2,
)


class CustomEncoder(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)

    def forward(self, sensors):
        return self.function(self.layers, *sensors[:3])


def make_actor(monkeypatch, function, *layers):
    monkeypatch.setitem(
        encoders.registered_encoders,
        "test:CustomEncoder",
        lambda *_: CustomEncoder(function, *layers),
    )
    return Actor(SPEC, NetworkSettings(hidden_units=8, encoder="test:CustomEncoder"))


def encode_image(layers, image, vector, entities):
    return layers(image).flatten(1)


@pytest.mark.parametrize(
    "encoder_args",
    [
        (encode_image, nn.Conv2d(2, 3, (3, 1), 2, 1, bias=False), nn.ELU(0.5), nn.AvgPool2d(2)),
        (
            encode_image,
            nn.MaxPool2d(3, 2, 1),
            nn.LayerNorm(3),
            nn.Tanh(),
            nn.Identity(),
            nn.Softmax(-1),
        ),
        (lambda _, image, vector, entities: image.view(image.size(0), -1)[:, 3:-2],),
        (
            lambda _, image, vector, entities: torch.cat(
                [image.mean((2, 3)), image[..., 0, -1], 1 - vector], dim=-1
            ),
        ),
        (
            lambda layers, image, vector, entities: (
                layers(entities).amax(1) * functional.relu(vector[:, :2], inplace=True)
            ),
            nn.Linear(5, 2),
        ),
        (
            lambda _, image, vector, entities: (
                (entities @ entities.transpose(1, 2)).softmax(-1).sum(dim=1)
                / (vector[:, 0, None] ** 2 + 1)
            ),
        ),
        (
            lambda _, image, vector, entities: (
                functional.leaky_relu(-vector, 0.2).clamp(min=-0.5).unsqueeze(1).squeeze(1)
            ),
        ),
    ],
)
def test_exported_encoder_matches_the_actor(monkeypatch, encoder_args):
    actor = make_actor(monkeypatch, *encoder_args)
    batch = make_random_batch(SPEC, 5, np.random.default_rng(0))
    outputs = OnnxSession(export_model(actor, True, {})).run(
        batch.observations, batch.action_mask, None
    )
    expected_actions = actor.scale_actions(
        actor(make_observation_tensors(SPEC, batch), None)[0].mean
    ).detach()
    np.testing.assert_allclose(outputs["continuous_actions"], expected_actions, atol=1e-5)
    for acting_device in ("cpu", "cuda"):
        policy = RolloutPolicy(
            RolloutModelSerializer(actor, True, None, acting_device).serialize(0)
        )
        actions, _ = policy.act(batch.observations, batch.action_mask)
        np.testing.assert_allclose(actions.continuous, expected_actions, atol=1e-5)


@pytest.mark.parametrize(
    ("encoder_args", "message"),
    [
        ((encode_image, nn.GELU()), "the layer `GELU`"),
        ((encode_image, nn.BatchNorm2d(2)), "the layer `BatchNorm2d`"),
        (
            (encode_image, nn.Conv2d(2, 2, 3, dilation=2)),
            "`Conv2d` to Unity: `dilation` must be 1",
        ),
        ((lambda _, image, vector, entities: torch.cumsum(vector, 1),), "the operator `cumsum`"),
        (
            (lambda _, image, vector, entities: vector - vector.mean(0),),
            "`mean` to Unity: `dim` must not include the batch axis",
        ),
        (
            (lambda _, image, vector, entities: torch.add(vector, vector, alpha=2),),
            "`add` to Unity: these arguments",
        ),
        (
            (lambda _, image, vector, entities: vector if vector.sum() > 0 else -vector,),
            "cannot trace",
        ),
        ((lambda _, image, vector, entities: entities,), "one tensor of shape .agents, features"),
    ],
)
def test_export_error_names_the_unsupported_operator(monkeypatch, encoder_args, message):
    with pytest.raises(InputError, match=message):
        export_model(make_actor(monkeypatch, *encoder_args), True, {})


@pytest.mark.parametrize("name", ["os:system", "builtins:dict", "torch.nn:Missing"])
def test_encoder_name_must_resolve_to_a_module_class(name):
    with pytest.raises(InputError, match=r"has no torch\.nn\.Module class"):
        encoders.find_encoder(name)


def test_small_image_error_lists_the_compatible_encoders():
    with pytest.raises(InputError, match=r"is 8 x 6.*Use match3 or fully_connected"):
        Actor(SPEC, NetworkSettings())


def test_poca_never_passes_an_empty_batch_to_the_encoder(monkeypatch):
    make_actor(monkeypatch, lambda _, image, vector, entities: image.reshape(image.shape[0], -1))
    critic = PocaCritic(SPEC, NetworkSettings(hidden_units=8, encoder="test:CustomEncoder"))
    observations = make_observation_tensors(
        SPEC, make_random_batch(SPEC, 2, np.random.default_rng(0))
    )
    no_teammates = TeammateInputs(
        torch.zeros(2, 0, dtype=bool), [tensor[:0] for tensor in observations], torch.zeros(0, 2)
    )
    assert critic(NetworkInputs(observations, None, teammates=no_teammates)).shape == (2, 2, 9)
