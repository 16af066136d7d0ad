"""Tests the sampling, inference and validation of `self_play.opponents`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.command import MANY_AGENTS_ARGS, in_process
from tests.fixtures import get_fixture_path
from tests.models import make_incorrect_model, make_optimal_model, save_model
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.config.self_play import SelfPlaySettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, make_default_batch
from unity_ppo.export.exporter import export_model
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.policy import Policy
from unity_ppo.networks.actor import Actor
from unity_ppo.training.fixed_opponents import load_opponents
from unity_ppo.training.self_play import OpponentPool, SelfPlayScheduler

REWARD_TAG = "Environment/Cumulative Reward"


def make_pool(state=(), **settings):
    settings = SelfPlaySettings(opponents=["a", "b"], **settings)
    return OpponentPool(settings, "seed", dict(state), [], {"a": "a", "b": "b"})


def load_opponent(path, spec):
    settings = RunSettings(default_settings={"self_play": {"opponents": [str(path)]}})
    return load_opponents(settings, "B", spec)[str(path)]


def write_run(directory, **models):
    for behavior, model in models.items():
        save_model(model, directory / f"{behavior}.onnx")
        (directory / behavior).mkdir()
        (directory / behavior / "checkpoint.pt").touch()


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    [
        ({}, {"a": 500, "b": 500, "snapshot": 500, None: 500}),
        ({"fixed_opponent_ratio": 1}, {"a": 1000, "b": 1000}),
        ({"fixed_opponent_ratio": 0, "frozen": True}, {"a": 1000, "b": 1000}),
    ],
)
def test_fixed_opponents_are_mixed_with_the_pool(settings, expected_counts):
    pool, counts = make_pool(**settings), Counter()
    pool.count_learner_steps(1, "snapshot")
    for _ in range(2000):
        pool.add_team(1)
        counts[pool.opponents[1].policy] += 1
    assert counts == pytest.approx(expected_counts, abs=70)


def test_frozen_team_never_learns_and_its_ratings_are_restored_by_name():
    frozen_pool, pool = make_pool(frozen=True), make_pool(team_change=1)
    frozen_pool.is_finished, scheduler = True, SelfPlayScheduler()
    scheduler.register_team(0, frozen_pool)
    scheduler.register_team(1, pool)
    pool.count_learner_steps(5, "snapshot")
    assert (scheduler.maybe_switch_team(), scheduler.learning_team) == (False, 1)
    scheduler.update_elo(pool, 1)
    restored_opponents = make_pool(frozen_pool.state_dict()).fixed_opponents
    assert restored_opponents[frozen_pool.opponents[0].policy].elo == 1199.5


@pytest.mark.parametrize("for_barracuda", [False, True])
def test_opponent_has_its_own_recurrent_state_and_buffer_layout(tmp_path, for_barracuda):
    spec = BehaviorSpec((ObservationSpec((3,)), ObservationSpec((4, 2))), 2, (3,))
    torch.manual_seed(0)
    opponent = Actor(spec, NetworkSettings(hidden_units=8, memory={"memory_size": 8}))
    for weights in opponent.parameters():
        weights.data.normal_(std=0.5)
    (tmp_path / "a.onnx").write_bytes(export_model(opponent, True, {}, for_barracuda))
    oracle = Policy(OnnxModel(export_model(opponent, True, {})))
    settings = NetworkSettings(hidden_units=4, memory={"memory_size": 4})
    model = RolloutModelSerializer(Actor(spec, settings), settings, None).serialize(0)
    snapshots = {1: load_opponent(tmp_path / "a.onnx", spec)}
    assignment = PolicyAssignment(0, SerializedPolicy(model), snapshots)
    runner, rng = PolicyRunner("B", spec, memory_size=4), np.random.default_rng(0)
    for step in range(9):
        if step == 3:
            runner.delete_state(1)
            oracle.reset([1])
        if step == 6:
            runner.set_policies(assignment._replace(snapshots={}))
            oracle.reset()
        runner.set_policies(assignment)
        observations = [rng.normal(size=(3, *sensor.shape)).astype("f") for sensor in spec.sensors]
        batch = make_default_batch(spec, np.arange(3), observations)
        actions, _ = runner.act(batch._replace(team=np.array([0, 1, 1])))
        expected_actions = oracle.act([values[1:] for values in observations], agents=[1, 2])
        np.testing.assert_allclose(actions.continuous[1:], expected_actions.continuous, atol=1e-5)
        assert actions.discrete[1:].tolist() == expected_actions.discrete.tolist()


def test_model_from_mlagents_learn_is_an_opponent():
    path = get_fixture_path("models/3DBall.onnx")
    spec = BehaviorSpec((ObservationSpec((8,)),), continuous=2)
    runner, policy = PolicyRunner("B", spec, memory_size=0), load_opponent(path, spec)
    runner.set_policies(PolicyAssignment(0, policy, {0: policy}))
    observations = [np.zeros((2000, 8), np.float32)]
    actions, _ = runner.act(make_default_batch(spec, np.arange(2000), observations))
    expected_actions = Policy.read(path).act(observations)
    expected_mean = expected_actions.continuous.mean(0)
    assert actions.continuous.mean(0) == pytest.approx(expected_mean, abs=0.05)


@in_process
def test_subprocess_collectors_play_only_the_fixed_opponent_also_after_a_resume(project):
    write_run(project.directory / "results" / "old", Duel=make_incorrect_model(6))
    section = {"opponents": ["old"], "fixed_opponent_ratio": 1, "team_change": 700}
    flags = [f"--set=self_play={json.dumps(section)}", "--num-envs=2", "--collectors=2"]
    project.train_scene("duel", *flags, "--max-steps=1000", player_args=MANY_AGENTS_ARGS)
    # This opponent never scores, so a random policy wins 1 - (5 / 6) ** 3 of the matches.
    assert project.read_metric("Duel", REWARD_TAG)[0] > 0.3
    save_model(make_optimal_model(6), project.directory / "results" / "old" / "Duel.onnx")
    project.run_command("train", "--resume", "--max-steps=2000")
    assert project.read_metric("Duel", REWARD_TAG)[-1] < -0.8


@in_process
def test_frozen_behavior_is_neither_trained_nor_exported(project):
    models = {"Attacker": make_optimal_model(6), "Defender": make_incorrect_model(5)}
    write_run(project.directory / "results" / "old", **models)
    flags = ["--set=self_play.team_change=300", "--set=behaviors.Attacker.self_play.frozen=true"]
    flags += ["--set=behaviors.Attacker.self_play.opponents=[old]", "--max-steps=1000"]
    flags += ["--set=behaviors.Defender={}"]
    output = project.train_scene("siege", *flags, player_args=MANY_AGENTS_ARGS)
    assert "Frozen" in output and "Increase it" not in output
    assert project.read_metric("Defender", REWARD_TAG)[0] < -0.8
    assert not list(project.run_directory.glob("Attacker*"))


@in_process
def test_incompatible_opponent_is_rejected_before_training(project):
    save_model(make_optimal_model(5), project.directory / "a.onnx")
    output = project.train_scene("duel", "--set=self_play.opponents=[a.onnx]", expected_code=2)
    assert "a.onnx has observations [5]" in output and "Duel has observations [6]" in output
    assert not list(project.run_directory.rglob("*.pt"))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{opponents: [olde]}", "Did you mean `old`"),
        ("{opponents: [old@500]}", "has no checkpoint '500'"),
        ("{opponents: [pair]}", "has no behavior `Duel`, only A, B"),
        ("{opponents: [a.yaml]}", "not a model in ONNX format"),
        ("{opponents: [ppo]}", "is in the current run"),
        ("{frozen: true}", "`frozen` requires"),
    ],
)
def test_invalid_opponent_is_rejected_before_a_launch(cli, section, message):
    model = make_optimal_model(6)
    for name in ("old", "ppo"):
        write_run(Path("results", name), Duel=model)
    write_run(Path("results/pair"), A=model, B=model)
    Path("a.yaml").write_text(f"behaviors: {{Duel: {{self_play: {section}}}}}")
    assert not cli("train", "a.yaml", "--force", "--env=unity-ppo-sim", expected_code=2)
    assert message in cli.stderr


def test_check_reports_only_the_missing_opponents(cli):
    write_run(Path("results/first"), B=make_optimal_model(2))
    opponents = ["first", "results/first/B.onnx", "missing.onnx", "frist", "first@5"]
    data = {"behaviors": {"B": {"self_play": {"opponents": opponents}}}}
    Path("config.yaml").write_text(json.dumps(data))
    cli("check", "config.yaml")
    lines = [line for line in cli.stderr.splitlines() if line.startswith("Missing: the opponent")]
    assert [line.split()[3] for line in lines] == ["missing.onnx", "frist:", "first@5:"]
