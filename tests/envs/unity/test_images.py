import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from PIL import Image

from tests.envs.unity.test_codec import decode_infos
from tests.simulation.fakes import InProcessPlayer, decode_png
from unity_ppo.envs.base import convert_to_float
from unity_ppo.envs.unity import codec
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8)).save(file, "PNG")
    return file.getvalue()


def make_png_info(shape, files, mapping=()):
    observation = {
        "shape": shape,
        "compression_type": 1,
        "compressed_data": b"".join(files),
        "compressed_channel_mapping": mapping,
        "dimension_properties": [1, 2, 2],
    }
    return AgentInfoProto(observations=[observation])


def decode_scene_images(package, assumed_package=None):
    """Return the decoded observations of the `images` scene, and the player's original arrays."""
    player = InProcessPlayer("images", package_version=package)
    player.run_exchanges(1)
    (agent_infos,) = player.academy.collect_infos()
    output = player.codec.encode_step([agent_infos]).unity_output.rl_output
    infos = output.agentInfos["Images?team=0"].value
    package = assumed_package or PackageVersion(package)
    action_spec = type("Actions", (), {"num_continuous_actions": 1, "discrete_branch_sizes": ()})
    spec, zeros = codec.read_spec("B", action_spec, infos[0], package), [0] * len(infos)
    batch = codec.decode_batch("B", spec, infos, zeros, zeros, package)
    return batch.observations, [image.transpose(0, 3, 1, 2) for image in agent_infos.observations]


@pytest.mark.parametrize("package", ["2.0.1", "2.3.0-exp.3", "3.0.0-exp.1", "4.0.0", "4.0.1"])
def test_every_encoding_and_layout_decodes_to_the_original_image(package):
    decoded_images, expected_images = decode_scene_images(package)
    assert [values.dtype for values in decoded_images] == [np.float32] + [np.uint8] * 4
    for actual_values, expected_values in zip(decoded_images, expected_images, strict=True):
        np.testing.assert_allclose(convert_to_float(actual_values), expected_values, atol=1e-6)


def test_image_order_overrides_the_version():
    misordered_images, expected_images = decode_scene_images("4.0.1", PackageVersion("4.0.0"))
    decoded_images, _ = decode_scene_images("4.0.1", PackageVersion("4.0.0", "channels_first"))
    assert not np.allclose(misordered_images[0], expected_images[0])
    np.testing.assert_allclose(decoded_images[0], expected_images[0])


@given(st.integers(1, 7), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_png_decoding_matches_mlagents(channel_count, stack_count, has_mapping, seed):
    frame_mapping = (
        [0, 0, 0] if channel_count == 1 else [*range(channel_count), *[-1] * (-channel_count % 3)]
    )
    stack_count = stack_count if has_mapping else 1
    mapping = [
        channel + channel_count * stack if channel >= 0 else -1
        for stack in range(stack_count)
        for channel in frame_mapping
    ]
    files = map(
        encode_png, np.random.default_rng(seed).integers(256, size=(len(mapping) // 3, 11, 13, 3))
    )
    info = make_png_info(
        [channel_count * stack_count, 11, 13], files, mapping if has_mapping else ()
    )
    actual_values = convert_to_float(decode_infos([info]).observations[0][0]).transpose(1, 2, 0)
    # The grayscale mean is rounded to uint8.
    np.testing.assert_allclose(actual_values, decode_png(info.observations[0]), atol=1 / 764)


def test_unfilled_two_png_frame_is_decoded_from_one_black_png():
    files = map(encode_png, [[[[0, 0, 0]]], [[[1, 2, 3]]], [[[4, 0, 0]]]])
    info = make_png_info([8, 1, 1], files, [0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1])
    assert decode_infos([info]).observations[0].ravel().tolist() == [0, 0, 0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (make_png_info([3, 2, 2], [encode_png(np.zeros((4, 2, 3)))]), "width 2 and height 4"),
        (make_png_info([3, 4, 2], [encode_png(np.zeros((2, 4, 3)))]), "Set Grid Size x equal to z"),
        (
            make_png_info([6, 2, 2], [encode_png(np.zeros((2, 2, 3)))]),
            "expected 2 PNGs, received 1",
        ),
        (make_png_info([3, 2, 2], [encode_png(np.ones((2, 2, 3)))[:45]]), "corrupt"),
        (
            make_png_info([2, 2, 2], [encode_png(np.zeros((2, 2, 3)))], [0, 0, 5]),
            "does not define 2 channels",
        ),
    ],
)
def test_invalid_image_error_states_the_cause(info, message):
    with pytest.raises(InputError, match=message):
        decode_infos([info])
