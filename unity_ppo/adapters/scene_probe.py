"""Finds a scene's behaviors and agent counts, which Unity does not declare."""

from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from unity_ppo.envs.base import StepBatch
from unity_ppo.text import format_suggestion

# This limit applies only if agents request one decision each and never end their episodes.
_MAX_EXCHANGE_COUNT = 100


class SceneProbe:
    """A `StepHandler` that runs each player for one decision period of each of `behaviors`.

    A period is complete when an agent that has requested a decision reports again. If `behaviors`
    is empty, the behaviors that appear until then are used.
    """

    def __init__(self, behaviors: Collection[str]) -> None:
        self.dtypes: dict[str, list[np.dtype]] = {}
        """The dtype of each sensor of each behavior that has appeared."""
        self.behavior_sizes: Counter[str] = Counter()
        """The largest number of each behavior's simultaneous episodes in one player."""
        self.team_sizes: Counter[tuple[str, int]] = Counter()
        """Like `behavior_sizes`, for each (behavior, team)."""
        self._required_behaviors = set(behaviors)
        self._active_agents: dict[int, set[tuple[str, int, int]]] = defaultdict(set)
        self._seen_behaviors: dict[int, set[str]] = defaultdict(set)
        self._completed_behaviors: dict[int, set[str]] = defaultdict(set)
        self._exchange_counts: Counter[int] = Counter()

    def add_batches(self, player_index: int, batches: dict[str, StepBatch]) -> bool:
        agents, seen_behaviors = (
            self._active_agents[player_index],
            self._seen_behaviors[player_index],
        )
        completed_behaviors = self._completed_behaviors[player_index]
        for behavior, batch in batches.items():
            self.dtypes.setdefault(behavior, [values.dtype for values in batch.observations])
            columns = batch.team.tolist(), batch.agents.tolist(), batch.ended.tolist()
            for team, key, has_ended in zip(*columns, strict=True):
                if (agent := (behavior, team, key)) in agents:
                    completed_behaviors.add(behavior)
                if has_ended:
                    agents.discard(agent)
                else:
                    agents.add(agent)
                    seen_behaviors.add(behavior)
        self.behavior_sizes |= Counter(behavior for behavior, _, _ in agents)
        self.team_sizes |= Counter((behavior, team) for behavior, team, _ in agents)
        behaviors = self._required_behaviors or seen_behaviors
        if not behaviors or not behaviors <= seen_behaviors:
            return False
        self._exchange_counts[player_index] += 1
        is_at_limit = self._exchange_counts[player_index] >= _MAX_EXCHANGE_COUNT
        return behaviors <= completed_behaviors or is_at_limit

    def abandon_agents(self, agents: list[tuple[str, int]]) -> None:
        abandoned_agents = set(agents)
        for active_agents in self._active_agents.values():
            active_agents -= {agent for agent in active_agents if agent[::2] in abandoned_agents}

    def describe_missing_decision(self) -> str:
        reported_names = f"The scene has reported {', '.join(sorted(self.dtypes))}."
        if not (missing_names := self._required_behaviors - self.behavior_sizes.keys()):
            return f"A player has not requested a decision for every behavior. {reported_names}"
        name = min(missing_names)
        hint = format_suggestion(name, self.dtypes)
        return f"No agent of the behavior `{name}` has requested a decision.{hint} {reported_names}"
