"""Runs an exported model as a fixed opponent during rollout collection."""

import numpy as np

from unity_ppo.envs.base import Actions, PolicyOutput, StepBatch
from unity_ppo.export.compatibility import SENTIS, find_buffer_layout_errors
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.policy import Policy, to_barracuda_layout
from unity_ppo.export.rollout_format import read_trailer


class FixedPolicy:
    """An exported `model` with a trailer. Its recurrent state size can differ from the actor's."""

    def __init__(self, model: bytes) -> None:
        self._policy = Policy(OnnxModel(model))
        self._policy.reseed(read_trailer(model)[1] % 2**31)
        self._has_barracuda_layout = any(find_buffer_layout_errors(self._policy.file, SENTIS))
        self.reset = self._policy.reset

    def act(self, batch: StepBatch) -> tuple[Actions, PolicyOutput]:
        """Return sampled actions, and a placeholder output, since these rows are not trained on."""
        inputs = batch.observations
        if self._has_barracuda_layout:
            inputs = to_barracuda_layout(inputs)
        agents, end_flags = batch.agents.tolist(), batch.ended.tolist()
        actions = self._policy.act_on_batch(inputs, batch.action_mask, agents, end_flags, False)
        continuous, discrete = actions.continuous, actions.discrete.astype(np.int64)
        log_probs = np.zeros((len(agents), continuous.shape[1] + discrete.shape[1]), np.float32)
        # `NanGuard` detects non-finite actions by their log-probabilities.
        log_probs[~np.isfinite(continuous).all(1)] = np.nan
        return Actions(continuous, discrete), PolicyOutput(continuous, discrete, log_probs)
