"""A Gymnasium `VectorEnv` over the agents of one Unity behavior."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from unity_ppo.adapters.player_pool import PlayerPool
from unity_ppo.adapters.scene_probe import SceneProbe
from unity_ppo.adapters.settings import MAX_AGENTS_PER_PLAYER, check_count, check_seed
from unity_ppo.adapters.slot_table import SlotTable
from unity_ppo.adapters.spaces import select_observation
from unity_ppo.adapters.stepper import Stepper
from unity_ppo.errors import InputError

_AUTORESET_MODES = {
    key: mode
    for mode in (AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP)
    for key in (mode, mode.value)
}


class UnityVectorEnv(VectorEnv):
    """Has `agents_per_player` sub-environments for each player, each for one agent at a time.

    Without `env_path`, it waits for Play in the editor. By default, `behavior` and
    `agents_per_player` are read from the scene's first decisions. `settings` are
    `environment_parameters`, `side_channels`, `log_directory`, and the keys of `env_settings` and
    `engine_settings`, such as `seed` and `no_graphics`.
    """

    def __init__(
        self,
        env_path: str | Path | None = None,
        behavior: str | None = None,
        *,
        num_players: int = 1,
        agents_per_player: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        **settings: Any,
    ) -> None:
        if (mode := _AUTORESET_MODES.get(autoreset_mode)) is None:
            raise InputError(
                f"`autoreset_mode` must be SameStep or NextStep, but is {autoreset_mode!r:.60}. "
                "Unity resets each agent itself."
            )
        if agents_per_player is not None:
            check_count("agents_per_player", agents_per_player, MAX_AGENTS_PER_PLAYER)
        self._pool = PlayerPool(env_path, num_players, **settings)
        try:
            self._table = table = self._make_table(behavior, agents_per_player)
        except BaseException:
            self._pool.close()
            raise
        self.behavior, self.agents_per_player = table.behavior, table.slots_per_player
        self.metadata = {"autoreset_mode": mode, "render_modes": []}
        self.num_envs = table.size
        self.single_observation_space = table.converter.observation_space
        self.single_action_space = table.converter.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._stepper = Stepper(self._pool, {(table.behavior, None): table})
        self._is_same_step = mode is AutoresetMode.SAME_STEP
        self._autoreset_slots = np.zeros(0, int)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Restart all episodes. A `seed` relaunches the players, and player i uses `seed` + i."""
        if options and "reset_mask" in options:
            raise InputError("The option `reset_mask` is unsupported: Unity resets whole scenes.")
        super().reset(seed=(seed := check_seed(seed)))
        self._stepper.reset_episodes(seed, options)
        self._autoreset_slots = np.zeros(0, int)
        table = self._table
        return table.converter.format_observations(table.observations), self._make_infos()

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Send `actions`, and run each player to its next decision for `behavior`."""
        self._stepper.check_ready()
        table, autoreset_slots = self._table, self._autoreset_slots
        parsed_actions = table.converter.parse_actions(actions, self.num_envs)
        if len(autoreset_slots):
            # NextStep ignores these actions. The episodes begin at their second decisions.
            parsed_actions.continuous[autoreset_slots] = 0
            parsed_actions.discrete[autoreset_slots] = 0
            table.needs_action[autoreset_slots] = False
        table.set_actions(parsed_actions)
        self._stepper.send_actions()
        table.is_continuing[autoreset_slots] = False
        self._stepper.wait_for_decisions()

        arrays, infos = table.observations, self._make_infos()
        ended_slots = (table.terminated | table.truncated).nonzero()[0]
        if len(ended_slots) and self._is_same_step:
            self._add_final_infos(infos, ended_slots)
        elif len(ended_slots):
            arrays = [array.copy() for array in arrays]
            for array, final_array in zip(arrays, table.final_observations, strict=True):
                array[ended_slots] = final_array[ended_slots]
            infos["needs_action"][ended_slots] = False
        if not self._is_same_step:
            self._autoreset_slots = ended_slots
        observations = table.converter.format_observations(arrays)
        rewards = table.reward + table.group_reward
        return observations, rewards, table.terminated, table.truncated, infos

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Set environment parameters. The players receive them with the next step or reset."""
        self._pool.set_parameters(parameters)

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def _make_table(self, behavior: str | None, slot_count: int | None) -> SlotTable:
        pool, probe = self._pool, SceneProbe([behavior] if behavior else [])
        pool.wait_for_players(probe)
        if not behavior:
            behavior, *other_behaviors = sorted(probe.behavior_sizes)
            if other_behaviors:
                names = ", ".join([behavior, *other_behaviors])
                raise InputError(f"The scene has the behaviors {names}. Pass one as `behavior`.")
        sizes = pool.player_count, slot_count or probe.behavior_sizes[behavior]
        spec, dtypes = pool.specs[behavior], probe.dtypes[behavior]
        return SlotTable(behavior, spec, dtypes, *sizes, "agents_per_player")

    def _make_infos(self) -> dict[str, Any]:
        table = self._table
        infos = {
            "needs_action": table.needs_action.copy(),
            "team": table.teams.copy(),
            "group": table.groups.copy(),
            "group_reward": table.group_reward,
        }
        if table.spec.branches:
            infos["action_mask"] = table.action_mask.copy()
        presence_masks = np.ones((len(infos), self.num_envs), bool)
        return infos | {f"_{key}": mask for key, mask in zip(infos, presence_masks, strict=True)}

    def _add_final_infos(self, infos: dict[str, Any], slots: np.ndarray) -> None:
        table = self._table
        arrays = [array[slots] for array in table.final_observations]
        observations = table.converter.format_observations(arrays)
        infos["final_obs"] = np.full(self.num_envs, None, object)
        for index, slot in enumerate(slots.tolist()):
            infos["final_obs"][slot] = select_observation(observations, index)
        has_ended = table.terminated | table.truncated
        infos |= {"_final_obs": has_ended, "final_info": {}, "_final_info": has_ended.copy()}
