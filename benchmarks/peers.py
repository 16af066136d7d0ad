"""Installs the trainers that unity-ppo is compared with, on first use."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

MLAGENTS_PATH_VARIABLE = "BENCHMARK_MLAGENTS_PATH"
"""Names a directory of mlagents' packages, to run them on this Python instead of on conda's."""

_BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()
_MLAGENTS_ENV = _BENCHMARK_DIRECTORY / ".peer"
_SCRIPTS_DIRECTORY = "Scripts" if sys.platform == "win32" else "bin"
# Each baseline script's Python version, its packages, and packages that override their pins.
_BASELINE_PACKAGES = {
    "stable_baselines.py": ("3.14", ["sb3-contrib", "gymnasium[mujoco]", "pyyaml"], []),
    "rl_games_envpool.py": ("3.14", ["rl-games", "envpool"], []),
    # Sample Factory needs NumPy 1 and `torch.jit.script`. Its Gymnasium predates Walker2d-v5.
    "sample_factory_appo.py": (
        "3.12",
        ["sample-factory", "torch==2.11.*"],
        ["gymnasium[mujoco]>=1", "numpy<2"],
    ),
}


@functools.cache
def get_mlagents_command() -> list[str]:
    """Return the mlagents-learn command, and install it in a conda environment if necessary."""
    if MLAGENTS_PATH_VARIABLE in os.environ:
        return [sys.executable, str(_BENCHMARK_DIRECTORY / "mlagents_launcher.py")]
    scripts_directory = _MLAGENTS_ENV / _SCRIPTS_DIRECTORY
    if not shutil.which("mlagents-learn", path=scripts_directory):
        conda = shutil.which("micromamba") or shutil.which("conda")
        if not conda:
            raise SystemExit("Install micromamba or conda, for mlagents-learn's Python 3.10.")
        packages = ["python=3.10.12", "pytorch-cpu=2.8.0", "numpy=1.23.5", "setuptools<80", "pip"]
        channel_flags = ["--override-channels", "-c", "conda-forge"]
        _run_installer(conda, "create", "-y", "-p", _MLAGENTS_ENV, *channel_flags, *packages)
        _run_installer(scripts_directory / "pip", "install", "mlagents==1.1.0")
    return [str(scripts_directory / "mlagents-learn")]


@functools.cache
def get_plugin_python() -> str:
    """Return the Python of a venv that adds unity-ppo to mlagents-learn's packages and PyTorch.

    The separate venv keeps the plugin out of the baseline.
    """
    get_mlagents_command()
    base_python = shutil.which(
        "python", path=os.pathsep.join(map(str, [_MLAGENTS_ENV / "bin", _MLAGENTS_ENV]))
    )
    python = str(_MLAGENTS_ENV / "plugin" / _SCRIPTS_DIRECTORY / "python")
    _run_installer(base_python, "-m", "venv", "--system-site-packages", _MLAGENTS_ENV / "plugin")
    packages = "mlagents==1.1.0", _BENCHMARK_DIRECTORY.parent
    _run_installer(python, "-m", "pip", "install", "--quiet", *packages)
    return python


@functools.cache
def get_script_python(script: str) -> str:
    """Return the Python that runs `script`. A Gymnasium baseline gets its own venv, from uv."""
    if script not in _BASELINE_PACKAGES:
        return sys.executable
    version, packages, overrides = _BASELINE_PACKAGES[script]
    directory = _BENCHMARK_DIRECTORY / ".baselines" / Path(script).stem
    python, marker_path = directory / _SCRIPTS_DIRECTORY / "python", directory / "installed"
    if not marker_path.exists():
        _run_installer("uv", "venv", "--quiet", "--clear", "--python", version, directory)
        for group in filter(None, [packages, overrides]):
            _run_installer("uv", "pip", "install", "--quiet", "--python", python, *group)
        marker_path.touch()
    return str(python)


def _run_installer(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
