"""Recovers the architecture of an mlagents-learn checkpoint, which stores only tensors."""

import re
from dataclasses import replace

from torch import nn

from unity_ppo.algorithms.optimizers import StateDict
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.network import NetworkSettings
from unity_ppo.errors import InputError
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.training.checkpoints.format import Checkpoint, LoadedCheckpoint
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.checkpoints.mlagents_import import load_mlagents_weights
from unity_ppo.training.checkpoints.transfer.spec_map import SpecMap

_HIDDEN_BIAS_KEY = re.compile(r"network_body\._body_endoder\.(seq_)?layers\.\d+\.bias")
_LSTM_WEIGHT_KEY = "network_body.lstm.lstm.weight_hh_l0"


def infer_architecture(
    file: LoadedCheckpoint, target: Checkpoint, settings: BehaviorSettings
) -> Checkpoint:
    """Return `target` with the spec and the layer widths of the mlagents-learn checkpoint `file`.

    The spec is that of `target` if the tensors match it, and otherwise that of the run's models.
    """
    tensors = file.data["Policy"]
    fields = target.network_settings.model_dump()
    fields["activation"] = "swish"
    if widths := [len(tensors[key]) for key in tensors if _HIDDEN_BIAS_KEY.fullmatch(key)]:
        fields["hidden_layers"] = widths
    if fields["memory"] and _LSTM_WEIGHT_KEY in tensors:
        fields["memory"]["memory_size"] = 2 * tensors[_LSTM_WEIGHT_KEY].shape[1]
    source = replace(target, network_settings=NetworkSettings(**fields), optimizers={})
    cause = f"{file.path} does not record the sensors that `transfer` refers to."
    if not settings.transfer:
        try:
            _load_weights(file, source, settings)
            return source
        except InputError as error:
            cause = str(error)
    directory = file.path.parent
    paths = [file.path.with_suffix(".onnx"), *sorted(directory.glob("*.onnx"))]
    paths.append(directory.parent / f"{directory.name}.onnx")
    if not (path := next((path for path in paths if path.is_file()), None)):
        hint = f"If the scene has changed, put one of that run's .onnx models in {directory}"
        raise InputError(f"{cause} {hint}, so that the saved shapes can be read from it.")
    spec = OnnxModel.read(path).spec
    # A model records neither the names of its sensors nor which of them are goals.
    sensors = tuple(replace(sensor, name="") for sensor in spec.sensors)
    return replace(source, spec=replace(spec, sensors=sensors))


def convert_mlagents_checkpoint(
    file: LoadedCheckpoint, source: Checkpoint, specs: SpecMap, settings: BehaviorSettings
) -> tuple[Checkpoint, SpecMap]:
    """Return `source`, the result of `infer_architecture`, with the weights of `file`.

    In both results, a saved sensor is a goal if the current sensor that matches it is one.
    """
    pairs = zip(specs.sensors, specs.target.sensors, strict=True)
    goal_indices = {match.source_index for match, sensor in pairs if sensor.is_goal}
    sensors = (
        replace(sensor, is_goal=index in goal_indices)
        for index, sensor in enumerate(source.spec.sensors)
    )
    spec = replace(source.spec, sensors=tuple(sensors))
    source = replace(source, spec=spec)
    return replace(source, weights=_load_weights(file, source, settings)), replace(
        specs, source=spec
    )


def _load_weights(
    file: LoadedCheckpoint, source: Checkpoint, settings: BehaviorSettings
) -> StateDict:
    """Return the tensors of `file` by stored key, for the architecture of `source`."""
    settings = settings.model_copy(update={"network_settings": source.network_settings})
    if settings.is_off_policy:
        modules = nn.ModuleDict({"actor": Actor(source.spec, source.network_settings, True)})
    else:
        modules = nn.ModuleDict(dict(ActorCritic(source.spec, settings).named_children()))
    names = load_mlagents_weights(file.path, file.data, dict(modules.items()))
    prefixes = tuple(f"{name}." for name in names)
    tensors = modules.state_dict().items()
    return {
        to_stored_key(modules, key): value for key, value in tensors if key.startswith(prefixes)
    }
