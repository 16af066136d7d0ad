"""Builds checkpoints and runs in the formats of both trainers, without a player or mlagents."""

import json

import torch
import yaml
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from unity_ppo import atomic
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.checkpoints.mlagents_export import make_mlagents_checkpoint
from unity_ppo.training.messages import TrainerState

SPEC = BehaviorSpec((ObservationSpec((3,)),), 2, (3,))


def make_checkpoint(network, settings, step=0, progress=None, source=None):
    """Return a checkpoint of the `ActorCritic` `network`, as behavior B."""
    weights = {to_stored_key(network, key): value for key, value in network.state_dict().items()}
    return Checkpoint(
        behavior="B",
        run_id="ppo",
        step=step,
        seed=0,
        time=0,
        source=source or {},
        spec=network.actor.spec,
        network_settings=settings.network_settings,
        trainer_type=settings.trainer_type,
        shared_critic=settings.hyperparameters.shared_critic,
        weights=weights,
        optimizers={},
        snapshots=[],
        progress=progress or TrainerState(),
    )


def write_unity_ppo_run(run, settings, step, progress=None, source=None):
    """Write the configuration and the latest checkpoint of behavior B, and return the latter."""
    behavior = settings.get_behavior_settings("B")
    checkpoint = make_checkpoint(ActorCritic(SPEC, behavior), behavior, step, progress, source)
    for path in (run.get_latest_checkpoint_path("B"), run.get_checkpoint_path("B", "last")):
        atomic.write_bytes(path, checkpoint.serialize())
    run.write_configuration(settings.to_yaml().encode())
    return checkpoint


def write_mlagents_run(run, data, settings, elo_by_step, lesson_by_step):
    """Write what mlagents-learn leaves for behavior B and the parameter `level`.

    There is a checkpoint and a summary at each step of `elo_by_step`. `data` is the YAML content.
    """
    directory = run.get_behavior_directory("B")
    directory.mkdir(parents=True, exist_ok=True)
    event_writer = EventsWriter(str(directory / "events"))
    for step, elo in elo_by_step.items():
        checkpoint = make_checkpoint(ActorCritic(SPEC, settings), settings, step)
        for path in (run.get_checkpoint_path("B", step), run.get_latest_checkpoint_path("B")):
            torch.save(make_mlagents_checkpoint(checkpoint, settings), path)
        for path in (run.resolve_checkpoint("B", str(step))[1], run.get_model_path("B")):
            path.write_text(f"the model at step {step}")
        scalars = {"Self-play/ELO": elo, "Environment/Lesson Number/level": lesson_by_step[step]}
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        event_writer.write_event(Event(wall_time=step, step=step, summary={"value": values}))
    event_writer.close()
    entries = [{"steps": step, "reward": None} for step in elo_by_step]
    status = {
        # The final rating differs from that of the last summary.
        "B": {"checkpoints": entries, "final_checkpoint": entries[-1], "elo": elo + 0.25},
        "level": {"lesson_num": lesson_by_step[step]},
        "metadata": {"mlagents_version": "1.1.0"},
    }
    if "best_checkpoint" in run.read_status().get("B", {}):
        status["B"]["best_checkpoint"] = entries[0]
    atomic.write_bytes(run.status_path, json.dumps(status).encode())
    run.config_path.write_text(yaml.safe_dump(data | {"checkpoint_settings": {"resume": True}}))
