"""Formats benchmark results as Markdown tables."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from unity_ppo.processes import count_usable_cores


def format_mean_std(values: Sequence[float], digits: int) -> str:
    """Format the mean and sample standard deviation of `values` with `digits` decimals."""
    mean = f"{np.mean(values):,.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1):,.{digits}f}" if len(values) > 1 else mean


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `header` and `rows` as a Markdown table, each row as soon as `rows` yields it."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def describe_machine() -> str:
    """Return the processor, the usable core count, and the versions of Python and PyTorch."""
    processor = platform.processor()
    if (path := Path("/proc/cpuinfo")).exists():
        pairs = (line.partition(":")[::2] for line in path.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, value in pairs}
        # A virtual machine can report a generic name, so the family and model are included.
        if "cpu family" in fields:
            bfloat16 = "with" if "avx512_bf16" in fields["flags"] else "without"
            model = f"family {fields['cpu family']}, model {fields['model']}"
            processor = f"{fields['model name']} ({model}, {bfloat16} AVX-512 BF16)"
    versions = f"Python {platform.python_version()}, PyTorch {version('torch')}"
    return f"{count_usable_cores()} cores of {processor}, {platform.system()}, {versions}"
