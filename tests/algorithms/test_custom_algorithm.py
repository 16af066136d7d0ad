"""Tests of `algorithm: module:Class`. Importing the module creates a marker file, `executed`."""

import re
import sys
from pathlib import Path

import gymnasium
import pytest
import torch

import unity_ppo
from tests.algorithms.helpers import (
    HYBRID_SPEC,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from tests.command import use_fork_server
from unity_ppo.algorithms.cuda_graph import capture_cuda_graph
from unity_ppo.algorithms.custom import load_custom_algorithm
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.ppo import PPO
from unity_ppo.config.trust import STATE_DIRECTORY_VARIABLE
from unity_ppo.errors import InputError

DOC_TEXT = (Path(__file__).parents[2] / "docs" / "custom_algorithms.md").read_text("utf-8")
LOSS_SOURCE, ALGORITHM_SOURCE = re.findall(r"```python\n(.*?)```", DOC_TEXT, re.DOTALL)
EXTRA_SOURCE = """
import pathlib
pathlib.Path("executed").touch()

class Untyped(Awr):
    def __init__(self, *arguments, scale):
        pass
"""


@pytest.fixture(autouse=True)
def user_module(cli, tmp_path, monkeypatch):
    monkeypatch.setenv(STATE_DIRECTORY_VARIABLE, str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_algorithms.py").write_text(LOSS_SOURCE + ALGORITHM_SOURCE + EXTRA_SOURCE)
    yield
    sys.modules.pop("my_algorithms", None)


def test_documented_algorithm_learns_and_its_run_needs_no_import(project, cli, monkeypatch):
    flags = ["--set=algorithm=my_algorithms:Awr", "--set=algorithm_settings.temperature=0.5"]
    flags += ["--gym=CartPole-v1", "--num-envs=16", "--lockstep", "--seed=0", "--max-steps=12000"]
    project.run_in_process("train", "quick.yaml", *flags)
    assert project.read_metric("CartPole-v1", "Losses/AWR Loss")
    Path("executed").unlink()

    monkeypatch.setenv(STATE_DIRECTORY_VARIABLE, "other_user")
    assert "my_algorithms:Awr" in cli("check", "results/ppo/configuration.yaml")
    cli("export", "ppo")
    (result,) = cli.run_json("eval", "ppo", "--episodes=16")["results"]
    # A random policy has a return of about 22.
    assert result["return"]["mean"] > 60
    cli("train", "--resume", expected_code=2)
    assert "--set algorithm=my_algorithms:Awr" in cli.stderr
    assert not Path("executed").exists()


def test_overriding_one_behavior_does_not_trust_the_class_of_another(cli):
    Path("results/ppo").mkdir(parents=True)
    behaviors = "behaviors: {A: {algorithm: 'a:A'}, B: {algorithm: 'my_algorithms:Awr'}}"
    Path("results/ppo/configuration.yaml").write_text(behaviors)
    flags = ["--resume", "--gym=CartPole-v1", "--set=behaviors.A.algorithm=b:B"]
    cli("train", *flags, expected_code=2)
    assert "algorithm=my_algorithms:Awr" in cli.stderr and "b:B" not in cli.stderr
    assert not Path("executed").exists()


def test_python_api_accepts_a_class_that_cannot_be_imported(project, monkeypatch):
    class ReportingPpo(PPO):
        def __init__(self, *arguments, count=1):
            super().__init__(*arguments)
            self.count = count

        def update(self, rollout, step, deadline=0):
            return super().update(rollout, step, deadline) | {"Count": self.count}

    use_fork_server(monkeypatch)
    env = gymnasium.make_vec("CartPole-v1", 16)
    settings = {"algorithm": ReportingPpo, "algorithm_settings": {"count": "7"}, "lockstep": True}
    unity_ppo.train("quick.yaml", env, quiet=True, **settings)
    assert set(project.read_metric("CartPole-v1", "Count")) == {7}


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_documented_loss_changes_the_update_only_by_its_term(trainer_type):
    def compute_updated_norm(**settings):
        algorithm = make_algorithm(HYBRID_SPEC, trainer_type=trainer_type, **settings)
        (rollout,) = collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(8))
        algorithm.update(rollout, 0)
        return sum(values.square().sum() for values in algorithm.actor.backbone.parameters())

    norms = [
        compute_updated_norm(algorithm="my_algorithms:PenalizedPpo", algorithm_settings=values)
        for values in ({"weight": "0"}, {"weight": "1e2"})
    ]
    assert compute_updated_norm() == norms[0] > norms[1]


def test_custom_class_runs_eagerly_in_float32():
    config = DeviceConfig(torch.device("cpu"), torch.bfloat16, 1, capture_cuda_graph)
    algorithm = make_algorithm(HYBRID_SPEC, config, algorithm="my_algorithms:PenalizedPpo")
    assert algorithm.device_config == DeviceConfig(torch.device("cpu"), torch.float32, 1)


@pytest.mark.parametrize(
    ("name", "values", "expected_message"),
    [
        ("missing_module:A", {}, "Cannot import `missing_module`"),
        ("my_algorithms:Missing", {}, "not an algorithm class"),
        ("builtins:dict", {}, "not an algorithm class"),
        ("builtins:print", {}, "not an algorithm class"),
        ("my_algorithms:OnPolicyAlgorithm", {}, "does not implement optimize"),
        ("my_algorithms:Awr", {"temprature": "1"}, "Did you mean `temperature`"),
        ("my_algorithms:Awr", {"temperature": "high"}, "temperature: should be a valid number"),
        ("my_algorithms:Untyped", {}, "`scale` requires a type annotation"),
    ],
)
def test_invalid_class_or_argument_is_rejected(name, values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_custom_algorithm(name, values)


@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("algorithm=Awr", "should be `module:Class`"),
        ("trainer_type=my_algorithms:Awr", "set `algorithm: my_algorithms:Awr`"),
        ("algorithm_settings.a=1", "requires `algorithm"),
    ],
)
def test_invalid_setting_is_rejected(cli, assignment, expected_message):
    cli("check", "cartpole.yaml", "--set", assignment, expected_code=2)
    assert expected_message in cli.stderr
