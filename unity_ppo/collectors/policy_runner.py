"""Inference for one behavior, with each team's policy and each agent's recurrent state."""

from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.nan_guard import NanGuard
from unity_ppo.collectors.teams import group_rows, merge_rows
from unity_ppo.envs.base import Actions, BehaviorSpec, CollectedBatch, PolicyOutput, StepBatch
from unity_ppo.export.rollout_format import Backend, read_trailer
from unity_ppo.export.runtime import RolloutPolicy
from unity_ppo.export.state_cache import RecurrentStateCache

if TYPE_CHECKING:
    from unity_ppo.collectors.fixed_policy import FixedPolicy

_Session: TypeAlias = "RolloutPolicy | FixedPolicy"


class PolicyRunner:
    """Runs a behavior's policies. `memory_size` is the recurrent state's length, or 0 for none."""

    def __init__(
        self, behavior: str, spec: BehaviorSpec, memory_size: int, device: str = "cpu"
    ) -> None:
        self._device, self._nan_guard = device, NanGuard(behavior, spec)
        self._state_cache = RecurrentStateCache(memory_size) if memory_size else None
        # A session contains its random state, so it is retained while its policy is referenced.
        # Otherwise a snapshot would repeat the same samples each time that it is assigned.
        self._sessions = WeakKeyDictionary[SerializedPolicy, _Session]()
        self._snapshots: dict[int, _Session] = {}

    def set_policies(self, policies: PolicyAssignment) -> None:
        """Assign `policies` to the teams. This must precede the first `act` call."""
        for policy in (policies.latest_policy, *policies.snapshots.values()):
            if policy not in self._sessions:
                self._sessions[policy] = self._open_session(policy.model)
        self._version, latest_policy, snapshots = policies
        self._latest_policy = self._sessions[latest_policy]
        sessions = {team: self._sessions[policy] for team, policy in snapshots.items()}
        for team, session in self._snapshots.items():
            # A fixed policy does not see the episodes that end after it is replaced.
            if sessions.get(team) is not session and not isinstance(session, RolloutPolicy):
                session.reset()
        self._snapshots = sessions

    def act(self, batch: StepBatch) -> tuple[Actions, CollectedBatch]:
        """Return the actions to send and the steps to store, with a row for each row of `batch`."""
        batch = self._nan_guard.sanitize_inputs(batch)
        if self._state_cache is None:
            outputs = self._run_policies(batch, None)
        else:
            states = self._state_cache.get_states(batch.agents.tolist(), batch.ended.tolist())
            outputs = self._run_policies(batch, states)
            self._state_cache.set_states(states)
        actions, policy_output = self._nan_guard.sanitize_outputs(batch, *outputs)
        invalid_agents = self._nan_guard.invalid_agents
        # The recurrent state may have caused the invalid value, or may now contain it.
        for agent in invalid_agents:
            self.delete_state(agent)
        return actions, CollectedBatch(batch, policy_output, invalid_agents, self._version)

    def delete_state(self, agent: int) -> None:
        """Delete the recurrent state of `agent`."""
        if self._state_cache:
            self._state_cache.delete_state(agent)
        for session in self._snapshots.values():
            if not isinstance(session, RolloutPolicy):
                session.reset([agent])

    def _open_session(self, model: bytes) -> _Session:
        if read_trailer(model)[0] != Backend.EXPORTED_ONNX:
            return RolloutPolicy(model, self._device)
        # The import is deferred, because other collector processes do not need `onnx`.
        from unity_ppo.collectors.fixed_policy import FixedPolicy

        return FixedPolicy(model)

    def _run_policies(
        self, batch: StepBatch, states: np.ndarray | None
    ) -> tuple[Actions, PolicyOutput]:
        """Run each team's policy, and update `states`, shaped (rows, 1, memory_size), in place."""
        if not self._snapshots:
            return _run_policy(self._latest_policy, batch, states)
        rows_by_policy = group_rows(batch.team, self._get_policy)
        outputs = []
        for policy, rows in rows_by_policy.items():
            if len(rows) == len(batch.team):
                return _run_policy(policy, batch, states)
            if isinstance(policy, RolloutPolicy):
                row_states = None if states is None else states.take(rows, 0)
                observations = [values.take(rows, 0) for values in batch.observations]
                mask = batch.action_mask.take(rows, 0)
                actions, policy_output = policy.act(observations, mask, row_states)
                if states is not None:
                    states[rows] = row_states
            else:
                actions, policy_output = policy.act(batch.select_rows(rows))
            outputs.append((actions.continuous, *policy_output))
        continuous, *columns = merge_rows(list(rows_by_policy.values()), outputs)
        policy_output = PolicyOutput(*columns)
        return Actions(continuous, policy_output.discrete_actions), policy_output

    def _get_policy(self, team: int) -> _Session:
        return self._snapshots.get(team, self._latest_policy)


def _run_policy(
    policy: _Session, batch: StepBatch, states: np.ndarray | None
) -> tuple[Actions, PolicyOutput]:
    if isinstance(policy, RolloutPolicy):
        return policy.act(batch.observations, batch.action_mask, states)
    return policy.act(batch)
