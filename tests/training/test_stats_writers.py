import sys
from pathlib import Path

import numpy as np
import pytest

from unity_ppo.runs.metrics import EPISODE_COUNT, REWARD

PLUGIN_SOURCE = """\
import sys

calls = []


class RecordingWriter:
    def add_property(self, category, property_type, value):
        calls.append(("property", category, property_type.name, value["max_steps"]))

    def on_add_stat(self, category, key, value, aggregation):
        calls.append(("value", key, value))

    def write_stats(self, category, values, step):
        calls.append(("summary", category, step, values))


class FailingWriter:
    def write_stats(self, category, values, step):
        values["Environment/Cumulative Reward"].full_dist.clear()
        sys.exit("disk full")


def get_writers(run_options):
    options = run_options.checkpoint_settings
    calls.append(("options", options.write_path, run_options.as_dict()["env_settings"]["gym_id"]))
    return [FailingWriter(), RecordingWriter()]
"""
ENTRY_POINTS = """\
[mlagents.stats_writer]
default = mlagents.plugins.stats_writer:get_default_stats_writers
missing = missing_module:get_writers
recording = stats_plugin:get_writers
"""


def test_installed_plugin_receives_statistics_despite_failing_plugins(project, monkeypatch):
    (metadata_directory := project.directory / "site" / "stats_plugin-1.dist-info").mkdir(
        parents=True
    )
    (metadata_directory / "METADATA").write_text("Name: stats-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (metadata_directory.parent / "stats_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    output = project.run_in_process("train", "quick.yaml", "--gym=CartPole-v1", "--lockstep")
    assert output.count("failed in write_stats: SystemExit('disk full')") == 1
    assert "Cannot load the stats writer plugin `missing`" in output
    assert "`default`" not in output

    calls = sys.modules.pop("stats_plugin").calls
    assert calls[:2] == [
        ("options", str(Path("results/ppo")), "CartPole-v1"),
        ("property", "CartPole-v1", "HYPERPARAMETERS", 2000),
    ]
    summaries = {call[2]: call[3] for call in calls if call[:2] == ("summary", "CartPole-v1")}
    assert list(summaries) == project.read_metric("CartPole-v1", "step") == [1000, 2000]
    for tag in (REWARD, EPISODE_COUNT, "Policy/Entropy"):
        values = [summary[tag].aggregated_value for summary in summaries.values()]
        assert values == pytest.approx(project.read_metric("CartPole-v1", tag))
    rewards = [call[2] for call in calls if call[:2] == ("value", REWARD)]
    first_rewards = summaries[1000][REWARD]
    assert first_rewards.num == summaries[1000][EPISODE_COUNT].sum > 1
    assert first_rewards.std == pytest.approx(np.std(rewards[: first_rewards.num]))
