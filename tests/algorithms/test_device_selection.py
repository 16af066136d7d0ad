"""Tests the selection with injected step durations, and the probe that measures real ones."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    CPU_CONFIG,
    HYBRID_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
)
from unity_ppo.algorithms import device
from unity_ppo.algorithms.device_selection import DeviceSelector, open_step_timer
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import RunSettings, TorchSettings
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.learner import Learner
from unity_ppo.training.messages import RunConfig

LARGE_SETTINGS = BehaviorSettings(network_settings={"hidden_units": 256})


@pytest.fixture(autouse=True)
def emulate_hardware(monkeypatch):
    monkeypatch.setattr(device, "_has_bfloat16", lambda target: target.type != "mps")
    monkeypatch.setattr(device, "_has_exact_one_dnn", lambda _: True)
    for backend in (torch.cuda, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)


def make_selector(get_duration, settings=LARGE_SETTINGS, core_count=6, **torch_settings):
    def open_timer(*_):
        return nullcontext(lambda config, _: get_duration(config))

    arguments = TorchSettings(**torch_settings), settings, HYBRID_SPEC, core_count
    return DeviceSelector(*arguments, open_timer)


def get_backend_name(config):
    if config.dtype == torch.bfloat16:
        return "bfloat16"
    return "one_dnn" if config.use_one_dnn else "mkl"


@pytest.mark.parametrize(
    ("durations", "precision", "expected_name"),
    [
        ({"bfloat16": 1, "one_dnn": 2, "mkl": 3}, "auto", "bfloat16"),
        ({"bfloat16": 3, "one_dnn": 1, "mkl": 2}, "auto", "one_dnn"),
        ({"bfloat16": 3, "one_dnn": 2, "mkl": 1}, "auto", "mkl"),
        ({"bfloat16": 1, "one_dnn": 0.95, "mkl": 0.95}, "auto", "bfloat16"),
        ({"bfloat16": 1, "one_dnn": 2, "mkl": 3}, "float32", "one_dnn"),
    ],
)
def test_the_fastest_allowed_backend_is_selected(durations, precision, expected_name):
    selector = make_selector(
        lambda config: durations[get_backend_name(config)], precision=precision
    )
    assert get_backend_name(selector.measure_config()) == expected_name


def test_a_slow_first_run_is_ignored():
    durations = {"bfloat16": itertools.chain([9], itertools.repeat(1))}
    selector = make_selector(
        lambda config: next(durations.get(get_backend_name(config), iter([2])))
    )
    assert selector.measure_config().dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("durations", "device_name", "expected_type"),
    [
        ({"cpu": 1, "cuda": 2, "mps": 2}, None, "cpu"),
        ({"cpu": 1, "cuda": 1, "mps": 1}, None, "cuda"),
        ({"cpu": 2, "cuda": 3, "mps": 1}, None, "cpu"),
        ({"cpu": 2, "cuda": 1, "mps": 1}, "cpu", "cpu"),
        ({"cpu": 2}, None, "cpu"),  # The other devices raise KeyError.
    ],
)
def test_the_fastest_working_device_is_selected(monkeypatch, durations, device_name, expected_type):
    for backend in (torch.cuda, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: True)
    selector = make_selector(lambda config: durations[config.device.type], device=device_name)
    config = selector.measure_config()
    assert config.device.type == expected_type
    assert (config.capture_graph is not None) == (expected_type == "cuda")


@pytest.mark.parametrize(
    ("durations", "threads", "expected_count"),
    [
        ({1: 8, 2: 5, 4: 3, 6: 2}, None, 6),
        ({1: 8, 2: 5, 4: 4.9, 6: 30}, None, 2),
        ({1: 8, 2: 5, 4: 3, 6: 2}, 3, 3),
    ],
)
def test_the_fastest_thread_count_is_the_default(durations, threads, expected_count):
    selector = make_selector(lambda config: durations[config.thread_count], threads=threads)
    assert selector.measure_thread_count(selector.measure_config()) == expected_count


def test_a_small_network_is_not_measured_on_the_cpu():
    measured_configs = []
    settings = BehaviorSettings(hyperparameters={"batch_size": 64})
    selector = make_selector(measured_configs.append, settings)
    assert selector.measure_config() == CPU_CONFIG
    assert selector.measure_thread_count(CPU_CONFIG) == 1
    assert measured_configs == []


@pytest.mark.parametrize("lockstep", [True, False])
def test_lockstep_skips_the_measurement(monkeypatch, tmp_path, lockstep):
    measured_config = replace(CPU_CONFIG, dtype=torch.bfloat16)
    monkeypatch.setattr(DeviceSelector, "measure_config", lambda _: measured_config)
    behavior = BehaviorSettings(network_settings=SMALL_NETWORK)
    settings = RunSettings(default_settings=behavior, lockstep=lockstep, env_settings={"seed": 0})
    learner = Learner(RunConfig(settings, RunDirectory(tmp_path), {}), "B", HYBRID_SPEC)
    assert learner.init_result.device_name == ("cpu, float32" if lockstep else "cpu, bfloat16")


@pytest.mark.parametrize(
    "overrides",
    [
        {"trainer_type": "poca", "network_settings": RECURRENT_NETWORK},
        {"trainer_type": "reinforce"},
        {"trainer_type": "replay"},
        {
            "reward_signals": {"gail": {"demo_path": "unread", "network_settings": SMALL_NETWORK}},
            "behavioral_cloning": {"demo_path": "unread"},
        },
    ],
)
def test_the_probe_runs_and_preserves_the_random_state(overrides):
    sizes = {"batch_size": 12, "buffer_size": 12}
    overrides = {"network_settings": SMALL_NETWORK, "hyperparameters": sizes} | overrides
    random_state = torch.get_rng_state()
    with open_step_timer(BehaviorSettings(**overrides), ALL_SENSORS_SPEC, 1) as time_step:
        assert time_step(CPU_CONFIG, itertools.count(0, 24).__next__) == 2
    assert torch.get_rng_state().equal(random_state)
