"""Makes a `UnityEnvironment` return the same images that Unity passes to a model.

The mlagents-envs decoder permutes the uncompressed images of packages 3.0.0 to 4.0.0, divides a
one-channel grid by 3, and fails on the PNGs of any package with a different axis order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.rpc_utils import steps_from_proto

from unity_ppo.envs.base import convert_to_float
from unity_ppo.envs.in_process.mlagents_adapter import StepConverter, VersionedBehaviorSpec
from unity_ppo.envs.unity import codec
from unity_ppo.envs.unity.images import CameraDetector
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.mlagents_envs_patches import get_package_version
from unity_ppo.unity_protocol import Observation


def find_unity_environments(env: Any) -> list[Any]:
    """Return every `UnityEnvironment` that `env` is or wraps, at any depth."""
    visited_envs, stack = {}, [env]
    while stack:
        if id(current_env := stack.pop()) not in visited_envs:
            visited_envs[id(current_env)] = current_env
            attributes = getattr(current_env, "__dict__", {}).values()
            stack += [value for value in attributes if isinstance(value, BaseEnv | gymnasium.Env)]
    # Importing UnityEnvironment requires distutils, so the class is detected by an attribute.
    base_envs = (candidate for candidate in visited_envs.values() if isinstance(candidate, BaseEnv))
    return [base_env for base_env in base_envs if hasattr(base_env, "_update_state")]


def install_decoder(
    environment: Any, image_order: str = "auto", is_selected: Callable[[str], bool] = lambda _: True
) -> None:
    """Decode the images of behaviors that `is_selected` accepts, in their declared shapes."""
    environment._update_state = _StateDecoder(environment, image_order, is_selected).update_state


class _StateDecoder:
    def __init__(self, env: Any, image_order: str, is_selected: Callable[[str], bool]) -> None:
        self._environment, self._is_selected = env, is_selected
        self._package = PackageVersion(get_package_version(env), image_order)
        self._detector = CameraDetector()
        self._converters: dict[str, StepConverter] = {}

    def update_state(self, output: Any) -> None:
        """Replace `UnityEnvironment._update_state`. `output` is a `UnityRLOutputProto`."""
        environment = self._environment
        for wire_name, spec in environment._env_specs.items():
            infos = output.agentInfos[wire_name].value
            if self._is_selected(codec.parse_behavior_name(wire_name)):
                environment._env_state[wire_name] = self._decode_steps(wire_name, spec, infos)
            else:
                environment._env_state[wire_name] = steps_from_proto(infos, spec)
        environment._side_channel_manager.process_side_channel_message(output.side_channel)

    def _decode_steps(self, wire_name: str, spec: Any, infos: Sequence[Any]) -> tuple[Any, Any]:
        if wire_name not in self._converters:
            self._register_behavior(wire_name, spec)
        converter, behavior = self._converters[wire_name], codec.parse_behavior_name(wire_name)
        codec.check_sensor_counts(behavior, converter.spec, infos)
        images = {
            index: self._decode_images(behavior, converter, index, infos)
            for index, sensor in enumerate(converter.spec.sensors)
            if sensor.is_image
        }
        # mlagents-envs decodes the other fields, from infos and a spec without the images.
        for index in reversed(images):
            for info in infos:
                del info.observations[index]
        indexed_specs = enumerate(spec.observation_specs)
        other_specs = [sensor for index, sensor in indexed_specs if index not in images]
        non_image_spec = spec._replace(observation_specs=other_specs)
        decision_steps, terminal_steps = steps_from_proto(infos, non_image_spec)
        for index, values in images.items():
            is_terminal = np.array([info.done for info in infos], bool)
            decision_steps.obs.insert(index, values[~is_terminal])
            terminal_steps.obs.insert(index, values[is_terminal])
        return decision_steps, terminal_steps

    def _register_behavior(self, wire_name: str, spec: Any) -> None:
        versioned_spec = VersionedBehaviorSpec(*spec)
        versioned_spec.package_version = self._package.version
        self._environment._env_specs[wire_name] = versioned_spec
        converter = StepConverter(codec.parse_behavior_name(wire_name), versioned_spec)
        for sensor in converter.spec.sensors:
            if sensor.is_entities and not self._package.version:
                raise _create_version_error(wire_name, sensor.name)
        self._converters[wire_name] = converter

    def _decode_images(
        self, behavior: str, converter: StepConverter, index: int, infos: Sequence[Any]
    ) -> np.ndarray:
        sensor, is_channels_last = converter.spec.sensors[index], converter.is_channels_last[index]
        payloads = (info.observations[index].SerializeToString() for info in infos)
        column = list(map(Observation.FromString, payloads))
        is_order_unknown = not self._package.version and self._package.image_order == "auto"
        depends_on_order = not is_channels_last and sensor.shape[0] > 1
        is_compressed = all(observation.compression_type for observation in column)
        if is_order_unknown and depends_on_order and not is_compressed:
            raise _create_version_error(behavior, sensor.name)
        values = np.zeros((0, *sensor.shape), np.float32)
        if column:
            values = codec.decode_images(behavior, sensor, column, self._package, self._detector)
        return np.moveaxis(convert_to_float(values), 1, -1 if is_channels_last else 1)


def _create_version_error(behavior: str, sensor_name: str) -> InputError:
    return InputError(
        f"{behavior}: the layout of sensor `{sensor_name}` depends on the ML-Agents package "
        "version, which this UnityEnvironment did not store. Import unity_ppo before you create "
        "the UnityEnvironment, or pass the build's path as `env`."
    )
