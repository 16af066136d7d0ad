"""Scenes with analytically known scores, for a correct trainer and for specific trainer bugs."""

import pytest

from tests.command import MANY_AGENTS_ARGS, SEED, in_process

pytestmark = in_process


def test_each_reward_is_assigned_to_the_correct_agent_and_action(project):
    # A trainer that assigns rewards to the incorrect agent scores 2.22 out of 5.
    project.train_scene(
        "identity",
        "--max-steps=16000",
        f"--seed={SEED + 1}",
        "--lockstep",
        player_args=MANY_AGENTS_ARGS,
    )
    assert 4.3 < project.read_final_reward("Identity") <= 5
    assert project.read_metric("Identity", "Identity/score")[-1] > 0.86


def test_action_masks_are_applied_and_agent_ids_are_scoped_per_player(project):
    # A masked action would make the player exit, which would end the run.
    flags = ["--max-steps=24000", "--max-lifetime-restarts=0", "--num-envs=2", "--lockstep"]
    project.train_scene("masks", *flags, f"--seed={SEED + 1}", player_args=MANY_AGENTS_ARGS)
    # Use the player's statistic: merging the agents of two players would inflate the mean reward.
    assert project.read_metric("Masks", "Masks/score")[-1] > 0.9
    assert project.read_final_reward("Masks") <= 10


def test_truncation_bootstraps_and_termination_does_not(project):
    # The policy must keep sampling both actions until the critic has learned their values.
    exploration_flags = ["--set=hyperparameters.beta=0.6", "--set=hyperparameters.buffer_size=256"]
    project.train_scene(
        "timelimit",
        *exploration_flags,
        "--max-steps=10000",
        f"--seed={SEED + 1}",
        "--lockstep",
        player_args=MANY_AGENTS_ARGS,
    )
    assert project.read_metric("TimeLimit", "TimeLimit/right_limited")[-1] > 0.9
    assert project.read_metric("TimeLimit", "TimeLimit/right_ending")[-1] > 0.9


def test_teams_late_behaviors_and_side_channels(project):
    flags = ["--max-steps=8000", "--set=environment_parameters.difficulty=2.5", "--seed=7"]
    flags += ["--num-envs=2", "--time-scale=3", "--num-areas=4"]
    output = project.train_scene("teams", *flags, player_args=["--agents", "4"])
    assert project.read_final_reward("Keeper") > 9
    assert project.read_final_reward("Striker") > 6.5
    assert {path.name for path in project.run_directory.glob("*r.onnx")} == {
        "Keeper.onnx",
        "Striker.onnx",
    }
    assert output.count("group reward is added") == 1
    assert set(project.read_metric("Striker", "Echo/difficulty")) == {2.5}
    # A round has 10 decisions for each of 4 agents, so 1,000 steps contain about 25 rounds.
    assert project.read_metric("Striker", "Teams/rounds")[2] == pytest.approx(25, abs=3)
    player_log = (project.run_directory / "run_logs" / "Player-1.log").read_text()
    assert "seed = 8, num_areas = 4" in player_log
    assert "time_scale = 3" in player_log

    # Striker, which exists from the start, has reached `max_steps`. Keeper, added later, has not.
    resume_flags = ["--resume", "--max-steps=8000", "--set=behaviors.Keeper.max_steps=9000"]
    assert "Waiting for Keeper" in project.train_scene("teams", *resume_flags)
    assert project.read_metric("Keeper", "step")[-1] == 9000
