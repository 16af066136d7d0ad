import numpy as np
import pytest
from gymnasium import spaces

from unity_ppo import InputError
from unity_ppo.adapters.slot_table import SlotTable
from unity_ppo.adapters.spaces import SpaceConverter, select_observation
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, make_default_batch

RAYS, EMPTY = ObservationSpec((3,), "Rays"), ObservationSpec((0,), "Empty")
CAMERA, BUFFER = ObservationSpec((1, 2, 2), "Camera"), ObservationSpec((4, 2), "Rays")
CAMERA_BOX = spaces.Box(0, 255, (1, 2, 2), np.uint8)


def make_float_box(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


@pytest.mark.parametrize(
    ("sensors", "expected_space"),
    [
        ((RAYS, EMPTY, RAYS), make_float_box(6)),
        ((EMPTY, CAMERA), CAMERA_BOX),
        (
            (CAMERA, RAYS, BUFFER),
            spaces.Dict(Camera=CAMERA_BOX, Rays=make_float_box(3), Rays_2=make_float_box(4, 2)),
        ),
    ],
)
def test_observations_are_in_the_space_of_their_sensors(sensors, expected_space):
    dtypes = [np.dtype(np.uint8 if sensor.is_image else np.float32) for sensor in sensors]
    converter = SpaceConverter("B", BehaviorSpec(sensors, 1), dtypes)
    arrays = [np.ones((5, *item.shape), dtype) for item, dtype in zip(sensors, dtypes, strict=True)]
    assert converter.observation_space == expected_space
    assert select_observation(converter.format_observations(arrays), 4) in expected_space


def test_hybrid_actions_are_clipped_validated_and_masked():
    converter = SpaceConverter("B", BehaviorSpec((RAYS,), 2, (2, 3)), [np.dtype(np.float32)])
    actions = converter.parse_actions({"continuous": [[-7, 0.5]], "discrete": [[1, 2]]}, 1)
    assert (actions.continuous.tolist(), actions.discrete.tolist()) == ([[-1, 0.5]], [[1, 2]])
    mask = converter.format_sample_mask(np.array([0, 1, 0, 0, 1], bool))
    assert converter.action_space.sample(mask)["discrete"].tolist() == [1, 2]
    with pytest.raises(InputError, match="contain NaN"):
        converter.parse_actions({"continuous": [[np.nan, 0]], "discrete": [[0, 0]]}, 1)
    with pytest.raises(InputError, match="keys `continuous` and `discrete`"):
        converter.parse_actions(np.zeros((1, 4)), 1)


@pytest.mark.parametrize(
    ("pixel", "expected_pixel"),
    [(np.float32(0.2), np.uint8(51)), (np.uint8(51), np.float32(0.2))],
)
def test_images_with_another_compression_are_converted_to_the_space(pixel, expected_pixel):
    spec = BehaviorSpec((CAMERA,), 1)
    table = SlotTable("B", spec, [expected_pixel.dtype], 1, 1, "")
    batch = make_default_batch(spec, np.array([0]), [np.full((1, *CAMERA.shape), pixel)])
    table.add_decisions(0, 0, batch, slice(0, 1))
    assert (table.observations[0] == expected_pixel).all()
