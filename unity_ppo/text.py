"""Terminal text helpers: sanitising untrusted names, aligning columns and suggesting names."""

import difflib
import re
import sys
from collections.abc import Iterable, Sequence


def sanitize_text(text: str, encoding: str | None = None) -> str:
    """Replace control characters, and characters that `encoding` cannot represent, with `?`."""
    encoding = encoding or sys.stdout.encoding or "utf-8"
    sanitized_text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.replace("\r\n", "\n"))
    return sanitized_text.encode(encoding, "replace").decode(encoding)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean `x`?" for the closest match to `name` in `candidates`, or ""."""
    candidates_by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), candidates_by_lowercase, n=1)
    return f" Did you mean `{candidates_by_lowercase[matches[0]]}`?" if matches else ""
