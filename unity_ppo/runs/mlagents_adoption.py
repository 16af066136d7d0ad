"""Prepares a run that mlagents-learn has written to for a resume, without losing any file."""

import filecmp
import itertools
import json
import logging
from collections import defaultdict
from pathlib import Path

from unity_ppo import atomic
from unity_ppo.runs.checkpoint_header import read_checkpoint_header
from unity_ppo.runs.directory import BACKUP_LABEL, RunDirectory
from unity_ppo.runs.metrics import METRICS_FILE, STEPS_PER_SECOND
from unity_ppo.runs.reader import read_history

logger = logging.getLogger(__name__)


class MlAgentsAdoption:
    """Handles the behaviors of `run` whose checkpoint.pt is from mlagents-learn."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._steps = {
            name: header.step
            for name in run.get_model_paths()
            if (header := read_checkpoint_header(run.get_latest_checkpoint_path(name)))
            and header.is_from_mlagents
        }
        self._adopted_names = [name for name in self._steps if not run.has_unity_ppo_weights(name)]

    def archive_files(self) -> None:
        """Copy the files that a resume can replace to run_logs/mlagents-<n>."""
        if not self._steps:
            return
        run = self._run
        for index in itertools.count(1):
            archive = RunDirectory(run.log_directory / f"mlagents-{index}")
            if self._has_same_checkpoints(archive):
                return
            if not archive.path.exists():
                break
        paths = [run.config_path, run.status_path, run.timers_path]
        for name, step in self._steps.items():
            numbered_path = run.get_checkpoint_path(name, step)
            paths += [run.get_model_path(name), numbered_path, numbered_path.with_suffix(".onnx")]
        for name in self._adopted_names:
            paths += self._list_obsolete_files(name)
        # The checkpoints are copied last, so that they mark the archive as complete.
        for path in filter(
            Path.is_file, [*paths, *map(run.get_latest_checkpoint_path, self._steps)]
        ):
            atomic.write_bytes(archive.path / path.relative_to(run.path), path.read_bytes())
        message = "mlagents-learn wrote to this run. The files to be replaced are copied to %s."
        logger.info(message, archive.path)

    def update_run(self) -> None:
        """Make the status and its backup equal, and adopt the metrics of mlagents-learn.

        This must follow `archive_files`, and precede the rewrite of configuration.yaml.
        """
        if not self._steps:
            return
        with self._run.lock_status():
            self._run.write_status(self._run.read_status())
        for name in self._adopted_names:
            # A backup from before `mlagents-learn --force` could have the higher step.
            for path in self._list_obsolete_files(name):
                path.unlink(missing_ok=True)
            _convert_event_files(self._run.get_behavior_directory(name))

    def _has_same_checkpoints(self, archive: RunDirectory) -> bool:
        return all(
            (path := archive.get_latest_checkpoint_path(name)).is_file()
            and filecmp.cmp(path, self._run.get_latest_checkpoint_path(name), shallow=False)
            for name in self._steps
        )

    def _list_obsolete_files(self, name: str) -> list[Path]:
        """Return the files of unity-ppo that describe a policy other than the adopted one."""
        backup_path = self._run.get_checkpoint_path(name, BACKUP_LABEL)
        paths = [backup_path, backup_path.with_suffix(".onnx"), backup_path.with_name(METRICS_FILE)]
        return [*paths, *self._run.resolve_checkpoint(name, "best")]


def _convert_event_files(directory: Path) -> None:
    """Write the summaries of the event files to metrics.jsonl, which `report` reads instead."""
    summaries: dict[tuple[int, float], dict[str, float]] = defaultdict(dict)
    for tag, points in read_history(directory).items():
        for step, seconds, value in points:
            summaries[step, seconds][tag] = value
    if not summaries:
        return
    # The history has only training times, so the Unix times count back from the last write.
    modification_times = (path.stat().st_mtime for path in directory.glob("events.out.tfevents.*"))
    start_time = max(modification_times) - max(summaries)[1]
    lines = []
    for previous, (step, seconds) in itertools.pairwise([(0, 0.0), *sorted(summaries)]):
        record = summaries[step, seconds] | {"step": step, "time": start_time + seconds}
        if seconds > previous[1]:
            record.setdefault(STEPS_PER_SECOND, (step - previous[0]) / (seconds - previous[1]))
        lines.append(f"{json.dumps(record)}\n")
    atomic.write_bytes(directory / METRICS_FILE, "".join(lines).encode())
