"""The printed account of what a transfer kept, added and dropped."""

from dataclasses import dataclass, field

from unity_ppo.text import format_columns
from unity_ppo.training.checkpoints.transfer.index_map import IndexMap, format_indices


@dataclass
class TransferReport:
    """`rows` are (outcome, subject, details). `deviations` name the causes of changed outputs."""

    rows: list[tuple[str, str, str]] = field(default_factory=list)
    deviations: list[str] = field(default_factory=list)

    def add_row(self, outcome: str, subject: str, details: str = "") -> None:
        self.rows.append((outcome, subject, details))
        if outcome == "dropped":
            self.add_deviation("inputs or actions were dropped")

    def add_deviation(self, cause: str) -> None:
        if cause not in self.deviations:
            self.deviations.append(cause)

    def add_index_map(self, subject: str, unit: str, index_map: IndexMap) -> None:
        """Add a row each for the kept, added and dropped `unit` indices of `subject`."""
        is_kept = index_map.is_kept
        kept, added = format_indices(is_kept.nonzero()[0]), format_indices((~is_kept).nonzero()[0])
        if saved := format_indices(index_map.source_indices[is_kept]):
            origin = "" if saved == kept else f" (saved as {saved})"
            self.add_row("kept", subject, f"{unit} {kept}{origin}")
        if added:
            self.add_row("added", subject, f"{unit} {added}")
        if dropped := format_indices(index_map.dropped_indices):
            self.add_row("dropped", subject, f"{unit} saved as {dropped}")

    def __str__(self) -> str:
        return format_columns([("", *row) for row in self.rows])
