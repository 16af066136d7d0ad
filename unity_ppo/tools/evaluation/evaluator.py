"""The policy of `eval`, which assigns a model to each team and counts its episodes."""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unity_ppo.collectors.local import LocalCollector
from unity_ppo.collectors.nan_guard import NanGuard
from unity_ppo.collectors.teams import group_rows, merge_rows
from unity_ppo.console import ConsoleReporter, ProgressRow
from unity_ppo.envs.base import Actions, BehaviorSpec, EnvControl, EnvEvents, StepBatch
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.export.compatibility import find_buffer_layout_errors, get_engine
from unity_ppo.export.policy import Policy, to_barracuda_layout
from unity_ppo.processes import POLL_INTERVAL_SECONDS, StopCondition
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.storage.episode_tracker import EpisodeResult, EpisodeTracker

logger = logging.getLogger(__name__)

_LONG_EPISODE_LENGTH = 20_000
_batch_ids = itertools.count()


class CountedEpisode(NamedTuple):
    """A completed episode. Group members that start in the same batch share a `sample_key`."""

    sample_key: Hashable
    episode: EpisodeResult


class EpisodeCounter:
    """Collects the first `target_count` episodes to start, which avoids a bias to short ones."""

    def __init__(self, target_count: int) -> None:
        self.target_count, self.episodes = target_count, list[CountedEpisode]()
        self.discarded_count = 0
        self._tracker, self._row_count = EpisodeTracker(), 0
        self._active_keys: dict[int, Hashable] = {}

    @property
    def is_full(self) -> bool:
        return len(self.episodes) >= self.target_count

    @property
    def max_active_decisions(self) -> int:
        active_episodes = self._tracker.active_episodes
        return max((active_episodes[agent][1] for agent in self._active_keys), default=0)

    def add_batch(self, batch: StepBatch) -> None:
        """Record the episodes that start or end in `batch`."""
        rows, batch_id = self._tracker.add_batch(batch, self._row_count), next(_batch_ids)
        columns = batch.agents.tolist(), batch.ended.tolist(), rows.episode_steps
        for index, (agent, has_ended, step) in enumerate(zip(*columns, strict=True)):
            if has_ended:
                sample_key = self._active_keys.pop(agent, None)
                if sample_key and (episode := rows.episodes.get(self._row_count + index)):
                    self.episodes.append(CountedEpisode(sample_key, episode))
            elif step == 0 and len(self.episodes) + len(self._active_keys) < self.target_count:
                group = int(batch.group[index])
                self._active_keys[agent] = batch_id, group, None if group else agent
        self._row_count += len(batch.agents)

    def discard_episode(self, agent: int) -> None:
        """Discard the active episode of `agent`, so that a later episode replaces it."""
        self._tracker.discard_episode(agent)
        self.discarded_count += self._active_keys.pop(agent, None) is not None


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """An exported policy, and the run directory that contains it, if any."""

    path: Path
    behavior: str
    policy: Policy
    run: RunDirectory | None

    def is_compatible(self, spec: BehaviorSpec) -> bool:
        """Return whether the model has the observation shapes and action sizes of `spec`."""
        return self.policy.is_compatible(spec)


Side = Sequence[EvaluatedModel]


def _select_model(behavior: str, spec: BehaviorSpec, sides: Sequence[Side]) -> EvaluatedModel:
    """Search `sides` in order for the model named `behavior`, or else the only compatible one."""
    for models in sides:
        candidates = [model for model in models if model.behavior == behavior]
        if candidates and not candidates[0].is_compatible(spec):
            raise _make_mismatch_error(behavior, spec, candidates)
        candidates = candidates or [model for model in models if model.is_compatible(spec)]
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            paths = " and ".join(str(model.path) for model in candidates)
            hint = "Pass one model, or use --separately, --round-robin or --against."
            raise InputError(f"{paths} all match {behavior}. {hint}")
    raise _make_mismatch_error(behavior, spec, [model for models in sides for model in models])


def _make_mismatch_error(behavior: str, spec: BehaviorSpec, models: Side) -> InputError:
    specs = "".join(f"\n{model.path} has {model.policy.file.spec}." for model in models)
    return InputError(f"No model is compatible with behavior {behavior}, which has {spec}.{specs}")


class Evaluator:
    """Runs `sides[0]` for the first team observed, and `sides[-1]` for all other teams."""

    def __init__(
        self, env: EnvControl, sides: Sequence[Side], episode_count: int, deterministic: bool
    ) -> None:
        self.counters: dict[tuple[str, EvaluatedModel], EpisodeCounter] = {}
        self._env, self._sides = env, sides
        self._episode_count, self._deterministic = episode_count, deterministic
        self._team_models: dict[tuple[str, int], EvaluatedModel] = {}
        self._first_team: int | None = None
        self._nan_guards: dict[str, NanGuard] = {}
        self._logged_warnings: set[str] = set()
        for model in itertools.chain(*sides):
            model.policy.reset()

    def inherit_state(self, previous: "Evaluator") -> None:
        """Continue in the environment of `previous`, with its first team and logged warnings."""
        self._first_team, self._logged_warnings = previous._first_team, previous._logged_warnings
        self._nan_guards = previous._nan_guards

    def run_episodes(
        self,
        collector: LocalCollector,
        stop: StopCondition,
        console: ConsoleReporter,
        iter_progress_rows: Callable[[], Iterator[ProgressRow]],
    ) -> bool:
        """Run `collector` with these models, and return whether they completed before `stop`."""
        collector.custom_policy = self.compute_actions
        while not stop.is_met():
            self.handle_events(collector.collect(POLL_INTERVAL_SECONDS))
            console.show_progress(iter_progress_rows())
            if self.is_complete:
                return True
        return False

    def compute_actions(self, behavior: str, batch: StepBatch) -> Actions:
        """Return an action for each row of `batch`, from the model of that row's team."""
        if behavior not in self._nan_guards:
            self._nan_guards[behavior] = NanGuard(behavior, self._env.specs[behavior])
        batch = self._nan_guards[behavior].sanitize_inputs(batch)
        rows_by_model = group_rows(batch.team, partial(self._assign_model, behavior))
        if len(models := self._list_models(behavior)) == 1:
            return self._run_model(behavior, models[0], batch)
        batches = {model: batch.select_rows(rows) for model, rows in rows_by_model.items()}
        outputs = [self._run_model(behavior, *item) for item in batches.items()]
        agents = set(batch.agents.tolist())
        for model in models:
            # An agent that changes sides sends no terminal step to its previous model.
            model_agents = batches[model].agents.tolist() if model in batches else ()
            for agent in agents.difference(model_agents):
                self._discard_episode(behavior, model, agent)
        return Actions(*merge_rows(list(rows_by_model.values()), outputs))

    def handle_events(self, events: EnvEvents) -> None:
        """Discard the episodes that `events` reports as interrupted, and warn about long ones."""
        for behavior, agent in events.abandoned_agents:
            for model in self._list_models(behavior):
                self._discard_episode(behavior, model, agent)
        for (behavior, _), counter in self.counters.items():
            if counter.max_active_decisions > _LONG_EPISODE_LENGTH:
                problem = f"{behavior}: an episode exceeds {_LONG_EPISODE_LENGTH:,} decisions."
                hint = "If it never ends, set Max Step on the Agent. Press Ctrl-C to stop."
                self._warn_once(f"{problem} {hint}")

    @property
    def is_complete(self) -> bool:
        if not self.counters or not all(counter.is_full for counter in self.counters.values()):
            return False
        if pending_models := list(filter(self._is_model_pending, self._sides[0])):
            behaviors = ", ".join(sorted({model.behavior for model in pending_models}))
            self._warn_once(f"Waiting for {behaviors}. Press Ctrl-C to stop.")
        elif len(self._sides) > 1 and len({team for _, team in self._team_models}) < 2:
            raise InputError("A match requires two teams, but all agents have the same Team Id.")
        return not pending_models

    def iter_progress_rows(self) -> Iterator[ProgressRow]:
        """Yield one console progress row per behavior and model."""
        for (name, model), counter in self.counters.items():
            episode_count = len(counter.episodes)
            label, status = f"{name} ({model.path})", f"{episode_count} episodes"
            yield ProgressRow(label, episode_count, counter.target_count, status)

    def _is_model_pending(self, model: EvaluatedModel) -> bool:
        if any(model is team_model or model.behavior == name for name, team_model in self.counters):
            return False
        # A file stem need not be a behavior name, and the other side may control that behavior.
        has_name = model.run or "behavior" in model.policy.metadata
        return bool(has_name) or not any(map(model.is_compatible, self._env.specs.values()))

    def _list_models(self, behavior: str) -> list[EvaluatedModel]:
        return [model for name, model in self.counters if name == behavior]

    def _assign_model(self, behavior: str, team: int) -> EvaluatedModel:
        if (behavior, team) not in self._team_models:
            if self._first_team is None:
                self._first_team = team
            sides = self._sides if team == self._first_team else self._sides[::-1]
            model = _select_model(behavior, self._env.specs[behavior], sides)
            self._team_models[behavior, team] = model
            self.counters.setdefault((behavior, model), EpisodeCounter(self._episode_count))
            self._log_package_warnings(model)
        return self._team_models[behavior, team]

    def _log_package_warnings(self, model: EvaluatedModel) -> None:
        package = PackageVersion(self._env.package_version)
        for reason in find_buffer_layout_errors(model.policy.file, get_engine(package)):
            self._warn_once(f"{model.path}: {reason}. This evaluation reproduces that error.")
        if self._deterministic and not package.can_act_deterministically:
            self._warn_once(f"Package {package.version} has no deterministic inference in Unity.")

    def _run_model(self, behavior: str, model: EvaluatedModel, batch: StepBatch) -> Actions:
        inputs = batch.observations
        has_entities = any(observation.ndim == 3 for observation in inputs)
        if has_entities and PackageVersion(self._env.package_version).uses_barracuda:
            inputs = to_barracuda_layout(inputs)
        mask, agents, end_flags = batch.action_mask, batch.agents.tolist(), batch.ended.tolist()
        actions = model.policy.act_on_batch(inputs, mask, agents, end_flags, self._deterministic)
        if not np.isfinite(actions.continuous).all():
            raise UnityPpoError(f"{model.path} returned non-finite actions.")
        self.counters[behavior, model].add_batch(batch)
        return actions

    def _discard_episode(self, behavior: str, model: EvaluatedModel, agent: int) -> None:
        self.counters[behavior, model].discard_episode(agent)
        model.policy.reset([agent])

    def _warn_once(self, warning: str) -> None:
        if warning not in self._logged_warnings:
            self._logged_warnings.add(warning)
            logger.warning("%s", warning)
