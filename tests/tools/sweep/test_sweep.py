import json
import signal
from types import SimpleNamespace

import pytest

from tests.command import SEED, posix_only
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.loader import load_config, load_config_data
from unity_ppo.errors import InputError
from unity_ppo.runs.metrics import ELO, LESSON_PREFIX, MEAN_RETURN, REWARD
from unity_ppo.tools.sweep.plan import (
    ScorePoint,
    SweepStore,
    TrialResult,
    format_ranking,
    make_plan,
    rank_configs,
)
from unity_ppo.training.callbacks import Summarized

LEARNING_RATE_KEY = "hyperparameters.learning_rate"


def make_cartpole_plan(search, **sweep):
    data = {
        "env_settings": {"gym_id": "CartPole-v1", "seed": 3},
        "sweep": {"search": search} | sweep,
    }
    return make_plan(
        load_config_data(data).settings, lambda overrides: load_config_data(data, overrides)
    )


def test_each_sample_is_combined_with_the_full_grid_and_the_same_seeds():
    search = {
        LEARNING_RATE_KEY: {"log_uniform": [1e-4, 1e-2]},
        "network_settings.hidden_layers": [[8], [4, 4]],
    }
    plan = make_cartpole_plan(search, samples=3, seeds=2)
    behaviors = [config.settings["default_settings"] for config in plan.variants]
    learning_rates = [behavior["hyperparameters"]["learning_rate"] for behavior in behaviors]
    hidden_layers = [behavior["network_settings"]["hidden_layers"] for behavior in behaviors]
    assert hidden_layers == [[8], [4, 4]] * 3
    assert learning_rates[::2] == learning_rates[1::2] and len(set(learning_rates)) == 3
    assert all(1e-4 <= learning_rate <= 1e-2 for learning_rate in learning_rates)
    assert [seed for *_, seed in plan.iter_trials()] == [3] * 6 + [10_003] * 6
    assert plan == make_cartpole_plan(search, samples=3, seeds=2)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"hyperparameters.learning_rat": [1, 2]}, "Did you mean `learning_rate`"),
        ({"network_settings.hiden_units": [1, 2]}, "Did you mean `hidden_units`"),
        ({LEARNING_RATE_KEY: {"log_uniform": [0, 1]}}, "greater than 0"),
        ({LEARNING_RATE_KEY: {"uniform": [0, 1], "choice": [1]}}, "one of"),
        ({"trainer_type": ["a2c"], "hyperparameters.num_epoch": [1, 2]}, "ignored"),
        ({LEARNING_RATE_KEY: [1]}, "trials, got 1"),
        ({key: list(range(1, 200)) for key in ("max_steps", "time_horizon")}, "39,601"),
    ],
)
def test_invalid_search_is_rejected(search, message):
    with pytest.raises(InputError, match=message):
        make_cartpole_plan(search)


def test_ranking_averages_seeds_and_sorts_finished_configs_first(tmp_path):
    plan = make_cartpole_plan({LEARNING_RATE_KEY: [1, 2, 3, -4]}, seeds=2)
    store = SweepStore(tmp_path)
    for seed, final_score in enumerate((8, 12)):
        store.write_result(f"trial-0-{seed}", TrialResult(state="stopped", history=[(0.25, 99)]))
        store.write_result(
            f"trial-1-{seed}", TrialResult(state="finished", history=[(0.5, 50), (1, 9)])
        )
        history = [(0.5, 0), (0.9, final_score - 1), (1, final_score + 1)]
        store.write_result(f"trial-2-{seed}", TrialResult(state="finished", history=history))
    lines = [line.split()[1:] for line in format_ranking(rank_configs(plan, store)).splitlines()]
    assert lines[1] == ["trial-2-*", "3", "10.000", "+/-", "2.828", "2", "finished"]
    assert [line[1] for line in lines[2:]] == ["2", "1", "-4"]
    assert lines[-1][-2:] == ["not", "valid"]


def test_asha_stops_trials_early_and_never_at_max_steps(tmp_path):
    pytest.importorskip("ray")
    from unity_ppo.tools.sweep.ray_tune import _make_asha_scheduler, make_result

    plan, store = make_cartpole_plan({LEARNING_RATE_KEY: [1, 2]}), SweepStore(tmp_path)
    history = [(progress, 5) for progress in (0.125, 0.25, 0.5, 1)]
    store.write_result("trial-0-0", TrialResult(state="finished", history=history))
    scheduler, decisions = _make_asha_scheduler(plan, store), []
    trials = {"low score": (0, [4]), "late decline": (0, [6, 6, 6, 0]), "later lesson": (1, [-900])}
    for name, (stage, scores) in trials.items():
        scheduler.on_trial_add(None, trial := SimpleNamespace(trial_id=name))
        for (progress, _), score in zip(history, scores, strict=False):
            result = make_result(ScorePoint(progress, score, stage))
            decisions.append(scheduler.on_trial_result(None, trial, result))
    assert decisions == ["STOP"] + ["CONTINUE"] * 5


def test_ranking_sorts_by_descending_lesson_and_scores_only_that_lesson(tmp_path):
    plan, store = make_cartpole_plan({LEARNING_RATE_KEY: [1, 2]}), SweepStore(tmp_path)
    store.write_result(
        "trial-0-0", TrialResult(state="finished", history=[(0.9, 50, 0), (1, 50, 0)])
    )
    store.write_result(
        "trial-1-0", TrialResult(state="finished", history=[(0.9, 60, 1), (1, 3, 2)])
    )
    first_entry, second_entry = rank_configs(plan, store)
    assert [(first_entry.index, first_entry.scores), (second_entry.index, second_entry.scores)] == [
        (1, [3]),
        (0, [50]),
    ]


@pytest.mark.parametrize(
    ("settings", "metric", "expected_score"),
    [({"trainer_type": "poca"}, None, 0.8), ({"self_play": {}}, None, 1300), ({}, REWARD, 0)],
)
def test_default_metric_includes_group_rewards_and_is_the_elo_in_self_play(
    settings, metric, expected_score
):
    pytest.importorskip("ray")
    from unity_ppo.tools.sweep.ray_tune import make_score_point

    metrics = {
        REWARD: 0,
        MEAN_RETURN: 0.8,
        ELO: 1300,
        f"{LESSON_PREFIX}a": 2,
        f"{LESSON_PREFIX}b": 1,
    }
    behavior = BehaviorSettings(max_steps=100, **settings)
    assert make_score_point(Summarized("B", 50, metrics), behavior, metric) == (
        0.5,
        expected_score,
        3,
    )


@posix_only
@pytest.mark.slow
def test_sweep_continues_after_a_failure_resumes_and_stops_a_low_scoring_trial(project):
    pytest.importorskip("ray")
    flags = ["quick.yaml", "--gym=CartPole-v1", "--num-envs=16", "--max-steps=12000", "--lockstep"]
    trainable_settings, frozen_settings = (
        f"{{hyperparameters: {{learning_rate: {value}}}}}" for value in (5e-3, 0)
    )
    search_flags = [
        "--search",
        f"default_settings=[{trainable_settings}, {{init_path: absent.pt}}, {frozen_settings}]",
        "--asha",
        f"--seed={SEED + 1}",
        "--set=sweep.cpus_per_trial=999",
    ]
    sweep_directory = project.directory / "results" / "sweep"
    process = project.start_command("sweep", *flags, *search_flags)
    project.wait_for_output("trial-1-0 failed")
    process.send_signal(signal.SIGINT)
    assert "Pass --resume to run them" in project.wait_for_exit(process)
    model_mtime = (sweep_directory / "trial-0-0" / "CartPole-v1.onnx").stat().st_mtime_ns

    output = project.run_command("sweep", "quick.yaml", "--resume")
    assert "2 trials remaining" in output
    paths = [sweep_directory / f"run_logs/trial-{index}-0.json" for index in range(3)]
    results = [json.loads(path.read_text()) for path in paths]
    assert [result["state"] for result in results] == ["finished", "failed", "stopped"]
    assert (sweep_directory / "trial-0-0" / "CartPole-v1.onnx").stat().st_mtime_ns == model_mtime
    assert (sweep_directory / "trial-2-0" / "CartPole-v1.onnx").exists()
    best_settings = load_config(str(sweep_directory / "best.yaml")).settings
    assert best_settings.default_settings.hyperparameters.learning_rate == 5e-3
    assert best_settings.checkpoint_settings.run_id == "ppo"
