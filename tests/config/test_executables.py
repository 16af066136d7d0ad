import pytest

from unity_ppo.config.executables import find_build

EXECUTABLES = {
    "linux": "Walker.x86_64",
    "win32": "Walker.exe",
    "darwin": "Walker.app/Contents/MacOS/My Product",
}


@pytest.mark.parametrize("platform", EXECUTABLES)
@pytest.mark.parametrize("name", ["Walker", "Walker.exe", "Walker.app", "Walker.x86_64", ""])
def test_any_extension_resolves_to_the_platform_executable(tmp_path, platform, name):
    build_directory = tmp_path / "com.studio.app" / "Game [beta]"
    executable = build_directory / EXECUTABLES[platform]
    executable.parent.mkdir(parents=True)
    executable.touch()
    (build_directory / "UnityCrashHandler64.exe").touch()
    assert find_build(str(build_directory / name), platform) == executable


def test_directory_without_a_build_returns_none(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert find_build(str(tmp_path)) is None
    assert find_build(str(tmp_path / "Walker")) is None
