"""Training with the players divided among subprocess collectors."""

import signal

import psutil
import pytest
import torch

from tests.command import MANY_AGENTS_ARGS, SEED, in_process, posix_only, wait_until
from tests.end_to_end.test_features import (
    SELF_PLAY_SETTINGS,
    evaluate_exported_models,
    make_curriculum_parameters,
)
from unity_ppo.runs.metrics import MEAN_RETURN, REWARD

COLLECTOR_FLAGS = ("--num-envs=2", "--collectors=2", f"--seed={SEED}")


def find_players(trainer):
    children = psutil.Process(trainer.pid).children(recursive=True)
    running_children = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running_children if "--mlagents-port" in child.cmdline()]


@posix_only
@pytest.mark.slow
def test_killed_collector_is_restarted_and_only_its_open_episodes_are_lost(project):
    trainer = project.start_scene("masks", *COLLECTOR_FLAGS, player_args=MANY_AGENTS_ARGS)
    project.wait_for_output("step 8,000")
    lost_player, other_player = find_players(trainer)
    assert len({lost_player.ppid(), other_player.ppid(), trainer.pid}) == 3
    lost_player.parent().kill()
    project.wait_for_output("exited with code -9. Restarting it.")
    wait_until(lambda: lost_player not in (players := find_players(trainer)) and len(players) == 2)
    players = find_players(trainer)
    assert other_player in players
    wait_until(lambda: project.read_metric("Masks", MEAN_RETURN)[-1] > 9)
    trainer.send_signal(signal.SIGINT)
    assert "Traceback" not in project.wait_for_exit(trainer)
    assert not any(player.is_running() for player in players)
    # Each episode has 10 decisions, unless it was cut short or joined to another.
    assert set(project.read_metric("Masks", "Environment/Episode Length")) == {9}


@in_process
def test_lockstep_with_collectors_is_reproducible(project):
    weights = []
    for _ in range(2):
        project.train_scene("teams", *COLLECTOR_FLAGS, "--lockstep", "--max-steps=1200", "--force")
        path = project.run_directory / "Striker" / "checkpoint.pt"
        weights.append(torch.load(path, weights_only=True)["weights"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@in_process
def test_asynchronous_self_play_learns_and_lessons_reach_every_player(project):
    parameters = make_curriculum_parameters(
        behavior="Duel", measure="progress", threshold=0.3, require_reset=True
    )
    with (project.directory / "quick.yaml").open("a") as file:
        file.write(f"  self_play: {SELF_PLAY_SETTINGS}\nenvironment_parameters: {parameters}\n")
    project.train_scene("duel", *COLLECTOR_FLAGS, "--max-steps=12000", player_args=["--agents=32"])
    assert max(project.read_metric("Duel", REWARD)) > 0.4
    assert project.read_status()["Duel"]["elo"] > 1300
    assert evaluate_exported_models(project, "duel")["Duel/score"] > 0.8
    for index in range(2):
        player_log = (project.run_directory / "run_logs" / f"Player-{index}.log").read_text()
        assert "digits = 12" in player_log
