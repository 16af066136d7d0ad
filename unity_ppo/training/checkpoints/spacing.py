"""Selects the older checkpoints that are retained, so that they cover the whole run."""

import math
from collections.abc import Iterable


def select_spaced_steps(
    candidate_steps: Iterable[int], retained_steps: Iterable[int], count: int
) -> set[int]:
    """Return up to `count` of `candidate_steps` that best fill the gaps in `retained_steps`.

    The earliest step is always selected. Gaps are measured in the square root of the step, because
    a policy changes fastest early. The result does not depend on `max_steps`, which can change.
    """
    selected_steps, fixed_steps = set(candidate_steps), set(retained_steps)
    while len(selected_steps) > count:
        steps = sorted(selected_steps | fixed_steps)
        roots = [-math.inf, *map(math.sqrt, steps), math.inf]
        # Each step maps to the gap that its removal would leave. A tie removes the later step.
        gaps = {step: (roots[index + 2] - roots[index], -step) for index, step in enumerate(steps)}
        selected_steps.remove(min(selected_steps, key=gaps.__getitem__))
    return selected_steps
