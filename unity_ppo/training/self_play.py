"""Self-play: one team learns at a time, and the others use snapshots or fixed opponents."""

import logging
import random
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from unity_ppo.collectors.base import SerializedPolicy
from unity_ppo.config.self_play import SelfPlaySettings

logger = logging.getLogger(__name__)


@dataclass
class RatedPolicy:
    """A policy and its ELO rating. A `policy` of None means the latest policy."""

    elo: float
    policy: SerializedPolicy | None = None


class OpponentPool:
    """One behavior's rating, snapshots and fixed opponents, and the policy of each of its teams."""

    def __init__(
        self,
        settings: SelfPlaySettings,
        seed: str,
        state: dict[str, Any],
        models: list[bytes],
        fixed_policies: Mapping[str, SerializedPolicy] = {},
    ) -> None:
        self.settings, self._seed = settings, state.get("seed", seed)
        self._sample_count: int = state.get("draws", 0)
        self.latest = RatedPolicy(state.get("elo", settings.initial_elo))
        # Align both lists at their newest entry, since a smaller `window` keeps fewer models.
        pairs = list(zip(reversed(state.get("snapshot_elos", [])), reversed(models), strict=False))
        snapshots = (RatedPolicy(elo, SerializedPolicy(model)) for elo, model in reversed(pairs))
        self.snapshots = deque(snapshots, maxlen=settings.window)
        fixed_elos = state.get("fixed_elos", {})
        self.fixed_opponents = {
            name: RatedPolicy(fixed_elos.get(name, settings.initial_elo), policy)
            for name, policy in fixed_policies.items()
        }
        self.opponents: dict[int, RatedPolicy] = {}
        self.is_finished = False
        self.steps_since_switch: int = state.get("steps_in_turn", 0)
        self._steps_since_snapshot: int = state.get("steps_since_snapshot", 0)
        self._steps_since_swap = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "elo": self.latest.elo,
            "fixed_elos": {name: opponent.elo for name, opponent in self.fixed_opponents.items()},
            "snapshot_elos": [snapshot.elo for snapshot in self.snapshots],
            "seed": self._seed,
            "draws": self._sample_count,
            "steps_in_turn": self.steps_since_switch,
            "steps_since_snapshot": self._steps_since_snapshot,
        }

    def add_team(self, team: int) -> None:
        """Assign the new `team` its first policy."""
        self.opponents[team] = self.latest
        if self.fixed_opponents:
            self.sample_opponents()

    def count_learner_steps(self, step_count: int, policy: SerializedPolicy) -> bool:
        """Count the learning team's steps, and return whether `policy` became a snapshot."""
        self.steps_since_switch += step_count
        self._steps_since_snapshot += step_count
        if self.snapshots and self._steps_since_snapshot <= self.settings.save_steps:
            return False
        self._steps_since_snapshot = 0
        self.snapshots.append(RatedPolicy(self.latest.elo, policy))
        return True

    def count_opponent_steps(self, step_count: int) -> None:
        """Count opponent steps, and resample the opponents after `swap_steps`."""
        self._steps_since_swap += step_count
        if self._steps_since_swap > self.settings.swap_steps:
            self.sample_opponents()

    def sample_opponents(self) -> None:
        """Assign each team a fixed opponent, the latest policy or a snapshot."""
        self._steps_since_swap = 0
        self._sample_count += 1
        rng = random.Random(f"{self._seed} {self._sample_count}")
        for team in self.opponents:
            self.opponents[team] = self._sample_opponent(rng)

    def _sample_opponent(self, rng: random.Random) -> RatedPolicy:
        settings, fixed_opponents = self.settings, list(self.fixed_opponents.values())
        if fixed_opponents and (settings.frozen or rng.random() < settings.fixed_opponent_ratio):
            return rng.choice(fixed_opponents)
        use_latest = not self.snapshots or rng.random() < settings.play_against_latest_model_ratio
        return self.latest if use_latest else rng.choice(self.snapshots)


class SelfPlayScheduler:
    """Selects the learning team among the self-play teams of all behaviors."""

    def __init__(self, resumed_team: int | None = None) -> None:
        self.learning_team: int | None = None
        self._resumed_team = resumed_team
        self._team_pools: dict[int, list[OpponentPool]] = {}
        self._warned_single_team = False

    def register_team(self, team: int, pool: OpponentPool) -> None:
        """Register `team` as a team of the behavior that owns `pool`."""
        self._team_pools.setdefault(team, []).append(pool)
        pool.add_team(team)
        if not pool.settings.frozen and (self.learning_team is None or team == self._resumed_team):
            self.learning_team = team

    def update_elo(self, pool: OpponentPool, final_reward: float) -> None:
        """Update the ratings after a match. The sign of `final_reward` means win, draw or loss."""
        teams = (team for team in self._team_pools if team != self.learning_team)
        opponents = [item.opponents[team] for team in teams for item in self._team_pools[team]]
        if opponents:
            elo_difference = fmean(opponent.elo for opponent in opponents) - pool.latest.elo
            score = 1 if final_reward > 0 else 0 if final_reward < 0 else 0.5
            elo_change = score - 1 / (1 + 10 ** (elo_difference / 400))
            pool.latest.elo += elo_change
            for opponent in opponents:
                opponent.elo -= elo_change / len(opponents)

    def maybe_switch_team(self) -> bool:
        """Switch the learning team after `team_change` steps, and return whether it changed."""
        if self.learning_team is None:
            return False
        pools = [pool for pool in self._team_pools[self.learning_team] if not pool.is_finished]
        is_due = any(pool.steps_since_switch > pool.settings.team_change_interval for pool in pools)
        if pools and not is_due:
            return False
        for pool in pools:
            pool.steps_since_switch = 0
        teams = sorted(self._team_pools, key=lambda team: (team <= (self.learning_team or 0), team))
        if len(teams) == 1 and pools and not self._warned_single_team:
            self._warned_single_team = True
            logger.warning("self_play found only one team. Give opponents a different Team Id.")
        for team in teams[:-1]:
            if not all(pool.is_finished for pool in self._team_pools[team]):
                self.learning_team, self._resumed_team = team, None
                for team_pools in self._team_pools.values():
                    for pool in team_pools:
                        pool.sample_opponents()
                return True
        return False
