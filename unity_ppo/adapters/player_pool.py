"""Steps Unity players synchronously: each runs until a handler requires its agents' actions."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, cast

from unity_ppo.adapters.settings import make_run_settings, parse_samplers
from unity_ppo.adapters.spaces import make_zero_actions, replace_masked_actions
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.envs.base import Actions, StepBatch
from unity_ppo.envs.factory import select_env
from unity_ppo.envs.unity.env import UnityEnv
from unity_ppo.errors import UnityPpoError

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_HINT_DELAY_SECONDS = 10


class StepHandler(Protocol):
    """Receives the steps of all players, and decides at which step each player waits."""

    def add_batches(self, player_index: int, batches: dict[str, StepBatch]) -> bool:
        """Return True to make the player wait, or False to send it the default actions."""

    def abandon_agents(self, agents: list[tuple[str, int]]) -> None:
        """Remove the (behavior, key) pairs in `agents`, whose episodes will not continue."""

    def describe_missing_decision(self) -> str:
        """Return the message for a player whose steps `add_batches` keeps skipping."""


class PlayerPool:
    """Launches `num_players` players of `env_path`, or listens for the editor if it is None."""

    def __init__(
        self,
        env_path: str | Path | None,
        num_players: int,
        *,
        environment_parameters: Mapping[str, Any] | None = None,
        side_channels: Sequence[Any] = (),
        log_directory: str | Path | None = None,
        **keywords: Any,
    ) -> None:
        settings = make_run_settings(env_path, num_players, keywords)
        self._samplers = parse_samplers(environment_parameters or {})
        open_env = select_env(settings, side_channels=side_channels)
        self.player_count, self.seed = num_players, settings.env_settings.seed
        self.waiting_batches: dict[int, dict[str, StepBatch]] = {}
        """The batches of each player that awaits actions, by player index."""
        self._is_editor, self._timeout = not env_path, settings.env_settings.timeout_wait
        self._is_closed = False
        with ExitStack() as resources:
            if log_directory is None:
                temporary_directory = TemporaryDirectory(ignore_cleanup_errors=True)
                log_directory = resources.enter_context(temporary_directory)
            Path(log_directory).mkdir(parents=True, exist_ok=True)
            self._env = cast(UnityEnv, open_env(Path(log_directory)))
            resources.enter_context(closing(self._env))
            self._resources = resources.pop_all()
        self.specs = self._env.specs
        self._send_samplers(self._samplers)
        if self._is_editor and not logger.isEnabledFor(logging.INFO):
            logger.warning("Press Play in the Unity editor.")

    def wait_for_players(self, handler: StepHandler | None) -> None:
        """Run each player until it waits. Without a `handler`, it waits at its next step."""
        self._check_open()
        skip_start_times: dict[int, float] = {}
        has_logged_hint = False
        while len(self.waiting_batches) < self.player_count:
            index, output = self._env.poll_player(_POLL_SECONDS)
            if handler and output.abandoned_agents:
                handler.abandon_agents(output.abandoned_agents)
                # The time that a player's failure and restart take is excluded from the timeout.
                skip_start_times.clear()
            if index is None:
                continue
            self.waiting_batches[index] = output.batches
            if handler is None or handler.add_batches(index, output.batches):
                continue
            self.send_actions(index, self.make_default_actions(index))
            seconds = time.monotonic() - skip_start_times.setdefault(index, time.monotonic())
            if seconds > self._timeout and not self._is_editor:
                message = handler.describe_missing_decision()
                raise UnityPpoError(f"{message} The limit is timeout_wait={self._timeout:g} s.")
            if seconds > _HINT_DELAY_SECONDS and not has_logged_hint:
                has_logged_hint = True
                logger.warning("%s Still waiting.", handler.describe_missing_decision())

    def make_default_actions(self, player_index: int) -> dict[str, Actions]:
        """Return zeros for each row of a waiting player's batches."""
        batches = self.waiting_batches[player_index].items()
        return {
            name: make_zero_actions(self.specs[name], len(rows.agents)) for name, rows in batches
        }

    def send_actions(self, player_index: int, actions: dict[str, Actions]) -> None:
        """Reply to a waiting player. Unity would apply a masked action, so those are replaced."""
        for name, batch in self.waiting_batches.pop(player_index).items():
            if branches := self.specs[name].branches:
                replace_masked_actions(actions[name].discrete, batch.action_mask, branches)
        self._env.send_actions(actions, player_index)

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Queue `parameters` for the next reply to each player, and for restarted players."""
        samplers = parse_samplers(parameters)
        self._samplers |= samplers
        self._send_samplers(samplers)

    def reset_players(self, seed: int | None) -> None:
        """Restart all episodes. With a `seed`, launched players are relaunched with it."""
        self.wait_for_players(None)
        if seed is not None and self._is_editor:
            hint = "Pass `seed` to the constructor instead."
            logger.warning("The editor reads its seed only when Play is pressed. %s", hint)
        elif seed is not None:
            self.seed = seed
            self._send_samplers(self._samplers)
            self.waiting_batches.clear()
            self._env.relaunch_players(seed)
            return
        self._env.reset()
        for index in list(self.waiting_batches):
            self.send_actions(index, self.make_default_actions(index))

    def close(self) -> None:
        """Quit the players, release their ports and delete temporary logs."""
        self._is_closed = True
        self.waiting_batches.clear()
        self._resources.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnityPpoError("The environment is closed.")

    def _send_samplers(self, samplers: Mapping[str, Sampler]) -> None:
        """Send `samplers`. One with the seed -1 gets `self.seed` plus the parameter's index."""
        seeded_samplers = dict(samplers)
        for seed, name in enumerate(self._samplers, self.seed):
            if name in samplers and (arguments := samplers[name].sampler_parameters).seed == -1:
                update = {"sampler_parameters": arguments.model_copy(update={"seed": seed % 2**31})}
                seeded_samplers[name] = samplers[name].model_copy(update=update)
        self._env.set_parameters(seeded_samplers)
