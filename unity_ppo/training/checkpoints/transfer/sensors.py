"""Matches the current sensors, and the values within them, to those of a checkpoint."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unity_ppo.config.transfer import RayMapping, SensorMapping
from unity_ppo.envs.base import ObservationSpec
from unity_ppo.training.checkpoints.transfer.index_map import (
    NEW_INDEX,
    IndexMap,
    TransferError,
    concatenate_maps,
)
from unity_ppo.training.checkpoints.transfer.report import TransferReport

_STACKING_PREFIX = re.compile(r"^StackingSensor_size([1-9]\d*)_")
_VECTOR_SIZE = re.compile(r"(?<=^VectorSensor)_size\d+")
_RAY_NAME = re.compile(r"Ray|(?<![A-Za-z])(ray|RAY)")
# A ray has one value per detectable tag, followed by a miss flag and the hit distance.
_RAY_SUFFIX_SIZE = 2
_ANGLE_TOLERANCE = 1e-3


class SensorMatch(NamedTuple):
    """A current sensor's saved index, and the map of its values, entity features or channels."""

    source_index: int
    features: IndexMap


class _Sensor(NamedTuple):
    position: int
    spec: ObservationSpec

    @property
    def name(self) -> str:
        return self.spec.name or f"obs_{self.position}"

    @property
    def base_name(self) -> str:
        """The name without the stack count and the vector size that Unity encodes in it."""
        return _VECTOR_SIZE.sub("", _STACKING_PREFIX.sub("", self.name))

    @property
    def frame_count(self) -> int:
        match = _STACKING_PREFIX.match(self.name)
        return int(match[1]) if match and get_feature_count(self.spec) % int(match[1]) == 0 else 1

    @property
    def frame_size(self) -> int:
        return get_feature_count(self.spec) // self.frame_count


def get_feature_count(sensor: ObservationSpec) -> int:
    """Return the size of the axis that the first layer reads, along which frames are stacked."""
    return sensor.shape[1 if sensor.is_entities else 0]


def match_sensors(
    source_specs: Sequence[ObservationSpec],
    specs: Sequence[ObservationSpec],
    settings: Mapping[str, SensorMapping],
    report: TransferReport,
) -> list[SensorMatch]:
    """Return a match for each of `specs`. A new sensor's `source_index` is `NEW_INDEX`."""
    sources, sensors = ([_Sensor(*item) for item in enumerate(s)] for s in (source_specs, specs))
    mappings = dict.fromkeys(sensors, SensorMapping())
    for name, mapping in settings.items():
        mappings[_find_sensor(sensors, name, "`transfer.sensors`", "the scene")] = mapping
    pairs, matches = _pair_sensors(sources, mappings), []
    if not pairs:
        raise TransferError(
            f"no sensor matches one of the checkpoint's: {_format_sensors(sources)}. If one was "
            f"renamed, set `transfer.sensors.{sensors[0].base_name}.source`."
        )
    for sensor, mapping in mappings.items():
        if source := pairs.get(sensor):
            try:
                features = _map_features(source, sensor, mapping, report)
            except TransferError as error:
                raise TransferError(f"sensor {sensor.name}: {error}") from None
        else:
            features = IndexMap.from_prefix(0, get_feature_count(sensor.spec))
            report.add_row("added", f"sensor {sensor.name}", sensor.spec.description)
        matches.append(SensorMatch(source.position if source else NEW_INDEX, features))
    for source in sources:
        if source not in pairs.values():
            report.add_row("dropped", f"sensor {source.name}", source.spec.description)
    return matches


def _format_sensors(sensors: Sequence[_Sensor]) -> str:
    return ", ".join(f"{sensor.name} ({sensor.spec})" for sensor in sensors)


def _find_sensor(sensors: Sequence[_Sensor], name: str, key: str, owner: str) -> _Sensor:
    candidates = [sensor for sensor in sensors if name in (sensor.name, f"obs_{sensor.position}")]
    candidates = candidates or [sensor for sensor in sensors if sensor.base_name == name]
    if len(candidates) != 1:
        problem = f"{key} names `{name}`, which matches {len(candidates)} sensors of {owner}"
        raise TransferError(f"{problem}. Its sensors are {_format_sensors(sensors)}.")
    return candidates[0]


def _pair_sensors(
    sources: list[_Sensor], mappings: Mapping[_Sensor, SensorMapping]
) -> dict[_Sensor, _Sensor]:
    """Return the saved sensor of each current sensor that has one."""
    pairs: dict[_Sensor, _Sensor] = {}
    for sensor, mapping in mappings.items():
        if mapping.source:
            key = f"`transfer.sensors.{sensor.base_name}.source`"
            source = _find_sensor(sources, mapping.source, key, "the checkpoint")
            if source in pairs.values():
                raise TransferError(f"{key} names `{source.name}`, as another sensor does.")
            pairs[sensor] = source

    def iter_groups(get_key: Callable[[_Sensor], Hashable]) -> Iterator[list[list[_Sensor]]]:
        """Yield the unpaired [current, saved] sensors of each key that both sides have."""
        unpaired_sensors = [sensor for sensor in mappings if sensor not in pairs]
        sides = unpaired_sensors, [source for source in sources if source not in pairs.values()]
        for key in dict.fromkeys(map(get_key, unpaired_sensors)):
            if all(group := [[item for item in side if get_key(item) == key] for side in sides]):
                yield group

    def pair_in_order(get_key: Callable[[_Sensor], Hashable]) -> None:
        for current, saved in iter_groups(get_key):
            if len(current) == len(saved):
                pairs.update(zip(current, saved, strict=True))

    def pair_unique(get_key: Callable[[_Sensor], Hashable]) -> None:
        for group, saved in iter_groups(get_key):
            current = [sensor for sensor in group if not mappings[sensor].reinitialize]
            if current and len(current) + len(saved) > 2:
                raise TransferError(
                    f"the match between the sensors {_format_sensors(current)} and the "
                    f"checkpoint's {_format_sensors(saved)} is ambiguous. Set `source` or "
                    "`reinitialize` for each under `transfer.sensors`."
                )
            pairs.update(zip(current, saved, strict=False))

    if has_names := all(sensor.spec.name for sensor in (*sources, *mappings)):
        pair_in_order(lambda sensor: sensor.name)
        pair_unique(lambda sensor: sensor.base_name)
    for current, saved in iter_groups(lambda sensor: None):
        # If all remaining sensors have equal shapes, they were renamed.
        if [sensor.spec.shape for sensor in current] == [sensor.spec.shape for sensor in saved]:
            pairs.update(zip(current, saved, strict=True))
    if not has_names:
        pair_in_order(lambda sensor: sensor.spec.shape)
        pair_unique(lambda sensor: len(sensor.spec.shape))
    return {sensor: source for sensor, source in pairs.items() if not mappings[sensor].reinitialize}


def _map_features(
    source: _Sensor, sensor: _Sensor, mapping: SensorMapping, report: TransferReport
) -> IndexMap:
    """Return the map of the feature axis of `sensor`, and add it to `report`."""
    spec, key = sensor.spec, f"transfer.sensors.{sensor.base_name}"
    subject = f"sensor {sensor.name}"
    if source.spec.name != spec.name:
        report.add_row("matched", subject, f"saved as {source.name}")
    is_resized = spec.is_image and source.spec.shape[1:] != spec.shape[1:]
    if is_resized or len(source.spec.shape) != len(spec.shape):
        change = f"its shape changed from {source.spec} to {spec}, so its weights do not apply"
        raise TransferError(f"{change}. To learn it again, set `{key}.reinitialize: true`.")
    frame_count, frame_size = sensor.frame_count, sensor.frame_size
    source_frame_size = _get_source_frame_size(source, sensor, mapping, key)
    source_frame_count = (
        get_feature_count(source.spec) // source_frame_size if source_frame_size else 1
    )
    if mapping.rays:
        frame_map = _map_rays(source_frame_size, frame_size, mapping, key, subject, report)
    else:
        if source_frame_size != frame_size and not mapping.has_indices:
            _reject_interleaved_change(sensor, source_frame_size, key)
        frame_map = IndexMap.from_settings(mapping, source_frame_size, frame_size, key)
        unit = "values" if spec.is_vector else "channels" if spec.is_image else "entity features"
        report.add_index_map(
            subject, f"each frame's {unit}" if frame_count > 1 else unit, frame_map
        )
    # Frames are stacked oldest first, so the last ones correspond.
    frame_indices = np.arange(source_frame_count - frame_count, source_frame_count)
    stack_map = IndexMap(frame_indices.clip(min=NEW_INDEX), source_frame_count)
    if not stack_map.is_identity:
        report.add_index_map(subject, "frames", stack_map)
    return stack_map.flatten_with(frame_map)


def _get_source_frame_size(
    source: _Sensor, sensor: _Sensor, mapping: SensorMapping, key: str
) -> int:
    """Return the saved frame size, which `mapping` must imply if the saved sensor has no name."""
    source_size, has_mapping = get_feature_count(source.spec), mapping.rays or mapping.has_indices
    is_same_size = source_size == get_feature_count(sensor.spec)
    if is_same_size and source.base_name != sensor.base_name and not has_mapping:
        return sensor.frame_size
    if source.spec.name or sensor.frame_count == 1:
        return source.frame_size
    if not has_mapping:
        raise TransferError(
            f"the checkpoint does not record how its {source_size} values were stacked. List each "
            f"frame's new values in `{key}.inserted`, which is [] if only the stack count changed."
        )
    element_count, element_size = sensor.frame_size, 1
    if mapping.rays:
        element_size, ray_count = (2 * count + 1 for count in mapping.rays.per_direction)
        element_count //= ray_count
    frame_size = (element_count - mapping.count_added_indices()) * element_size
    if frame_size <= 0 or source_size % frame_size:
        problem = f"implies frames of {frame_size} values, but the checkpoint has {source_size}"
        raise TransferError(f"`{key}` {problem} in total.")
    return frame_size


def _reject_interleaved_change(sensor: _Sensor, source_frame_size: int, key: str) -> None:
    """Raise TransferError for a size change that is unlikely to consist of appended values."""
    change = f"its size changed from {source_frame_size} to {sensor.frame_size}"
    if sensor.spec.is_vector and _RAY_NAME.search(sensor.name):
        raise TransferError(
            f"{change}, and the size does not determine the rays and tags. Set "
            f"`{key}.rays.per_direction: [SAVED, CURRENT]`, or list the new values in `inserted`."
        )
    if sensor.spec.is_image and (source_frame_size, sensor.frame_size) == (1, 3):
        raise TransferError(
            f"{change} channels. List the new channels in `{key}.inserted`. For a greyscale camera "
            "that is now RGB, [0, 2] uses green as grey."
        )


def _compute_ray_angles(rays: RayMapping, side: int) -> np.ndarray:
    """Return the angles from the centre in Unity's order. `side` 0 is saved and 1 is current."""
    count = rays.per_direction[side]
    offsets = list(range(-count, count + 1))
    if rays.alternating_order[side]:
        offsets.sort(key=abs)
    return np.array(offsets) * rays.max_degrees[side] / max(count, 1)


def _map_rays(
    source_size: int,
    size: int,
    mapping: SensorMapping,
    key: str,
    subject: str,
    report: TransferReport,
) -> IndexMap:
    """Return the map of one frame, in which each saved ray moves to the nearest current ray."""
    assert mapping.rays
    source_angles, angles = (_compute_ray_angles(mapping.rays, side) for side in (0, 1))
    tag_counts = []
    for value_count, ray_count in ((source_size, len(source_angles)), (size, len(angles))):
        if value_count % ray_count or value_count < ray_count * _RAY_SUFFIX_SIZE:
            problem = f"gives {ray_count} rays, but that frame has {value_count} values"
            raise TransferError(f"`{key}.rays.per_direction` {problem}.")
        tag_counts.append(value_count // ray_count - _RAY_SUFFIX_SIZE)
    tag_map = IndexMap.from_settings(mapping, tag_counts[0], tag_counts[1], key)

    distances = np.abs(source_angles[:, None] - angles)
    nearest_rays, shifts = distances.argmin(1), distances.min(1)
    ray_map = IndexMap(np.full(len(angles), NEW_INDEX), len(source_angles))
    # If several saved rays have the same nearest ray, the closest is assigned last.
    for source_ray in np.argsort(-shifts, kind="stable"):
        ray_map.source_indices[nearest_rays[source_ray]] = source_ray
    report.add_index_map(subject, "rays", ray_map)
    report.add_index_map(subject, "tags", tag_map)
    if (max_shift := shifts[ray_map.source_indices[ray_map.is_kept]].max()) > _ANGLE_TOLERANCE:
        report.add_deviation(f"the rays of {subject} moved by up to {max_shift:.3g} degrees")
    suffix_map = IndexMap.from_prefix(_RAY_SUFFIX_SIZE, _RAY_SUFFIX_SIZE)
    return ray_map.flatten_with(concatenate_maps(tag_map, suffix_map))
