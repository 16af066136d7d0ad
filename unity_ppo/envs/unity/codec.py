"""Decodes agent infos to arrays."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from unity_ppo.envs.base import BehaviorSpec, ObservationSpec, StepBatch
from unity_ppo.envs.unity import images
from unity_ppo.envs.unity.images import CameraDetector
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError

MAX_ACTION_SIZE = 100_000
_GOAL_SIGNAL = 1
_NO_PROPERTY, _SPATIAL, _VARIABLE_SIZE = 1, 2, 4
_ID_MASK = 0xFFFFFFFF
_get_scalars = operator.attrgetter("reward", "group_reward", "done", "max_step_reached", "group_id")


def parse_behavior_name(wire_name: str) -> str:
    """Return the behavior name in `wire_name`: `Name?team=1` gives `Name`."""
    return wire_name.partition("?")[0]


@functools.lru_cache(256)
def parse_team_id(wire_name: str) -> int:
    """Return the team id in `wire_name`, or 0 if it has none."""
    match = re.search(r"\?team=(-?\d{1,10})", wire_name)
    return int(match[1]) if match else 0


def make_agent_keys(key_prefix: int, infos: Sequence[Any]) -> list[int]:
    """Return unique keys. Different players and Play mode sessions reuse the ids of `infos`."""
    high_bits = key_prefix << 32
    return [high_bits | info.id & _ID_MASK for info in infos]


def has_channels_first(properties: Sequence[int], default: bool) -> bool:
    """Return whether the axis `properties` put channels first, or `default` if unspecified."""
    orders = {(_NO_PROPERTY, _SPATIAL, _SPATIAL): True, (_SPATIAL, _SPATIAL, _NO_PROPERTY): False}
    return orders.get(tuple(properties), default)  # type: ignore[arg-type]


def read_sensor(
    behavior: str,
    name: str,
    shape: Sequence[int],
    properties: Sequence[int],
    observation_type: int,
    channels_first: bool,
) -> ObservationSpec:
    """Validate a sensor declaration and return its spec, with image channels first."""
    ordered_shape = (shape[2], *shape[:2]) if len(shape) == 3 and not channels_first else shape
    sensor = ObservationSpec(tuple(map(int, ordered_shape)), name, observation_type == _GOAL_SIGNAL)
    is_variable_size = list(properties[:1]) == [_VARIABLE_SIZE]
    is_buffer = sensor.is_entities and is_variable_size and not sensor.is_goal
    min_size = 0 if sensor.is_vector else 1
    prefix = f"{behavior}: sensor `{name}` has the shape {list(shape)}"
    if not (sensor.is_vector or sensor.is_image or is_buffer) or min(shape) < min_size:
        hint = "A sensor must be a vector, an image, or a BufferSensor that is not a goal."
        raise InputError(f"{prefix}. {hint}")
    if sensor.size > images.MAX_IMAGE_VALUES:
        raise InputError(f"{prefix}. Its size exceeds the limit of {images.MAX_IMAGE_VALUES:,}.")
    return sensor


def make_behavior_spec(
    behavior: str, sensors: Sequence[ObservationSpec], continuous: int, branches: Sequence[int]
) -> BehaviorSpec:
    """Validate the sensor and action sizes of `behavior` and return its spec."""
    spec = BehaviorSpec(tuple(sensors), int(continuous), tuple(map(int, branches)))
    has_actions = (continuous or spec.branches) and continuous >= 0 and min(branches, default=1) > 0
    if not has_actions or not any(sensor.size for sensor in sensors):
        raise InputError(
            f"{behavior} has {spec}. An observation, an action and nonempty branches are required: "
            "check its Behavior Parameters."
        )
    if (size := spec.action_size) > MAX_ACTION_SIZE:
        raise InputError(f"{behavior}: action size {size} exceeds the limit of {MAX_ACTION_SIZE}.")
    return spec


def read_spec(behavior: str, action_spec: Any, info: Any, package: PackageVersion) -> BehaviorSpec:
    """Return the spec declared by `action_spec` and the behavior's first agent `info`."""
    sensors = []
    for index, observation in enumerate(info.observations):
        name, shape = observation.name or f"obs_{index}", list(observation.shape)
        properties, type_id = list(observation.dimension_properties), observation.observation_type
        channels_first = has_channels_first(properties, package.declares_channels_first)
        sensors.append(read_sensor(behavior, name, shape, properties, type_id, channels_first))
    continuous, branches = action_spec.num_continuous_actions, action_spec.discrete_branch_sizes
    return make_behavior_spec(behavior, sensors, continuous, branches)


def register_spec(specs: dict[str, BehaviorSpec], wire_name: str, spec: BehaviorSpec) -> None:
    """Add `spec` to `specs`. Raise `InputError` if the behavior already has a different spec."""
    behavior = parse_behavior_name(wire_name)
    if (known_spec := specs.setdefault(behavior, spec)) != spec:
        raise InputError(
            f"{wire_name} has {spec}, but {behavior} had {known_spec} earlier in this run. "
            "Use a different Behavior Name, or start a new run."
        )


def decode_batch(
    behavior: str,
    spec: BehaviorSpec,
    infos: Sequence[Any],
    keys: Sequence[int],
    teams: Sequence[int],
    package: PackageVersion,
    camera_detector: CameraDetector | None = None,
) -> StepBatch:
    """Decode one row per agent info. Consecutive batches must share one `camera_detector`."""
    rewards, group_rewards, done_flags, max_step_flags, group_ids = zip(
        *map(_get_scalars, infos), strict=True
    )
    is_done = np.array(done_flags, bool)
    truncated = is_done & np.array(max_step_flags, bool)
    agents, group = np.array(keys, np.int64), np.zeros(len(keys), np.int64)
    if any(group_ids):
        # A group's key has the prefix of its agents' keys.
        ids = np.array(group_ids, np.int64) & _ID_MASK
        group = np.where(ids, agents & ~_ID_MASK | ids, 0)

    observations = [info.observations[:] for info in infos]
    if set(map(len, observations)) != {len(spec.sensors)}:
        check_sensor_counts(behavior, spec, infos)
    detector = camera_detector or CameraDetector()
    arrays = []
    for sensor, column in zip(spec.sensors, zip(*observations, strict=True), strict=True):
        if sensor.is_image:
            arrays.append(decode_images(behavior, sensor, column, package, detector))
            continue
        payloads = [observation.float_data.data for observation in column]
        if set(map(len, payloads)) != {byte_count := 4 * sensor.size}:
            row = [len(payload) == byte_count for payload in payloads].index(False)
            raise _make_mismatch_error(behavior, spec, infos[row])
        arrays.append(np.frombuffer(b"".join(payloads), "<f4").reshape(len(infos), *sensor.shape))
    return StepBatch(
        agents=agents,
        observations=arrays,
        reward=np.array(rewards, np.float32),
        group_reward=np.array(group_rewards, np.float32),
        terminated=is_done ^ truncated,
        truncated=truncated,
        action_mask=_decode_action_mask(behavior, spec, infos, done_flags),
        team=np.array(teams, np.int64),
        group=group,
    )


def check_sensor_counts(behavior: str, spec: BehaviorSpec, infos: Sequence[Any]) -> None:
    """Raise `InputError` unless each of `infos` has one observation per sensor of `spec`."""
    for info in infos:
        if len(info.observations) != len(spec.sensors):
            raise _make_mismatch_error(behavior, spec, info)


def decode_images(
    behavior: str,
    sensor: ObservationSpec,
    column: Sequence[Any],
    package: PackageVersion,
    detector: CameraDetector,
) -> np.ndarray:
    """Decode `column`, one observation of `sensor` per agent, to shape (agents, *sensor.shape)."""
    declares_channels_first = has_channels_first(column[0].dimension_properties, True)
    channels_first = declares_channels_first and package.sends_channels_first
    is_camera = functools.partial(detector.is_camera, behavior, sensor)
    try:
        return images.decode_observations(column, sensor.shape, channels_first, is_camera)
    except ValueError as error:
        message = f"{behavior}: an image of sensor `{sensor.name}` does not match {sensor}"
        raise InputError(f"{message}: {error}.") from None


def _make_mismatch_error(behavior: str, spec: BehaviorSpec, info: Any) -> InputError:
    shapes = ", ".join("x".join(map(str, observation.shape)) for observation in info.observations)
    return InputError(
        f"{behavior}: agent {info.id} sent observations [{shapes}], but the behavior has {spec}. "
        "All its agents must have the same sensors and write every observation value."
    )


def _decode_action_mask(
    behavior: str, spec: BehaviorSpec, infos: Sequence[Any], done_flags: Sequence[bool]
) -> np.ndarray:
    if not (mask_size := sum(spec.branches)):
        return np.empty((len(infos), 0), np.float32)
    # The mask is absent until the agent first sets it, and stale at the end of an episode.
    empty_mask = bytes(mask_size)
    masks = [
        empty_mask if is_done else bytes(info.action_mask[:]) or empty_mask
        for info, is_done in zip(infos, done_flags, strict=True)
    ]
    if set(map(len, masks)) != {mask_size}:
        row = [len(mask) == mask_size for mask in masks].index(False)
        raise InputError(
            f"{behavior}: agent {infos[row].id} sent a mask of {len(masks[row])} actions, but "
            f"the behavior has {spec}. All its agents must have the same actions."
        )
    is_masked = np.frombuffer(b"".join(masks), bool).reshape(len(infos), mask_size)
    return (~is_masked).astype(np.float32)
