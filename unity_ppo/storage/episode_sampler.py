"""Releases finished episodes in order of their start, so that their mean return is unbiased.

The first episodes to end are the short ones, which are often all successes or all failures.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from unity_ppo.storage.episode_tracker import EpisodeEvent, EpisodeResult, EpisodeTracker

# An episode is overdue at this multiple of the longest completed episode's length.
OVERDUE_FACTOR = 4
# The Max Step of Unity's examples and of Gymnasium's tasks gives at most this many decisions.
MIN_OVERDUE_LENGTH = 1000
# Truncating more of the waiting episodes than this fraction would bias their mean.
MAX_OVERDUE_FRACTION = 0.05
# Longer episodes are assumed to have no Max Step, and MAX_OVERDUE_FRACTION does not apply to them.
UNBOUNDED_EPISODE_LENGTH = 20_000


class EpisodeContext(NamedTuple):
    """The state of training when a row was collected."""

    version: int
    """The version of the policy that selected the action."""
    stage: int | None
    """The number of lessons passed. None excludes the episode from every lesson's estimate."""


class SampledEpisode(NamedTuple):
    """A released episode, with the policy versions at its start and at its end."""

    episode: EpisodeResult
    stage: int | None
    """The `EpisodeContext.stage` at the start of the episode."""
    first_version: int
    last_version: int


@dataclass
class _Block:
    """Episodes that all started before any of them ended, and that are released together."""

    start_row: int
    entries: "list[_Entry]" = field(default_factory=list)
    running_count: int = 0
    is_closed: bool = False


@dataclass
class _Entry:
    agent: int
    block: _Block
    context: EpisodeContext
    result: SampledEpisode | None = None
    is_resolved: bool = False
    checked_length: int = -1
    """The episode's length at the previous `truncate_overdue_episodes`."""


class EpisodeSampler:
    """Queues episodes in order of their start, and releases them in complete blocks."""

    def __init__(self, max_episode_length: int = 0) -> None:
        self.max_episode_length = max_episode_length
        """The length of the longest episode that has ended."""
        self._max_duration_rows = self._row_count = self._version = 0
        self._blocks: deque[_Block] = deque()
        self._running_entries: dict[int, _Entry] = {}
        self._entries_by_agent: dict[int, deque[_Entry]] = {}

    def add_events(
        self, events: Iterable[EpisodeEvent], row_count: int, context: EpisodeContext
    ) -> None:
        """Record the episode boundaries among a batch's `row_count` rows."""
        self._row_count, self._version = self._row_count + row_count, context.version
        for agent, is_start, episode in events:
            if is_start:
                self._start_episode(agent, context)
            elif entry := self._running_entries.pop(agent, None):
                self._resolve_entry(entry, episode)
                if episode:
                    duration = self._row_count - entry.block.start_row
                    self._max_duration_rows = max(self._max_duration_rows, duration)
                    self.max_episode_length = max(self.max_episode_length, episode.decision_count)

    def discard_episodes(self, agent: int, keep_ended: bool = False) -> None:
        """Discard the agent's running episode and, unless `keep_ended`, its unreleased episodes.

        The unreleased episodes are the shorter ones, so their mean alone would be biased.
        """
        if running_entry := self._running_entries.pop(agent, None):
            for entry in [running_entry] if keep_ended else self._entries_by_agent.get(agent, ()):
                self._resolve_entry(entry, None)
                entry.result = None

    def truncate_overdue_episodes(self, tracker: EpisodeTracker) -> None:
        """Resolve overdue episodes with their partial return, so that they block no later ones."""
        overdue_entries = list(self._iter_overdue_entries(tracker))
        waiting_count = sum(len(block.entries) for block in self._blocks)
        is_minority = len(overdue_entries) <= MAX_OVERDUE_FRACTION * waiting_count
        for entry in overdue_entries:
            episode = tracker.get_partial_episode(entry.agent)
            is_unbounded = episode.decision_count > UNBOUNDED_EPISODE_LENGTH
            if is_minority or is_unbounded or entry.agent not in tracker.active_episodes:
                self._resolve_entry(entry, episode if episode.decision_count else None)

    def pop_completed_episodes(self) -> list[SampledEpisode]:
        """Return the episodes of the oldest blocks that have no running episode."""
        completed_episodes = []
        while self._blocks and not self._blocks[0].running_count:
            for entry in self._blocks.popleft().entries:
                self._entries_by_agent[entry.agent].popleft()
                if not self._entries_by_agent[entry.agent]:
                    del self._entries_by_agent[entry.agent]
                if entry.result:
                    completed_episodes.append(entry.result)
        return completed_episodes

    def _iter_overdue_entries(self, tracker: EpisodeTracker) -> Iterator[_Entry]:
        """Yield old entries whose length exceeds the limit or is unchanged since the last call."""
        max_length = max(MIN_OVERDUE_LENGTH, OVERDUE_FACTOR * self.max_episode_length)
        for block in self._blocks if self._max_duration_rows else ():
            if self._row_count - block.start_row <= OVERDUE_FACTOR * self._max_duration_rows:
                break
            for entry in (entry for entry in block.entries if not entry.is_resolved):
                length = tracker.get_partial_episode(entry.agent).decision_count
                previous_length, entry.checked_length = entry.checked_length, length
                if length == previous_length or length > max_length:
                    yield entry

    def _start_episode(self, agent: int, context: EpisodeContext) -> None:
        if not self._blocks or self._blocks[-1].is_closed:
            self._blocks.append(_Block(self._row_count))
        block = self._blocks[-1]
        self._running_entries[agent] = entry = _Entry(agent, block, context)
        self._entries_by_agent.setdefault(agent, deque()).append(entry)
        block.entries.append(entry)
        block.running_count += 1

    def _resolve_entry(self, entry: _Entry, episode: EpisodeResult | None) -> None:
        if entry.is_resolved:
            return
        entry.is_resolved = entry.block.is_closed = True
        entry.block.running_count -= 1
        if episode:
            version, stage = entry.context
            entry.result = SampledEpisode(episode, stage, version, self._version)
