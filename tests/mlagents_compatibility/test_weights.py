"""Compares imported and exported networks with the mlagents reference networks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mlagents.trainers import settings as mlagents_settings
from mlagents.trainers.poca.optimizer_torch import TorchPOCAOptimizer
from mlagents.trainers.torch_entities import networks
from mlagents.trainers.torch_entities.agent_action import AgentAction
from mlagents.trainers.torch_entities.encoders import Normalizer
from mlagents_envs import base_env
from mlagents_envs.base_env import ActionSpec, DimensionProperty, ObservationType

from tests.batches import make_equal_length_state, make_observation_tensors, make_random_batch
from tests.training.mlagents_runs import make_checkpoint
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, convert_to_float
from unity_ppo.errors import InputError
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.networks.inputs import NetworkInputs, TeammateInputs
from unity_ppo.training.checkpoints.mlagents_export import make_mlagents_checkpoint
from unity_ppo.training.checkpoints.mlagents_import import load_mlagents_weights

CHECKPOINT_PATH = Path("results/run/B/checkpoint.pt")
IMAGE, BUFFER, VECTOR = ObservationSpec((2, 36, 40)), ObservationSpec((4, 3)), ObservationSpec((5,))
GOAL, IMAGE_GOAL = ObservationSpec((2,), is_goal=True), ObservationSpec((1, 20, 20), is_goal=True)
ACTION_SPEC = ActionSpec(2, (2, 3))
MEMORY_SETTINGS = {"memory": {"memory_size": 6, "sequence_length": 3}}
both_directions = pytest.mark.parametrize("is_exported", [False, True], ids=["import", "export"])


def build_networks(
    sensors, network_settings, trainer_type="ppo", shared_critic=False, is_exported=False
):
    torch.manual_seed(0)
    network_settings = {"hidden_units": 8, "normalize": True} | network_settings
    dimension_properties = {1: [1], 2: [4, 1], 3: [1, 2, 2]}
    specs = [
        base_env.ObservationSpec(
            sensor.shape,
            tuple(map(DimensionProperty, dimension_properties[len(sensor.shape)])),
            ObservationType(int(sensor.is_goal)),
            "",
        )
        for sensor in sensors
    ]
    reference_settings = mlagents_settings.cattr.structure(
        network_settings, mlagents_settings.NetworkSettings
    )
    if shared_critic:
        actor = critic = networks.SharedActorCritic(
            specs, reference_settings, ACTION_SPEC, ["extrinsic"]
        )
    elif trainer_type == "poca":
        actor = networks.SimpleActor(specs, reference_settings, ACTION_SPEC)
        critic = TorchPOCAOptimizer.POCAValueNetwork(
            ["extrinsic"], specs, reference_settings, ACTION_SPEC
        )
        critic.network_body._current_max_agents.fill_(4)
    else:
        actor = networks.SimpleActor(specs, reference_settings, ACTION_SPEC)
        critic = networks.ValueNetwork(["extrinsic"], specs, reference_settings)
    for module in {actor, critic}:
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.data += (
                    torch.randn_like(parameter) * 0.5 / max(parameter[0].numel(), 4) ** 0.5
                )
    for module in actor.modules():
        if isinstance(module, Normalizer):
            module.update(torch.randn(9, len(module.running_mean)) * 2 + 1)
    critic.network_body.observation_encoder.copy_normalization(
        actor.network_body.observation_encoder
    )
    checkpoint = {"Policy": actor.state_dict(), "Optimizer:critic": critic.state_dict()}
    spec = BehaviorSpec(tuple(sensors), 2, (2, 3))
    settings = BehaviorSettings(
        trainer_type=trainer_type,
        network_settings=network_settings,
        hyperparameters={"shared_critic": shared_critic},
    )
    model = ActorCritic(spec, settings)
    modules = dict(model.named_children())
    assert load_mlagents_weights(CHECKPOINT_PATH, checkpoint, modules)[-1] == "heads.extrinsic"
    if is_exported:
        # An import leaves the value scale at 1 and some biases at 0, unlike training.
        model.heads["extrinsic"].update_statistics(torch.randn(9) * 30 + 5)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.1 / parameter[0].numel() ** 0.5
        model.actor.normalizer.update(torch.randn(9, model.actor.normalizer.size))
        exported_data = make_mlagents_checkpoint(make_checkpoint(model, settings), settings)
        load_exported_data(exported_data, actor, critic)
    return actor, critic, model, checkpoint


def load_exported_data(data, actor, critic):
    """Load `data` strictly, and check that it leaves the constants unchanged."""
    constants = {name: value.clone() for name, value in actor.named_parameters(recurse=False)}
    actor.load_state_dict(data["Policy"])
    critic.load_state_dict(data["Optimizer:critic"])
    torch.testing.assert_close(dict(actor.named_parameters(recurse=False)), constants)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([actor, critic]).parameters())
    optimizer.load_state_dict(data.get("Optimizer:adam") or data["Optimizer:value_optimizer"])


def make_observations(model, seed):
    """Return two 3-step sequences as mlagents observations, unity-ppo features and a mask."""
    batch = make_random_batch(model.actor.spec, 6, np.random.default_rng(seed))
    features = model.actor.normalizer(make_observation_tensors(model.actor.spec, batch))
    return (
        [torch.tensor(convert_to_float(values)) for values in batch.observations],
        features,
        torch.tensor(batch.action_mask),
    )


def make_recurrent_state(model):
    if not model.actor.recurrent_core.size:
        return {}, None
    state = torch.randn(1, 2, 6)
    recurrent_state = make_equal_length_state(state[0, :, None].expand(2, 3, 6), 3)
    return {"memories": state, "sequence_length": 3}, recurrent_state


@pytest.mark.parametrize(
    ("sensors", "network_settings", "shared_critic"),
    [
        *(
            ([VECTOR, IMAGE, VECTOR], {"vis_encode_type": encoder_type.value}, False)
            for encoder_type in mlagents_settings.EncoderType
        ),
        ([BUFFER], {}, False),
        ([IMAGE, BUFFER, VECTOR, BUFFER], MEMORY_SETTINGS, False),
        ([IMAGE_GOAL, VECTOR, GOAL], {"num_layers": 1}, False),
        ([GOAL, BUFFER, VECTOR], {"num_layers": 3} | MEMORY_SETTINGS, True),
        ([VECTOR, GOAL], {"goal_conditioning_type": "none", "normalize": False}, False),
    ],
)
@both_directions
def test_log_probs_and_values_match_mlagents(sensors, network_settings, shared_critic, is_exported):
    actor, critic, model, _ = build_networks(
        sensors, network_settings, "ppo", shared_critic, is_exported
    )
    observations, features, action_mask = make_observations(model, 0)
    memory_kwargs, recurrent_state = make_recurrent_state(model)
    distribution, values = model(NetworkInputs(features, action_mask, recurrent_state))
    continuous_actions, discrete_actions = distribution.sample()
    stats = actor.get_stats(
        observations,
        AgentAction(continuous_actions, list(discrete_actions.T)),
        action_mask,
        **memory_kwargs,
    )
    tolerances = {"atol": 2e-4, "rtol": 1e-4}
    torch.testing.assert_close(
        distribution.log_probs(continuous_actions, discrete_actions),
        stats["log_probs"].flatten(),
        **tolerances,
    )
    torch.testing.assert_close(
        model.heads["extrinsic"].denormalize(values.flatten()),
        critic.critic_pass(observations, **memory_kwargs)[0]["extrinsic"],
        **tolerances,
    )


def test_imported_sac_actor_has_the_log_probs_of_mlagents():
    torch.manual_seed(0)
    specs = [base_env.ObservationSpec((5,), (DimensionProperty.NONE,), ObservationType.DEFAULT, "")]
    reference_settings = mlagents_settings.NetworkSettings(hidden_units=8)
    reference = networks.SimpleActor(specs, reference_settings, ACTION_SPEC, True, True)
    for parameter in reference.action_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    spec = BehaviorSpec((VECTOR,), 2, (2, 3))
    actor = Actor(spec, NetworkSettings(hidden_units=8), is_squashed=True)
    load_mlagents_weights(CHECKPOINT_PATH, {"Policy": reference.state_dict()}, {"actor": actor})
    observations, mask = [torch.randn(6, 5)], torch.ones(6, 5)
    action, outputs, _ = reference.get_action_and_stats(observations, mask)
    raw_actions = 3 * action.continuous_tensor
    log_probs = actor(observations, mask)[0].log_probs(raw_actions, action.discrete_tensor[:, 0])
    # unity-ppo's raw actions are three times as large, so their density is a third.
    log_probs[:, :2] += np.log(3)
    torch.testing.assert_close(log_probs, outputs["log_probs"].flatten(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("network_settings", [{}, MEMORY_SETTINGS])
@both_directions
def test_group_values_and_baselines_match_mlagents(network_settings, is_exported):
    _, critic, model, _ = build_networks(
        [IMAGE, VECTOR], network_settings, "poca", is_exported=is_exported
    )
    observations, features, action_mask = make_observations(model, 0)
    teammate_observations, teammate_features, _ = make_observations(model, 1)
    memory_kwargs, recurrent_state = make_recurrent_state(model)
    is_present = torch.arange(6) % 3 > 0
    action = AgentAction(torch.randn(6, 2), [torch.arange(6) % 2, torch.arange(6) % 3])
    teammates = TeammateInputs(
        is_present[:, None],
        [values.clone() for values in teammate_features],
        action.to_flat((2, 3)),
    )
    for values in teammate_observations:
        values[~is_present] = torch.nan
    expected_outputs = (
        critic.critic_pass([observations, teammate_observations], **memory_kwargs),
        critic.baseline(observations, ([teammate_observations], [action]), **memory_kwargs),
    )
    predicted_values = model.predict_values(
        NetworkInputs(features, action_mask, recurrent_state, teammates)
    )[:, :, 0]
    torch.testing.assert_close(
        model.heads["extrinsic"].denormalize(predicted_values),
        torch.stack([output[0]["extrinsic"] for output in expected_outputs], 1),
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"hidden_units": 9},
        {"num_layers": 1},
        {"num_layers": 3},
        {"normalize": False},
        MEMORY_SETTINGS,
        {"vis_encode_type": "resnet"},
    ],
)
def test_incompatible_network_settings_are_rejected(overrides):
    *_, model, checkpoint = build_networks([VECTOR, IMAGE], {})
    settings = BehaviorSettings(network_settings={"hidden_units": 8, "normalize": True} | overrides)
    modules = dict(ActorCritic(model.actor.spec, settings).named_children())
    with pytest.raises(InputError, match="is incompatible with this run"):
        load_mlagents_weights(CHECKPOINT_PATH, checkpoint, modules)
