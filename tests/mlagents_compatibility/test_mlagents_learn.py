"""Runs the real mlagents-learn against the simulated player."""

import json
import subprocess
import sys

import numpy as np
import onnx
import yaml
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.settings import RunOptions, TrainerSettings
from mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    ObservationType,
)

import unity_ppo
from tests.command import PLAYER_PATH, CliRunner, find_free_port
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.training.mlagents_plugin.host import PluginSettings
from unity_ppo.training.mlagents_plugin.trainer import PluginTrainer

BALL_CONFIG_TEMPLATE = """
trainer_type: {trainer}
hyperparameters:
  {{batch_size: 256, buffer_size: 4096, learning_rate: 2e-3, beta: 1e-3, num_epoch: 6}}
network_settings: {{normalize: true, hidden_units: 64}}
time_horizon: 100
summary_freq: 10000
max_steps: {steps}
"""


def run_mlagents_learn(
    runner: CliRunner, scene, behavior, settings, *flags, package_version="3.0.0", **sections
):
    (runner.directory / "mlagents.yaml").write_text(
        yaml.safe_dump({"behaviors": {behavior: settings}} | sections)
    )
    command = [
        sys.executable,
        "-m",
        "mlagents.trainers.learn",
        "mlagents.yaml",
        "--env",
        PLAYER_PATH,
        "--seed=1",
    ]
    command += [f"--base-port={find_free_port()}", *flags, "--env-args", "--scene", scene]
    command += ["--package-version", package_version]
    process = subprocess.run(
        command, cwd=runner.directory, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Traceback" not in process.stdout + process.stderr
    return process.stdout


def make_ball_settings(trainer, steps):
    return yaml.safe_load(BALL_CONFIG_TEMPLATE.format(trainer=trainer, steps=steps))


def evaluate_model(runner: CliRunner, scene, behavior):
    return standalone.evaluate_models(
        SCENES[scene], {behavior: runner.run_directory / f"{behavior}.onnx"}, 48
    )


def test_plugin_learns_3dball_and_resumes_with_either_command(project):
    run_mlagents_learn(project, "3dball", "3DBall", make_ball_settings("unity_ppo", 120_000))
    assert evaluate_model(project, "3dball", "3DBall")["3DBall"] > 90
    output = run_mlagents_learn(
        project, "3dball", "3DBall", make_ball_settings("unity_ppo", 131_000), "--resume"
    )
    assert "Step: 130000" in output
    assert "Step: 10000." not in output
    step = project.read_status()["3DBall"]["final_checkpoint"]["steps"]
    output = project.run_command(
        "train", "mlagents.yaml", "--resume", "--max-steps=1.5e5", "--env", PLAYER_PATH
    )
    assert f"at step {step:,}" in output
    assert evaluate_model(project, "3dball", "3DBall")["3DBall"] > 90


def test_recurrent_plugin_with_host_self_play_and_curriculum(project):
    settings = make_ball_settings("unity_ppo", 8000) | {
        "self_play": {"save_steps": 2000, "team_change": 3000},
        "time_horizon": 2,
    }
    settings["hyperparameters"] |= {"batch_size": 64, "buffer_size": 512, "max_grad_norm": 5}
    settings["network_settings"]["memory"] = {"sequence_length": 4, "memory_size": 32}
    criteria = {"behavior": "Duel", "threshold": 0.2, "min_lesson_length": 50}
    lessons = [
        {"name": "a", "value": 1, "completion_criteria": criteria},
        {"name": "b", "value": 2},
    ]
    run_mlagents_learn(
        project, "duel", "Duel", settings, environment_parameters={"p": {"curriculum": lessons}}
    )
    status = json.loads((project.run_directory / "run_logs" / "training_status.json").read_text())
    assert (status["p"]["lesson_num"], status["Duel"]["elo"] > 1200) == (1, True)
    assert evaluate_model(project, "duel", "Duel")["Duel/score"] > 2 / 6


def test_sac_actor_goes_from_mlagents_to_unity_ppo_and_back(project):
    hyperparameters = {"batch_size": 32, "steps_per_update": 20, "learning_rate": 1e-2}
    settings = {"trainer_type": "sac", "hyperparameters": hyperparameters, "max_steps": 1500}
    settings["network_settings"] = {"normalize": True, "hidden_units": 16}
    run_mlagents_learn(project, "3dball", "3DBall", settings, "--run-id=mlagents")
    flags = ["--run-id=ppo", "--initialize-from=mlagents", "--max-steps=1000"]
    output = project.run_command("train", "results/mlagents/configuration.yaml", *flags)
    assert "weights for entropy_coefficients, q_network, target_q_network, so" in output
    project.run_command("export", "ppo", "--format=mlagents", "--to=back")
    run_mlagents_learn(
        project, "3dball", "3DBall", settings | {"max_steps": 1001}, "--run-id=back", "--resume"
    )
    run_names = ("mlagents", "ppo", "back")
    policies = (unity_ppo.load_policy(project.run_directory.with_name(run)) for run in run_names)
    # Each trainer updates the normaliser, and neither takes a gradient step on the actor.
    observations = np.full((4000, 8), 1e3) * np.resize([1, -1, -1], 8)
    samples = [policy.act(observations).continuous for policy in policies]
    for actions in samples[1:]:
        quantiles = (np.quantile(item, [0.25, 0.5, 0.75], 0) for item in (actions, samples[0]))
        np.testing.assert_allclose(*quantiles, atol=0.1)


def test_initializing_from_an_mlagents_run_preserves_actions(project):
    run_mlagents_learn(
        project, "3dball", "3DBall", make_ball_settings("ppo", 20_000), "--run-id=mlagents"
    )
    flags = ["train", "results/mlagents/configuration.yaml", "--run-id"]
    output = project.run_command(*flags, "ppo", "--initialize-from=mlagents", "--max-steps=100")
    assert "reinitialised" not in output
    observations = np.random.default_rng(0).normal(size=(500, 8))
    mlagents_actions, unity_ppo_actions = (
        unity_ppo.load_policy(project.run_directory.with_name(run))
        .act(observations, deterministic=True)
        .continuous
        for run in ("mlagents", "ppo")
    )
    assert mlagents_actions.std() > 0.05
    np.testing.assert_allclose(unity_ppo_actions, mlagents_actions, atol=1e-5)

    project.run_command(*flags, "finetuned", "--initialize-from=mlagents", "--max-steps=20000")
    initial_return, final_return = (
        standalone.evaluate_models(
            SCENES["3dball"], {"3DBall": project.run_directory.with_name(run) / "3DBall.onnx"}, 48
        )["3DBall"]
        for run in ("mlagents", "finetuned")
    )
    assert final_return > initial_return


def test_weights_are_preserved_when_mlagents_learn_resumes_the_run(project):
    project.train_scene("masks")
    model = (project.run_directory / "Masks.onnx").read_bytes()
    settings = make_ball_settings("ppo", 1000) | {"checkpoint_interval": 200, "keep_checkpoints": 1}
    run_mlagents_learn(project, "masks", "Masks", settings, "--resume")
    assert (project.run_directory / "Masks.onnx").read_bytes() != model
    assert unity_ppo.load_policy(project.run_directory).file.content == model
    project.run_command("export", "ppo")
    assert (project.run_directory / "Masks.onnx").read_bytes() == model
    assert "at step 2,000" in project.run_command("train", "--resume", "--max-steps=2100")


def test_threaded_plugin_with_two_behaviors_and_frequent_checkpoints(project):
    settings = make_ball_settings("unity_ppo", 4000) | {
        "threaded": True,
        "checkpoint_interval": 200,
    }
    settings["hyperparameters"] |= {"batch_size": 64, "buffer_size": 256}
    run_mlagents_learn(project, "siege", "Attacker", settings, default_settings=settings)
    scores = standalone.evaluate_models(
        SCENES["siege"], {path.stem: path for path in project.run_directory.glob("*.onnx")}, 400
    )
    assert min(scores["Attacker/score"], scores["Defender/score"]) > 0.25


def test_plugin_teams_sample_independent_actions(tmp_path):
    spec = BehaviorSpec(
        [ObservationSpec((1,), (1,), ObservationType.DEFAULT, "")], ActionSpec(1, ())
    )
    settings = TrainerSettings(hyperparameters=PluginSettings())
    trainer = PluginTrainer("B", 1, settings, True, False, 0, str(tmp_path / "B"))
    zeros = np.zeros(500, int)
    steps = DecisionSteps([np.zeros((500, 1))], zeros, np.arange(500), None, zeros, zeros)
    samples = [trainer.create_policy(None, spec).get_action(steps).action.continuous for _ in "ab"]
    assert abs(np.corrcoef(np.hstack(samples).T)[0, 1]) < 0.2


def make_cue_matching_settings(steps, **network_settings):
    return {
        "trainer_type": "unity_ppo",
        "hyperparameters": {"batch_size": 64, "buffer_size": 256, "learning_rate": 3e-3},
        "network_settings": {"hidden_units": 32} | network_settings,
        "reward_signals": {"extrinsic": {"gamma": 0}},
        "max_steps": steps,
    }


def test_plugin_uses_the_unity_ppo_image_decoder_and_network_settings(project):
    settings = make_cue_matching_settings(
        5000, vis_encode_type="fully_connected", activation="tanh"
    )
    settings["network_settings"] |= {"hidden_layers": [37, 19], "activaton": "relu"}
    output = run_mlagents_learn(
        project, "grid", "Grid", {"time_horizon": 10}, default_settings=settings
    )
    assert "Did you mean `activation`" in output
    assert evaluate_model(project, "grid", "Grid")["Grid"] > 9
    graph = onnx.load(project.run_directory / "Grid.onnx").graph
    assert "Tanh" in {node.op_type for node in graph.node}
    assert [19, 37] in [sorted(weights.dims) for weights in graph.initializer]
    saved = yaml.safe_load((project.run_directory / "configuration.yaml").read_text())
    assert saved["behaviors"]["Grid"]["network_settings"]["hidden_layers"] == [37, 19]


def test_plugin_exports_a_buffer_sensor_for_the_connected_package(project):
    settings = make_cue_matching_settings(5000)
    # At 3e-3, an attention policy collapses on over 10% of seeds, as it does with `ppo`.
    settings["hyperparameters"]["learning_rate"] = 1e-3
    run_mlagents_learn(project, "buffer", "Buffer", settings, package_version="2.0.1")
    model = project.run_directory / "Buffer.onnx"
    assert unity_ppo.load_policy(model).metadata["package_version"] == "2.0.1"
    assert (
        standalone.evaluate_models(SCENES["buffer"], {"Buffer": model}, 100, "2.0.1")["Buffer"] > 9
    )


def test_added_settings_apply_only_to_plugin_behaviors(tmp_path):
    register_trainer_plugins()
    behavior_settings = {
        "hyperparameters": {"learning_rate_schedule": "constant"},
        "network_settings": {"activation": "relu"},
        "reward_signals": {"rnd": {"network_settings": {"activation": "elu"}}},
    }
    behaviors = {name: behavior_settings | {"trainer_type": name} for name in ("unity_ppo", "ppo")}
    options = RunOptions.from_dict(json.loads(json.dumps({"behaviors": behaviors})))
    assert "activation" not in json.dumps(options.behaviors["ppo"].as_dict())
    path = str(tmp_path / "B")
    parsed = PluginTrainer("B", 1, options.behaviors["unity_ppo"], True, False, 0, path)._settings
    assert parsed.network_settings.activation == "relu"
    assert parsed.reward_signals.rnd.network_settings.activation == "elu"
    assert parsed.hyperparameters.beta_schedule == "constant"
