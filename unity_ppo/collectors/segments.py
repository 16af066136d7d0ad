"""Merges consecutive exchanges into segments, so that they are sent and stored together.

Storing a batch has a fixed cost of about 100 rows, and most exchanges have about 10.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from unity_ppo.collectors.base import Collector, CollectorOutput
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import CollectedBatch, PolicyOutput, concatenate_batches

_MAX_SEGMENT_ROWS = 512
# A rollout or a summary interval can exceed its configured size by this fraction.
_MAX_OVERSHOOT = 1 / 32
# Larger observations cost more to copy than merging saves.
_MAX_MERGED_BYTES = 1 << 17


def compute_segment_size(settings: RunSettings) -> int:
    """Return the row count at which a segment is complete. `lockstep` has no segments."""
    sizes = (
        min(behavior.rollout_size, behavior.summary_freq)
        for behavior in settings.all_behaviors.values()
    )
    size = min(_MAX_SEGMENT_ROWS, int(_MAX_OVERSHOOT * min(sizes, default=0)))
    return 1 if settings.lockstep else max(1, size)


def iter_outputs(collector: Collector, timeout: float, row_count: int) -> Iterator[CollectorOutput]:
    """Yield outputs until they have `row_count` rows, need the caller, or `timeout` elapses."""
    deadline = time.monotonic() + timeout
    while True:
        output = collector.collect(timeout)
        yield output
        row_count -= output.row_count
        timeout = deadline - time.monotonic()
        if row_count <= 0 or timeout <= 0 or output.pending_batches or output.is_stopped:
            return


def merge_outputs(outputs: Iterable[CollectorOutput], segment_size: int) -> list[CollectorOutput]:
    """Return the same steps and events as `outputs`, in fewer outputs.

    `outputs` must be single exchanges, with no change of policy between them.
    """
    segments: list[list[CollectorOutput]] = []
    segment_key, row_count = None, 0
    dtypes: dict[str, list[np.dtype]] = {}
    for output in outputs:
        key = output.is_scored if _is_mergeable(output, dtypes) else None
        if key is None or key != segment_key or row_count >= segment_size:
            segments.append([])
            row_count = 0
        segments[-1].append(output)
        row_count += output.row_count
        # These events apply after an output's batches, so they end a segment.
        segment_key = None if output.abandoned_agents or output.is_stopped else key
    return [_concatenate_outputs(segment) for segment in segments]


def _is_mergeable(output: CollectorOutput, dtypes: dict[str, list[np.dtype]]) -> bool:
    """Return whether `output` can join a segment. `dtypes` retains each behavior's first dtypes."""
    for name, (batch, _, invalid_agents, *_) in output.batches.items():
        # An image is uint8 or float32, with different scales.
        batch_dtypes = [values.dtype for values in batch.observations]
        is_large = sum(values.nbytes for values in batch.observations) > _MAX_MERGED_BYTES
        if invalid_agents or is_large or dtypes.setdefault(name, batch_dtypes) != batch_dtypes:
            return False
    return not output.pending_batches


def _concatenate_outputs(outputs: list[CollectorOutput]) -> CollectorOutput:
    if len(outputs) == 1:
        return outputs[0]
    batches = defaultdict(list)
    for output in outputs:
        for name, batch in output.batches.items():
            batches[name].append(batch)
    return CollectorOutput(
        batches={name: _concatenate_steps(items) for name, items in batches.items()},
        abandoned_agents=outputs[-1].abandoned_agents,
        statistics=[statistic for output in outputs for statistic in output.statistics],
        is_scored=outputs[-1].is_scored,
        is_stopped=outputs[-1].is_stopped,
        transport_seconds=sum(output.transport_seconds for output in outputs),
        inference_seconds=sum(output.inference_seconds for output in outputs),
    )


def _concatenate_steps(items: list[CollectedBatch]) -> CollectedBatch:
    columns = zip(*(item.policy_output for item in items), strict=True)
    return items[0]._replace(
        batch=concatenate_batches([item.batch for item in items]),
        policy_output=PolicyOutput(*map(np.concatenate, columns)),
        exchange_indices=np.arange(len(items)).repeat([len(item.batch.agents) for item in items]),
    )
