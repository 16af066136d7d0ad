import psutil
import pytest

from unity_ppo.collectors import factory
from unity_ppo.collectors.remote import subprocess_launcher
from unity_ppo.config.run import RunSettings

BUILD, GYM = {"env_path": "Game"}, {"gym_id": "CartPole-v1"}


@pytest.mark.parametrize(
    ("env", "core_count", "busy_percent", "expected_count"),
    [
        ({}, 16, 0, 0),
        (BUILD | {"num_envs": 20}, 2, 0, 0),
        (BUILD | {"num_envs": 3}, 16, 0, 0),
        (BUILD | {"num_envs": 20}, 4, 90, 2),
        (BUILD | {"num_envs": 20}, 16, 1, 8),
        (BUILD | {"num_envs": 20}, 16, 25, 6),
        (BUILD | {"num_envs": 20}, 16, 100, 4),
        (BUILD | {"num_envs": 20}, 64, 0, 10),
        (BUILD | {"num_envs": 20, "collectors": 1}, 16, 0, 0),
        (BUILD | {"num_envs": 3, "collectors": 4}, 2, 0, 3),
        (GYM, 16, 0, 1),
        (GYM | {"num_envs": 20}, 16, 0, 16),
    ],
)
def test_subprocess_count(monkeypatch, env, core_count, busy_percent, expected_count):
    monkeypatch.setattr(subprocess_launcher, "count_usable_cores", lambda: core_count)
    monkeypatch.setattr(psutil, "cpu_percent", lambda _: busy_percent)
    assert factory._count_subprocesses(RunSettings(env_settings=env), False) == expected_count
    if "collectors" not in env:
        assert factory._count_subprocesses(RunSettings(env_settings=env), True) == 0
        assert factory._count_subprocesses(RunSettings(env_settings=env, lockstep=True), False) == 0
