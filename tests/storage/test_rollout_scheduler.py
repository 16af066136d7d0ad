"""The scheduler defers steps, so that no advantage depends on where a rollout ends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows, compute_gae
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import make_default_batch
from unity_ppo.errors import InputError
from unity_ppo.storage import memory_estimate
from unity_ppo.storage import rollout_scheduler as scheduler_module
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.storage.rollout_scheduler import RolloutScheduler


def make_settings(buffer_size=8, gamma=1, lambd=1, **overrides):
    return BehaviorSettings(
        hyperparameters={"batch_size": 4, "buffer_size": buffer_size, "lambd": lambd},
        reward_signals={"extrinsic": {"gamma": gamma}},
        **overrides,
    )


def iter_rollouts(settings, messages, group=0, first_step=0):
    """Yield the scheduled rollouts for `messages`, then one with the remaining rows."""
    buffer = RolloutBuffer(SCALAR_SPEC, 4, cooperative=bool(group))
    rollout_scheduler = RolloutScheduler(settings, buffer, first_step) if settings else None
    for rows in messages:
        add_rows(buffer, *rows, group=group)
        if rollout_scheduler and rollout_scheduler.poll_progress() == 1:
            yield rollout_scheduler.pop_rollout()
    yield buffer.pop_rollout()


def list_training_steps(rollouts, gamma=1, lambd=1, horizon=64):
    """Return (observation, advantage, teammates' observations). Values equal observations."""
    steps = []
    for rollout in rollouts:
        values = rollout.observations[0][:, 0]
        advantages = compute_gae(rollout, values, gamma, lambd, horizon)
        for row in rollout.training_indices:
            teammates = sorted(
                values[index] for index in rollout.teammate_indices[row] if index >= 0
            )
            steps.append((values[row], advantages[row], teammates))
    return sorted(steps)


def make_lockstep_messages(agent_count, tick_count):
    return [
        [(agent, tick * agent_count + agent, 1, "decide") for agent in range(agent_count)]
        for tick in range(tick_count)
    ]


EVENTS = st.sampled_from(["decide"] * 6 + ["end", "limit"])


@given(
    st.lists(st.dictionaries(st.integers(0, 3), EVENTS, min_size=1), min_size=20, max_size=60),
    st.integers(1, 12),
    st.sampled_from([0, 7]),
)
def test_each_step_is_trained_on_once_with_the_same_advantage_as_in_a_single_rollout(
    events, horizon, group
):
    labels = iter(range(1000))
    messages = [
        [(agent, label := next(labels), label % 5, event) for agent, event in message.items()]
        for message in events
    ]
    expected_steps = list_training_steps(iter_rollouts(None, messages, group), horizon=horizon)
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise an agent with a long gap between decisions counts as inactive.
        patch.setattr(scheduler_module, "_AGENT_COUNT_MARGIN", 1000)
        rollouts = list(iter_rollouts(make_settings(4, time_horizon=horizon), messages, group))
    assert list_training_steps(rollouts, horizon=horizon) == expected_steps


@pytest.mark.parametrize("agent_count", [1, 16, 300])
def test_lookahead_follows_gamma_and_lambda_at_any_agent_count(agent_count):
    # 0.5 ** 4 is above 0.05 and 0.5 ** 5 below, so each advantage has 5 rewards or more.
    settings = make_settings(gamma=0.5, time_horizon=1000)
    *rollouts, _ = iter_rollouts(settings, make_lockstep_messages(agent_count, 40))
    assert len(rollouts) >= 4
    for rollout in rollouts:
        advantages = compute_gae(rollout, np.zeros(len(rollout.reward)), 0.5, 1, 1000)
        assert advantages[rollout.training_indices].min() == 1 + 1 / 2 + 1 / 4 + 1 / 8 + 1 / 16
        assert rollout.deferred.sum() == 4 * agent_count
        assert max(4, agent_count) <= len(rollout.training_indices) <= max(8, 8 * agent_count)


def test_short_episodes_keep_updates_at_buffer_size():
    messages = [
        [(agent, 0, 1, "end" if tick % 3 == 2 else "decide") for agent in range(10)]
        for tick in range(300)
    ]
    *rollouts, _ = iter_rollouts(make_settings(100, time_horizon=1000), messages)
    assert [len(rollout.training_indices) for rollout in rollouts] == [100] * 20


def test_recurrent_policies_train_on_complete_sequences():
    network_settings = {"memory": {"sequence_length": 4}}
    settings = make_settings(gamma=0, network_settings=network_settings)
    *rollouts, _ = iter_rollouts(settings, make_lockstep_messages(7, 30))
    assert len(rollouts) >= 4
    assert {len(rollout.training_indices) % (7 * 4) for rollout in rollouts} == {0}


@pytest.mark.parametrize("memory", [None, {"sequence_length": 4}])
def test_agents_that_stop_deciding_neither_starve_updates_nor_accumulate(memory):
    # Each tick has 4 agents, and each agent decides 4 times.
    messages = [[(tick + offset, 0, 1, "decide") for offset in range(4)] for tick in range(3000)]
    settings = make_settings(32, time_horizon=8, network_settings={"memory": memory})
    *rollouts, _ = iter_rollouts(settings, messages)
    assert sum(len(rollout.training_indices) for rollout in rollouts) > 8800
    assert max(len(rollout.reward) for rollout in rollouts) < 300


def test_detached_agent_keeps_its_episode_totals():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    for reward in (0, 2):
        add_rows(buffer, (1, 0, reward, "decide"), (2, 0, 0, "decide"))
    buffer.detach_idle_agents(1)
    assert len(buffer.pop_rollout().carried_indices) == 1
    assert add_rows(buffer, (1, 0, 3, "end")) == [EpisodeResult(5, 2, final_reward=3)]
    assert buffer.step_count == 0


@pytest.mark.parametrize("first_step", [0, 1_000_000])
def test_a_short_run_or_resume_with_many_agents_still_has_updates(first_step):
    settings, messages = make_settings(max_steps=first_step + 6000), make_lockstep_messages(100, 61)
    *rollouts, _ = iter_rollouts(settings, messages, first_step=first_step)
    assert len(rollouts) >= 2


def test_rollout_size_is_logged_and_included_in_the_memory_estimate(caplog, monkeypatch):
    caplog.set_level("INFO", "unity_ppo")
    settings, buffer = make_settings(), RolloutBuffer(SCALAR_SPEC, 8)
    rollout_scheduler = RolloutScheduler(settings, buffer)
    for rows in make_lockstep_messages(100, 2):
        add_rows(buffer, *rows)
    rollout_scheduler.poll_progress()

    def check_rollout():
        estimator = memory_estimate.MemoryEstimator()
        batch = make_default_batch(SCALAR_SPEC, np.arange(1), [np.zeros((1, 1))])
        estimator.add_behavior("B", SCALAR_SPEC, batch, settings)
        estimator.check_rollout("B", rollout_scheduler)

    check_rollout()
    assert "about 100 agents, a rollout contains up to about 8,400 steps" in caplog.text
    monkeypatch.setattr(memory_estimate, "_get_total_memory", lambda: 2**20)
    with pytest.raises(InputError, match=r"a rollout of 8,400 steps.*Lower --num-envs"):
        check_rollout()
