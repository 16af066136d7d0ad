"""Collects the episodes that clients post over HTTP, and validates the settings for serving."""

import functools
import itertools
import logging
import socket
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty

import numpy as np
import onnx
import uvicorn

from unity_ppo.collectors.base import CollectorOutput, PolicyAssignment
from unity_ppo.collectors.http.schema import EpisodeArrays
from unity_ppo.collectors.http.server import HttpApi, ServerState, read_token
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.config.serve import ServeSettings
from unity_ppo.envs.base import (
    BehaviorSpec,
    CollectedBatch,
    ObservationSpec,
    PolicyOutput,
    StepBatch,
    make_default_batch,
)
from unity_ppo.errors import InputError
from unity_ppo.export.runtime import OnnxSession

logger = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT_SECONDS = 2


class HttpCollector:
    """A `Collector` whose clients download the policy and run inference themselves."""

    package_version: str | None = None

    def __init__(self, settings: RunSettings) -> None:
        assert settings.serve and settings.only_behavior_name
        serve, self._behavior = settings.serve, settings.only_behavior_name
        sensor = ObservationSpec((serve.observations,), "observations")
        self._spec = BehaviorSpec((sensor,), serve.continuous, tuple(serve.branches))
        self.specs = {self._behavior: self._spec}
        self._state = ServerState(settings.behaviors[self._behavior].has_replay_buffer)
        self._get_session, self._agent_keys = functools.lru_cache(8)(OnnxSession), itertools.count()
        self._output_queue: deque[CollectorOutput] = deque()

        config = uvicorn.Config(
            HttpApi(self._state, serve).app,
            log_config=None,
            log_level="error",
            lifespan="off",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server, self._listener = uvicorn.Server(config), _create_listener(serve)
        run_server = functools.partial(self._server.run, [self._listener])
        self._thread = threading.Thread(target=run_server, daemon=True)
        self._address = f"{f'[{serve.host}]' if ':' in serve.host else serve.host}:{serve.port}"

    def collect(self, timeout: float) -> CollectorOutput:
        if self._thread.ident is None:
            observations = np.zeros((1, self._spec.vector_size), np.float32)
            return CollectorOutput(
                pending_batches={self._behavior: self._make_agent_batch(observations)}
            )
        if not self._output_queue:
            with suppress(Empty):
                episode, version, model = self._state.episode_queue.get(timeout=timeout)
                self._output_queue += self._convert_episode(episode, version, model)
        return self._output_queue.popleft() if self._output_queue else CollectorOutput()

    def set_policies(self, behavior: str, policies: PolicyAssignment) -> None:
        model = onnx.load_from_string(policies.latest_policy.model)
        # Many versions are retained, and a model's JSON is five times as large as the model.
        json_policy = model.metadata_props.pop().value
        self._state.publish_policy(policies.version, model.SerializeToString(), json_policy)
        # Connections stay in the socket's backlog until the first policy is published.
        if self._thread.ident is None:
            self._thread.start()
            logger.info("Serving on http://%s. Press Ctrl-C to stop.", self._address)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Do nothing: `validate_serve_settings` rejects environment parameters."""

    def reset(self) -> None:
        """Do nothing: only environment parameters and self-play trigger a reset."""

    def close(self) -> None:
        self._state.close()
        self._server.should_exit = True
        if self._thread.is_alive():
            self._thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)
        self._listener.close()

    def _convert_episode(
        self, episode: EpisodeArrays, version: int, model: bytes
    ) -> list[CollectorOutput]:
        """Return the terminal row separately, since in one batch it cancels the last action."""
        session, row_count = self._get_session(model), len(episode.reward)
        continuous, discrete = episode.raw_continuous_actions, episode.discrete_actions
        mask, action_inputs = episode.action_mask, {"sample": continuous, "choices": discrete}
        (log_probs,) = session.run([episode.observations], mask, None, **action_inputs).values()
        is_terminal = np.arange(row_count) == row_count - 1
        batch = self._make_agent_batch(episode.observations)._replace(
            reward=episode.reward,
            terminated=is_terminal & (not episode.truncated),
            truncated=is_terminal & episode.truncated,
            action_mask=mask,
        )
        policy_output = PolicyOutput(continuous, discrete, np.nan_to_num(log_probs))
        collected_batch = CollectedBatch(batch, policy_output, policy_version=version)
        return [
            CollectorOutput(batches={self._behavior: steps}, is_scored=not episode.expert)
            for steps in map(collected_batch.select_rows, (~is_terminal, is_terminal))
        ]

    def _make_agent_batch(self, observations: np.ndarray) -> StepBatch:
        agents = np.full(len(observations), next(self._agent_keys), np.int64)
        return make_default_batch(self._spec, agents, [observations])


def _create_listener(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        message = f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}."
        raise InputError(f"{message} Select a different port with --port.") from None
    # Connections inherit TCP_NODELAY. Without it, a response body waits for the header's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def validate_serve_settings(settings: RunSettings) -> None:
    """Raise `InputError` if `settings` enable a feature that HTTP clients cannot support."""
    assert settings.serve
    read_token(settings.serve)
    if not settings.only_behavior_name:
        raise InputError(f"serve: `behaviors` must have 1 entry, got {len(settings.behaviors)}.")
    behavior = settings.behaviors[settings.only_behavior_name]
    network_settings, expert_schedule = behavior.network_settings, settings.serve.expert_chance
    unsupported_features = {
        "memory": network_settings.memory,
        "encoder": network_settings.encoder,
        "deterministic": network_settings.deterministic,
        "self_play": behavior.self_play,
        "exploration": behavior.exploration,
        "trainer_type: poca": behavior.is_cooperative,
        "environment_parameters": settings.environment_parameters,
        "lockstep": settings.lockstep,
        "ray": settings.ray,
    }
    if conflicts := [name for name, is_enabled in unsupported_features.items() if is_enabled]:
        raise InputError(f"serve: `{conflicts[0]}` is not supported with client-side inference.")
    if (expert_schedule.start or expert_schedule.end) and not behavior.has_replay_buffer:
        reason = "Other algorithms require the probability of each action."
        raise InputError(f"serve.expert_chance requires `trainer_type: replay`. {reason}")
