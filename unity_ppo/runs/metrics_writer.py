"""Writes summaries for TensorBoard and as JSON Lines."""

import itertools
import json
import os
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from unity_ppo.runs.metrics import METRICS_FILE, MetricSummary

# tensorboardX optionally imports torch, only for type annotations. A None entry prevents that.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX import summary as tensorboard
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

_HISTOGRAM_BIN_COUNT = 30
# An event file's name has a timestamp in seconds, and a process can resume a run within one second.
_file_counter = itertools.count()


class MetricsWriter:
    """Writes to `directory` without SummaryWriter, which would replace the spaces in tags."""

    def __init__(self, directory: Path, first_step: int, hyperparameters: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._jsonl_path = directory / METRICS_FILE
        suffix = f".{os.getpid()}.{next(_file_counter)}"
        self._event_writer = EventsWriter(str(directory.absolute() / "events"), suffix)
        # START makes TensorBoard discard the events that a killed run wrote after `first_step`.
        self._write_event(first_step + 1, session_log=SessionLog(status=SessionLog.START))
        code_block = textwrap.indent(hyperparameters, "    ")
        self._write_event(first_step, summary=tensorboard.text("Hyperparameters", code_block))

    def write(self, summary: MetricSummary) -> None:
        """Append `summary` to the event file, and its scalars to the JSON Lines file."""
        values = [{"tag": tag, "simple_value": value} for tag, value in summary.scalars.items()]
        for tag, samples in summary.histograms.items():
            # NumPy cannot divide a range of a few float64 rounding errors into bins.
            rounded_samples = np.array(samples, np.float32).astype(float)
            histogram = tensorboard.make_histogram(rounded_samples, _HISTOGRAM_BIN_COUNT)
            values.append({"tag": tag, "histo": histogram})
        self._write_event(summary.step, summary={"value": values})
        record = summary.scalars | {"step": summary.step, "time": time.time()}
        with self._jsonl_path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    def close(self) -> None:
        with suppress(OSError):  # close() retries a write whose failure was already reported.
            self._event_writer.close()

    def _write_event(self, step: int, **content: Any) -> None:
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._event_writer.flush()
