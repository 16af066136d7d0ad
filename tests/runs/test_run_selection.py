"""How a run's trainer, step, lessons and checkpoints are found from its files."""

from pathlib import Path

import pytest
import torch

from tests.training.mlagents_runs import write_mlagents_run, write_unity_ppo_run
from unity_ppo.config.loader import load_config_data
from unity_ppo.config.run import CheckpointSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.checkpoint_header import read_checkpoint_header
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.forks import find_fork_checkpoints
from unity_ppo.training.checkpoints.format import load_latest_valid_checkpoint
from unity_ppo.training.checkpoints.progress import load_latest_progress
from unity_ppo.training.curriculum import Curriculum
from unity_ppo.training.startup import find_initial_checkpoint

pytestmark = pytest.mark.usefixtures("cli")
RUN = RunDirectory(Path("results/first"))
SETTINGS = load_config_data(
    {"default_settings": {"network_settings": {"hidden_units": 2}}}
).settings


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize("tensor", [torch.tensor([2**40]), torch.tensor([2.0**40])])
def test_header_has_the_step_of_either_trainer(tensor):
    module = torch.nn.Module()
    module.register_buffer("_GlobalSteps__global_step", tensor)
    policy = torch.nn.Linear(2, 2).state_dict()
    torch.save({"Policy": policy, "global_step": module.state_dict()}, "checkpoint.pt")
    assert read_checkpoint_header(Path("checkpoint.pt")) == (True, 2**40)
    assert read_checkpoint_header(Path(__file__).parents[1] / "training/format_1.pt") == (
        False,
        10_000,
    )
    assert read_checkpoint_header(Path(__file__)) is None


def test_checkpoint_with_a_function_call_is_never_executed():
    class MarkerDirectory:
        def __reduce__(self):
            return Path.mkdir, (Path("executed"),)

    path = RUN.get_latest_checkpoint_path("B")
    create_files(path)
    step = {"_GlobalSteps__global_step": torch.tensor([5])}
    torch.save({"Policy": MarkerDirectory(), "global_step": step}, path)
    read_checkpoint_header(path)
    with pytest.raises(InputError, match="more than tensors and plain data"):
        load_latest_valid_checkpoint(path)
    assert not Path("executed").exists()


@pytest.mark.parametrize("has_status", [True, False])
def test_killed_mlagents_run_takes_lesson_and_elo_from_its_summaries(has_status):
    write_mlagents_run(RUN, {}, SETTINGS.default_settings, {100: 1210}, {100: 0})
    status = RUN.status_path.read_bytes()
    write_mlagents_run(RUN, {}, SETTINGS.default_settings, {200: 1250}, {200: 1})
    RUN.status_path.write_bytes(status) if has_status else RUN.status_path.unlink()
    state = load_latest_progress(RUN.list_latest_checkpoints())
    assert (state.curriculum, state.self_play) == ({"lessons": {"level": 1}}, {"elo": 1250})


def test_plugin_run_takes_lesson_and_elo_from_its_status():
    write_mlagents_run(RUN, {}, SETTINGS.default_settings, {100: 1210}, {100: 2})
    write_unity_ppo_run(RUN, SETTINGS, 100, source={"source": "mlagents-learn"})
    state = load_latest_progress(RUN.list_latest_checkpoints())
    assert (state.curriculum, state.self_play) == ({"lessons": {"level": 2}}, {"elo": 1210.25})


def test_other_behaviors_fork_at_their_nearest_step():
    names = "A/A-1000", "A/A-2000", "B/B-700", "B/B-1100", "B/B-1900"
    create_files(*(RUN.path / f"{name}.pt" for name in names))
    paths = find_fork_checkpoints(CheckpointSettings(fork_from="first", fork_step="1,000"))
    assert paths == {"A": RUN.path / "A/A-1000.pt", "B": RUN.path / "B/B-1100.pt"}


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("first", "results/first"),
        ("results/first", "results/first"),
        ("sweep/trial", "results/sweep/trial"),
        ("other/run", "other/run"),
        ("local", "local"),
        ("../other/run", "other/run"),
    ],
)
def test_runs_are_named_by_id_or_path(name, expected_path):
    directories = "results/first", "results/sweep/trial", "other/run", "local"
    create_files(*(f"{directory}/B/checkpoint.pt" for directory in directories))
    expected_path = Path(expected_path).resolve()
    assert RunDirectory.from_path_or_id(name, "results").path.resolve() == expected_path
    for key in ("initialize_from", "fork_from", "run_id"):
        if key == "run_id" and ".." in name:
            continue  # A run id never leaves results_dir.
        data = {"checkpoint_settings": {key: name, "resume": key == "run_id"}}
        path = find_initial_checkpoint(load_config_data(data).settings, "B")
        assert path.resolve() == expected_path / "B" / "checkpoint.pt"


def test_id_has_precedence_over_a_path_in_training():
    create_files("results/first/B/checkpoint.pt", "first/B/checkpoint.pt")
    for options in ({"initialize_from": "first"}, {"run_id": "first", "resume": True}):
        settings = load_config_data({"checkpoint_settings": options}).settings
        assert find_initial_checkpoint(settings, "B") == RUN.get_latest_checkpoint_path("B")


def load_parameters(start_lesson):
    criteria = {"behavior": "B"}
    lessons = [{"name": name, "value": 1, "completion_criteria": criteria} for name in "abc"]
    parameters = {"level": {"curriculum": lessons, "start_lesson": start_lesson}}
    return load_config_data({"environment_parameters": parameters}).settings.environment_parameters


@pytest.mark.parametrize(
    ("start_lesson", "saved_index", "expected_index"),
    [("1", 0, 1), ("c", 1, 2), ("b", 2, 2), (1, 1, 1)],
)
def test_start_lesson_applies_unless_the_run_is_past_it(start_lesson, saved_index, expected_index):
    saved_state = {"lessons": {"level": saved_index}, "windows": [("B", "reward", [5.0])]}
    state = Curriculum(load_parameters(start_lesson), 0, saved_state).state_dict()
    assert state["lessons"] == {"level": expected_index}
    assert bool(state["windows"]) == (expected_index == saved_index)


@pytest.mark.parametrize("start_lesson", ["3", "-1", "d"])
def test_unknown_start_lesson_is_rejected(start_lesson):
    with pytest.raises(InputError, match="must be one of 0 to 2, a, b, c"):
        load_parameters(start_lesson)
