import json
import signal
import socket
from collections import defaultdict
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from tests.command import find_free_port, posix_only
from tests.fixtures import get_fixture_path
from tests.models import make_incorrect_model, make_linear_model, make_optimal_model, save_model
from unity_ppo.config.network import NetworkSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.envs.unity.env import UnityEnv
from unity_ppo.export.exporter import export_model
from unity_ppo.export.policy import Policy
from unity_ppo.networks.actor import Actor
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.tools.evaluation.results import format_report


def make_scene_flags(name, *arguments):
    return ["--env", "unity-ppo-sim", "--env-args", "--scene", name, *arguments]


def save_optimal_model(name, action_count, **options):
    return save_model(make_optimal_model(action_count, **options), Path(name))


def test_time_scales_are_compared(cli):
    model_path = save_optimal_model("a.onnx", 2)
    report = cli.run_json("eval", model_path, "--compare-time-scales", *make_scene_flags("frames"))
    actual_rows = [
        (row["time_scale"], row["episodes"], row["return"]["mean"]) for row in report["results"]
    ]
    assert actual_rows == [(20, 100, pytest.approx(9.8)), (1, 100, pytest.approx(6))]
    assert report["change_at_time_scale_1"][0]["mean"] == pytest.approx(-3.8)


def test_sampled_evaluation_has_an_interval_and_is_reproducible_from_its_seed(cli):
    model_path = save_optimal_model("uniform.onnx", 2, logit_scale=0)
    flags = [model_path, "--episodes=400", "--seed=1", "--num-envs=2", *make_scene_flags("frames")]
    first_result, second_result = (cli.run_json("eval", *flags)["results"][0] for _ in range(2))
    assert first_result["returns"] == second_result["returns"]
    low, high = first_result["return"]["interval"]
    # The sum of ten Bernoulli(0.5) samples has a standard deviation of 1.58.
    assert low < 4.8 < high
    assert high - low == pytest.approx(2 * 1.966 * 1.58 / 20, rel=0.15)
    table = cli("eval", "--deterministic", *flags)
    assert "Frames uniform.onnx 400 9.800 (9.800 to 9.800)" in " ".join(table.split())


def test_two_models_swap_teams_during_a_match(cli):
    opponent_path = save_model(make_incorrect_model(6), Path("weak.onnx"))
    flags = ["--against", opponent_path, "--episodes=41", *make_scene_flags("duel")]
    report = cli.run_json("eval", save_optimal_model("a.onnx", 6), *flags)
    outcomes = {result["model"]: result["games"] for result in report["results"]}
    assert [outcomes["a.onnx"][key] for key in ("won", "drawn", "lost")] == [41, 0, 0]
    assert [outcomes["weak.onnx"][key] for key in ("won", "drawn", "lost")] == [0, 0, 41]
    assert outcomes["a.onnx"]["interval"] == pytest.approx([0.9143, 1], abs=1e-4)
    assert cli.stderr.count("Launching") == 2
    expected_note = "first side scores 100% (91% to 100%). That side is significantly better"
    assert expected_note in format_report(report)


def test_two_models_with_equal_shapes_sample_independently(cli, monkeypatch):
    actions_by_policy, original_method = defaultdict(list), Policy.act_on_batch

    def record_actions(policy, *arguments):
        actions = original_method(policy, *arguments)
        actions_by_policy[policy] += actions.discrete.ravel().tolist()
        return actions

    monkeypatch.setattr(Policy, "act_on_batch", record_actions)
    model_path = save_optimal_model("uniform.onnx", 6, logit_scale=0)
    cli("eval", model_path, "--against", model_path, "--seed=0", *make_scene_flags("duel"))
    assert np.equal(*actions_by_policy.values()).mean() == pytest.approx(1 / 6, abs=0.06)


def test_no_score_is_reported_when_both_final_rewards_are_positive(cli):
    behaviors = json.dumps({"B": {"sensors": [[3]], "branches": [3], "teams": [0, 1]}})
    model_path = save_optimal_model("a.onnx", 3)
    flags = ["--env=unity-ppo-sim", "--env-args", "--behaviors", behaviors]
    table = cli("eval", model_path, "--against", model_path, "--seed=0", *flags)
    assert "identifies no winner" in table
    assert "Won" not in table


def test_editor_port_is_released_immediately_for_the_next_pass(tmp_path):
    settings = RunSettings(env_settings={"editor_port": find_free_port()})
    for _ in range(20):
        UnityEnv(settings, None, tmp_path).close()
        socket.create_server(("127.0.0.1", settings.env_settings.editor_port)).close()


def test_models_are_assigned_to_behaviors_by_shape(cli):
    model_paths = [save_optimal_model("x.onnx", 6), save_optimal_model("y.onnx", 5)]
    opponent_paths = [
        save_optimal_model("p.onnx", 6),
        save_model(make_incorrect_model(5), Path("q.onnx")),
    ]
    report = cli.run_json(
        "eval",
        *model_paths,
        "--against",
        *opponent_paths,
        "--episodes=16",
        *make_scene_flags("siege"),
    )
    scores = {(row["behavior"], row["model"]): row["games"]["score"] for row in report["results"]}
    assert scores == {
        ("Attacker", "x.onnx"): 1,
        ("Defender", "q.onnx"): 0,
        ("Attacker", "p.onnx"): 0.5,
        ("Defender", "y.onnx"): 0.5,
    }
    assert (report["match"]["score"], report["match"]["has_winners"]) == (0.75, True)


def test_run_supplies_the_scene_the_lesson_and_the_selected_checkpoint(cli):
    run_directory = Path("results/imported")
    save_optimal_model(run_directory / "Frames.onnx", 2)
    save_model(make_incorrect_model(2), run_directory / "Frames" / "Frames-500.onnx")
    (run_directory / "Frames" / "Frames-500.pt").touch()
    (run_directory / "configuration.yaml").write_text("""
        behaviors: {Frames: {trainer_type: dqn}}
        env_settings: {env_path: unity-ppo-sim, env_args: [--scene, frames], seed: 7777777}
        engine_settings: {time_scale: 4}
        environment_parameters:
          size: {curriculum: [{value: 1, completion_criteria: {behavior: Frames}}, {value: 2}]}
    """)
    (run_directory / "run_logs").mkdir()
    (run_directory / "run_logs" / "training_status.json").write_text(
        json.dumps({"size": {"lesson_num": 1}})
    )
    report = cli.run_json("eval", "imported", "--checkpoint=500")
    assert report["results"][0]["return"]["mean"] == pytest.approx(-1)
    assert report["seed"] != 7777777
    assert "size = 2.0" in cli.stderr
    rendered_report = cli.run_json(
        "eval", run_directory / "Frames.onnx", "--watch", "--set=environment_parameters.size=5"
    )
    assert [rendered_report["results"][0][key] for key in ("time_scale", "episodes")] == [1, 5]
    assert "size = 5.0" in cli.stderr
    assert cli("inspect", "imported") == cli("inspect", run_directory / "Frames.onnx")
    cli("eval", "results", expected_code=2)
    assert "Name one: imported" in cli.stderr
    cli("eval", "imported", "--checkpoint=400", expected_code=2)
    assert "Choose last, best, 500" in cli.stderr


@pytest.mark.parametrize(
    ("scene", "package_version"), [("buffer", "2.0.1"), ("buffer", "3.0.0"), ("masks", "3.0.0")]
)
def test_return_matches_the_simulated_players_model_runner(cli, scene, package_version):
    """The two implementations are independent. Both use seed 0 and count the same episodes."""
    (script,) = SCENES[scene]
    sensors = tuple(ObservationSpec(sensor.shape) for sensor in script.behavior.sensors)
    spec = BehaviorSpec(sensors, script.behavior.continuous, script.behavior.branches)
    actor = Actor(spec, NetworkSettings(hidden_units=16, memory={"memory_size": 8}))
    rng = np.random.default_rng(1)
    for weights in actor.parameters():
        weights.data.numpy()[...] = rng.normal(size=weights.shape)
    Path("m.onnx").write_bytes(export_model(actor, True, {}))
    episode_count = 8 * script.default_agent_count
    flags = [
        "--seed=0",
        f"--episodes={episode_count}",
        *make_scene_flags(scene, "--package-version", package_version),
    ]
    actual_return = cli.run_json("eval", "m.onnx", *flags)["results"][0]["return"]["mean"]
    expected_returns = standalone.evaluate_models(
        [script], {script.behavior.name: Path("m.onnx")}, episode_count, package_version
    )
    assert actual_return == pytest.approx(expected_returns[script.behavior.name])
    assert ("permuted" in cli.stderr) == (package_version == "2.0.1")


def test_accepts_a_model_from_mlagents_learn(cli):
    model_path = get_fixture_path("models/3DBall.onnx")
    report = cli.run_json("eval", model_path, "--episodes=3", *make_scene_flags("3dball"))
    assert report["results"][0]["episodes"] == 3


def test_gym_id_is_read_from_model_metadata_and_video_is_recorded(cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.setenv("DISPLAY", "unused")
    # The action is constant, so the pole falls in 8 to 11 steps.
    model_path = save_model(
        make_linear_model([[0, 0]] * 4, gym_id="CartPole-v1"), Path("pole.onnx")
    )
    flags = [model_path, "--deterministic", "--episodes=2"]
    returns = cli.run_json("eval", *flags, "--video=videos/pole.mp4")["results"][0]["returns"]
    assert len(returns) == 2 and set(returns) <= {8, 9, 10, 11}
    assert imageio_ffmpeg.count_frames_and_secs("videos/pole.mp4")[0] >= sum(returns)
    assert [path.name for path in Path("videos").iterdir()] == ["pole.mp4"]
    assert 8 <= cli.run_json("eval", *flags, "--watch")["results"][0]["return"]["mean"] <= 11


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a.onnx", *make_scene_flags("duel")], "No model is compatible with behavior Duel"),
        (["a.onnx", "b.onnx", *make_scene_flags("frames")], "all match Frames"),
        (["a.onnx", "--against", "b.onnx", *make_scene_flags("frames")], "requires two teams"),
        (["a.onnx", "--gym=CartPole-v1", "--compare-time-scales"], "require Unity"),
        (["a.onnx", "--gym=Ball3DSim-v0", "--watch"], "has no render mode"),
        (["a.onnx", "--video=a.mp4"], "requires --gym"),
        (["a.onnx", "--checkpoint=best"], "is a file"),
        (["a.onnx", "--episodes=0"], "at least 1"),
        (["aa.onnx"], "Did you mean `a.onnx`"),
        (["nothing"], "has no model"),
        (["code.onnx"], "--gym this:Env-v0"),
        (["object.onnx"], "trained on an object from Python"),
    ],
)
def test_invalid_arguments_are_rejected(cli, flags, message):
    save_optimal_model("a.onnx", 2)
    save_optimal_model("b.onnx", 2)
    save_optimal_model("code.onnx", 2, gym_id="this:Env-v0")
    save_optimal_model("object.onnx", 2, source="python")
    assert not cli("eval", *flags, expected_code=2)
    assert message in cli.stderr


@posix_only
def test_evaluation_continues_after_editor_stop_and_ctrl_c_prints_partial_results(project):
    port, model_path = find_free_port(), save_optimal_model(project.directory / "a.onnx", 2)
    process = project.start_command("eval", model_path, "--editor-port", port, "--episodes=1000000")
    project.wait_for_output("Press Play")
    project.start_editor(port, "--scene=frames", "--stop-after=25").wait()
    project.wait_for_output("Play mode ended")
    process.send_signal(signal.SIGINT)
    output = project.wait_for_exit(process, expected_code=1)
    rows = [line.split()[:4] for line in output.splitlines()]
    assert ["Frames", str(model_path), "16", "9.800"] in rows
    assert "Discarded episodes: 8" in output
    assert "Evaluation ended before" in output
