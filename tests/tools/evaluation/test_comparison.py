"""Tests the comparison table, the round robin and the levels, with models of known strength."""

import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import unity_ppo
from tests.models import make_incorrect_model, make_linear_model, make_optimal_model, save_model
from unity_ppo.tools.evaluation.results import format_report
from unity_ppo.tools.evaluation.round_robin import RoundRobin, format_round_robin


def make_model_with_accuracy(accuracy, action_count=6, **metadata):
    """Return a model that selects the observed action with the probability `accuracy`."""
    logit = math.log(accuracy * (action_count - 1) / (1 - accuracy))
    return make_linear_model(logit * np.eye(action_count), **metadata)


def write_run(name, scene, models):
    """Write a run in mlagents-learn's layout. `models` maps each behavior to models by step."""
    directory = Path("results", name)
    for behavior, step_models in models.items():
        for step, model in step_models.items():
            save_model(model, directory / behavior / f"{behavior}-{step}.onnx")
            (directory / behavior / f"{behavior}-{step}.pt").touch()
        save_model(model, directory / f"{behavior}.onnx")
    env_settings = f"{{env_path: unity-ppo-sim, env_args: [--scene, {scene}]}}"
    (directory / "configuration.yaml").write_text(f"env_settings: {env_settings}")
    return directory


def write_project(package_version):
    for name in ("Assets/Models", "Packages"):
        Path("Game", name).mkdir(parents=True)
    manifest = {"dependencies": {"com.unity.ml-agents": package_version}}
    Path("Game/Packages/manifest.json").write_text(json.dumps(manifest))


class HigherActionEnv:
    """A PettingZoo parallel environment of one step, in which the higher action wins."""

    possible_agents = ("player_0", "player_1")

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, "f")), {}

    def step(self, actions):
        self.agents, outcome = [], np.sign(int(actions["player_0"]) - int(actions["player_1"]))
        rewards = {"player_0": outcome, "player_1": -outcome}
        observations = dict.fromkeys(actions, np.ones(1, "f"))
        return observations, rewards, dict.fromkeys(actions, True), {}, {}


def save_constant_models():
    """Save a model for each action of `HigherActionEnv`, and return their paths."""
    models = (make_linear_model(100 * np.eye(3)[[action]]) for action in range(3))
    return [save_model(model, Path(f"{index}.onnx")) for index, model in enumerate(models)]


def test_retained_steps_are_rated_in_one_launch_and_exported_as_levels(cli):
    accuracies = {100: 0.17, 900: 0.55, 1000: 0.95, 5000: 0.75}
    models = {step: make_model_with_accuracy(accuracy) for step, accuracy in accuracies.items()}
    run_directory = write_run("first", "duel", {"Duel": models})
    write_project("3.0.0")
    Path("Game/Assets/Models/Duel-hard.onnx").write_bytes(b"earlier model")
    report = cli.run_json("eval", "first", "--levels=3", "--to=Game", "--seed=0", "--episodes=60")
    assert cli.stderr.count("Launching") == 1
    assert "not significantly" not in cli.stderr
    ratings = {row["participant"]: row["rating"]["mean"] for row in report["ratings"]}
    assert sorted(ratings, key=ratings.get)[1:] == ["first@900", "first@5000", "first@1000"]
    assert [pair["matches"] for pair in report["pairs"]] == [60] * 6
    expected_paths = ["Duel-easy.onnx", "Duel-medium.onnx", "Models/Duel-hard.onnx"]
    for level, step, path in zip(report["levels"], (100, 900, 1000), expected_paths, strict=True):
        assert Path(level["paths"]["Duel"]) == Path("Game/Assets", path).resolve()
        assert Path(level["paths"]["Duel"]).read_bytes() == models[step].SerializeToString()
    assert [path.read_bytes() for path in run_directory.glob("replaced/*")] == [b"earlier model"]
    assert format_round_robin(report).splitlines()[1].split()[:2] == ["1", "first@1000"]


def test_round_robin_pairs_the_steps_of_asymmetric_behaviors_and_swaps_sides(cli):
    attackers = {10: make_incorrect_model(6), 40: make_optimal_model(6)}
    defenders = {300: make_incorrect_model(5), 900: make_incorrect_model(5)}
    write_run("first", "siege", {"Attacker": attackers, "Defender": defenders})
    report = cli.run_json("eval", "first", "--levels=2", "--episodes=4")
    names = [[Path(path).stem for path in row["models"].values()] for row in report["ratings"]]
    assert names == [["Attacker-10", "Defender-300"], ["Attacker-40", "Defender-900"]]
    # The first participant draws as the attacker, and loses as the defender.
    assert report["pairs"][0]["score"] == 0.25
    assert "hard is not significantly stronger than easy" in cli.stderr
    assert len(list(Path("results/first/levels").glob("*.onnx"))) == 4


def test_runs_of_one_behavior_are_compared_in_one_table(cli):
    models = {5: make_incorrect_model(2), 10: make_optimal_model(2)}
    write_run("old", "frames", {"Frames": models})
    write_run("new", "frames", {"Frames": {10: make_optimal_model(2)}})
    report = cli.run_json("eval", "old@5", "new", "--episodes=8")
    assert [result["return"]["mean"] for result in report["results"]] == pytest.approx([-0.2, 9.8])
    table = " ".join(format_report(report).split())
    assert "Frames old@5 8 -0.2000" in table
    assert "10 10.00 (10.00 to 10.00)" in table


def test_each_compared_model_plays_the_same_opponent(cli):
    paths = save_constant_models()
    report = unity_ppo.evaluate(
        paths, HigherActionEnv(), against=paths[1], separately=True, episodes=6
    )
    assert [result["games"]["score"] for result in report["results"]] == [0, 0.5, 1]
    assert "6-0-0 100% (61% to 100%)" in " ".join(format_report(report).split())


def test_interrupted_round_robin_rates_the_completed_pairs_and_exports_nothing(cli, monkeypatch):
    play_pair = RoundRobin._play_pair

    def stop_after_first_pair(round_robin, pair, collector, stop, console):
        episodes = play_pair(round_robin, pair, collector, stop, console)
        stop.event.set()
        return episodes

    monkeypatch.setattr(RoundRobin, "_play_pair", stop_after_first_pair)
    report = unity_ppo.evaluate(save_constant_models(), HigherActionEnv(), levels=2, episodes=5)
    assert not report["complete"]
    # With the additional draw, the points are 0.5 to 5.5.
    expected_ratings = [-200 * math.log10(11), 200 * math.log10(11)]
    ratings = [row["rating"]["mean"] for row in report["ratings"]]
    assert ratings == pytest.approx(expected_ratings, abs=0.1)
    assert not Path("levels").exists()


def test_round_robin_without_winners_is_rejected(cli):
    env, step = HigherActionEnv(), HigherActionEnv.step

    def step_with_positive_rewards(actions):
        observations, _, *flags = step(env, actions)
        return observations, dict.fromkeys(actions, 1), *flags

    env.step = step_with_positive_rewards
    with pytest.raises(unity_ppo.InputError, match="identifies no winner"):
        unity_ppo.evaluate(save_constant_models(), env, round_robin=True, episodes=20)


def test_api_evaluates_an_object_that_a_model_was_trained_on(cli):
    # The action is constant, so the pole falls in 8 to 11 steps.
    path = save_model(make_linear_model([[0, 0]] * 4, source="python"), Path("pole.onnx"))
    env = gymnasium.make_vec("CartPole-v1", 2)
    report = unity_ppo.evaluate(path, env, episodes=4, deterministic=True, seed=3, quiet=True)
    (result,) = report["results"]
    assert (report["seed"], report["complete"], result["time_scale"]) == (3, True, None)
    assert len(result["returns"]) == 4 and set(result["returns"]) <= {8, 9, 10, 11}
    with pytest.raises(unity_ppo.InputError, match="unknown key"):
        unity_ppo.evaluate(path, env, episode=4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a.onnx", "--round-robin"], "requires two models"),
        (["a.onnx", "first", "--round-robin"], "models of the same behaviors"),
        (["first", "--levels=3"], "between 2 and the number of models, 2, got 3"),
        (["first", "--levels=0"], "got 0"),
        (["first", "--to=Game"], "--to requires --levels"),
        (["first", "--levels=2", "--to=missing"], "neither a Unity project"),
        (["first", "--levels=2", "--to=Game/Assets/a.onnx"], "Pass a directory"),
        (["first", "--round-robin", "--against", "first"], "cannot have --against"),
        (["first", "--round-robin", "--gym=CartPole-v1"], "require Unity"),
        (["first", "--against", "first@all"], "a single checkpoint"),
        (["first@3"], "Choose last, best, 1, 2"),
        (["a.onnx@best"], "is a file"),
        (["first@all"] * 33, "at most 64 models, got 66"),
    ],
)
def test_invalid_arguments_are_rejected_before_a_launch(cli, flags, message):
    write_run("first", "duel", {"Duel": dict.fromkeys((1, 2), make_optimal_model(6))})
    save_model(make_optimal_model(2), Path("a.onnx"))
    write_project("3.0.0")
    assert not cli("eval", *flags, expected_code=2)
    assert message in cli.stderr
    assert "Launching" not in cli.stderr
