"""Runs rollout workers as Ray actors, on the nodes of a cluster."""

import dataclasses
import logging
import pickle
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unity_ppo.collectors.ray.cluster import change_directory
from unity_ppo.collectors.remote.subprocess_launcher import compute_worker_count
from unity_ppo.collectors.remote.worker import (
    CollectRequest,
    CollectResponse,
    RolloutWorker,
    WorkerConfig,
)
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import EnvStatistic
from unity_ppo.errors import UnityPpoError

logger = logging.getLogger(__name__)

BYTES_TAG = "Cluster/Bytes"
# Ray lists a node as alive until it has missed heartbeats for about 30 seconds.
_NODE_BACKOFF_SECONDS = 120


def get_node_cores() -> dict[str, float]:
    """Return the CPU resource of each live node that has one, by node ID."""
    nodes = (node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"])
    if not (cores := {node["NodeID"]: node["Resources"]["CPU"] for node in nodes}):
        raise UnityPpoError("No live node of the Ray cluster has a CPU resource.")
    return cores


class RayLauncher:
    """A `WorkerLauncher` that distributes workers over the nodes in proportion to their cores."""

    # A request takes a network round trip, during which the worker's players wait.
    requests_per_buffer = 2
    max_policy_lag: float = 2

    def __init__(self, settings: RunSettings) -> None:
        env = settings.env_settings
        node_counts = (compute_worker_count(env, cores) for cores in get_node_cores().values())
        worker_count = settings.ray_workers or env.collectors or sum(node_counts)
        self.worker_count = min(env.num_envs, worker_count)
        self._node_ids: dict[int, str] = {}
        self._backoff_deadlines: dict[str, float] = {}
        message = "Distributing %d environments across %d Ray workers"
        logger.info(message, env.num_envs, self.worker_count)

    def get_label(self, index: int) -> str:
        return f"Ray worker {index}"

    def launch_worker(self, config: WorkerConfig) -> "_RayClient":
        log_directory = config.log_directory / f"worker-{config.index}"
        strategy = NodeAffinitySchedulingStrategy(self._assign_node(config.index), soft=True)
        # A small num_cpus leaves capacity for a failed node's workers on the other nodes. With 0,
        # Ray routes the request through a random node, which can be the failed one.
        actor_class: Any = ray.remote(num_cpus=0.01, scheduling_strategy=strategy)(_RayActor)
        config = dataclasses.replace(config, log_directory=log_directory)
        return _RayClient(self.get_label(config.index), actor_class.remote(config, str(Path.cwd())))

    def _assign_node(self, index: int) -> str:
        """Return the node with the fewest workers per core, preferring no recent failure."""
        now = time.monotonic()
        if failed_node := self._node_ids.pop(index, None):
            self._backoff_deadlines[failed_node] = now + _NODE_BACKOFF_SECONDS
        blocked_ids = {node for node, deadline in self._backoff_deadlines.items() if deadline > now}
        loads, cores = Counter(self._node_ids.values()), get_node_cores()
        node_id = min(cores, key=lambda node: (node in blocked_ids, loads[node] / cores[node]))
        self._node_ids[index] = node_id
        return node_id


class _RayClient:
    def __init__(self, label: str, actor: Any) -> None:
        self._label, self._actor, self._byte_count = label, actor, 0

    def submit_request(self, request: CollectRequest) -> Future[bytes]:
        self._byte_count += sum(map(len, request.models.values()))
        return self._actor.collect.remote(request).future()

    def read_response(self, future: Future[bytes]) -> CollectResponse:
        try:
            content = future.result()
        except RayTaskError as error:
            is_expected = isinstance(error.cause, UnityPpoError)
            error_type = type(error.cause) if is_expected else UnityPpoError
            raise error_type(f"{self._label}: {error.cause if is_expected else error}") from None
        except RayError as error:
            return CollectResponse.from_failure("or its node failed", f"\n{error!s:.500}")
        response, warnings = pickle.loads(content)
        for warning in warnings:
            logger.warning("%s: %s", self._label, warning)
        self._byte_count += len(content)
        for output in response.outputs[:1]:
            output.statistics.append(EnvStatistic(BYTES_TAG, self._byte_count, "sum"))
            self._byte_count = 0
        return response

    def submit_close(self) -> Future[None]:
        return self._actor.close.remote().future()

    def kill(self) -> None:
        with suppress(RayError):
            ray.kill(self._actor)


class _RayActor:
    def __init__(self, config: WorkerConfig, directory: str) -> None:
        change_directory(directory)
        self._worker, self._warning_handler = RolloutWorker(config), BufferingHandler(1000)
        self._warning_handler.setLevel(logging.WARNING)
        logging.getLogger("unity_ppo").addHandler(self._warning_handler)

    def collect(self, request: CollectRequest) -> bytes:
        """Return the response and the logged warnings, pickled so that their size is known."""
        response = self._worker.collect(request)
        warnings = [record.getMessage() for record in self._warning_handler.buffer]
        self._warning_handler.flush()
        return pickle.dumps((response, warnings), 5)

    def close(self) -> None:
        self._worker.close()
