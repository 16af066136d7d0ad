import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import mlagents_envs
import numpy as np
import pytest
import yaml
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

import unity_ppo
from tests.command import PLAYER_PATH, QUICK_CONFIG, find_free_port
from tests.fixtures import get_fixture_path
from unity_ppo.simulation.scenes.teams import CUSTOM_CHANNEL

SCRIPT = """
import gymnasium, torch, unity_ppo

class CustomEncoder(torch.nn.Module):
    def __init__(self, shapes, hidden_units):
        super().__init__()
        self.layer = torch.nn.Linear(shapes[0][0], hidden_units)

    def forward(self, sensors):
        return self.layer(sensors[0]).tanh()

def stop_at_target_reward(summary):
    if summary.metrics["Environment/Cumulative Reward"] > 80:
        raise unity_ppo.StopTraining

env = gymnasium.make_vec("CartPole-v1", 8)
options = dict(max_steps=1e5, seed=0, lockstep=True, quiet=True)
results = unity_ppo.train(
    "quick.yaml", env, encoder=CustomEncoder, on_summary=stop_at_target_reward, **options
)
result = results["CartPole-v1"]
assert result.step < 50_000
assert unity_ppo.export_run("ppo", encoder=CustomEncoder) == {"CartPole-v1": result.model}

policy, env = unity_ppo.load_policy(result.model), gymnasium.make("CartPole-v1")
(observation, _), step_count, is_done = env.reset(seed=0), 0, False
while not is_done:
    action = policy.act([observation], deterministic=True).discrete[0, 0]
    observation, _, terminated, truncated, _ = env.step(action)
    step_count, is_done = step_count + 1, terminated or truncated
print(step_count)
"""


def test_script_without_a_main_guard_trains_a_custom_encoder_and_runs_inference(project):
    (project.directory / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=project.directory, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert int(process.stdout) > 80


@pytest.mark.parametrize("collectors", [1, 2])
def test_build_with_custom_side_channels_and_an_episode_callback(tmp_path, collectors):
    known_channel, unknown_channel = RawBytesChannel(CUSTOM_CHANNEL), RawBytesChannel(uuid.uuid4())
    episodes = []
    unknown_channel.send_raw_data(b"before")

    def on_episode(episode):
        episodes.append(episode)
        if len(episodes) == 1:
            unknown_channel.send_raw_data(b"during")

    results = unity_ppo.train(
        yaml.safe_load(QUICK_CONFIG),
        PLAYER_PATH,
        side_channels=[known_channel, unknown_channel],
        on_episode=on_episode,
        env_args=["--scene", "teams"],
        num_envs=2,
        collectors=collectors,
        lockstep=True,
        results_dir=tmp_path,
        max_steps=400,
    )
    # Each group receives a group reward of 1 per round.
    assert results["Striker"].mean_reward == pytest.approx(
        np.mean([episode.reward for episode in episodes]) + 1
    )
    assert set(map(bytes, known_channel.get_and_clear_received_messages())) == {b"round over"}
    for index in range(2):
        log_path = tmp_path / "ppo" / "run_logs" / f"Player-{index}.log"
        assert log_path.read_text().count(str(unknown_channel.channel_id)) == 2


def test_base_env_with_images_and_custom_side_channels(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(np), "bool", bool)
    channels, summaries = [EnvironmentParametersChannel(), StatsSideChannel()], []
    # Each release of mlagents-envs decodes only the image layout of the matching Unity package.
    package_version = "2.0.1" if mlagents_envs.__version__.startswith("0.") else "3.0.0"
    arguments = {
        "base_port": find_free_port(),
        "additional_args": ["--scene", "camera", "--package-version", package_version],
        "log_folder": str(tmp_path),
    }
    env = UnityEnvironment(PLAYER_PATH, side_channels=channels, **arguments)
    try:
        unity_ppo.train(
            yaml.safe_load(QUICK_CONFIG),
            env,
            side_channels=channels,
            on_summary=summaries.append,
            environment_parameters={"mass": 3},
            results_dir=tmp_path,
            reward_signals={"extrinsic": {"gamma": 0}},
            max_steps=3000,
            lockstep=True,
            seed=0,
        )
    finally:
        env.close()
    assert summaries[-1].metrics["Camera/score"] > 0.9
    assert "mass = 3" in (tmp_path / "Player-0.log").read_text()
    assert unity_ppo.load_policy(tmp_path / "ppo").shapes == [(3, 20, 24)]


def test_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(unity_ppo.InputError, match="Did you mean `batch_size`"):
        unity_ppo.train(hyperparameters={"batchsize": 1})


def test_policy_stores_a_recurrent_state_per_agent_for_an_mlagents_model():
    policy = unity_ppo.load_policy(get_fixture_path("models/hybrid0vis8vec_2c_2_3d_v2_0.onnx"))
    observations = np.ones((2, 8))
    actions = policy.act(observations, mask=[1, 0, 0, 0, 1], agents="ab")
    assert (actions.continuous.shape, actions.discrete.tolist()) == ((2, 2), [[0, 2]] * 2)
    policy.reset("a")
    state_a, state_b = policy._state_cache.get_states("ab", [False, False])
    assert (state_a.any(), state_b.any()) == (False, True)
    with pytest.raises(unity_ppo.InputError, match=r"expects the shapes \[\(8,\)\]"):
        policy.act(np.ones((2, 7)))


def test_failing_callback_in_a_thread_still_saves_every_behavior(tmp_path):
    def raise_after_1000_steps(summary):
        if summary.step > 1000:
            raise ConnectionError

    options = {
        "env_args": ["--scene", "teams"],
        "results_dir": tmp_path,
        "on_summary": raise_after_1000_steps,
    }
    with ThreadPoolExecutor() as pool, pytest.raises(ConnectionError):
        pool.submit(unity_ppo.train, yaml.safe_load(QUICK_CONFIG), PLAYER_PATH, **options).result()
    assert {path.name for path in tmp_path.glob("ppo/*r.onnx")} == {"Keeper.onnx", "Striker.onnx"}
