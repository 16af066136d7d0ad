"""Finds the executable of a Unity build.

The search in mlagents-envs deletes `.app` and `.exe` from anywhere in a path and treats brackets as
a glob pattern, so it misses builds in directories such as `com.studio.app` or `Game [beta]`.
"""

import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from unity_ppo.text import format_suggestion

SIMULATED_PLAYER = "unity-ppo-sim"
_EXTENSIONS = (".app", ".exe", ".x86_64", ".x86")
_PLATFORM_NAMES = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}
_MAGIC_NUMBERS = {
    "win32": (b"MZ",),
    "darwin": (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"),
    "linux": (b"\x7fELF",),
}


def find_build(env_path: str, platform: str = sys.platform) -> Path | None:
    """Resolve `env_path`, an executable with any platform's extension or none, or its directory."""
    if env_path == SIMULATED_PLAYER:
        script_path = shutil.which(env_path, path=sysconfig.get_path("scripts"))
        script_path = script_path or shutil.which(env_path)
        return Path(script_path) if script_path else None
    path = Path(env_path).absolute()
    stem = path.with_suffix("") if path.suffix in _EXTENSIONS else path
    extensions = {"win32": [".exe"], "darwin": [".app"]}.get(platform, [".x86_64", ".x86"])
    candidates = [
        *(Path(f"{stem}{extension}") for extension in extensions),
        path,
        *(child for extension in extensions for child in sorted(path.glob(f"*{extension}"))),
    ]
    for candidate in candidates:
        if candidate.is_file() and not candidate.name.startswith("UnityCrashHandler"):
            return candidate
        if binaries := sorted(candidate.glob("Contents/MacOS/[!.]*")):
            return next((file for file in binaries if file.name == candidate.stem), binaries[0])
    return None


def format_missing_build_error(env_path: str) -> str:
    """Return the error message for an `env_path` that has no build for this platform."""
    for platform, platform_name in _PLATFORM_NAMES.items():
        if build := find_build(env_path, platform):
            return _format_wrong_platform_error(build, platform_name)
    hint = format_suggestion(env_path, map(str, Path(env_path).parent.glob("*")))
    return f"No Unity build at `{env_path}`.{hint} Pass the executable's path, or use --editor."


def format_launch_error(build: Path, error: OSError) -> str:
    """Return the error message for a `build` whose launch raised `error`."""
    with suppress(OSError), build.open("rb") as file:
        header = file.read(4)
        for platform, magic_numbers in _MAGIC_NUMBERS.items():
            if header.startswith(magic_numbers) and platform != sys.platform:
                return _format_wrong_platform_error(build, _PLATFORM_NAMES[platform])
    if isinstance(error, PermissionError):
        return f"{build} is not executable. Run `chmod +x` on it."
    return f"Cannot start {build}: {error.strerror}. Check that it targets this CPU architecture."


def _format_wrong_platform_error(build: Path, platform: str) -> str:
    host = _PLATFORM_NAMES.get(sys.platform, sys.platform)
    return f"{build} is a build for {platform}. In Unity's Build Settings, rebuild it for {host}."
