from pathlib import Path

import numpy as np
import pytest

from tests.fixtures import get_fixture_path
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.envs.unity import demo_reader
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.storage.rollout_buffer import make_demo_rollout
from unity_ppo.unity_protocol import DemoMetadata


def load_demos(path):
    return demo_reader.read_demos(str(path), PackageVersion(None))


@pytest.fixture(scope="module")
def demo_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("demos") / "mimic.demo"
    standalone.record_demo(SCENES["mimic"], path, 3)
    return path


@pytest.mark.parametrize(
    ("name", "record_count", "expected_spec"),
    [
        ("test", 2144, "[8], 2 continuous actions, branches []"),
        ("ExpertPyramid", 1751, "[56, 56, 56, 4], 0 continuous actions, branches [5]"),
        ("ExpertHallway", 4395, "[105, 3], 0 continuous actions, branches [5]"),
        ("ExpertGridWorld", 53, "[3x64x84], 0 continuous actions, branches [5]"),
        ("ExpertFood", 4000, "[49, 4], 3 continuous actions, branches [2]"),
        ("testhybridvis", 25, "[3x84x84, 1], 3 continuous actions, branches [2]"),
        ("testdcvis", 37, "[3x84x84, 0], 0 continuous actions, branches [3, 3, 3, 2]"),
    ],
)
def test_recorded_demonstrations_have_the_expected_spec(name, record_count, expected_spec):
    (demo,) = load_demos(get_fixture_path(f"demos/{name}.demo"))
    assert (len(demo.batch.agents), str(demo.spec)) == (
        record_count,
        f"observations {expected_spec}",
    )
    rollout = make_demo_rollout([demo], demo.spec, "B")
    assert len(rollout.transition_indices) == (~demo.batch.ended[:-1]).sum()
    assert {values.dtype for values in rollout.observations[1:]} <= {np.dtype(np.uint8)}


def test_each_observation_is_paired_with_the_next_raw_action(demo_path):
    (demo,) = load_demos(demo_path)
    rollout = make_demo_rollout([demo, demo], demo.spec, "B")
    indices, observations = rollout.transition_indices, rollout.observations[0]
    assert len(indices) == 2 * (3 * 10)
    assert (
        rollout.raw_continuous_actions[indices, 0].tolist()
        == (3 * observations[indices, 0]).tolist()
    )
    assert (
        rollout.discrete_actions[indices, 0].tolist()
        == observations[indices, 1:].argmax(1).tolist()
    )


def test_mismatched_spec_is_rejected_but_empty_sensors_are_ignored(demo_path):
    make_demo_rollout(
        load_demos(demo_path),
        BehaviorSpec((ObservationSpec((0,)), ObservationSpec((4,))), 1, (3,)),
        "B",
    )
    with pytest.raises(InputError, match=r"has observations \[4\].* but B has observations \[5\]"):
        make_demo_rollout(
            load_demos(demo_path), BehaviorSpec((ObservationSpec((5,)),), 1, (3,)), "B"
        )


def test_missing_path_empty_directory_and_file_without_records_are_rejected(tmp_path, demo_path):
    with pytest.raises(InputError, match="does not exist"):
        load_demos(tmp_path / "none")
    with pytest.raises(InputError, match=r"no \.demo file"):
        load_demos(tmp_path)
    content = demo_path.read_bytes()
    (tmp_path / "empty.demo").write_bytes(bytes(33) + content[33 : 34 + content[33]])
    with pytest.raises(InputError, match="has no steps"):
        load_demos(tmp_path)


def rewrite_header(source_path, path, step_count, removed_byte_count=0):
    """Copy a closed file with `step_count` in its header, and without its trailing metadata."""
    content = source_path.read_bytes()
    metadata = DemoMetadata(api_version=1, number_steps=step_count).SerializeToString()
    header = (bytes([len(metadata)]) + metadata).ljust(33, b"\0")
    path.write_bytes(header + content[33 : -content[0] - removed_byte_count])
    return path


@pytest.mark.parametrize(
    ("step_count", "removed_byte_count", "expected_count", "expected_warning"),
    [
        (0, 0, 4000, ""),
        (0, 10, 3999, "unreadable after 3,999 records"),
        (5000, 0, 4000, "has 4,000 of its 5,000 records"),
    ],
)
def test_unclosed_or_short_recording_is_read_to_its_last_complete_record(
    cli, step_count, removed_byte_count, expected_count, expected_warning
):
    source_path = get_fixture_path("demos/ExpertFood.demo")
    path = rewrite_header(source_path, Path("open.demo"), step_count, removed_byte_count)
    (demo,), (complete_demo,) = load_demos(path), load_demos(source_path)
    expected_observations = complete_demo.batch.observations[0][:expected_count]
    assert np.array_equal(demo.batch.observations[0], expected_observations)
    (report,) = cli.run_json("inspect", path)["demonstrations"]
    assert len(report["warnings"]) == bool(expected_warning)
    assert expected_warning in "".join(report["warnings"])


def test_closed_recording_that_ends_within_a_record_is_corrupt(cli, demo_path):
    cli("inspect", rewrite_header(demo_path, Path("cut.demo"), 34, 10), expected_code=2)
    assert "corrupt after" in cli.stderr


def test_steps_with_impossible_actions_are_skipped(cli, demo_path):
    (demo,) = load_demos(demo_path)
    content, continuous_actions = demo_path.read_bytes(), demo.actions.continuous
    # In an action, field 6 is the packed continuous values.
    old_field, nan_field = (b"\x32\x04" + np.float32(value).tobytes() for value in (0.5, "nan"))
    Path("nan.demo").write_bytes(content.replace(old_field, nan_field, 1))
    assert "1 actions are not finite" in cli("inspect", "nan.demo")
    rollout = make_demo_rollout(load_demos("nan.demo"), demo.spec, "B")
    all_actions = continuous_actions[:-1][~demo.batch.ended[:-1]]
    expected_actions = 3 * np.delete(all_actions, (all_actions == 0.5).argmax(), 0)
    actions = rollout.raw_continuous_actions[rollout.transition_indices]
    assert np.array_equal(actions, expected_actions)

    # In the brain parameters, field 3 is the packed branch sizes. This changes [3] to [2].
    Path("range.demo").write_bytes(content.replace(b"\x1a\x01\x03", b"\x1a\x01\x02", 1))
    (report,) = cli.run_json("inspect", "range.demo")["demonstrations"]
    assert report["steps"] == 30 - (demo.actions.discrete == 2).sum() < 30
    assert "outside the branches [2]" in report["warnings"][0]
