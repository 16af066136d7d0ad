"""Runs that earlier versions wrote resume completely. `stored_runs/README.md` describes them."""

import shutil
from pathlib import Path

import onnx
import pytest
import torch

STORED_RUNS = Path(__file__).parent / "stored_runs"
COMMON_BEHAVIORS = {"Imitation", "Poca", "Sensors"}
BEHAVIORS = {1: COMMON_BEHAVIORS, 2: COMMON_BEHAVIORS | {"Soap", "A2c", "Reinforce", "Replay"}}
# More than the stored `buffer_size`, so that every behavior is updated.
EXTRA_STEP_COUNT = 160


def load_checkpoints(run_directory):
    return {
        path.parent.name: torch.load(path, weights_only=True)
        for path in run_directory.glob("*/checkpoint.pt")
    }


def read_model_step(path):
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return int(metadata["step"])


def resume_run(project, run_id, *flags):
    """Resume with the saved settings and `flags`, and return the warnings that were printed."""
    output = project.run_in_process("train", f"--run-id={run_id}", "--resume", *flags)
    return [line for line in output.splitlines() if "warning" in line.lower()]


@pytest.mark.parametrize("format_version", BEHAVIORS)
def test_stored_run_resumes_completely_then_trains_and_exports(project, tmp_path, format_version):
    run_id = f"format_{format_version}"
    run_directory = shutil.copytree(STORED_RUNS / run_id, tmp_path / "results" / run_id)
    shutil.copy(STORED_RUNS / "imitation.demo", tmp_path)
    sensors_directory = run_directory / "Sensors"
    shutil.copy(sensors_directory / "checkpoint.pt", sensors_directory / "Sensors-best.pt")
    stored_checkpoints = load_checkpoints(run_directory)
    assert stored_checkpoints.keys() == BEHAVIORS[format_version]
    versions = {checkpoint["format_version"] for checkpoint in stored_checkpoints.values()}
    assert versions == {format_version}

    # Every behavior has reached `max_steps`, so the run saves exactly what it has restored.
    warnings = resume_run(project, run_id)
    assert [warning for warning in warnings if "max_steps" not in warning] == []
    restored_checkpoints = load_checkpoints(run_directory)
    for behavior, expected in stored_checkpoints.items():
        actual = restored_checkpoints[behavior]
        assert actual["time"] != expected["time"], f"{behavior} was not saved again"
        assert actual["step"] == expected["step"]
        for key in ("weights", "optimizers", "snapshots"):
            torch.testing.assert_close(
                {behavior: {key: actual[key]}}, {behavior: {key: expected[key]}}, rtol=0, atol=0
            )
        actual_progress, expected_progress = actual["progress"], expected["progress"]
        assert actual_progress.keys() >= expected_progress.keys()
        assert actual_progress["curriculum"]["lessons"] == {"level": 1}
        assert actual_progress["self_play"].keys() >= expected_progress["self_play"].keys()

    last_step = max(checkpoint["step"] for checkpoint in stored_checkpoints.values())
    max_steps = last_step + EXTRA_STEP_COUNT
    warnings = resume_run(project, run_id, f"--max-steps={max_steps}")
    # The only warning lists the changed `max_steps`.
    assert len(warnings) == 1, project.output
    assert "differ" in warnings[0]
    trained_checkpoints = load_checkpoints(run_directory)
    for behavior, expected in stored_checkpoints.items():
        assert trained_checkpoints[behavior]["step"] >= max_steps
        for name, state in expected["optimizers"].items():
            step_counts = trained_checkpoints[behavior]["optimizers"][name]["steps"]
            assert max(step_counts.values()) > max(state["steps"].values()), (behavior, name)

    for model_path in run_directory.glob("*.onnx"):
        model_path.unlink()
    project.run_in_process("export", run_id)
    for behavior, checkpoint in trained_checkpoints.items():
        assert read_model_step(run_directory / f"{behavior}.onnx") == checkpoint["step"]
