"""Locates the files written by Unity, which are stored outside the repository."""

from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "shared" / "fixtures"


def get_fixture_path(name):
    """Return the path of the fixture file `name`, or skip the test if it does not exist."""
    path = FIXTURE_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    return path
