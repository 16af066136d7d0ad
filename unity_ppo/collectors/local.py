"""Rollout collection from an `Env` in the current process."""

import time
from collections.abc import Callable
from typing import Any

from unity_ppo.collectors.base import CollectorOutput, PolicyAssignment
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, CollectedBatch, Env, EnvOutput, PolicyOutput, StepBatch


class LocalCollector:
    """A `Collector` that polls `env`, runs inference and sends the actions."""

    def __init__(self, env: Env, settings: RunSettings) -> None:
        self.specs, self.set_parameters = env.specs, env.set_parameters
        self.reset, self.close = env.reset, env.close
        self.custom_policy: Callable[[str, StepBatch], Actions] | None = None
        """A function that overrides `set_policies` for every behavior, with empty `log_probs`."""
        self._env, self._settings = env, settings
        self._runners: dict[str, PolicyRunner] = {}
        self._pending_output: EnvOutput | None = None

    @property
    def package_version(self) -> str | None:
        return self._env.package_version

    def set_policies(self, behavior: str, policies: PolicyAssignment) -> None:
        if behavior not in self._runners:
            network_settings = self._settings.get_behavior_settings(behavior).network_settings
            memory_size = network_settings.memory_size
            spec, device = self.specs[behavior], self._settings.torch_settings.acting_device
            self._runners[behavior] = PolicyRunner(behavior, spec, memory_size, device)
        self._runners[behavior].set_policies(policies)

    def collect(self, timeout: float) -> CollectorOutput:
        """Send actions before returning, so the environment runs while the caller stores steps."""
        output, self._pending_output = self._pending_output or self._env.poll(timeout), None
        if not (self.custom_policy or output.batches.keys() <= self._runners.keys()):
            transport_seconds, output.transport_seconds = output.transport_seconds, 0
            self._pending_output = output
            return CollectorOutput(
                pending_batches=output.batches, transport_seconds=transport_seconds
            )
        start_time, actions, batches = time.perf_counter(), {}, {}
        for behavior, batch in output.batches.items():
            actions[behavior], batches[behavior] = self._select_actions(behavior, batch)
        send_time = time.perf_counter()
        self._env.send_actions(actions)
        output.transport_seconds += time.perf_counter() - send_time
        for behavior, agent in output.abandoned_agents if self._runners else ():
            self._runners[behavior].delete_state(agent)
        fields: dict[str, Any] = vars(output) | {"batches": batches}
        return CollectorOutput(**fields, inference_seconds=send_time - start_time)

    def _select_actions(self, behavior: str, batch: StepBatch) -> tuple[Actions, CollectedBatch]:
        if self.custom_policy is None:
            return self._runners[behavior].act(batch)
        actions = self.custom_policy(behavior, batch)
        policy_output = PolicyOutput(*actions, log_probs=batch.action_mask[:, :0])
        return actions, CollectedBatch(batch, policy_output)
