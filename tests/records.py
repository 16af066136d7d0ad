"""Builds run directories with synthetic metrics."""

import json
from pathlib import Path

import yaml

from unity_ppo.runs.directory import RunDirectory, escape_file_name
from unity_ppo.runs.metrics import STEPS_PER_SECOND
from unity_ppo.runs.timers import StageTimer


def make_fake_run(
    name, series, behavior="Ball", settings=None, stage_seconds=None, source="unity-player"
):
    """Write a run from `series`, which maps each tag to one value per 10,000 steps (5 seconds)."""
    run = RunDirectory(Path("results", name))
    (directory := run.path / escape_file_name(behavior)).mkdir(parents=True)
    with (directory / "metrics.jsonl").open("w") as file:
        for index, values in enumerate(zip(*series.values(), strict=True), 1):
            metrics = dict(zip(series, values, strict=True))
            print(
                json.dumps(metrics | {STEPS_PER_SECOND: 2000, "step": index * 10_000, "time": 0}),
                file=file,
            )
    run.config_path.write_text(yaml.safe_dump(settings or {"behaviors": {behavior: {}}}))
    run.log_directory.mkdir()
    run.status_path.write_text(json.dumps({"metadata": {"source": source}}))
    if stage_seconds:
        timers = StageTimer(run.timers_path, 0)
        timers.stage_seconds.update(stage_seconds)
        timers.batch_count, timers.row_count = 10, 40
        timers.write()
    return run
