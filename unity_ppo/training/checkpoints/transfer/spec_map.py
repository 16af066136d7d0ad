"""The correspondence between a checkpoint's sensors and actions and the current ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from unity_ppo.config.transfer import IndexMapping, TransferSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.training.checkpoints.transfer.index_map import (
    NEW_INDEX,
    IndexMap,
    TransferError,
    concatenate_maps,
    join_blocks,
)
from unity_ppo.training.checkpoints.transfer.report import TransferReport
from unity_ppo.training.checkpoints.transfer.sensors import SensorMatch, match_sensors


@dataclass(frozen=True)
class SpecMap:
    """Maps the inputs and outputs of the `target` spec to those of the saved `source` spec."""

    source: BehaviorSpec
    target: BehaviorSpec
    sensors: list[SensorMatch]
    continuous: IndexMap
    choices: IndexMap
    """The map of all branches' concatenated choices."""

    @property
    def actions(self) -> IndexMap:
        """The map of the continuous actions followed by the one-hot discrete actions."""
        return concatenate_maps(self.continuous, self.choices)

    @property
    def vectors(self) -> IndexMap:
        """The map of the concatenated vector observations."""
        indices = find_sensor_indices(self.target, "is_vector")
        source_indices = find_sensor_indices(self.source, "is_vector")
        source_sizes = {index: self.source.sensors[index].size for index in source_indices}
        return join_blocks((self.sensors[index] for index in indices), source_sizes)

    @property
    def has_same_sensors(self) -> bool:
        return self.source.sensors == self.target.sensors and all(
            match.source_index == index and match.features.is_identity
            for index, match in enumerate(self.sensors)
        )

    @property
    def is_identity(self) -> bool:
        return self.source == self.target and self.has_same_sensors and self.actions.is_identity


def find_sensor_indices(spec: BehaviorSpec, flag: str) -> list[int]:
    """Return the indices of the sensors of `spec` whose attribute `flag` is true."""
    return [index for index, sensor in enumerate(spec.sensors) if getattr(sensor, flag)]


def match_specs(
    source: BehaviorSpec, target: BehaviorSpec, settings: TransferSettings, report: TransferReport
) -> SpecMap:
    """Return the map from `target` to `source`. Raises TransferError if it is ambiguous."""
    sensors = match_sensors(source.sensors, target.sensors, settings.sensors, report)
    sizes = source.continuous, target.continuous
    continuous = _map_actions(settings.continuous_actions, sizes, "continuous_actions")
    report.add_index_map("continuous actions", "indices", continuous)
    for index, source_index in enumerate(continuous.source_indices):
        if source_index != NEW_INDEX:
            saved_bounds = source.bounds[source_index] if source.bounds else (-1, 1)
            if saved_bounds != (bounds := target.bounds[index] if target.bounds else (-1, 1)):
                change = f"the bounds of action {index} changed from {saved_bounds} to {bounds}"
                report.add_deviation(change)
    sizes = len(source.branches), len(target.branches)
    branches = _map_actions(settings.branches, sizes, "branches")
    blocks = _map_choices(source, target, branches, settings.choices, report)
    choices = join_blocks(blocks, dict(enumerate(source.branches)))
    for source_index in branches.dropped_indices:
        report.add_row("dropped", f"branch saved as {source_index}")
    spec_map = SpecMap(source, target, sensors, continuous, choices)
    if source.action_size and not spec_map.actions.is_kept.any():
        raise TransferError(f"no action is kept. It was saved with {source}; now {target}.")
    return spec_map


def _map_actions(settings: IndexMapping, sizes: tuple[int, int], key: str) -> IndexMap:
    try:
        return IndexMap.from_settings(settings, *sizes, f"transfer.{key}")
    except TransferError as error:
        raise TransferError(f"{key}: {error}") from None


def _map_choices(
    source: BehaviorSpec,
    target: BehaviorSpec,
    branches: IndexMap,
    settings: Mapping[int, IndexMapping],
    report: TransferReport,
) -> Iterable[tuple[int, IndexMap]]:
    """Yield each current branch's saved index and the map of its choices."""
    if (last_index := max(settings, default=-1)) >= len(branches):
        problem = f"names branch {last_index}, but the branch count is {len(branches)}"
        raise TransferError(f"`transfer.choices` {problem}.")
    for index, source_index in enumerate(branches.source_indices.tolist()):
        is_new = source_index == NEW_INDEX
        sizes = 0 if is_new else source.branches[source_index], target.branches[index]
        choices = _map_actions(settings.get(index, IndexMapping()), sizes, f"choices.{index}")
        origin = "" if is_new or source_index == index else f" (saved as {source_index})"
        report.add_index_map(f"branch {index}{origin}", "choices", choices)
        yield source_index, choices
