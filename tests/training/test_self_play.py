import pytest

from unity_ppo.config.self_play import SelfPlaySettings
from unity_ppo.training.self_play import OpponentPool, SelfPlayScheduler


def make_pool(**settings):
    return OpponentPool(SelfPlaySettings(save_steps=10, swap_steps=5, **settings), "seed", {}, [])


def make_scheduler(*pools, resumed_team=None):
    scheduler = SelfPlayScheduler(resumed_team)
    for team, pool in enumerate(pools):
        scheduler.register_team(team, pool)
    return scheduler


@pytest.mark.parametrize(
    ("final_reward", "expected_change"), [(0.1, 10 / 11), (0, 9 / 22), (-3, -1 / 11)]
)
def test_elo_change_is_actual_minus_expected_score_and_zero_sum(final_reward, expected_change):
    # At a rating difference of -400, the expected score is 1/11.
    pool, opponent_pool = make_pool(), make_pool(initial_elo=1600)
    make_scheduler(pool, opponent_pool).update_elo(pool, final_reward)
    assert (pool.latest.elo, opponent_pool.latest.elo) == pytest.approx(
        (1200 + expected_change, 1600 - expected_change)
    )


def test_match_against_the_latest_policy_leaves_elo_unchanged():
    pool = make_pool()
    make_scheduler(pool, pool).update_elo(pool, 1)
    assert pool.latest.elo == 1200


def test_snapshots_are_limited_to_the_window_and_sampled_uniformly():
    pool = make_pool(window=3, play_against_latest_model_ratio=0.25)
    make_scheduler(pool, pool)
    for step in range(56):
        pool.count_learner_steps(1, policy=step)
    assert [snapshot.policy for snapshot in pool.snapshots] == [33, 44, 55]
    sampled_policies = []
    for _ in range(2000):
        pool.count_opponent_steps(6)
        sampled_policies.append(pool.opponents[1].policy)
    assert [sampled_policies.count(policy) for policy in (None, 33, 44, 55)] == pytest.approx(
        [500] * 4, abs=70
    )


def test_learning_team_rotates_and_skips_finished_teams():
    pools = [make_pool(team_change=20) for _ in range(3)]
    scheduler, results = make_scheduler(*pools, resumed_team=1), []
    for step in range(8):
        pools[2].is_finished = step > 3
        pools[scheduler.learning_team].count_learner_steps(11, "policy")
        results.append((scheduler.maybe_switch_team(), scheduler.learning_team))
    assert [team for _, team in results] == [1, 2, 2, 0, 0, 1, 1, 0]
    assert [has_changed for has_changed, _ in results] == [False, True] * 4
