"""Tests the returns and the events that the probes' docstrings specify."""

import numpy as np
import pytest
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from tests.simulation.fakes import InProcessPlayer, decode_png, get_floats, get_infos
from unity_ppo.simulation.specs import ProtocolError


def make_discrete_action(*action_indices):
    return {"discrete_actions": [int(index) for index in action_indices]}


def solve_identity(info):
    continuous_action = {"continuous_actions": get_floats(info, 2)}
    return (
        make_discrete_action(get_floats(info)[::3].argmax(), get_floats(info, 1)[-2:].argmax())
        | continuous_action
    )


def solve_buffer(info):
    entities = get_floats(info).reshape(5, 3)
    return make_discrete_action(entities[entities[:, 0].argmax(), 2])


OPTIMAL_POLICIES = {
    "Identity": solve_identity,
    "Masks": lambda info: make_discrete_action(
        get_floats(info)[:3].argmax(), get_floats(info)[3:].argmax()
    ),
    "Striker": lambda info: {"continuous_actions": get_floats(info)},
    "Keeper": lambda info: make_discrete_action(get_floats(info).argmax()),
    "Camera": lambda info: make_discrete_action(decode_png(info.observations[0])[0, 0, 0] == 0),
    "Buffer": solve_buffer,
    "Goal": lambda info: make_discrete_action(
        get_floats(info).argmax() ^ get_floats(info, 1).argmax()
    ),
}


def get_optimal_action(name, info):
    return OPTIMAL_POLICIES[name.partition("?")[0]](info)


def compute_mean_statistics(outputs):
    channel = StatsSideChannel()
    manager = SideChannelManager([channel])
    for output in outputs:
        manager.process_side_channel_message(output.rl_output.side_channel)
    statistics = channel.get_and_reset_stats().items()
    return {key: np.mean([value for value, _ in values]) for key, values in statistics}


@pytest.mark.parametrize(
    ("scene", "optimal_return"),
    [("identity", 5), ("masks", 10), ("camera", 10), ("buffer", 10), ("goal", 10)],
)
def test_correct_actions_always_have_the_optimal_return(scene, optimal_return):
    player = InProcessPlayer(scene)
    player.run_exchanges(200 if scene == "identity" else 21, get_optimal_action)
    assert set(player.episode_returns) == {optimal_return}


def test_identity_has_the_random_return_for_misaligned_actions():
    player, action_queue = InProcessPlayer("identity"), [{}]

    def get_delayed_action(name, info):
        action_queue.append(get_optimal_action(name, info))
        return action_queue.pop(0)

    outputs = player.run_exchanges(600, get_delayed_action)
    assert np.mean(player.episode_returns) == pytest.approx(20 / 9, abs=0.12)
    assert compute_mean_statistics(outputs)["Identity/score"] == pytest.approx(4 / 9, abs=0.04)


def test_identity_produces_every_order_of_events():
    known_ids, event_orders, unknown_terminal_count, terminal_only_count = set(), set(), 0, 0
    for output in InProcessPlayer("identity").run_exchanges(300):
        infos = get_infos(output, "Identity?team=0")
        terminal_only_count += all(info.done for info in infos)
        for info in infos:
            event_orders.add(
                tuple(other_info.done for other_info in infos if other_info.id == info.id)
            )
            unknown_terminal_count += info.done and info.id not in known_ids
            known_ids.add(info.id)
    assert {(True, False), (False, True), (True,), (False,)} <= event_orders
    assert unknown_terminal_count
    assert terminal_only_count
    assert max(known_ids) > 20


def test_masks_are_sent_from_first_use_and_the_random_return_is_as_documented():
    player, rng = InProcessPlayer("masks"), np.random.default_rng(0)

    def sample_unmasked_action(name, info):
        branch_masks = np.split(np.array(info.action_mask or [False] * 7), [3])
        return make_discrete_action(*(rng.choice(np.flatnonzero(~mask)) for mask in branch_masks))

    outputs = player.run_exchanges(306, sample_unmasked_action)
    first_mask_sizes, last_mask_sizes = (
        [len(info.action_mask) for info in get_infos(output, "Masks?team=0")[:4]]
        for output in (outputs[0], outputs[-1])
    )
    assert (first_mask_sizes, last_mask_sizes) == ([7, 7, 0, 0], [7, 7, 7, 0])
    assert np.mean(player.episode_returns) == pytest.approx(4.67, abs=0.25)


def test_a_masked_action_is_a_protocol_error():
    with pytest.raises(ProtocolError, match="masked action"):
        InProcessPlayer("masks").run_exchanges(5, lambda name, info: make_discrete_action(0, 0))


@pytest.mark.parametrize(
    ("actions_by_parity", "mean_return", "accuracies"),
    [((0, 1), 4, (1, 1)), ((1, 1), 5, (0, 1)), ((0, 0), 3, (1, 0))],
)
def test_time_limit_statistics_match_the_documented_table(
    actions_by_parity, mean_return, accuracies
):
    player = InProcessPlayer("timelimit")
    outputs = player.run_exchanges(
        7,
        lambda name, info: make_discrete_action(actions_by_parity[get_floats(info).argmax() // 3]),
    )
    assert np.mean(player.episode_returns) == mean_return
    assert compute_mean_statistics(outputs) == {
        "TimeLimit/right": np.mean(accuracies),
        "TimeLimit/right_limited": accuracies[0],
        "TimeLimit/right_ending": accuracies[1],
    }
    infos = get_infos(outputs[3], "TimeLimit?team=0")
    terminal_events = {
        (get_floats(info).argmax() // 3, info.max_step_reached) for info in infos if info.done
    }
    assert terminal_events == {(0, True), (1, False)}


def test_keepers_have_empty_infos_until_their_brain_parameters_are_sent_once():
    outputs = InProcessPlayer("teams").run_exchanges(305)
    registrations = [
        (step, parameters.brain_name)
        for step, output in enumerate(outputs)
        for parameters in output.rl_initialization_output.brain_parameters
    ]
    assert registrations == [(0, "Striker?team=0"), (0, "Striker?team=1"), (300, "Keeper?team=0")]
    assert "Keeper?team=0" in outputs[0].rl_output.agentInfos
    assert [len(get_infos(outputs[step], "Keeper?team=0")) for step in (299, 300)] == [0, 2]


def test_group_rewards_exclude_a_disabled_member_and_a_team_change_keeps_the_id():
    player = InProcessPlayer("teams")
    outputs = player.run_exchanges(41, get_optimal_action)
    assert np.mean(player.episode_returns) == pytest.approx(9.12, abs=0.005)

    def get_terminal_infos(step, team):
        infos = get_infos(outputs[step], f"Striker?team={team}")
        return [(info.id, info.group_id, info.group_reward) for info in infos if info.done]

    assert (get_terminal_infos(10, 0), get_terminal_infos(10, 1)) == (
        [(0, 1, 1), (2, 1, 1)],
        [(1, 2, 1), (3, 2, 1)],
    )
    assert (get_terminal_infos(35, 0), get_terminal_infos(35, 1)) == ([(2, 1, 0)], [(3, 2, 0)])
    assert (get_terminal_infos(40, 0), get_terminal_infos(40, 1)) == (
        [(0, 1, 1), (3, 1, 1)],
        [(1, 2, 1)],
    )


def test_nan_is_observed_on_step_200():
    outputs = InProcessPlayer("nan", 2).run_exchanges(200)
    nan_events = [
        (step, info.id)
        for step, output in enumerate(outputs, start=1)
        for info in get_infos(output, "Faulty?team=0")
        if np.isnan(get_floats(info)).any()
    ]
    assert nan_events == [(200, 0)]


def match_cue(name, info):
    return make_discrete_action(get_floats(info)[:-1].argmax())


@pytest.mark.parametrize(
    ("policy", "expected_return"), [(match_cue, 1), (lambda *_: make_discrete_action(0), 0.25)]
)
def test_delay_rewards_the_first_action_after_24_steps(policy, expected_return):
    player = InProcessPlayer("delay", 200)
    player.run_exchanges(24, policy)
    assert not player.episode_returns
    player.run_exchanges(1, policy)
    assert len(player.episode_returns) == 200
    assert np.mean(player.episode_returns) == pytest.approx(expected_return, abs=0.1)


def test_door_terminates_successes_at_5_steps_and_truncates_failures_at_100():
    outputs = InProcessPlayer("door", 100).run_exchanges(101, match_cue)
    first_terminal_events = {}
    for step, output in enumerate(outputs):
        for info in get_infos(output, "Door?team=0"):
            if info.done:
                first_terminal_events.setdefault(
                    info.id, (step, info.reward, info.max_step_reached)
                )
    outcomes = list(first_terminal_events.values())
    assert set(outcomes) == {(5, 1, False), (100, 0, True)}
    assert outcomes.count((5, 1, False)) == pytest.approx(90, abs=9)


def test_dormant_leaves_most_episodes_in_progress():
    player = InProcessPlayer("dormant", 50)
    outputs = player.run_exchanges(
        40, lambda name, info: make_discrete_action(get_floats(info).argmax())
    )
    infos = [info for output in outputs for info in get_infos(output, "Dormant?team=0")]
    assert len({info.id for info in infos}) == 500
    assert sum(info.done for info in infos) == pytest.approx(45, abs=20)
    assert set(player.episode_returns) == {4}
