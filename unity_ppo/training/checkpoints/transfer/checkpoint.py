"""Adapts an initial checkpoint to the current sensors, actions and layer widths."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from unity_ppo.algorithms.optimizers import StateDict
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.transfer import TransferSettings
from unity_ppo.errors import InputError
from unity_ppo.training.checkpoints.format import Checkpoint, LoadedCheckpoint, is_from_mlagents
from unity_ppo.training.checkpoints.transfer.index_map import TransferError
from unity_ppo.training.checkpoints.transfer.mlagents_source import (
    convert_mlagents_checkpoint,
    infer_architecture,
)
from unity_ppo.training.checkpoints.transfer.networks import NetworkConverter
from unity_ppo.training.checkpoints.transfer.report import TransferReport
from unity_ppo.training.checkpoints.transfer.spec_map import SpecMap, match_specs

logger = logging.getLogger(__name__)

# The keys of `Checkpoint.get_actor_signature` whose values can increase.
_WIDTH_KEYS = ("hidden_units", "hidden_layers", "memory_size")


@torch.no_grad()
def transfer_checkpoint(
    file: LoadedCheckpoint,
    target: Checkpoint,
    modules: nn.ModuleDict,
    settings: BehaviorSettings,
    optimizer_prefixes: Mapping[str, str],
) -> LoadedCheckpoint:
    """Return `file` with the shapes of `target`, the state of the newly initialised `modules`.

    If the actor is unchanged, this returns `file` itself. Otherwise it logs the changes, and the
    result omits each network that cannot be converted. `optimizer_prefixes` completes the keys of
    each optimiser to those of the weights. Raises InputError if the actor cannot be converted.
    """
    report, is_foreign = TransferReport(), is_from_mlagents(file.data)
    try:
        source = infer_architecture(file, target, settings) if is_foreign else file.checkpoint
        specs = match_specs(
            source.spec, target.spec, settings.transfer or TransferSettings(), report
        )
        if not _report_width_changes(source, target, report) and specs.is_identity:
            return file
        _check_fixed_settings(source, target)
        if is_foreign:
            source, specs = convert_mlagents_checkpoint(file, source, specs, settings)
        weights = _convert_weights(source, target, modules, specs, report)
    except TransferError as error:
        raise InputError(f"{file.path} is incompatible with this run: {error}") from None
    logger.info("The scene or the network changed since %s:\n%s", file.path, report)
    warnings = list(file.warnings)
    if report.deviations:
        warnings.append(f"The saved policy is approximated: {'; '.join(report.deviations)}.")
    result = replace(
        source,
        spec=target.spec,
        network_settings=target.network_settings,
        weights=weights,
        optimizers=_select_optimizer_state(source, weights, optimizer_prefixes),
        snapshots=[],
    )
    return LoadedCheckpoint(file.path, result.to_dict(), warnings)


def _report_width_changes(source: Checkpoint, target: Checkpoint, report: TransferReport) -> bool:
    """Add the changed widths to `report`, and return whether there are any."""
    saved_values, values = source.get_actor_signature(), target.get_actor_signature()
    keys = [key for key in _WIDTH_KEYS if saved_values[key] != values[key]]
    for key in keys:
        if key != "hidden_units":
            report.add_row("widened", key, f"{saved_values[key]} -> {values[key]}")
    return bool(keys)


def _check_fixed_settings(source: Checkpoint, target: Checkpoint) -> None:
    """Raise TransferError for each setting that changed in a way that alters the outputs."""
    # A setting matters only if both specs have the kind of sensor or action that it applies to.
    differences = []
    for spec in (source.spec, target.spec):
        saved_values, values = (
            replace(checkpoint, spec=spec).get_actor_signature() for checkpoint in (source, target)
        )
        differences.append({key for key in values if saved_values[key] != values[key]})
    keys = set.intersection(*differences)
    widths = zip(saved_values["hidden_layers"], values["hidden_layers"], strict=False)
    if all(saved_width <= width for saved_width, width in widths):
        keys -= {"hidden_units", "hidden_layers"}
    if 0 < saved_values["memory_size"] < values["memory_size"]:
        keys.remove("memory_size")
    if lines := [
        f"{key}: saved with {saved_values[key]}; now {values[key]}" for key in sorted(keys)
    ]:
        rule = "of the network settings, only the widths can change, and only upwards."
        raise TransferError("\n  ".join([rule, *lines]))


def _iter_networks(modules: nn.ModuleDict) -> Iterator[tuple[str, nn.Module]]:
    """Yield each network and then each value head, by the prefix of its stored keys."""
    yield from ((name, network) for name, network in modules.items() if name != "heads")
    if "heads" in modules:
        yield from ((f"heads.{name}", head) for name, head in modules["heads"].named_children())


def _convert_weights(
    source: Checkpoint,
    target: Checkpoint,
    modules: nn.ModuleDict,
    specs: SpecMap,
    report: TransferReport,
) -> StateDict:
    converter, weights = NetworkConverter(source.weights, modules, specs), StateDict()
    kept_names, unknown_keys = [], []
    for name, network in _iter_networks(modules):
        is_actor = name == "actor"
        try:
            # Only the actor's deviations change the policy.
            converted = converter.convert_network(network, report if is_actor else TransferReport())
        except TransferError as error:
            if is_actor:
                raise
            logger.debug("Cannot transfer %s: %s", name, error)
            report.add_row("reinitialised", "network", name)
            continue
        initial = {
            key: value for key, value in target.weights.items() if key.startswith(f"{name}.")
        }
        weights |= initial | converted
        unknown_keys += [key for key in initial if key not in converted]
        kept_names.append(name)
    report.add_row("kept", "networks", ", ".join(kept_names))
    if unknown_keys:
        report.add_row("reinitialised", "tensors", ", ".join(unknown_keys))
    return weights


def _select_optimizer_state(
    source: Checkpoint, weights: StateDict, prefixes: Mapping[str, str]
) -> dict[str, dict[str, StateDict]]:
    """Return the optimiser state of the tensors that are equal in `source` and `weights`.

    The others restart. A tensor has one step count, so its bias correction could not apply to new
    elements alone, and their first steps would be several times the learning rate.
    """
    keys = weights.keys() & source.weights.keys()
    equal_keys = {key for key in keys if source.weights[key].equal(weights[key].cpu())}
    return {
        name: {
            state_name: {
                key: value
                for key, value in tensors.items()
                if prefixes.get(name, "") + key in equal_keys
            }
            for state_name, tensors in state.items()
        }
        for name, state in source.optimizers.items()
    }
