import pytest

from unity_ppo.storage.episode_sampler import SampledEpisode
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.training.return_estimator import ReturnEstimator


def add_episodes(estimator, episode, episode_count):
    estimator.add_episodes([SampledEpisode(episode, 0, 0, 0)] * episode_count, 0)


def test_group_reward_counts_once_after_resume_and_for_agents_that_end_before_the_group():
    estimator = ReturnEstimator()
    for _ in range(3):
        add_episodes(estimator, EpisodeResult(0.25, 1, group_reward=2), 10)
        add_episodes(estimator, EpisodeResult(0.75, 1, ended_before_group=True), 10)
        assert estimator.estimate.mean == pytest.approx(2.5)
        estimator = ReturnEstimator(estimator.get_recent_returns())


def test_window_is_the_fewest_complete_cohorts_with_100_episodes():
    estimator = ReturnEstimator()
    for reward, episode_count in (9, 500), (1, 150), (5, 50):
        estimator.close_cohort()
        add_episodes(estimator, EpisodeResult(reward, 1), episode_count)
    assert (estimator.estimate.mean, estimator.estimate.episode_count) == (2, 200)
