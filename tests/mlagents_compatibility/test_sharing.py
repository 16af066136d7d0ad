"""Tests `pull`, `push` and stats writer plugins against the real mlagents package."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from mlagents.trainers.stats import ConsoleWriter, StatsSummary, TensorboardWriter

from tests.mlagents_compatibility.test_mlagents_learn import make_ball_settings, run_mlagents_learn
from tests.tools.hub.mock_hub import connect_to_mock_hub
from unity_ppo.config.loader import load_config_data
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import MetricAggregator
from unity_ppo.runs.reader import RunData, read_history
from unity_ppo.training.stats_writers import StatsWriterSink


def test_run_from_mlagents_push_to_hf_is_pulled_resumed_and_pushed(project, cli, tmp_path):
    settings = make_ball_settings("ppo", 600) | {"summary_freq": 200, "time_horizon": 10}
    run_mlagents_learn(project, "3dball", "3DBall", settings)
    with connect_to_mock_hub(tmp_path / "hub") as hub:
        command = [sys.executable, "-m", "mlagents.utils.push_to_hf", "--run-id=ppo"]
        subprocess.run([*command, "--local-dir=results/ppo", "--repo-id=owner/ball"], check=True)
        cli("pull", "owner/ball")
        cli("push", "ball", "owner/copy")
    original_files, files = hub.repositories["owner/ball"], hub.repositories["owner/copy"]
    assert {name for name in files if "tfevents" not in name} < set(original_files)
    cards = (repository["README.md"].split(b"---\n")[1] for repository in (original_files, files))
    assert yaml.safe_load(next(cards)) == yaml.safe_load(next(cards))
    pulled_run = RunDirectory(Path("results/ball"))
    assert RunData.read(pulled_run).behaviors["3DBall"] == read_history(Path("results/ppo/3DBall"))

    scene_flags = ["--env=unity-ppo-sim", "--env-args", "--scene", "3dball"]
    assert cli.run_json("eval", "ball", "--episodes=1", *scene_flags)["complete"]
    pulled_settings = yaml.safe_load(pulled_run.config_path.read_bytes())["behaviors"]["3DBall"]
    flags = ["--run-id=ball", "--resume"]
    run_mlagents_learn(project, "3dball", "3DBall", pulled_settings | {"max_steps": 900}, *flags)
    history = read_history(Path("results/ball/3DBall"))
    assert [point.step for point in history["Policy/Entropy"]] == [200, 400, 600, 800]


def test_mlagents_writers_accept_the_statistics(tmp_path, caplog):
    metrics, values = MetricAggregator(), [1.0, 2.0, 6.0]
    for value in values:
        metrics.add_value("Environment/Cumulative Reward", value, "histogram")
        metrics.add_value("Sum", value, "sum")
        metrics.add_value("Self-play/ELO", value, "most_recent")
    summary = metrics.pop_summary(10)
    settings = load_config_data({"default_settings": {"self_play": {}}}).settings
    caplog.set_level("INFO", "mlagents.trainers.stats")
    for writer in (ConsoleWriter(), TensorboardWriter(str(tmp_path))):
        StatsWriterSink("mlagents", writer, settings)("B", summary)
    writer.summary_writers["B"].close()
    assert "failed" not in caplog.text
    expected_std = StatsSummary(values, None).std
    assert f"Mean Reward: 3.000. Std of Reward: {expected_std:.3f}. Training. ELO: 6" in caplog.text
    scalars = {tag: points[0].value for tag, points in read_history(tmp_path / "B").items()}
    assert scalars == pytest.approx(summary.scalars | {"Is Training": 1})
