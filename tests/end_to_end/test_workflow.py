"""The workflow from `init` through `train`, `report` and `export` to `eval`."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.command import SEED, in_process
from unity_ppo.runs.metrics import REWARD, REWARD_DENSITY
from unity_ppo.runs.timers import TimingProfile


def read_wandb_records(path):
    """Yield the records of the W&B log at `path`, which must be smaller than one 32 KiB block.

    The file and each record start with a 7-byte header.
    """
    content, offset = path.read_bytes(), 7
    assert len(content) < 32_768
    while offset < len(content):
        (record_length,) = struct.unpack_from("<H", content, offset + 4)
        offset += 7 + record_length
        yield Record.FromString(content[offset - record_length : offset])


def test_init_train_report_eval_export(project, cli, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(project.directory / "home"))
    player_args = ["--scene", "frames", "--agents", "64", "--a-secret"]
    cli("init", "--seconds=0.2", "--env=unity-ppo-sim", "--num-envs=1", "--env-args", *player_args)
    flags = ["--max-steps=30000", f"--seed={SEED}", "--wandb=studio/balls"]
    output = project.run_command("train", "agent.yaml", *flags)
    assert "Frames.onnx" in output

    cli("report", "ppo")
    report_html = (project.run_directory / "report.html").read_text()
    assert all(
        f">{stage} <b>" in report_html for stage in ("Environment", "Transport", "Inference")
    )
    timing_profile = TimingProfile.read(project.run_directory / "run_logs" / "timers.json")
    total_seconds = json.loads((project.run_directory / "run_logs" / "timers.json").read_text())[
        "total"
    ]
    assert (
        0.5 * total_seconds
        < timing_profile.startup_seconds + timing_profile.collection_seconds
        <= total_seconds
    )
    assert min(timing_profile.stage_seconds.values()) >= 0
    assert project.read_metric("Frames", REWARD_DENSITY)[-1] == pytest.approx(10 / 11, abs=0.02)

    (project.directory / "Game" / "Assets").mkdir(parents=True)
    cli("export", "ppo", "--checkpoint=best", "--to=Game")
    assert cli.run_json("inspect", "Game/Assets/Frames.onnx")["origin"]["run_id"] == "ppo"
    (result,) = cli.run_json("eval", "ppo", "--deterministic")["results"]
    assert result["return"]["mean"] == pytest.approx(9.8)

    (wandb_log_path,) = project.run_directory.glob("run_logs/wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(wandb_log_path))
    rows = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    assert [row[f"Frames/{REWARD}"] for row in rows] == project.read_metric("Frames", REWARD)
    assert [row["Frames/step"] for row in rows] == project.read_metric("Frames", "step")
    assert {
        (record.run.entity, record.run.project) for record in records if record.HasField("run")
    } == {("studio", "balls")}
    assert b"a-secret" not in wandb_log_path.read_bytes()


@in_process
def test_train_prints_diagnostics_on_exit(project):
    output = project.train_scene("lock", f"--seed={SEED}")
    assert "Finding: Lock: no reward was received in 2,0" in output
