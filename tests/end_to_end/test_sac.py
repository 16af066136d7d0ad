"""SAC through the `train` command, on scenes whose best scores are known."""

import numpy as np
import pytest
import yaml

from tests.command import MANY_AGENTS_ARGS, SEED, in_process
from tests.fixtures import get_fixture_path
from unity_ppo.config.yaml_reader import merge_settings
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES

pytestmark = in_process
BASE_SETTINGS = yaml.safe_load("""
    trainer_type: sac
    hyperparameters:
      {batch_size: 64, steps_per_update: 12, learning_rate: 5.0e-3, init_entcoef: 0.1, tau: 0.1}
    network_settings: {hidden_units: 32}
    reward_signals: {extrinsic: {gamma: 0.5}}
    summary_freq: 1000
""")
LSTM = "network_settings: {memory: {sequence_length: 4, memory_size: 32}}"


def write_config(project, settings="{}"):
    behavior = merge_settings(BASE_SETTINGS, yaml.safe_load(settings))
    (project.directory / "quick.yaml").write_text(yaml.safe_dump({"default_settings": behavior}))


def train_and_evaluate(project, scene, max_steps, *flags):
    """Train in the default asynchronous mode, and return the exported model's results."""
    flags = f"--max-steps={max_steps}", f"--seed={SEED}", "--max-lifetime-restarts=0", *flags
    project.train_scene(scene, *flags, player_args=MANY_AGENTS_ARGS)
    model_paths = {path.stem: path for path in project.run_directory.glob("*.onnx")}
    return standalone.evaluate_models(SCENES[scene], model_paths, 300)


@pytest.mark.parametrize(
    ("scene", "behavior", "max_steps", "settings", "min_reward"),
    [
        ("identity", "Identity", 8000, "{}", 4),
        ("masks", "Masks", 6000, "{}", 8.5),
        ("camera", "Camera", 4000, "{}", 9),
        ("recall", "Recall", 6000, LSTM, 0.85),
    ],
)
def test_probe_is_learned_and_the_export_scores_like_the_policy(
    project, scene, behavior, max_steps, settings, min_reward
):
    write_config(project, settings)
    reward = train_and_evaluate(project, scene, max_steps)[behavior]
    assert reward > min_reward
    assert reward == pytest.approx(project.read_final_reward(behavior), rel=0.1)


def test_truncation_bootstraps_and_termination_does_not(project):
    write_config(project, "reward_signals: {extrinsic: {gamma: 0.9}}")
    results = train_and_evaluate(project, "timelimit", 5000, "--num-envs=2", "--collectors=2")
    assert min(results["TimeLimit/right_limited"], results["TimeLimit/right_ending"]) > 0.8


def test_resume_continues_with_the_saved_buffer_and_warns_without_it(project):
    write_config(project, "hyperparameters: {save_replay_buffer: true}")
    path = project.run_directory / "3DBall" / "replay_buffer.npz"

    def count_saved_steps():
        with np.load(path) as archive:
            return sum(int((rows["next_offset"] > 0).sum()) for rows in archive.values())

    project.train_scene("3dball", "--max-steps=1000")
    assert 600 < (first_count := count_saved_steps()) <= 1000
    assert "replay buffer" not in project.train_scene("3dball", "--max-steps=2000", "--resume")
    assert first_count + 600 < count_saved_steps() <= 2000
    assert len(project.read_metric("3DBall", "Losses/Q1 Loss")) == 2
    fork_flags = "--max-steps=2100", "--fork-from=ppo", "--run-id=fork"
    assert "replay buffer" not in project.train_scene("3dball", *fork_flags)
    path.unlink()
    assert "is missing" in project.train_scene("3dball", "--max-steps=3000", "--resume")
    assert len(project.read_metric("3DBall", "Losses/Q1 Loss")) == 2


def test_official_walker_file_trains_and_exports(project):
    path = get_fixture_path("configs/official/sac/Walker.yaml")
    flags = ["--max-steps=2000", "--env=unity-ppo-sim", "--env-args", "--scene", "walker"]
    project.run_command("train", path, *flags)
    assert project.read_metric("Walker", "Losses/Q1 Loss")
    models = {"Walker": project.run_directory / "Walker.onnx"}
    assert np.isfinite(standalone.evaluate_models(SCENES["walker"], models, 1)["Walker"])
