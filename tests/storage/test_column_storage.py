import numpy as np

from tests.batches import make_random_batch
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, PolicyOutput
from unity_ppo.storage.rollout_buffer import ColumnStorage

SPEC = BehaviorSpec((ObservationSpec((1, 1, 256)),), 1)


def store_images(*images):
    storage, batch = ColumnStorage(SPEC, 1), make_random_batch(SPEC, 1, np.random.default_rng(0))
    for image in images:
        zeros = np.zeros((1, 1))
        rows = batch._replace(observations=[image.reshape(1, 1, 1, 256)])
        storage.append_batch(rows, PolicyOutput(zeros, zeros[:, :0], zeros))
    return storage.get_view(np.arange(0)).observations[1].reshape(-1, 256)


def test_camera_floats_are_stored_as_uint8():
    levels = np.arange(256, dtype=np.uint8)
    stored_images = store_images(levels, levels / np.float32(255))
    assert (stored_images.dtype, stored_images.tolist()) == (np.uint8, [levels.tolist()] * 2)


def test_values_that_uint8_cannot_represent_are_not_rounded():
    white_image = np.full(256, 255, np.uint8)
    for value in (0.5, 0.001, 2, -1):
        stored_images = store_images(white_image, np.full(256, value, np.float32), white_image)
        assert stored_images[:, 0].tolist() == [1, np.float32(value), 1]
