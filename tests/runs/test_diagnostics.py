import json
import re
import time

import numpy as np
import pytest
from scipy.signal import lfilter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from tests.fixtures import get_fixture_path
from tests.models import make_optimal_model, save_model
from tests.records import make_fake_run
from unity_ppo.runs import timers
from unity_ppo.runs.diagnostics import classify_trend, diagnose_run
from unity_ppo.runs.metrics import (
    ELO,
    ENTROPY,
    EPISODE_COUNT,
    GROUP_REWARD,
    LESSON_PREFIX,
    REWARD,
    REWARD_DENSITY,
    STEPS_PER_SECOND,
)
from unity_ppo.runs.reader import RunData, read_history

pytestmark = pytest.mark.usefixtures("cli")
NOISE = np.random.default_rng(0).normal(0, 1, 20)
SOLVED_CURVE = np.minimum(np.arange(20) * 20, 100) + NOISE
ZEROS, ONES = np.zeros(20), np.ones(20)


def get_findings(run):
    return diagnose_run(RunData.read(run))


@pytest.mark.parametrize(
    ("series", "expected_pattern"),
    [
        ({REWARD: SOLVED_CURVE}, None),
        ({REWARD: [0, *100 + NOISE[1:]]}, None),
        ({REWARD: np.minimum(np.arange(20) * 7, 100)}, None),
        ({REWARD: [1, 5, 2]}, None),
        ({REWARD: [1, 1.1, 0.9, 1] * 9 + [1, 3, 20, 100]}, "still rising"),
        ({REWARD: [100] * 12 + [99.9, 99.8, 99.9, 99.85]}, "plateaued at 99.9"),
        ({REWARD: [*SOLVED_CURVE[:17], 20, 20, 20]}, "fell"),
        ({REWARD: [*SOLVED_CURVE[:17], 2, 2, 100], EPISODE_COUNT: [24] * 17 + [1, 1, 24]}, None),
        ({REWARD: np.arange(20) * 5 + NOISE}, "still rising, from (59|60).* to 8[45]"),
        ({REWARD: [*SOLVED_CURVE[:15], *20 + NOISE[15:]]}, "fell from .* to (19|20)"),
        ({REWARD: 50 + NOISE}, "plateaued at (49|50)"),
        ({REWARD: 50 + NOISE, ELO: 1200 + SOLVED_CURVE}, None),
        ({REWARD: ZEROS, GROUP_REWARD: SOLVED_CURVE, REWARD_DENSITY: ONES}, None),
        ({REWARD: ZEROS, REWARD_DENSITY: ZEROS}, "no reward was received in 200,000 steps"),
        ({REWARD: ZEROS, REWARD_DENSITY: ONES}, "rewards sum to 0"),
        ({REWARD: ZEROS}, "was 0 in every summary"),
        ({REWARD_DENSITY: ONES}, "episodes are incomplete"),
        (
            {
                REWARD: [*SOLVED_CURVE[:15], *20 + NOISE[15:]],
                LESSON_PREFIX + "x": [0] * 15 + [1] * 5,
            },
            None,
        ),
    ],
)
def test_reward_findings(series, expected_pattern):
    messages = get_findings(
        make_fake_run("a", {tag: list(map(float, values)) for tag, values in series.items()})
    )
    assert len(messages) == bool(expected_pattern), messages
    assert not expected_pattern or re.search(expected_pattern, messages[0]), messages


@pytest.mark.parametrize(("summary_count", "correlation"), [(16, 0), (50, 0), (50, 0.8)])
def test_noise_is_rarely_classified_as_a_trend(summary_count, correlation):
    noise = np.random.default_rng(1).normal(size=(400, summary_count))
    trends = map(classify_trend, lfilter([1], [1, -correlation], noise))
    assert sum(bool(trend and trend.direction != "plateau") for trend in trends) <= 20


def test_noisy_rise_is_rarely_classified_as_a_plateau():
    curves = np.linspace(0, 10, 8) + np.random.default_rng(1).normal(0, 2, (400, 8))
    trends = map(classify_trend, curves)
    assert sum(bool(trend and trend.direction == "plateau") for trend in trends) <= 20


def test_raising_max_steps_is_suggested_only_at_max_steps():
    for max_steps, suggestion in ((200_000, "Raise max_steps"), (5_000_000, "Continue training")):
        settings = {"default_settings": {"max_steps": max_steps}}
        run = make_fake_run(str(max_steps), {REWARD: range(20)}, settings=settings)
        assert suggestion in get_findings(run)[0]


def test_timers_of_release_0_2_report_no_learner_bottleneck():
    run = make_fake_run("a", {REWARD: [1]})
    stages = {"source": 62, "start": 2, "act": 2, "record": 1, "await_learner": 35, "learn": 50}
    children = {stage: {"total": seconds} for stage, seconds in stages.items()}
    run.timers_path.write_text(json.dumps({"children": children}))
    assert RunData.read(run).timing_profile.get_fraction("source") == 0.62
    assert get_findings(run) == []


def test_deterministic_discrete_branches_alone_are_not_a_hybrid_entropy_collapse():
    run = make_fake_run("a", {REWARD: [1, 2], ENTROPY: [1.42 + np.log(6), -0.5]})
    hybrid_model_path = get_fixture_path("models/hybrid0vis8vec_2c_2_3d_v2_0.onnx")
    run.get_model_path("Ball").write_bytes(hybrid_model_path.read_bytes())
    assert get_findings(run) == []


@pytest.mark.parametrize(
    ("is_continuous", "final_entropy", "is_collapsed"),
    [(False, 0.3, False), (False, 0.01, True), (True, 0.01, False), (True, -1.7, True)],
)
def test_entropy_threshold_depends_on_the_action_type(is_continuous, final_entropy, is_collapsed):
    run = make_fake_run("a", {REWARD: [1, 2], ENTROPY: [1.42, final_entropy]})
    if is_continuous:
        run.get_model_path("Ball").write_bytes(get_fixture_path("models/3DBall.onnx").read_bytes())
    else:
        save_model(make_optimal_model(4), run.get_model_path("Ball"))
    matches = ["entropy has collapsed" in message for message in get_findings(run)]
    assert matches == [True] * is_collapsed


@pytest.mark.parametrize(
    ("lessons", "finding_count"), [([0, 1, 1, 1], 1), ([0, 0, 0, 1], 0), ([2] * 4, 0)]
)
def test_stalled_lesson_is_reported(lessons, finding_count):
    settings = {"environment_parameters": {"wall": {"curriculum": [{}, {}, {}]}}}
    messages = get_findings(
        make_fake_run("a", {REWARD: [1] * 4, LESSON_PREFIX + "wall": lessons}, settings=settings)
    )
    matches = ["in lesson 1 of 0 to 2 since step 20,000" in message for message in messages]
    assert matches == [True] * finding_count


@pytest.mark.parametrize(
    ("seconds", "source", "num_envs", "expected_text"),
    [
        ({"game": 8, "act": 2, "start": 99}, "unity-player", 2, "80% of the time. Add players"),
        ({"game": 8, "act": 2}, "unity-player", 8, "reduce the cost per step (--no-graphics"),
        ({"game": 8, "act": 2}, "unity-editor", 1, "build a player"),
        ({"game": 3, "await_learner": 7}, "unity-player", 2, "Learning is the bottleneck"),
        ({"game": 3, "transport": 4, "act": 3}, "unity-player", 2, "70% of the time, for 4 agents"),
        ({"game": 4, "act": 4, "await_learner": 2}, "unity-player", 2, None),
        ({"game": 1}, "unity-player", 2, None),
    ],
)
def test_bottleneck_findings(monkeypatch, seconds, source, num_envs, expected_text):
    monkeypatch.setattr(timers, "count_usable_cores", lambda: 8)
    settings = {"env_settings": {"num_envs": num_envs}}
    messages = get_findings(
        make_fake_run("a", {REWARD: [1]}, settings=settings, stage_seconds=seconds, source=source)
    )
    assert [expected_text in message for message in messages] == [True] * bool(expected_text)


def test_history_excludes_repeated_steps_and_downtime_after_a_resume(tmp_path):
    rows = [(100, 1, 0), (200, 2, 1), (300, 3, 2), (200, 4, 9000), (300, 5, 9001)]
    lines = [
        json.dumps({REWARD: reward, STEPS_PER_SECOND: 50, "step": step, "time": timestamp})
        for step, reward, timestamp in rows
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, lines[0][:20]]))
    assert read_history(tmp_path)[REWARD] == [(100, 2, 1), (200, 4, 4), (300, 6, 5)]


def test_history_of_mlagents_learn_is_read_from_its_event_files(tmp_path):
    writer = EventsWriter(str(tmp_path / "events"))
    (path,) = tmp_path.glob("events*")
    start_time = time.time()
    for step, seconds, tag in [(100, 10, REWARD), (100, 10, ENTROPY), (200, 30, REWARD)]:
        summary = {"value": [{"tag": tag, "simple_value": step / 50}]}
        writer.write_event(Event(wall_time=start_time + seconds, step=step, summary=summary))
    writer.close()
    path.write_bytes(path.read_bytes() + b"\x40a truncated record")
    points = read_history(tmp_path)[REWARD]
    np.testing.assert_allclose(points, [(100, 10, 2), (200, 30, 4)], atol=2)
    assert [point.value for point in points] == [2, 4]
