"""Tests Unity's agent life cycle through the messages that the simulated player sends."""

from dataclasses import replace

import numpy as np
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.simulation.fakes import InProcessPlayer, get_floats, get_infos
from unity_ppo.simulation.academy import AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, ProtocolError, SensorSpec

BEHAVIOR_NAME = "Counter?team=0"
FIRST_AGENT, SECOND_AGENT = np.array([0]), np.array([1])


class StepCounter(AgentScript):
    """Observes the Academy step count. Each step's reward is the continuous action."""

    behavior = BehaviorParameters("Counter", (SensorSpec("StepCount", (1,)),), continuous=1)
    default_agent_count = 2

    def begin_episode(self, indices):
        pass

    def collect_observations(self, indices):
        return [np.full((len(indices), 1), self.state.step_count)]

    def apply_actions(self, agents, indices):
        agents.rewards[indices] += agents.continuous_actions[indices, 0]


def make_player(package_version="3.0.0", missing_capabilities=(), **overrides):
    script = type(
        "Variant", (StepCounter,), {"behavior": replace(StepCounter.behavior, **overrides)}
    )
    return InProcessPlayer(
        [script], package_version=package_version, missing_capabilities=missing_capabilities
    )


def make_actions(*values):
    return {BEHAVIOR_NAME: [{"continuous_actions": [value]} for value in values]}


def receive_events(player):
    """Return the next message's infos as (agent id, event type, reward)."""
    event_types = {
        (False, False): "decision",
        (True, False): "terminated",
        (True, True): "truncated",
    }
    return [
        (info.id, event_types[info.done, info.max_step_reached], info.reward)
        for info in get_infos(player.receive_output(), BEHAVIOR_NAME)
    ]


def test_decisions_follow_the_academy_step_with_no_messages_in_between():
    outputs = make_player(decision_period=5, decision_steps=(0, 2)).run_exchanges(4)
    decisions = [
        [(info.id, get_floats(info)[0]) for info in get_infos(output, BEHAVIOR_NAME)]
        for output in outputs
    ]
    assert decisions == [[(0, 1)], [(1, 3)], [(0, 6)], [(1, 8)]]


@pytest.mark.parametrize(("act_between_decisions", "repeat_count"), [(True, 5), (False, 1)])
def test_actions_repeat_and_rewards_accumulate(act_between_decisions, repeat_count):
    player = make_player(decision_period=5, act_between_decisions=act_between_decisions)
    player.receive_output()
    player.send_actions(make_actions(1, 2))
    assert receive_events(player) == [
        (0, "decision", repeat_count),
        (1, "decision", 2 * repeat_count),
    ]


def test_max_step_counts_academy_steps_and_new_episodes_start_with_zeros():
    player = make_player(decision_period=5, max_step=7)
    player.run_exchanges(2, lambda name, info: {"continuous_actions": [1]})
    assert receive_events(player) == [(0, "truncated", 2), (1, "truncated", 2)]
    player.send_actions()
    assert receive_events(player) == [(0, "decision", 0), (1, "decision", 0)]


def test_actions_are_matched_by_position_to_non_terminal_infos():
    player = make_player()
    player.run_exchanges(1)
    player.agents.end_episode(SECOND_AGENT)
    assert receive_events(player) == [(1, "terminated", 0), (0, "decision", 0), (1, "decision", 0)]
    player.send_actions(make_actions(3, 4, 99))
    assert receive_events(player) == [(0, "decision", 3), (1, "decision", 4)]


def test_a_decision_followed_by_its_terminal_info_consumes_and_discards_an_action():
    class EarlyTermination(StepCounter):
        behavior = replace(StepCounter.behavior, decision_period=2)

        def on_decisions_queued(self, agents, indices):
            if self.state.step_count == 1:
                agents.end_episode(FIRST_AGENT)

    player = InProcessPlayer([EarlyTermination])
    assert receive_events(player) == [(0, "decision", 0), (1, "decision", 0), (0, "terminated", 0)]
    player.send_actions(make_actions(3, 4))
    assert receive_events(player) == [(0, "decision", 0), (1, "decision", 8)]


def test_ending_an_episode_twice_sends_one_terminal_info_and_keeps_the_pending_reward():
    player = make_player()
    player.run_exchanges(1)
    player.agents.end_episode(FIRST_AGENT)
    player.agents.rewards[0] = 7
    player.agents.end_episode(FIRST_AGENT)
    assert receive_events(player) == [(0, "terminated", 0), (0, "decision", 7), (1, "decision", 0)]


def test_disabling_terminates_the_episode_and_enabling_assigns_a_new_id():
    player = make_player()
    player.run_exchanges(1)
    player.agents.disable_agents(FIRST_AGENT)
    assert receive_events(player) == [(0, "terminated", 0), (1, "decision", 0)]
    player.send_actions()
    player.agents.enable_agents(FIRST_AGENT)
    player.agents.end_episode(FIRST_AGENT)
    assert receive_events(player) == [(2, "terminated", 0), (2, "decision", 0), (1, "decision", 0)]


def test_the_last_terminal_info_stays_queued_until_an_agent_is_enabled():
    player = make_player()
    player.run_exchanges(1)
    player.agents.disable_agents(player.agents.all_indices)
    assert player.academy.collect_infos() == []
    player.agents.enable_agents(FIRST_AGENT)
    assert receive_events(player) == [
        (0, "terminated", 0),
        (1, "terminated", 0),
        (2, "decision", 0),
    ]


def test_frame_stacks_are_ordered_oldest_first_and_reset_to_zeros():
    player = make_player(sensors=(SensorSpec("StepCount", (1,), stacks=3),), max_step=2)
    observations = [
        get_floats(info).tolist()
        for output in player.run_exchanges(3)
        for info in get_infos(output, BEHAVIOR_NAME)
        if info.id == 0
    ]
    assert observations == [[0, 0, 1], [0, 1, 2], [1, 2, 2], [0, 0, 3]]


def test_message_bytes_match_the_mlagents_schema_and_omit_defaults():
    player = make_player()
    first_info, _ = get_infos(player.receive_output(), BEHAVIOR_NAME)
    assert (
        UnityMessageProto.FromString(player.message_bytes).SerializeToString()
        == player.message_bytes
    )
    assert [field.name for field, _ in first_info.ListFields()] == ["observations"]


@pytest.mark.parametrize(
    ("sent_actions", "expected_error"),
    [
        (make_actions(1), "got 1 actions, expected 2"),
        (
            {BEHAVIOR_NAME: [{"continuous_actions": [1, 2]}] * 2},
            "continuous .* got 2 values, expected 1",
        ),
        ({BEHAVIOR_NAME: [{"discrete_actions": [0]}] * 2}, "discrete .* got 1 values, expected 2"),
        ({BEHAVIOR_NAME: [{"discrete_actions": [2, 2]}] * 2}, "outside"),
        ({"Counter": []}, "unknown behavior"),
    ],
)
def test_invalid_actions_raise_a_protocol_error(sent_actions, expected_error):
    player = make_player(branches=(3, 2))
    player.receive_output()
    with pytest.raises(ProtocolError, match=expected_error):
        player.send_actions(sent_actions)


def test_package_1_0_uses_only_the_deprecated_fields():
    player = make_player(package_version="1.0.8")
    output = player.receive_output()
    (parameters,) = output.rl_initialization_output.brain_parameters
    assert not parameters.HasField("action_spec")
    assert list(parameters.vector_action_size_deprecated) == [1]
    assert parameters.vector_action_space_type_deprecated == 1
    assert not get_infos(output, BEHAVIOR_NAME)[0].observations[0].name
    player.send_actions(
        {BEHAVIOR_NAME: [{"vector_actions_deprecated": [3]}, {"continuous_actions": [4]}]}
    )
    assert receive_events(player) == [(0, "decision", 3), (1, "decision", 0)]


def test_hybrid_actions_require_the_capability():
    with pytest.raises(ProtocolError, match="hybridActions"):
        make_player(branches=(2,), missing_capabilities=["hybridActions"]).receive_output()
