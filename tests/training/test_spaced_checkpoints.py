"""Tests which checkpoints a run retains, with the real scheduler and status file."""

import dataclasses
import itertools
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from tests.models import make_optimal_model, save_model
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.model_references import list_step_models
from unity_ppo.training.checkpoint_scheduler import CheckpointScheduler
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.training.checkpoints.spacing import select_spaced_steps
from unity_ppo.training.checkpoints.status import update_status_and_prune
from unity_ppo.training.messages import TrainerState


class FakeLearner:
    """Saves empty files for the behavior B, and prunes them as a learner does."""

    def __init__(self, directory, **settings):
        self.run, self.settings = RunDirectory(directory / "ppo"), BehaviorSettings(**settings)
        self.run.get_behavior_directory("B").mkdir(parents=True, exist_ok=True)
        self._checkpoint = Checkpoint.read(Path(__file__).parent / "format_2.pt")
        self.save_count = 0

    def save(self, step, progress=None, timed=False):
        self.save_count += 1
        for suffix in (".pt", ".onnx"):
            self.run.get_checkpoint_path("B", step).with_suffix(suffix).touch()
        state = dataclasses.replace(self._checkpoint, behavior="B", step=step)
        update_status_and_prune(self.run, state, None, self.settings, timed)
        return Future()

    def train(self, first_step, last_step):
        scheduler = CheckpointScheduler(self.settings, self, TrainerState)
        for steps in itertools.pairwise(range(first_step, last_step + 1, 1000)):
            scheduler.save_on_step_interval(*steps)
        scheduler.save(last_step)

    def list_steps(self):
        """Return the retained steps, which must be the same on disk and in the status file."""
        section = self.run.read_status()["B"]
        entries = section["checkpoints"] + section["spaced_checkpoints"]
        steps = list(list_step_models(self.run, "B"))
        assert steps == sorted(entry["steps"] for entry in entries)
        assert len(list(self.run.path.glob("B/*.pt"))) == len(steps)
        return steps


def compute_largest_gap(steps):
    """Return the largest gap in the square root of `steps`, as a fraction of the last."""
    return np.diff(np.sqrt([0, *steps])).max() / np.sqrt(steps[-1])


def test_removal_leaves_the_smallest_gap_and_spares_the_earliest_step():
    # The square roots are 1, 2, 3, 7, 8 and 10.
    assert select_spaced_steps([1, 4, 9, 49, 64], [100], 3) == {1, 9, 49}
    assert select_spaced_steps([1, 4, 9], [100], 1) == {1}
    assert select_spaced_steps([1, 4, 9], [100], 0) == set()


def test_frequent_saves_are_thinned_evenly_at_every_length_of_the_run():
    steps = set()
    for step in range(1, 3000):
        steps = select_spaced_steps({*steps, step}, [step + 1], 8)
        assert step < 50 or compute_largest_gap([*sorted(steps), step + 1]) < 0.25
    assert len(steps) == 8 and min(steps) == 1


@pytest.mark.parametrize("interval", [100_000, 10**9])
def test_early_checkpoint_survives_an_early_stop_and_a_raised_max_steps(tmp_path, interval):
    settings = {"checkpoint_interval": interval, "hyperparameters": {"buffer_size": 2000}}
    learner = FakeLearner(tmp_path, max_steps=10**9, keep_checkpoints=2, **settings)
    learner.train(0, 30_000)
    assert learner.list_steps() == [4000, 8000, 12_000, 18_000, 27_000, 30_000]
    learner.train(30_000, 2_000_000)
    steps = learner.list_steps()
    assert (steps[0], steps[-1], len(steps)) == (4000, 2_000_000, 8 + 2 + 2)
    assert compute_largest_gap(steps) < 0.25
    assert learner.save_count <= 17 + 2_000_000 // interval


def test_spaced_checkpoints_can_be_disabled(tmp_path):
    settings = {"checkpoint_interval": 100_000, "keep_checkpoints": 2}
    learner = FakeLearner(tmp_path, spaced_checkpoints=0, **settings)
    learner.train(0, 400_000)
    assert (learner.list_steps(), learner.save_count) == ([300_000, 400_000], 4)


def test_only_the_checkpoints_of_unity_ppo_are_pruned(tmp_path):
    learner = FakeLearner(tmp_path, keep_checkpoints=1, spaced_checkpoints=0)
    # Neither mlagents-learn nor an earlier unity-ppo names the trainer in an entry.
    for step, metadata in {1: {}, 2: {}, 3: {"run_id": "ppo"}}.items():
        path = learner.run.get_checkpoint_path("B", step)
        save_model(make_optimal_model(2, **metadata), path.with_suffix(".onnx"))
        path.touch()
    learner.run.write_status({"B": {"checkpoints": [{"steps": step} for step in (1, 2, 3)]}})
    for step in (4, 5, 6):
        learner.save(step)
    assert learner.list_steps() == [1, 2, 6]
