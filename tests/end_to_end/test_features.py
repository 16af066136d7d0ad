"""Each feature is tested on a scene that requires it, as the scene's docstring explains.

The simulated player evaluates the exported model with Unity's inference semantics.
"""

import json

import onnx
import pytest
import torch
import yaml

from tests.command import MANY_AGENTS_ARGS, QUICK_CONFIG, SEED, in_process
from unity_ppo.config.yaml_reader import merge_settings
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.training import learner_pool

pytestmark = in_process
BASE_SETTINGS = merge_settings(
    yaml.safe_load(QUICK_CONFIG)["default_settings"],
    yaml.safe_load("""
        hyperparameters: {batch_size: 128, learning_rate: 3e-3, num_epoch: 3}
        network_settings: {normalize: false}
    """),
)
ZERO_GAMMA = "reward_signals: {extrinsic: {gamma: 0}}"
NO_EXTRINSIC_REWARD = "extrinsic: {strength: 0}"
SMALL_MLP = "network_settings: {hidden_units: 32}"
SELF_PLAY_SETTINGS = (
    "{save_steps: 2000, swap_steps: 200, team_change: 3000, play_against_latest_model_ratio: 0}"
)
GAIL_SETTINGS = (
    f"{{demo_path: demos/a.demo, use_actions: true, gamma: 0, learning_rate: 3e-3, {SMALL_MLP}}}"
)


def train_with_settings(
    project, scene, max_steps, settings="{}", *flags, parameters=None, package_version="3.0.0"
):
    """Train on `scene` in lockstep, with the YAML string `settings` overriding `BASE_SETTINGS`."""
    behavior_settings = merge_settings(BASE_SETTINGS, yaml.safe_load(settings)) | {
        "max_steps": max_steps
    }
    config = {"default_settings": behavior_settings, "environment_parameters": parameters}
    (project.directory / "quick.yaml").write_text(yaml.safe_dump(config))
    player_args = ["--package-version", package_version, *MANY_AGENTS_ARGS]
    return project.train_scene(
        scene, "--lockstep", f"--seed={SEED}", *flags, player_args=player_args
    )


def evaluate_exported_models(project, scene, package_version="3.0.0"):
    """Return the mean rewards and statistics of the run's ONNX models over 400 episodes."""
    model_paths = {path.stem: path for path in project.run_directory.glob("*.onnx")}
    return standalone.evaluate_models(SCENES[scene], model_paths, 400, package_version)


def assert_min_reward(project, scene, behavior, min_reward, package_version="3.0.0"):
    """Assert that the training and exported rewards exceed `min_reward` and agree within 10%."""
    training_reward = project.read_final_reward(behavior)
    exported_reward = evaluate_exported_models(project, scene, package_version)[behavior]
    assert min(training_reward, exported_reward) > min_reward
    assert exported_reward == pytest.approx(training_reward, rel=0.1)


def zero_first_observation(project, behavior):
    """Edit the exported model of `behavior` to replace the input `obs_0` with zeros."""
    path = project.run_directory / f"{behavior}.onnx"
    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = ["zeros" if name == "obs_0" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["obs_0", "obs_0"], ["zeros"]))
    onnx.save(model, path)


def make_curriculum_parameters(**criteria):
    """Return `environment_parameters` whose curriculum increases `digits` from 1 to 12."""
    criteria = {"behavior": "Lock", "min_lesson_length": 50} | criteria
    initial_lessons = [
        {"value": digit_count, "completion_criteria": criteria}
        for digit_count in (1, 2, 4, 6, 8, 10)
    ]
    return {"digits": {"curriculum": [*initial_lessons, {"name": "Final", "value": 12}]}}


def test_recall_scene_requires_an_lstm(project):
    train_with_settings(
        project, "recall", 8000, "network_settings: {memory: {sequence_length: 8, memory_size: 32}}"
    )
    assert_min_reward(project, "recall", "Recall", 0.9)
    train_with_settings(project, "recall", 8000, "{}", "--force")
    assert evaluate_exported_models(project, "recall")["Recall"] < 0.6


@pytest.mark.parametrize(
    ("scene", "behavior", "package_version"),
    [("camera", "Camera", "3.0.0"), ("buffer", "Buffer", "2.0.1"), ("goal", "Goal", "3.0.0")],
)
def test_camera_buffer_and_goal_sensors_are_learned(project, scene, behavior, package_version):
    train_with_settings(project, scene, 4000, ZERO_GAMMA, package_version=package_version)
    assert_min_reward(project, scene, behavior, 9.5, package_version)
    if scene == "buffer":
        assert evaluate_exported_models(project, scene, "3.0.0")[behavior] < 8
        project.run_command("export", "ppo", "--package-version=3.0.0")
        package_version = "3.0.0"
        assert evaluate_exported_models(project, scene, package_version)[behavior] > 9.5
    zero_first_observation(project, behavior)
    assert evaluate_exported_models(project, scene, package_version)[behavior] < 5.5


def test_lock_scene_is_not_solved_without_curriculum_or_intrinsic_reward(project):
    train_with_settings(project, "lock", 24_000)
    assert set(project.read_metric("Lock", "Lock/opened")) == {0}


def test_curriculum_solves_the_lock_scene_and_resumes_at_the_saved_lesson(project):
    parameters = make_curriculum_parameters(threshold=0.6, require_reset=True)
    constant_schedule = "hyperparameters: {learning_rate_schedule: constant}"
    train_with_settings(project, "lock", 8000, constant_schedule, parameters=parameters)
    lesson_index = project.read_status()["digits"]["lesson_num"]
    assert 1 < lesson_index < 6
    output = train_with_settings(
        project, "lock", 24_000, constant_schedule, "--resume", parameters=parameters
    )
    assert f"digits: lesson {lesson_index}," in next(
        line for line in output.splitlines() if ": lesson" in line
    )
    assert "lesson 6 (Final)" in output
    lesson_numbers = project.read_metric("Lock", "Environment/Lesson Number/digits")
    assert lesson_numbers == sorted(lesson_numbers)
    player_log = (project.run_directory / "run_logs" / "Player-0.log").read_text()
    assert player_log.count("Reset after") == 6 - lesson_index
    assert_min_reward(project, "lock", "Lock", 0.8)


# Curiosity also rewards rare incorrect digits, until its forward model predicts their outcomes.
@pytest.mark.parametrize(("signal", "learning_rate"), [("curiosity", 3e-3), ("rnd", 5e-4)])
@pytest.mark.slow
def test_intrinsic_reward_solves_the_lock_scene(project, signal, learning_rate):
    # At a strength of 0.1, the reward per step is about 0.002, which is below the critic's error.
    signal_settings = f"{{strength: 1, gamma: 0.9, learning_rate: {learning_rate}, {SMALL_MLP}}}"
    train_with_settings(project, "lock", 48_000, f"reward_signals: {{{signal}: {signal_settings}}}")
    assert_min_reward(project, "lock", "Lock", 0.8)
    intrinsic_rewards = project.read_metric("Lock", f"Policy/{signal.capitalize()} Reward")
    assert 0 < intrinsic_rewards[-1] < max(intrinsic_rewards) / 3


def test_poca_assigns_group_credit_and_ppo_does_not(project):
    train_with_settings(project, "rescue", 5000, "trainer_type: poca")
    assert evaluate_exported_models(project, "rescue")["Rescue/saved"] > 0.9
    assert project.read_metric("Rescue", "Environment/Group Cumulative Reward")[-1] > 0.9
    # After 5,000 steps, PPO's random exploration still gives a `Rescue/saved` of nearly 0.1.
    train_with_settings(project, "rescue", 10_000, "trainer_type: ppo", "--force")
    assert evaluate_exported_models(project, "rescue")["Rescue/saved"] < 0.1


def test_self_play_outperforms_its_snapshots_and_restores_them_on_resume(project):
    train_with_settings(project, "duel", 9000, f"self_play: {SELF_PLAY_SETTINGS}")
    assert max(project.read_metric("Duel", "Environment/Cumulative Reward")) > 0.4
    assert evaluate_exported_models(project, "duel")["Duel/score"] > 0.8
    saved_checkpoint = torch.load(
        project.run_directory / "Duel" / "checkpoint.pt", weights_only=True
    )
    assert (
        project.read_status()["Duel"]["elo"]
        == saved_checkpoint["progress"]["self_play"]["elo"]
        > 1300
    )
    assert len(saved_checkpoint["snapshots"]) == 5

    # Sample an opponent at every step, because the latest snapshot is as strong as the policy.
    swap_flag = "--set=self_play.swap_steps=1"
    train_with_settings(
        project, "duel", 9500, f"self_play: {SELF_PLAY_SETTINGS}", "--resume", swap_flag
    )
    resumed_checkpoint = torch.load(
        project.run_directory / "Duel" / "checkpoint.pt", weights_only=True
    )
    torch.testing.assert_close(resumed_checkpoint["snapshots"], saved_checkpoint["snapshots"])
    assert project.read_metric("Duel", "Environment/Cumulative Reward")[-1] > 0.1
    assert (
        abs(
            project.read_metric("Duel", "Self-play/ELO")[-1]
            - saved_checkpoint["progress"]["self_play"]["elo"]
        )
        < 40
    )


def test_teams_share_one_policy_and_tie_without_self_play(project):
    train_with_settings(project, "duel", 9000)
    assert set(project.read_metric("Duel", "Environment/Cumulative Reward")) == {0}
    assert evaluate_exported_models(project, "duel")["Duel/score"] > 0.6


@pytest.mark.slow
def test_asymmetric_self_play_with_poca_lstm_and_curiosity(project, monkeypatch):
    # With four cores, each behavior has its own learner process.
    monkeypatch.setattr(learner_pool, "count_usable_cores", lambda: 4)
    settings = f"""
        trainer_type: poca
        hyperparameters: {{learning_rate_schedule: constant}}
        self_play: {SELF_PLAY_SETTINGS}
        network_settings: {{memory: {{sequence_length: 4, memory_size: 32}}}}
        reward_signals: {{curiosity: {{strength: 0.001, {SMALL_MLP}}}}}
    """
    train_with_settings(project, "siege", 14_000, settings, "--num-envs=2", "--collectors=2")
    scores = evaluate_exported_models(project, "siege")
    assert min(scores["Attacker/score"], scores["Defender/score"]) > 0.5
    for behavior in ("Attacker", "Defender"):
        ratings = project.read_metric(behavior, "Self-play/ELO")
        assert max(ratings) - min(ratings) > 20


@pytest.mark.parametrize(
    ("signal", "section", "max_steps", "min_reward", "max_reward"),
    [
        ("", "behavioral_cloning: {demo_path: demos, strength: 3}", 6000, 9, 10),
        (f"gail: {GAIL_SETTINGS}", "", 30_000, 7.5, 10),
        ("", "", 6000, 0, 4.5),
    ],
    ids=["cloning", "gail", "neither"],
)
def test_imitation_learns_without_extrinsic_reward(
    project, signal, section, max_steps, min_reward, max_reward
):
    (project.directory / "demos").mkdir()
    standalone.record_demo(SCENES["mimic"], project.directory / "demos" / "a.demo", 50)
    train_with_settings(
        project,
        "mimic",
        max_steps,
        f"{{reward_signals: {{{NO_EXTRINSIC_REWARD}, {signal}}}, {section}}}",
    )
    assert_min_reward(project, "mimic", "Mimic", min_reward)
    assert project.read_final_reward("Mimic") < max_reward


def test_demonstrations_are_validated_before_launch(project):
    output = project.train_scene(
        "mimic", "--set=behavioral_cloning.demo_path=quick.yaml", expected_code=2
    )
    assert "quick.yaml is not a .demo file" in output
    assert not project.run_directory.exists()


def test_custom_encoder_and_parameter_sampler_are_loaded_from_the_config(project):
    (project.directory / "custom_encoder.py").write_text(
        "import torch\n"
        "class MeanEncoder(torch.nn.Module):\n"
        "    def __init__(self, shapes, hidden_units): super().__init__()\n"
        "    def forward(self, sensors): return sensors[0].mean(1).mean(1)\n"
    )
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 2, "max_value": 3}}
    settings = f"{ZERO_GAMMA}\nnetwork_settings: {{encoder: 'custom_encoder:MeanEncoder'}}"
    train_with_settings(project, "camera", 4000, settings, parameters={"mass": sampler})
    assert "mass = uniform 2 3" in (project.run_directory / "run_logs" / "Player-0.log").read_text()
    assert "Pass --encoder" in project.run_command("export", "ppo", expected_code=2)
    # This export imports the encoder's module, so it runs in a subprocess.
    project.wait_for_exit(
        project.start_command("export", "ppo", "--encoder=custom_encoder:MeanEncoder")
    )
    scores = json.loads(
        project.run_standalone_player(
            "--scene=camera", "--model", project.run_directory / "Camera.onnx"
        )
    )
    assert scores["Camera"] > 9
