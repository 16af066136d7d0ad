"""Restores, saves and prunes one behavior's checkpoints, including the best one."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from unity_ppo import atomic
from unity_ppo.algorithms.optimizers import Optimizer, StateDict
from unity_ppo.config.behavior import RewardSignals
from unity_ppo.errors import InputError, WriteError
from unity_ppo.networks.actor import Actor
from unity_ppo.runs.directory import BACKUP_LABEL, RunDirectory
from unity_ppo.runs.forks import find_fork_checkpoints
from unity_ppo.training.checkpoints.compatibility import (
    check_compatibility,
    find_unknown_weights,
    get_module_name,
    get_shapes,
    list_module_names,
)
from unity_ppo.training.checkpoints.format import (
    Checkpoint,
    copy_tensors,
    is_from_mlagents,
    load_latest_valid_checkpoint,
    map_tensors,
    reject_unknown_keys,
)
from unity_ppo.training.checkpoints.keys import OPTIMIZER_STATE_NAMES, to_stored_key
from unity_ppo.training.checkpoints.mlagents_import import load_mlagents_weights
from unity_ppo.training.checkpoints.progress import read_progress
from unity_ppo.training.checkpoints.status import update_status_and_prune
from unity_ppo.training.checkpoints.transfer.checkpoint import transfer_checkpoint
from unity_ppo.training.messages import RestoreResult, RunConfig, TrainerState
from unity_ppo.training.startup import find_initial_checkpoint, require_same_source

_Optimizers = Mapping[str, Optimizer]


class CheckpointManager:
    """Moves state between one behavior's algorithm and its files in the run directory.

    `modules` and `optimizers` use attribute names, and every `Checkpoint` uses stored keys. An
    optimiser's parameter names are relative to the module of the same name, to the actor for
    `cloning`, and otherwise to `modules`.
    """

    def __init__(
        self, config: RunConfig, behavior: str, modules: nn.ModuleDict, optimizers: _Optimizers
    ) -> None:
        self._config, self._behavior = config, behavior
        self._settings = settings = config.settings.get_behavior_settings(behavior)
        self._modules, self._optimizers = modules, optimizers
        self._actor: Actor = modules["actor"]  # type: ignore[assignment]
        self._prefixes = {name: f"{name}." for name in modules} | {"cloning": "actor."}
        self._to_stored_key = cache(self._compute_stored_key)
        self.seed = config.settings.env_settings.seed
        """The run's seed. Resuming replaces it with the stored one."""
        window = settings.self_play.window if settings.self_play else None
        self._snapshots: deque[StateDict] = deque(maxlen=window)
        self._unwritten_best: Checkpoint | None = None
        self._has_best = False

    def restore_initial_state(self) -> RestoreResult:
        """Load the checkpoint that `find_initial_checkpoint` selects, if any."""
        if not (path := find_initial_checkpoint(self._config.settings, self._behavior)):
            return RestoreResult()
        is_forking = self._behavior in find_fork_checkpoints(
            self._config.settings.checkpoint_settings
        )
        resume_path = self._config.run.get_latest_checkpoint_path(self._behavior)
        is_resuming = is_forking or path == resume_path
        file, target = load_latest_valid_checkpoint(path), self.make_checkpoint()
        if not is_resuming:
            file = transfer_checkpoint(file, target, self._modules, self._settings, self._prefixes)
        if is_from_mlagents(file.data):
            if (activation := target.network_settings.activation) != "swish":
                reason = f"its `activation` is swish, not {activation}."
                raise InputError(f"{file.path} is incompatible with this run: {reason}")
            loaded_names = load_mlagents_weights(file.path, file.data, dict(self._modules.items()))
        else:
            checkpoint = file.checkpoint
            if is_resuming:
                require_same_source(file.path, checkpoint.source, target.source)
            check_compatibility(file.path, checkpoint, target, is_resuming)
            reject_unknown_keys(file.path, find_unknown_weights(checkpoint, target))
            reject_unknown_keys(file.path, self._find_unknown_optimizer_keys(checkpoint, target))
            loaded_names = self.restore(checkpoint)
        if not target.network_settings.learn_deviation:
            self._actor.reset_log_std(target.network_settings)
        warnings = list(file.warnings)
        if names := ", ".join(key for key in list_module_names(target) if key not in loaded_names):
            warnings.append(f"No compatible weights for {names}, so these are reinitialised.")
        if not is_resuming:
            return RestoreResult(file.path, warnings)
        step, _, progress = read_progress(file)
        best_state = None
        if not is_from_mlagents(file.data):
            self._snapshots.extend(checkpoint.snapshots)
            # A fork has its own seed and selects its own best model.
            if not is_forking:
                self.seed, best_state = checkpoint.seed, self._restore_best(progress, warnings)
        self._has_best = best_state is not None
        return RestoreResult(file.path, warnings, step, progress, best_state)

    def restore(self, source: Checkpoint) -> list[str]:
        """Load each module whose shapes match in `source`, with its optimiser state.

        Returns the names of those modules. The value heads are restored only with their critic.
        """
        target = self.make_checkpoint()
        shapes = {name: get_shapes(target, name) for name in list_module_names(target)}
        loaded_names = [name for name in shapes if get_shapes(source, name) == shapes[name]]
        if get_shapes(source, "critic") != get_shapes(target, "critic"):
            loaded_names = [name for name in loaded_names if not name.startswith("heads.")]
        skipped_names = shapes.keys() - loaded_names

        def select_tensors(paths: Iterable[str], tensors: StateDict, prefix: str = "") -> StateDict:
            stored_keys = {path: self._to_stored_key(prefix, path) for path in paths}
            keys = {key for key in tensors if get_module_name(prefix + key) not in skipped_names}
            return {path: tensors[key] for path, key in stored_keys.items() if key in keys}

        weights = select_tensors(self._modules.state_dict(), source.weights)
        self._modules.load_state_dict(weights, strict=False)
        for name, optimizer in self._optimizers.items():
            prefix = self._prefixes.get(name, "")
            state = {
                state_name: select_tensors(optimizer.state.get(state_name, ()), tensors, prefix)
                for state_name, tensors in source.optimizers.get(name, {}).items()
            }
            if state:
                optimizer.load_state(state)
        return loaded_names

    def make_checkpoint(self, step: int = 0, progress: TrainerState | None = None) -> Checkpoint:
        """Return the current state. Its tensors share memory with the algorithm's."""
        return Checkpoint(
            behavior=self._behavior,
            run_id=self._config.settings.checkpoint_settings.run_id,
            step=step,
            seed=self.seed,
            time=time.time(),
            source=self._config.source,
            spec=self._actor.spec,
            network_settings=self._settings.network_settings,
            trainer_type=self._settings.trainer_type,
            shared_critic=self._settings.hyperparameters.shared_critic,
            weights=self._translate_keys(self._modules.state_dict()),
            optimizers={
                name: {
                    state_name: self._translate_keys(tensors, self._prefixes.get(name, ""))
                    for state_name, tensors in optimizer.state.items()
                }
                for name, optimizer in self._optimizers.items()
            },
            snapshots=list(self._snapshots),
            progress=progress or TrainerState(),
        )

    def clone_state(self, unused_states: Iterable[Checkpoint] = ()) -> Checkpoint:
        """Return a copy of the weights and optimiser state that later updates leave unchanged.

        The copy can overwrite one of `unused_states`, which are earlier results of this method.
        New memory would take several times longer, because of its page faults.
        """
        state, best_state = self.make_checkpoint(), self._unwritten_best
        tensors = [state.weights, state.optimizers]
        for unused_state in unused_states:
            if not (best_state and best_state.weights is unused_state.weights):
                weights, optimizers = unused_state.weights, unused_state.optimizers
                copy_tensors(tensors, [weights, optimizers])
                break
        else:
            # `deepcopy` is as slow as a small update.
            weights, optimizers = map_tensors(torch.clone, tensors)
        return replace(state, weights=weights, optimizers=optimizers, snapshots=[])

    def mark_best(self, state: Checkpoint, step: int, progress: TrainerState) -> None:
        """Queue `state` as the best checkpoint. The next `save` writes it."""
        snapshots = list(self._snapshots)
        self._unwritten_best = replace(state, step=step, progress=progress, snapshots=snapshots)

    def add_snapshot(self, state: Checkpoint) -> None:
        """Keep the actor of `state` as a self-play opponent, up to `self_play.window` of them."""
        keys = (key for key in state.weights if key.startswith("actor."))
        self._snapshots.append({key: state.weights[key].cpu().clone() for key in keys})

    def iter_snapshot_actors(self) -> Iterator[Actor]:
        """Yield an actor for each snapshot, oldest first."""
        state = self.make_checkpoint()
        return (replace(state, weights=weights).create_actor() for weights in self._snapshots)

    def save(self, step: int, progress: TrainerState, timed: bool = False) -> None:
        """Write the current state and any queued best checkpoint, then prune old checkpoints.

        `timed` marks a save that elapsed time triggered. Until the first `mark_best`, the latest
        checkpoint is also written as the best one.
        """
        run, best_state = self._config.run, self._unwritten_best
        state, has_best = self.make_checkpoint(step, progress), bool(best_state or self._has_best)
        try:
            write_files(run, state, also_as_best=not has_best)
            if best_state:
                best_path, model_path = run.resolve_checkpoint(best_state.behavior, "best")
                _write_copies(best_state, [best_path], [model_path])
            best_state = best_state if has_best else state
            with run.lock_status():
                update_status_and_prune(run, state, best_state, self._settings, timed)
        except OSError as error:
            message = f"{self._behavior}: cannot save in {run.path}: {error.strerror}."
            raise WriteError(f"{message} The existing checkpoints are intact.") from None
        self._has_best, self._unwritten_best = has_best, None

    def _compute_stored_key(self, prefix: str, path: str) -> str:
        return to_stored_key(self._modules, prefix + path).removeprefix(prefix)

    def _translate_keys(self, tensors: StateDict, prefix: str = "") -> StateDict:
        return {self._to_stored_key(prefix, path): tensor for path, tensor in tensors.items()}

    def _find_unknown_optimizer_keys(self, source: Checkpoint, target: Checkpoint) -> Iterator[str]:
        """Yield state names that no optimiser has, and parameter keys that name no weight."""
        has_same_critic = source.get_critic_signature() == target.get_critic_signature()
        for name, state in source.optimizers.items():
            if name not in target.optimizers:
                if has_same_critic and name not in ("cloning", *RewardSignals.model_fields):
                    yield f"optimizers.{name}"
                continue
            prefix, target_state = self._prefixes.get(name, ""), target.optimizers[name]
            target_keys = {key for tensors in target_state.values() for key in tensors}
            for state_name, tensors in state.items():
                if state_name not in OPTIMIZER_STATE_NAMES and state_name not in target_state:
                    yield f"optimizers.{name}.{state_name}"
                for key in tensors:
                    if key not in target_keys and prefix + key not in source.weights:
                        yield f"optimizers.{name}.{state_name}.{key}"

    def _restore_best(self, progress: TrainerState, warnings: list[str]) -> TrainerState | None:
        """Return the progress of the best checkpoint on disk, or `progress` if it is corrupt."""
        try:
            state = Checkpoint.read(self._config.run.get_checkpoint_path(self._behavior, "best"))
        except InputError as error:
            if not progress.best_model_state.get("best"):
                return None
            warnings.append(f"{error} The best model is kept until a policy scores higher.")
            return progress
        if not state.progress.best_model_state.get("best"):
            return None
        # The process may have been killed between writing the .pt and the .onnx, so rewrite both.
        self._unwritten_best = replace(state, network_settings=self._settings.network_settings)
        return state.progress


def write_files(run: RunDirectory, checkpoint: Checkpoint, also_as_best: bool = False) -> Path:
    """Write `checkpoint` and its ONNX model to `run`, and return the numbered file's path."""
    behavior = checkpoint.behavior
    numbered_path = run.get_checkpoint_path(behavior, checkpoint.step)
    paths = numbered_path, run.get_checkpoint_path(behavior, BACKUP_LABEL)
    # The weights are written first, so that a failed export cannot lose them.
    weight_paths = [*paths, run.get_latest_checkpoint_path(behavior)]
    model_paths = [*(path.with_suffix(".onnx") for path in paths), run.get_model_path(behavior)]
    if also_as_best:
        weight_paths.append(run.get_checkpoint_path(behavior, "best"))
        model_paths.append(run.get_best_model_path(behavior))
    is_new = not numbered_path.exists()
    try:
        _write_copies(checkpoint, weight_paths, model_paths)
    except OSError:
        # An unlisted checkpoint would never be pruned, and the disk may already be full.
        for path in (weight_paths[0], model_paths[0]) if is_new else ():
            path.unlink(missing_ok=True)
        raise
    return numbered_path


def _write_copies(state: Checkpoint, weight_paths: list[Path], model_paths: list[Path]) -> None:
    for paths, serialize in ((weight_paths, state.serialize), (model_paths, state.export_onnx)):
        content = serialize()
        for path in paths:
            atomic.write_bytes(path, content)
