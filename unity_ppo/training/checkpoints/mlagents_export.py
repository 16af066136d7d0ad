"""Writes a run directory that `mlagents-learn --resume` continues."""

import io
import json
import logging
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from unity_ppo import atomic
from unity_ppo.config import mlagents_format
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.loader import load_saved_config
from unity_ppo.config.run import RunSettings
from unity_ppo.config.yaml_reader import read_yaml_file
from unity_ppo.errors import InputError
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.runs.checkpoint_header import MLAGENTS_POLICY_KEY, MLAGENTS_STEP_KEYS
from unity_ppo.runs.directory import RunDirectory, escape_file_name
from unity_ppo.training.checkpoints import mlagents_keys
from unity_ppo.training.checkpoints.format import Checkpoint, LoadedCheckpoint
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.checkpoints.mlagents_keys import SENSOR_ALIAS_PREFIX, SENSOR_PREFIX
from unity_ppo.training.checkpoints.progress import read_progress, select_latest_state

logger = logging.getLogger(__name__)
_StateDict = dict[str, Tensor]
_MODEL_VERSION = 3


def export_mlagents_run(
    run: RunDirectory, files: Mapping[str, LoadedCheckpoint], to: str | Path | None
) -> dict[str, Path]:
    """Write `files`, each behavior's checkpoint in `run`, as a new run with the id or path `to`.

    Returns each behavior's checkpoint.pt. Writes nothing if any behavior is rejected.
    """
    target = _resolve_target(run, to)
    checkpoints = {name: file.checkpoint for name, file in files.items()}
    for name, checkpoint in checkpoints.items():
        mlagents_format.require_exportable_trainer(name, checkpoint.trainer_type)
    settings = load_saved_config(read_yaml_file(run.find_configuration())).settings
    for name, behavior in settings.all_behaviors.items():
        if behavior.self_play and behavior.self_play.frozen and name not in files:
            reason = "`mlagents-learn --resume` requires a checkpoint of every behavior"
            raise InputError(f"{name} has `self_play.frozen` and no checkpoint, but {reason}.")
    behaviors = {name: _get_settings(settings, name, item) for name, item in checkpoints.items()}
    settings = settings.model_copy(update={"behaviors": settings.behaviors | behaviors})

    saved_lessons = select_latest_state(files.values()).curriculum.get("lessons", {})
    lessons = {
        name: parameter.get_initial_lesson(saved_lessons.get(name, 0))
        for name, parameter in settings.environment_parameters.items()
    }
    writer = mlagents_format.MlAgentsConfigWriter()
    options = {"run_id": target.path.name, "results_dir": str(target.path.parent), "resume": True}
    data = writer.convert_settings(settings, lessons) | {"checkpoint_settings": options}
    status: dict[str, Any] = {name: {"lesson_num": index} for name, index in lessons.items()}
    status["metadata"] = {"stats_format_version": "0.3.0", "mlagents_version": "1.1.0"}
    contents = {target.config_path: yaml.safe_dump(data, sort_keys=False).encode()}
    for name, checkpoint in checkpoints.items():
        file = io.BytesIO()
        torch.save(make_mlagents_checkpoint(checkpoint, behaviors[name]), file)
        contents[target.get_latest_checkpoint_path(name)] = file.getvalue()
        contents[target.get_model_path(name)] = checkpoint.export_onnx()
        section = status.setdefault(name, {})
        model_path = str(target.get_model_path(name))
        section["final_checkpoint"] = {"steps": checkpoint.step, "file_path": model_path}
        if (elo := read_progress(files[name]).state.self_play.get("elo")) is not None:
            section["elo"] = elo
        if checkpoint.step >= (max_steps := behaviors[name].max_steps):
            message = f"{name}: step {checkpoint.step:,} is at or above max_steps ({max_steps:,})."
            writer.warnings.append(f"{message} Increase it in {target.config_path}.")
    contents[target.status_path] = json.dumps(status, indent=4).encode()

    for path, content in contents.items():
        atomic.write_bytes(path, content)
    for warning in writer.warnings:
        logger.warning("%s", warning)
    logger.info("Continue with: mlagents-learn %s --resume", shlex.quote(str(target.config_path)))
    return {name: target.get_latest_checkpoint_path(name) for name in files}


@torch.no_grad()
def make_mlagents_checkpoint(checkpoint: Checkpoint, settings: BehaviorSettings) -> dict[str, Any]:
    """Return `checkpoint` as the content of an mlagents-learn checkpoint, with a new Adam state."""
    network = ActorCritic(checkpoint.spec, settings)
    network.actor = actor = checkpoint.create_actor()
    if settings.is_off_policy:
        network.critic, network.value_heads = None, {}
    stored_keys = {path: to_stored_key(network, path) for path in network.state_dict()}
    weights = {path: checkpoint.weights.get(key) for path, key in stored_keys.items()}
    # A reward signal that was added after this checkpoint keeps its initial value head.
    saved_weights = {path: tensor for path, tensor in weights.items() if tensor is not None}
    try:
        network.load_state_dict(saved_weights, strict=False)
    except RuntimeError as error:
        message = f"The weights of {checkpoint.behavior} are incompatible with its network"
        raise InputError(f"{message}: {error}") from None

    policy = _read_links(mlagents_keys.link_actor(actor)) | _make_constants(actor)
    critic: _StateDict = {}
    for signal, head in network.value_heads.items():
        critic |= _read_links(mlagents_keys.link_value_head(signal, head))
    if network.critic:
        critic |= _read_links(mlagents_keys.link_critic(network.critic, actor.spec))
        critic |= _read_links(mlagents_keys.link_normalizer(actor))
    parameter_count = sum(".normalizer." not in key for key in (*policy, *critic))
    policy, critic = _add_sensor_aliases(policy), _add_sensor_aliases(critic)
    if settings.hyperparameters.shared_critic:
        policy = critic = policy | critic
    step_module, step_key = MLAGENTS_STEP_KEYS
    data: dict[str, Any] = {MLAGENTS_POLICY_KEY: policy}
    data[step_module] = {step_key: torch.tensor([checkpoint.step])}
    if network.value_heads:
        optimizer_key = f"Optimizer:{'adam' if settings.is_cooperative else 'value_optimizer'}"
        data[optimizer_key] = _make_adam_state(parameter_count, settings)
        data[mlagents_keys.CRITIC_KEY] = critic
    return data


def _resolve_target(run: RunDirectory, to: str | Path | None) -> RunDirectory:
    """Return the directory for `to`. An id, and the default, are in the directory of `run`."""
    source_path = run.path.resolve() if run.path.name in ("", "..") else run.path
    name = str(to or f"{source_path.name}-mlagents")
    target = RunDirectory(source_path.parent / name if Path(name).name == name else Path(name))
    if target.path.is_file() or any(target.path.glob("*")):
        raise InputError(f"{target.path} already exists. Name a new run id or directory in --to.")
    return target


def _get_settings(settings: RunSettings, name: str, checkpoint: Checkpoint) -> BehaviorSettings:
    """Return the settings of behavior `name`. Raises InputError if ML-Agents lacks its network."""
    behavior = settings.get_behavior_settings(name)
    shared_critic = {"shared_critic": checkpoint.shared_critic}
    behavior = behavior.model_copy(
        update={
            "trainer_type": checkpoint.trainer_type,
            "network_settings": checkpoint.network_settings,
            "hyperparameters": behavior.hyperparameters.model_copy(update=shared_critic),
        }
    )
    reasons = list(
        mlagents_format.find_unsupported_settings(behavior, bool(checkpoint.spec.continuous))
    )
    if gym_id := checkpoint.source.get("gym_id"):
        reasons.append(f"the Gymnasium environment {gym_id}")
    elif checkpoint.spec.bounds:
        reasons.append("actions that are scaled to bounds other than -1 to 1")
    if escape_file_name(name) != name:
        reasons.append("a behavior name with characters that are invalid in file names")
    if reasons:
        message = f"{name} cannot be exported to mlagents-learn, which does not support"
        raise InputError(f"{message} {'; '.join(reasons)}.")
    return behavior


def _read_links(links: Iterable[mlagents_keys.TensorLink]) -> _StateDict:
    return {link.key: link.read() for link in links}


def _add_sensor_aliases(tensors: _StateDict) -> _StateDict:
    aliases = {key.replace(SENSOR_PREFIX, SENSOR_ALIAS_PREFIX): key for key in tensors}
    return tensors | {alias: tensors[key] for alias, key in aliases.items()}


def _make_constants(actor: Actor) -> _StateDict:
    """Return the parameters from which ML-Agents exports the constant outputs of a model."""
    spec = actor.spec
    values = {
        "version_number": _MODEL_VERSION,
        "is_continuous_int_deprecated": spec.continuous > 0 and not spec.branches,
        "continuous_act_size_vector": spec.continuous,
        "discrete_act_size_vector": spec.branches,
        "act_size_vector_deprecated": spec.action_size,
        "memory_size_vector": actor.recurrent_core.size,
    }
    return {key: torch.tensor([value], dtype=torch.float32) for key, value in values.items()}


def _make_adam_state(parameter_count: int, settings: BehaviorSettings) -> dict[str, Any]:
    """Return the state dict of a `torch.optim.Adam` that has taken no step."""
    group = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    group |= {"lr": settings.hyperparameters.learning_rate, "params": list(range(parameter_count))}
    return {"state": {}, "param_groups": [group]}
