"""Tests how the simulated player encodes each sensor type for each Unity package version."""

import json

import numpy as np
import pytest
from mlagents_envs.rpc_utils import behavior_spec_from_proto

from tests.simulation.fakes import InProcessPlayer, decode_png, get_floats, get_infos
from unity_ppo.simulation.scenes.sensors import make_images
from unity_ppo.simulation.scenes.shapes import parse_scene
from unity_ppo.simulation.specs import ProtocolError


def get_first_info(scene, **options):
    """Return the first agent info that `scene` sends with one agent."""
    (info_list,) = (
        InProcessPlayer(scene, 1, **options).receive_output().rl_output.agentInfos.values()
    )
    return info_list.value[0]


def make_expected_image(info, channel_count):
    """Return the expected image, whose side is read from the uncompressed sensor of `info`."""
    return make_images(np.array([int(get_floats(info)[0] == 0)]), channel_count)[0]


@pytest.mark.parametrize(
    ("package_version", "shape", "properties", "float_axes"),
    [
        ("2.3.0-exp.3", [20, 24, 3], [2, 2, 1], (0, 1, 2)),
        ("3.0.0-exp.1", [3, 20, 24], [1, 2, 2], (0, 1, 2)),
        ("4.0.0", [3, 20, 24], [1, 2, 2], (0, 1, 2)),
        ("4.0.1", [3, 20, 24], [1, 2, 2], (2, 0, 1)),
    ],
)
def test_image_layouts(package_version, shape, properties, float_axes):
    info = get_first_info("images", package_version=package_version)
    assert list(info.observations[0].shape) == shape
    assert list(info.observations[0].dimension_properties) == properties
    assert get_floats(info) == pytest.approx(
        make_expected_image(info, 3).transpose(float_axes).ravel()
    )


@pytest.mark.parametrize(
    ("sensor_index", "channel_count", "mapping"),
    [(1, 1, []), (2, 5, []), (3, 1, [0, 0, 0, 1, 1, 1]), (4, 2, [0, 1, -1, 2, 3, -1])],
)
def test_pngs_decode_to_the_expected_image(sensor_index, channel_count, mapping):
    info = get_first_info("images", package_version="4.0.1")
    observation, image = info.observations[sensor_index], make_expected_image(info, channel_count)
    if mapping:
        image = np.concatenate([np.zeros_like(image), image], axis=-1)
    assert list(observation.compressed_channel_mapping) == mapping
    # The PNG header specifies bit depth 8 and colour type 2 (RGB), also for grayscale sensors.
    assert tuple(observation.compressed_data[24:26]) == (8, 2)
    np.testing.assert_allclose(decode_png(observation), image, atol=1e-6)


@pytest.mark.parametrize(
    ("missing_capability", "expected_compression"),
    [
        ("concatenatedPngObservations", [0, 1, 0, 1, 0]),
        ("compressedChannelMapping", [0, 1, 1, 1, 0]),
    ],
)
def test_images_are_sent_as_floats_if_the_trainer_lacks_a_png_capability(
    missing_capability, expected_compression
):
    info = get_first_info("images", missing_capabilities=[missing_capability])
    assert [
        observation.compression_type for observation in info.observations
    ] == expected_compression


def test_buffers_are_padded_with_zeros():
    infos = get_infos(InProcessPlayer("buffer", 50).receive_output(), "Buffer?team=0")
    assert list(infos[0].observations[0].dimension_properties) == [4, 1]
    is_occupied = np.array([get_floats(info).reshape(5, 3).any(1) for info in infos])
    assert set(is_occupied.sum(1)) == {1, 2, 3, 4, 5}
    assert (is_occupied[:, :-1] >= is_occupied[:, 1:]).all()
    with pytest.raises(ProtocolError, match="variableLengthObservation"):
        get_first_info("buffer", missing_capabilities=["variableLengthObservation"])


def test_the_goal_sensor_has_the_goal_signal_observation_type():
    output = InProcessPlayer("goal").receive_output()
    (parameters,) = output.rl_initialization_output.brain_parameters
    spec = behavior_spec_from_proto(parameters, get_infos(output, "Goal?team=0")[0])
    observation_types = [
        observation.observation_type.name for observation in spec.observation_specs
    ]
    assert observation_types == ["GOAL_SIGNAL", "DEFAULT"]


@pytest.mark.parametrize(
    ("package_version", "expected_counts"), [("4.0.3", [3, 4]), ("4.1.0", [4, 4])]
)
def test_unfilled_stack_slot_is_one_png_before_4_1(package_version, expected_counts):
    sensor = {"frame": [2, 2, 4], "stacks": 2, "png": True, "grid": True}
    scene = parse_scene(json.dumps({"B": {"sensors": [sensor], "branches": [2]}}))
    infos = [
        get_infos(output, "B?team=0")[0]
        for output in InProcessPlayer(scene, 1, package_version).run_exchanges(2)
    ]
    png_counts = [info.observations[0].compressed_data.count(b"\x89PNG") for info in infos]
    assert png_counts == expected_counts
