import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.algorithms.helpers import needs_cuda
from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo import atomic
from unity_ppo.config.run import CheckpointSettings, RunSettings
from unity_ppo.errors import InputError
from unity_ppo.export.runtime import open_session
from unity_ppo.runs.directory import RunDirectory, escape_file_name
from unity_ppo.runs.metrics import MetricAggregator
from unity_ppo.runs.metrics_writer import MetricsWriter
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.training.checkpoints.format import Checkpoint, are_finite, map_tensors
from unity_ppo.training.learner import Learner
from unity_ppo.training.messages import RunConfig, TrainerState
from unity_ppo.training.startup import lock_run_directory


def test_failed_write_preserves_the_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    atomic.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        atomic.write_bytes(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_retries_after_a_transient_permission_error(tmp_path, monkeypatch):
    def raise_permission_error_once(*_):
        monkeypatch.undo()
        raise PermissionError

    monkeypatch.setattr(Path, "replace", raise_permission_error_once)
    atomic.write_bytes(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_concurrent_writers_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / "model.onnx"
    with (
        atomic.replace_atomically(path) as temporary_path,
        temporary_path.open("wb", buffering=0) as file,
    ):
        file.write(b"first half, ")
        atomic.write_bytes(path, b"another writer's model")
        file.write(b"second half")
        assert path.read_bytes() == b"another writer's model"
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"first half, second half"]


class FakeCudaTensor(torch.Tensor):
    """Simulates a CUDA tensor, which loads without a GPU only if it was moved to the CPU."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_checkpoint_is_moved_to_the_cpu():
    checkpoint = Checkpoint.read(Path(__file__).parent / "format_2.pt")
    fake_weights = {
        name: value.as_subclass(FakeCudaTensor) for name, value in checkpoint.weights.items()
    }
    overrides = {
        "weights": fake_weights,
        "optimizers": {"policy": {"means": fake_weights}},
        "snapshots": [fake_weights],
    }
    content = dataclasses.replace(checkpoint, **overrides).serialize()
    loaded_data = torch.load(io.BytesIO(content), weights_only=True)
    torch.testing.assert_close(loaded_data["optimizers"]["policy"]["means"], checkpoint.weights)


@needs_cuda
def test_checkpoint_written_on_cuda_loads_without_it(project):
    flags = ["--gym=CartPole-v1", "--torch-device=cuda", "--set=hyperparameters.optimizer=soap"]
    assert "Learning on cuda" in project.run_training(*flags)
    paths = list(project.run_directory.glob("*/*.pt"))
    assert len(paths) >= 3
    script = "import sys, torch\nfor path in sys.argv[1:]: torch.load(path, weights_only=True)"
    cpu_environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script, *paths], env=cpu_environment, check=True)


def test_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"format_version": 1, "weights": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match="more than tensors"):
        Checkpoint.read(tmp_path / "bad.pt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [({"format_version": 99}, "Upgrade"), ({"Policy": {}}, "--resume or --fork-from")],
)
def test_unsupported_checkpoint_formats_are_reported(tmp_path, data, message):
    torch.save(data, tmp_path / "other.pt")
    with pytest.raises(InputError, match=message):
        Checkpoint.read(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("edit_data", "message"),
    [
        (lambda data: data.update(extra=1), "cannot load: extra"),
        (lambda data: data["progress"].update(extra=1), "cannot load: progress.extra"),
        (lambda data: data["spec"]["sensors"][0].update(extra=1), "spec.sensors.0.extra"),
        (lambda data: data["progress"].pop("judge"), "lacks the key 'judge'"),
    ],
)
def test_unknown_or_missing_key_is_an_error(edit_data, message):
    path = Path(__file__).parent / "format_2.pt"
    data = torch.load(path, weights_only=True)
    edit_data(data)
    with pytest.raises(InputError, match=message):
        Checkpoint.read(path, data)


def test_format_2_is_rewritten_unchanged():
    path = Path(__file__).parent / "format_2.pt"
    rewritten_file = io.BytesIO(Checkpoint.read(path).serialize())
    actual, expected = (torch.load(file, weights_only=True) for file in (rewritten_file, path))
    for key in ("weights", "optimizers"):
        torch.testing.assert_close(actual.pop(key), expected.pop(key), rtol=0, atol=0)
    assert actual == expected


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_loads_and_selects_the_expected_actions(version):
    """The files were trained on the simulated `masks` scene, and must never be regenerated."""
    checkpoint = Checkpoint.read(Path(__file__).parent / f"format_{version}.pt")
    inputs = {"obs_0": [[0.0, 0, 1, 0, 1, 0, 0]], "action_masks": np.ones((1, 7), "f")}
    (actions,) = open_session(checkpoint.export_onnx()).run(
        ["deterministic_discrete_actions"], inputs
    )
    assert (checkpoint.behavior, checkpoint.step, actions.tolist()) == ("Masks", 10_000, [[2, 1]])


def make_small_learner(directory):
    """Return a learner that updates on two steps, and its run in `directory`."""
    behavior = {"hyperparameters": {"batch_size": 1, "buffer_size": 2}}
    settings = RunSettings(default_settings=behavior, env_settings={"seed": 0})
    run = RunDirectory(directory)
    run.log_directory.mkdir()
    return Learner(RunConfig(settings, run, {}), "B", SCALAR_SPEC), run


def test_non_finite_update_is_rolled_back(tmp_path):
    learner, _ = make_small_learner(tmp_path)
    buffer = RolloutBuffer(SCALAR_SPEC, 2)
    for reward in (0, 3e38, -3e38):
        add_rows(buffer, (0, 1, reward, "decide"))
    learner.checkpoints.save(0, TrainerState())
    assert learner.update(buffer.pop_rollout(), 2).rolled_back
    learner.checkpoints.save(2, TrainerState())
    initial_state, final_state = (
        Checkpoint.read(tmp_path / "B" / f"B-{step}.pt") for step in (0, 2)
    )
    torch.testing.assert_close(
        (initial_state.weights, initial_state.optimizers),
        (final_state.weights, final_state.optimizers),
    )


def test_reused_copies_preserve_retained_versions_and_the_unwritten_best(tmp_path):
    learner, run = make_small_learner(tmp_path)
    buffer, states = RolloutBuffer(SCALAR_SPEC, 2), []
    for reward in (0, 1, -1):
        add_rows(buffer, (0, 1, reward, "decide"))
    rollout = buffer.pop_rollout()

    def assert_best_is(version):
        learner.checkpoints.save(9, TrainerState())
        best = Checkpoint.read(run.get_checkpoint_path("B", "best"))
        torch.testing.assert_close([best.weights, best.optimizers], states[version], atol=0, rtol=0)

    for version in range(6):
        state = learner.checkpoints.make_checkpoint()
        states.append(map_tensors(torch.clone, [state.weights, state.optimizers]))
        if version == 1:
            learner.mark_best(version, 1, TrainerState())
        assert not learner.update(rollout, version, retained_versions=[3]).rolled_back
    assert_best_is(1)
    learner.mark_best(3, 3, TrainerState())
    assert_best_is(3)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 3e38])
@pytest.mark.parametrize("index", [0, 50, 100])
def test_finite_check_finds_any_element(value, index):
    tensor = torch.full((101,), 3e38)
    tensor[index] = value
    assert are_finite({"a": [torch.zeros(0), torch.tensor(1)], "b": tensor}) == (value == 3e38)


def test_two_trainers_cannot_share_a_run(tmp_path):
    options = CheckpointSettings(results_dir=str(tmp_path), force=True)
    with (
        lock_run_directory(options),
        pytest.raises(InputError, match="Another trainer"),
        lock_run_directory(options),
    ):
        pass


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [("My Agent", "My Agent"), ("../x", "..%2Fx"), ("..", ".%2E"), ("a:b", "a%3Ab")],
)
def test_behavior_names_are_escaped_in_file_names(behavior, expected):
    assert escape_file_name(behavior) == expected


def test_metric_aggregation_methods(tmp_path):
    metrics = MetricAggregator()
    for value in (1, 5, float("nan"), 3):
        for aggregation in ("average", "most_recent", "sum", "histogram"):
            metrics.add_value(
                aggregation, value * 2 if aggregation == "most_recent" else value, aggregation
            )
    summary = metrics.pop_summary(7)
    assert summary.histograms == {"histogram_hist": [1, 5, 3]}
    MetricsWriter(tmp_path, 0, "").write(summary)
    record = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert record.pop("time") > 0
    assert record == {"step": 7, "average": 3, "most_recent": 6, "sum": 9, "histogram": 3}
    assert metrics.pop_summary(8).scalars == {}
