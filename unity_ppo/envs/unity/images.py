"""Decodes camera and grid observations to arrays of shape (channels, height, width).

Unity declares a grayscale camera and a one-channel grid identically and sends both as RGB PNGs. A
model receives the mean of a camera's three planes, but only the red plane of a grid, whose green
and blue planes are 0. `CameraDetector` distinguishes the two.
"""

import functools
import io
import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from unity_ppo.envs.base import ObservationSpec, convert_to_float

logger = logging.getLogger(__name__)

MAX_IMAGE_VALUES = 1 << 25
MAX_BATCH_VALUES = 1 << 32
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CAMERA_KEYWORDS = ("camera", "rendertexture")
_GRID_KEYWORDS = ("grid", "-onehot", "(cells)")
_KEYWORD_PATTERN = re.compile("|".join(map(re.escape, _CAMERA_KEYWORDS + _GRID_KEYWORDS)))


def decode_observations(
    observations: Sequence[Any],
    shape: tuple[int, ...],
    channels_first: bool,
    is_camera: Callable[[list[np.ndarray]], bool],
) -> np.ndarray:
    """Return uint8 if all `observations` are PNGs, else float32. Raise ValueError if invalid.

    `is_camera` receives the planes of the observations that use one RGB PNG per channel.
    """
    if len(observations) * math.prod(shape) > MAX_BATCH_VALUES:
        message = f"a batch of {len(observations):,} images"
        raise ValueError(f"{message} exceeds the limit of {MAX_BATCH_VALUES:,} values")
    images: list[Any] = []
    single_channel_rows = []
    for row, observation in enumerate(observations):
        if not observation.compression_type:
            images.append(_decode_floats(observation, shape, channels_first))
            continue
        mapping = _read_mapping(observation, shape[0])
        planes = _read_planes(observation, shape, len(mapping))
        if mapping == tuple(plane // 3 for plane in range(3 * shape[0])):
            single_channel_rows.append(row)
            images.append(planes)
        else:
            images.append(_merge_planes(planes, mapping, shape[0]))
    if single_channel_rows:
        is_grayscale = is_camera([images[row] for row in single_channel_rows])
        for row in single_channel_rows:
            frames = images[row].reshape(shape[0], 3, *shape[1:])
            images[row] = _average_planes(frames) if is_grayscale else frames[:, 0]
    if len({image.dtype for image in images}) > 1:
        images = [convert_to_float(image) for image in images]
    # Unlike np.stack, np.array returns C order regardless of the input strides.
    return np.array(images, order="C")


def _decode_floats(observation: Any, shape: tuple[int, ...], channels_first: bool) -> np.ndarray:
    values = np.frombuffer(observation.float_data.data, "<f4")
    if channels_first:
        return values.reshape(shape)
    return values.reshape(*shape[1:], shape[0]).transpose(2, 0, 1)


def _read_mapping(observation: Any, channel_count: int) -> tuple[int, ...]:
    mapping = tuple(observation.compressed_channel_mapping)
    if len(mapping) > 3 * channel_count:
        raise ValueError(f"its mapping has {len(mapping)} entries, more than {3 * channel_count}")
    return mapping or ((0, 0, 0) if channel_count == 1 else tuple(range(channel_count)))


def _read_planes(observation: Any, shape: tuple[int, ...], plane_count: int) -> np.ndarray:
    _, height, width = shape
    # The PNG files are concatenated without length prefixes.
    png_count = -(-plane_count // 3)
    files = observation.compressed_data.split(_PNG_SIGNATURE, png_count)[1:]
    if len(files) < (1 if observation.compressed_channel_mapping else png_count):
        raise ValueError(f"expected {png_count} PNGs, received {len(files)}")
    planes = np.zeros((3 * png_count, height, width), np.uint8)
    # Unfilled stack frames come first, and each is one black PNG regardless of its channel count.
    for index, file in enumerate(files, png_count - len(files)):
        pixels = _decode_png(_PNG_SIGNATURE + file, (width, height))
        planes[3 * index : 3 * index + 3] = pixels.transpose(2, 0, 1)
    return planes


def _merge_planes(planes: np.ndarray, mapping: tuple[int, ...], channel_count: int) -> np.ndarray:
    indices = _get_plane_indices(mapping, channel_count)
    return planes[indices[:, 0]] if indices.shape[1] == 1 else _average_planes(planes[indices])


def _average_planes(groups: np.ndarray) -> np.ndarray:
    """Average axis 1 of `groups`, of shape (channels, planes per channel, height, width)."""
    plane_count = groups.shape[1]
    return ((groups.sum(1, dtype=np.uint16) + plane_count // 2) // plane_count).astype(np.uint8)


def _decode_png(file: bytes, size: tuple[int, int]) -> np.ndarray:
    try:
        image = PngImageFile(io.BytesIO(file))
        if image.size != size and image.size == size[::-1]:
            raise ValueError(
                "its PNG has width and height swapped, which Unity sends for a grid sensor that "
                "is not square and cannot pass to a model. Set Grid Size x equal to z"
            )
        if image.size != size:
            raise ValueError(f"a PNG has width {image.width} and height {image.height}")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, EOFError) as error:  # Pillow raises these for a corrupt file.
        raise ValueError(f"a PNG is corrupt ({error})") from None


@functools.lru_cache(64)
def _get_plane_indices(mapping: tuple[int, ...], channel_count: int) -> np.ndarray:
    """Return the plane indices to average for each channel, repeated to equal lengths."""
    groups = [np.flatnonzero(np.equal(mapping, channel)) for channel in range(channel_count)]
    plane_counts = [len(group) for group in groups]
    if min(plane_counts) == 0 or max(plane_counts) > 3 or max(mapping) >= channel_count:
        raise ValueError(f"its mapping {list(mapping)} does not define {channel_count} channels")
    return np.array([np.resize(group, np.lcm.reduce(plane_counts)) for group in groups])


class CameraDetector:
    """Caches which sensors are cameras, so that a later all-red frame is still averaged."""

    def __init__(self) -> None:
        self._camera_keys: set[tuple[str, str]] = set()
        self._logged_grid_keys: set[tuple[str, str]] = set()

    def is_camera(self, behavior: str, sensor: ObservationSpec, images: list[np.ndarray]) -> bool:
        """Classify `sensor`. Each of `images` has shape (3 * stacked frames, height, width)."""
        key = behavior, sensor.name
        if key in self._camera_keys:
            return True
        keywords = _KEYWORD_PATTERN.findall(sensor.name.lower())
        # The last keyword names the type, as in GridWorldCamera. Unity's grids must be square.
        is_square = sensor.shape[1] == sensor.shape[2]
        is_declared_camera = keywords[-1] in _CAMERA_KEYWORDS if keywords else not is_square
        if is_declared_camera or any(planes[1::3].any() or planes[2::3].any() for planes in images):
            self._camera_keys.add(key)
            return True
        if not keywords and key not in self._logged_grid_keys and any(map(np.any, images)):
            self._logged_grid_keys.add(key)
            logger.info(
                "%s: sensor `%s` has sent only red pixels, so it is decoded as a grid until it "
                "sends green or blue. If it is a camera, end its Sensor Name with `Camera`.",
                *key,
            )
        return False
