"""Tests the order of updates, snapshots and saves at three learner latencies."""

import functools
import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.training.harness import (
    TICKS_PER_UPDATE,
    Harness,
    get_policy_version,
    get_weights_version,
)
from unity_ppo.training.best_model import MAX_RETAINED_VERSIONS, PolicyHistory

parametrize_latency = pytest.mark.parametrize("latency", [0, 2, math.inf])
SELF_PLAY = {"save_steps": 130, "swap_steps": 1, "play_against_latest_model_ratio": 0, "window": 99}
CRITERIA = {"behavior": "B", "measure": "progress", "threshold": 0.5}
LESSONS = {"p": {"curriculum": [{"value": 1, "completion_criteria": CRITERIA}, {"value": 2}]}}


@pytest.fixture
def make_harness(tmp_path, monkeypatch):
    return functools.partial(Harness, tmp_path, monkeypatch)


def get_best_version(harness):
    return get_weights_version(harness.save()[1]["weights"])


def complete_lesson(harness):
    assert harness.curriculum.advance_lessons({"B": SimpleNamespace(progress=1, elo=None)})


@parametrize_latency
def test_best_is_the_version_with_the_highest_return(make_harness, latency):
    harness = make_harness(latency)
    harness.run_until_version(9, lambda version: -abs(version - 4))
    latest_checkpoint, best_checkpoint = harness.save()
    assert get_weights_version(best_checkpoint["weights"]) == 4
    assert best_checkpoint["progress"]["reward"] >= -0.5
    assert get_weights_version(latest_checkpoint["weights"]) >= 9


@parametrize_latency
def test_best_precedes_a_reward_drop_within_long_episodes(make_harness, latency):
    harness = make_harness(latency)
    episode_length = 12 * TICKS_PER_UPDATE
    harness.run_until_version(
        80, lambda version: version if version < 59 else 0, length=episode_length
    )
    assert 48 < get_best_version(harness) < 59


@parametrize_latency
def test_save_during_an_update_has_its_result_and_a_best_that_has_acted(make_harness, latency):
    harness = make_harness(latency)
    for _ in range(3 * TICKS_PER_UPDATE):
        harness.run_episode(float)
    latest_checkpoint, best_checkpoint = harness.save()
    assert get_weights_version(latest_checkpoint["weights"]) == 3
    assert get_weights_version(best_checkpoint["weights"]) == harness.acted_versions[-1]


@parametrize_latency
def test_saved_snapshots_match_the_opponent_versions(make_harness, latency):
    harness = make_harness(latency, {"self_play": SELF_PLAY})
    harness.run_until_version(8, lambda _: 1)
    saved_versions = [get_weights_version(weights) for weights in harness.save()[0]["snapshots"]]
    assert len(saved_versions) >= 5
    assert saved_versions == [
        get_policy_version(snapshot.policy) for snapshot in harness.trainer._pool.snapshots
    ]
    assert harness.opponent_versions <= set(saved_versions)


def test_self_play_keeps_the_best_rated_version_until_no_match_is_rated(make_harness):
    harness = make_harness(behavior={"self_play": SELF_PLAY})
    harness.run_until_version(8, lambda version: 1 if version < 4 else -1)
    assert get_best_version(harness) == 3
    harness.run_until_version(14, lambda _: 0, is_truncated=True)
    assert get_best_version(harness) == 14


def test_episodes_of_an_earlier_lesson_neither_stop_training_nor_set_the_best(make_harness):
    harness = make_harness(behavior={"stop_at_reward": 50}, parameters=LESSONS)
    harness.run_until_version(2, lambda _: 100)

    def complete_lesson_during_episode(_):
        complete_lesson(harness)
        return 10_000

    harness.run_episode(complete_lesson_during_episode)
    harness.run_until_version(5, float)
    assert not harness.trainer.is_finished
    assert harness.save()[1]["progress"]["reward"] < 5
    harness.run_until_version(99, lambda _: 51)
    assert harness.trainer.is_finished and harness.acted_versions[-1] < 8


def test_plateau_stops_training_and_ties_select_the_newer_version(make_harness):
    harness = make_harness(behavior={"stop_on_plateau": 3 * 160})
    harness.run_until_version(99, lambda version: min(version, 2))
    # Each rollout starts with a tick of the previous version, so the 4th is the first to average 2.
    assert harness.trainer.step == (4 + 3) * 160
    assert get_best_version(harness) == 6


@pytest.mark.parametrize(
    ("saved_options", "resume_options", "is_replaced"),
    [
        ({}, {}, False),
        ({"parameters": LESSONS}, {}, True),
        ({"parameters": {"p": 1}}, {"parameters": {"p": 1}}, False),
        ({"parameters": {"p": 1}}, {"parameters": {"p": 2}}, True),
        ({"behavior": {"self_play": SELF_PLAY}}, {}, True),
    ],
)
@pytest.mark.parametrize("is_older_checkpoint", [False, True])
def test_resume_replaces_a_best_model_with_an_incomparable_score(
    make_harness, saved_options, resume_options, is_replaced, is_older_checkpoint
):
    harness = make_harness(**saved_options)
    if saved_options.get("parameters") == LESSONS:
        complete_lesson(harness)
    harness.run_until_version(3, lambda _: 9)
    _, best_checkpoint = harness.save()
    if is_older_checkpoint:
        del best_checkpoint["progress"]["judge"]["measure"]
        torch.save(best_checkpoint, harness.run.get_checkpoint_path("B", "best"))
    resumed_harness = make_harness(resume=True, **resume_options)
    assert resumed_harness.trainer.mean_return == (None if is_replaced else 9)
    resumed_harness.run_until_version(7, lambda _: 1)
    assert (get_best_version(resumed_harness) > 3) == is_replaced


def test_history_is_bounded_and_evenly_spread():
    history = PolicyHistory()
    for version in range(1, 101):
        history.add_version(version)
    versions = history.versions
    assert len(versions) == MAX_RETAINED_VERSIONS and versions[-3:] == [98, 99, 100]
    gaps = [version - previous_version for previous_version, version in pairwise(versions)]
    assert max(gaps) < 40
