"""Fixtures and process settings that all tests share."""

import compileall
import os
import signal
from contextlib import closing

import pytest
from hypothesis import settings

import unity_ppo  # This import disables telemetry and patches mlagents-envs, so it comes first.
from tests.command import CliRunner
from tests.quick_commands import InProcessCli
from unity_ppo.config.trust import STATE_DIRECTORY_VARIABLE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Under nohup or in a background job these signals are ignored, which subprocesses would inherit.
for name, handler in (("SIGINT", signal.default_int_handler), ("SIGHUP", signal.SIG_DFL)):
    if hasattr(signal, name):
        signal.signal(getattr(signal, name), handler)

# Idle OpenBLAS threads busy-wait after NumPy is imported, in each of hundreds of subprocesses.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_sessionstart():
    """Compile the package once, which each subprocess would do under PYTHONDONTWRITEBYTECODE."""
    compileall.compile_dir(unity_ppo.__path__[0], quiet=2)


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Store granted permissions in a temporary directory, also in subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(STATE_DIRECTORY_VARIABLE, str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def project(tmp_path):
    """Yield a `CliRunner` for a temporary directory, and kill its processes on teardown."""
    with closing(CliRunner(tmp_path)) as project:
        yield project


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Change to a temporary directory, and return an `InProcessCli`."""
    monkeypatch.chdir(tmp_path)
    return InProcessCli(capsys)


@pytest.fixture
def commands_in_process(project):
    """Run `project`'s commands in this process, for tests that do not check process lifetimes."""
    project.run_command = project.run_in_process
