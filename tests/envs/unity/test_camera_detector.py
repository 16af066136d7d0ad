"""One-channel PNGs: a grid's value is its red plane, and a camera's is the mean of all three."""

import logging

import numpy as np
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.envs.unity.test_codec import decode_infos
from tests.envs.unity.test_env import editor, env, port  # noqa: F401
from tests.envs.unity.test_images import encode_png, make_png_info

RED, GREEN = (255, 0, 0), (0, 255, 0)


def make_image_info(name, color, width=2):
    message = make_png_info([1, 2, width], [encode_png(np.full((2, width, 3), color))])
    message.observations[0].name = name
    return message


@pytest.mark.parametrize(
    ("name", "color", "width", "expected_value"),
    [
        ("GridSensor-OneHot", RED, 2, 255),
        ("CameraRig-OneHot", RED, 2, 255),
        ("Match3 Sensor (cells)", RED, 3, 255),
        ("Food", (51, 0, 0), 2, 51),
        ("CameraSensor", RED, 2, 85),
        ("GridWorldCamera", RED, 2, 85),
        ("RenderTextureSensor", RED, 2, 85),
        ("Eye", RED, 3, 85),
        ("Eye", GREEN, 2, 85),
        ("GridView", GREEN, 2, 85),
    ],
)
def test_name_shape_and_color_determine_the_value(name, color, width, expected_value):
    batch = decode_infos([make_image_info(name, color, width)])
    assert set(batch.observations[0].ravel()) == {expected_value}


def test_sensor_remains_a_camera_after_a_green_frame(editor, caplog):  # noqa: F811
    def send_color(color):
        message = {
            "rl_initialization_output": {
                "brain_parameters": [
                    {"brain_name": "B", "action_spec": {"discrete_branch_sizes": [2]}}
                ]
            },
        }
        request = UnityMessageProto(header={"status": 200}, unity_output=message)
        request.unity_output.rl_output.agentInfos["B"].value.append(make_image_info("Eye", color))
        output, _ = editor.send_bytes(request.SerializeToString())
        return output.batches["B"].observations[0].max()

    caplog.set_level(logging.INFO, "unity_ppo")
    assert [send_color(color) for color in (RED, RED, GREEN, RED)] == [255, 255, 85, 85]
    assert caplog.text.count("end its Sensor Name with `Camera`") == 1
