"""The checkpoint format: tensors and plain data, which load without running code."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import torch

from unity_ppo.algorithms.optimizers import StateDict
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.export.exporter import export_model
from unity_ppo.export.json_policy import to_json_policy
from unity_ppo.networks.actor import Actor
from unity_ppo.runs.checkpoint_header import MLAGENTS_POLICY_KEY
from unity_ppo.runs.directory import LATEST_CHECKPOINT_NAME, RunDirectory
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.messages import TrainerState

# Format 2 adds network settings. Format 1 loads with their defaults.
FORMAT_VERSION = 2


class CorruptCheckpointError(InputError):
    """A checkpoint file is missing, unreadable or contains non-finite values."""


class LoadedCheckpoint(NamedTuple):
    """The content of the checkpoint file at `path`, and any warnings about fallbacks."""

    path: Path
    data: dict[str, Any]
    warnings: list[str]

    @property
    def checkpoint(self) -> "Checkpoint":
        return Checkpoint.read(self.path, self.data)


def _iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)


def are_finite(value: Any) -> bool:
    """Return whether all floating-point tensors nested in `value` are finite."""
    float_tensors = filter(torch.is_floating_point, _iter_tensors(value))
    # The extrema need no temporary tensor, and propagate NaN, except in older versions of MPS.
    tensors = (tensor.cpu() if tensor.is_mps else tensor for tensor in float_tensors)
    extrema = [item for tensor in tensors if tensor.numel() for item in tensor.detach().aminmax()]
    return not extrema or bool(torch.stack(extrema).isfinite().all())


def copy_tensors(source: Any, target: Any) -> None:
    """Copy each tensor nested in `source` into the corresponding tensor of `target`."""
    torch._foreach_copy_(list(_iter_tensors(target)), list(_iter_tensors(source)))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in `value`, copying its nested dictionaries and lists."""
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def load_checkpoint_dict(path: Path) -> dict[str, Any]:
    """Load any trainer's checkpoint without running code. Raises CorruptCheckpointError."""
    if not path.exists():
        raise CorruptCheckpointError(f"{path} is missing.")
    content = path.read_bytes()
    try:
        # PyTorch writes checksums, but does not verify them.
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise ValueError
        data = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except Exception:  # A corrupt file can raise almost any exception type.
        message = f"{path} is corrupt, or contains more than tensors and plain data."
        raise CorruptCheckpointError(message) from None
    if not are_finite(data):
        raise CorruptCheckpointError(f"{path} contains NaN or infinity.")
    return data


def load_latest_valid_checkpoint(path: Path) -> LoadedCheckpoint:
    """Load `path`, or a fallback for a checkpoint.pt that is corrupt or has the lower step."""
    run, behavior = RunDirectory(path.parent.parent), unquote(path.parent.name)
    is_latest = path.name == LATEST_CHECKPOINT_NAME
    fallbacks = run.list_fallback_checkpoints(behavior) if is_latest else []
    should_skip_mlagents = is_latest and run.has_unity_ppo_weights(behavior)
    errors: list[str] = []
    if is_latest and (steps := run.read_steps_of_both_trainers(behavior)):
        trainer = "unity-ppo" if should_skip_mlagents else "mlagents-learn"
        message = f"Both trainers have written to {path.parent}: unity-ppo reached step"
        message += f" {steps.unity_ppo:,}, and mlagents-learn step {steps.mlagents:,}."
        errors.append(f"{message} The higher step is that of {trainer}.")
    for candidate in (path, *fallbacks):
        try:
            data = load_checkpoint_dict(candidate)
        except CorruptCheckpointError as error:
            errors.append(str(error))
            continue
        if should_skip_mlagents and is_from_mlagents(data):
            errors.append(f"{candidate} is from mlagents-learn.")
            continue
        choice = f"Using {candidate}{'' if candidate == path else ' instead'}."
        warnings = [" ".join([*errors, choice])] if errors else []
        return LoadedCheckpoint(candidate, data, warnings)
    raise InputError(" ".join(errors))


def is_from_mlagents(data: dict[str, Any]) -> bool:
    """Return whether mlagents-learn wrote the checkpoint content `data`."""
    return MLAGENTS_POLICY_KEY in data


def reject_unknown_keys(origin: Path | str, unknown_keys: Iterable[str]) -> None:
    """Raise InputError if there are `unknown_keys`. `origin` names the checkpoint."""
    if names := ", ".join(unknown_keys):
        raise InputError(f"{origin} has keys that this version of unity-ppo cannot load: {names}.")


def _find_unread_keys(stored_data: Any, rewritten_data: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted paths in `stored_data` that its round trip, `rewritten_data`, lacks."""
    if isinstance(stored_data, tuple):
        stored_data, rewritten_data = dict(enumerate(stored_data)), dict(enumerate(rewritten_data))
    for key, value in stored_data.items() if isinstance(stored_data, dict) else ():
        if key in rewritten_data:
            yield from _find_unread_keys(value, rewritten_data[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


@dataclass(frozen=True)
class Checkpoint:
    """One behavior's complete training state."""

    behavior: str
    run_id: str
    step: int
    seed: int
    """Together with `step`, the seed determines the learner's random state."""
    time: float
    source: dict[str, str]
    spec: BehaviorSpec
    network_settings: NetworkSettings
    trainer_type: str
    shared_critic: bool
    weights: StateDict
    """Tensors by stored key. Keys start with actor, critic, heads.<signal> or a signal's name."""
    optimizers: dict[str, dict[str, StateDict]]
    """Tensors by optimiser name, then state name, then the parameter's stored key."""
    snapshots: list[StateDict]
    """The actor weights of the self-play opponents, oldest first."""
    progress: TrainerState

    def to_dict(self) -> dict[str, Any]:
        """Return the file's content. The literal keys here and in `from_dict` define the format."""
        return {
            "format_version": FORMAT_VERSION,
            "behavior": self.behavior,
            "run_id": self.run_id,
            "step": self.step,
            "seed": self.seed,
            "time": self.time,
            "source": self.source,
            "spec": {
                "sensors": tuple(
                    {"shape": sensor.shape, "name": sensor.name, "is_goal": sensor.is_goal}
                    for sensor in self.spec.sensors
                ),
                "continuous": self.spec.continuous,
                "branches": self.spec.branches,
                "bounds": self.spec.bounds,
            },
            "network_settings": self.network_settings.model_dump(),
            "trainer_type": self.trainer_type,
            "shared_critic": self.shared_critic,
            "weights": self.weights,
            "optimizers": self.optimizers,
            "snapshots": self.snapshots,
            "progress": {
                "reward": self.progress.reward,
                "curriculum": self.progress.curriculum,
                "learning_team": self.progress.learning_team,
                "self_play": self.progress.self_play,
                "judge": self.progress.best_model_state,
            },
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Checkpoint":
        """Invert `to_dict`. Raises KeyError if `data` lacks a key."""
        spec, progress = data["spec"], data["progress"]
        sensor_fields = map(itemgetter("shape", "name", "is_goal"), spec["sensors"])
        sensors = (ObservationSpec(*fields) for fields in sensor_fields)
        return cls(
            behavior=data["behavior"],
            run_id=data["run_id"],
            step=data["step"],
            seed=data["seed"],
            time=data["time"],
            source=data["source"],
            spec=BehaviorSpec(tuple(sensors), spec["continuous"], spec["branches"], spec["bounds"]),
            network_settings=NetworkSettings.model_validate(data["network_settings"]),
            trainer_type=data["trainer_type"],
            shared_critic=data["shared_critic"],
            weights=data["weights"],
            optimizers=data["optimizers"],
            snapshots=data["snapshots"],
            progress=TrainerState(
                reward=progress["reward"],
                curriculum=progress["curriculum"],
                learning_team=progress["learning_team"],
                self_play=progress["self_play"],
                best_model_state=progress["judge"],
            ),
        )

    def serialize(self) -> bytes:
        """Return the bytes of the .pt file. Raises UnityPpoError if a tensor is not finite."""
        if not are_finite([self.weights, self.optimizers]):
            raise UnityPpoError(f"{self.behavior}: cannot save non-finite weights.")
        file = io.BytesIO()
        # `torch.load` requires each saved tensor's device.
        torch.save(map_tensors(lambda tensor: tensor.cpu(), self.to_dict()), file)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path, data: dict[str, Any] | None = None) -> "Checkpoint":
        """Load the checkpoint at `path`. `data` is the file's content, if it is already loaded."""
        data = data or load_checkpoint_dict(path)
        if is_from_mlagents(data):
            hint = "Continue it with `unity-ppo train` and --resume or --fork-from to convert it."
            raise InputError(f"{path} was written by mlagents-learn. {hint}")
        if not isinstance(version := data.get("format_version"), int):
            raise InputError(f"{path} was written by neither unity-ppo nor mlagents-learn.")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has the newer format {version}. Upgrade unity-ppo.")
        try:
            checkpoint = cls.from_dict(data)
        except KeyError as error:
            raise InputError(f"{path} lacks the key {error} of format {version}.") from None
        reject_unknown_keys(path, _find_unread_keys(data, checkpoint.to_dict()))
        return checkpoint

    def get_actor_signature(self) -> dict[str, Any]:
        """Return the settings that must be equal for two checkpoints' actors to be compatible."""
        settings, sensors = self.network_settings, self.spec.sensors
        has_images = self.spec.has_images and not settings.encoder
        has_goals = any(sensor.is_goal for sensor in sensors)
        return {
            "the behavior": self.spec,
            "hidden_units": settings.hidden_units,
            "num_layers": len(settings.layer_widths),
            "hidden_layers": settings.layer_widths,
            "activation": settings.activation,
            "mixture_components": settings.mixture_components if self.spec.continuous else 1,
            "normalize": settings.normalize and self.spec.vector_size > 0,
            "vis_encode_type": settings.vis_encode_type if has_images else None,
            "goal_conditioning_type": settings.goal_conditioning_type if has_goals else None,
            "memory_size": settings.memory_size,
            "a custom encoder": bool(settings.encoder),
            "the continuous actions of `sac`": self.has_squashed_actions,
        }

    @property
    def has_squashed_actions(self) -> bool:
        return "actor.log_std_head.weight" in self.weights

    def get_critic_signature(self) -> dict[str, Any]:
        """Return the settings that determine the critic's architecture."""
        return {"trainer_type": self.trainer_type, "shared_critic": self.shared_critic}

    def create_actor(self) -> Actor:
        """Return an actor with these weights. This imports any custom encoder in the settings."""
        # Weight initialisation consumes random numbers, and saving must not affect training.
        with torch.random.fork_rng(devices=[]):
            actor = Actor(self.spec, self.network_settings, self.has_squashed_actions)
        paths = {f"actor.{to_stored_key(actor, path)}": path for path in actor.state_dict()}
        keys = [key for key in self.weights if key.startswith("actor.")]
        unknown_keys = (key for key in keys if key not in paths)
        reject_unknown_keys(f"The checkpoint of {self.behavior}", unknown_keys)
        try:
            actor.load_state_dict({paths[key]: self.weights[key] for key in keys})
        except RuntimeError as error:
            message = f"The weights of {self.behavior} are incompatible with its network: {error}"
            raise InputError(message) from None
        return actor

    @property
    def metadata(self) -> dict[str, str]:
        identifiers = {"behavior": self.behavior, "run_id": self.run_id, "step": str(self.step)}
        return identifiers | self.source

    def to_json_policy(self) -> bytes:
        """Return the policy and its metadata as a JSON document."""
        policy = to_json_policy(self.create_actor(), self.network_settings)
        return json.dumps({"metadata": self.metadata} | policy).encode()

    def export_onnx(self) -> bytes:
        """Return the ONNX model for Unity."""
        uses_barracuda = PackageVersion(self.source.get("package_version")).uses_barracuda
        is_deterministic = self.network_settings.deterministic
        return export_model(self.create_actor(), is_deterministic, self.metadata, uses_barracuda)
