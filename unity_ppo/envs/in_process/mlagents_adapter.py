"""Adapts the `BaseEnv`, specs and steps of mlagents-envs to this package's types."""

from collections import defaultdict
from typing import Any

import numpy as np
from mlagents_envs import base_env
from mlagents_envs.base_env import ActionTuple

from unity_ppo.envs.base import Actions, BehaviorSpec, StepBatch, concatenate_batches
from unity_ppo.envs.unity import codec


class VersionedBehaviorSpec(base_env.BehaviorSpec):
    """A spec that preserves the player's package version across wrappers and processes."""

    package_version: str | None = None


class StepConverter:
    """Converts one behavior's steps. Image layout follows the axis properties of each sensor."""

    def __init__(self, name: str, source_spec: Any) -> None:
        self.package_version: str | None = getattr(source_spec, "package_version", None)
        sensors, self.is_channels_last = [], []
        for index, spec in enumerate(source_spec.observation_specs):
            properties = list(map(int, spec.dimension_property))
            # The layout varies by release. Without properties, channels are the smaller outer axis.
            is_chw = codec.has_channels_first(properties, spec.shape[0] <= spec.shape[-1])
            self.is_channels_last.append(len(spec.shape) == 3 and not is_chw)
            label, type_id = spec.name or f"obs_{index}", spec.observation_type.value
            sensors.append(codec.read_sensor(name, label, spec.shape, properties, type_id, is_chw))
        continuous_size, branches = source_spec.action_spec
        self.spec = codec.make_behavior_spec(name, sensors, continuous_size, branches)

    def convert_observations(self, observations: list[np.ndarray]) -> list[np.ndarray]:
        """Return `observations` as float32 copies with channels first."""
        return [
            np.array(np.moveaxis(values, -1, 1) if is_hwc else values, np.float32, order="C")
            for values, is_hwc in zip(observations, self.is_channels_last, strict=True)
        ]

    def convert_steps(self, steps: Any, team: int) -> StepBatch:
        """Convert `DecisionSteps` or `TerminalSteps` to a batch of agents in `team`."""
        row_count, is_terminal = len(steps), hasattr(steps, "interrupted")
        truncated = np.array(steps.interrupted if is_terminal else np.zeros(row_count), bool)
        masks = getattr(steps, "action_mask", None)
        is_enabled = ~np.hstack(masks) if masks else np.ones((row_count, sum(self.spec.branches)))
        return StepBatch(
            agents=np.array(steps.agent_id, np.int64) & 0xFFFFFFFF,
            observations=self.convert_observations(steps.obs),
            reward=np.array(steps.reward, np.float32),
            group_reward=np.array(steps.group_reward, np.float32),
            terminated=~truncated & is_terminal,
            truncated=truncated,
            action_mask=is_enabled.astype(np.float32),
            team=np.full(row_count, team),
            group=np.array(steps.group_id, np.int64),
        )


class MlAgentsAdapter:
    """The `EnvAdapter` for an mlagents-envs `BaseEnv`."""

    def __init__(self, env: Any) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.package_version: str | None = None
        self._env = env
        self._converters: dict[str, StepConverter] = {}
        self._decision_rows: dict[str, slice] = {}
        # Agent ids are unique only per wire name, but keys must be unique per behavior.
        self._keys: dict[tuple[str, int], int] = {}
        self._key_count = 0

    def reset(self, seed: int) -> dict[str, StepBatch]:
        self._keys.clear()
        self._env.reset()
        return self._collect_batches()

    def step(self, actions: dict[str, Actions]) -> dict[str, StepBatch]:
        for wire_name, rows in self._decision_rows.items():
            continuous, discrete = actions[codec.parse_behavior_name(wire_name)]
            self._env.set_actions(wire_name, ActionTuple(continuous[rows], discrete[rows]))
        self._env.step()
        return self._collect_batches()

    def _collect_batches(self) -> dict[str, StepBatch]:
        batches_by_name: dict[str, list[StepBatch]] = defaultdict(list)
        self._decision_rows = {}
        for wire_name, source_spec in sorted(self._env.behavior_specs.items()):
            name = codec.parse_behavior_name(wire_name)
            if wire_name not in self._converters:
                self._converters[wire_name] = StepConverter(name, source_spec)
                codec.register_spec(self.specs, wire_name, self._converters[wire_name].spec)
                self.package_version = self._converters[wire_name].package_version
            converter, team = self._converters[wire_name], codec.parse_team_id(wire_name)
            decision_steps, terminal_steps = self._env.get_steps(wire_name)
            for steps in (terminal_steps, decision_steps):
                if len(steps):
                    batch = converter.convert_steps(steps, team)
                    ids, has_ended = batch.agents.tolist(), steps is terminal_steps
                    agents = [self._assign_key(wire_name, agent_id, has_ended) for agent_id in ids]
                    batches_by_name[name].append(batch._replace(agents=np.array(agents)))
            if len(decision_steps):
                end = sum(len(batch.agents) for batch in batches_by_name[name])
                self._decision_rows[wire_name] = slice(end - len(decision_steps), end)
        return {name: concatenate_batches(batches) for name, batches in batches_by_name.items()}

    def _assign_key(self, wire_name: str, agent_id: int, is_done: bool) -> int:
        if (wire_name, agent_id) not in self._keys:
            self._key_count += 1
            self._keys[wire_name, agent_id] = self._key_count % 2**32
        return self._keys.pop((wire_name, agent_id)) if is_done else self._keys[wire_name, agent_id]
