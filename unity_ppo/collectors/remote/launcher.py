"""The interface through which `RemoteCollector` starts workers and calls them."""

from concurrent.futures import Future
from typing import Any, Protocol

from unity_ppo.collectors.remote.worker import CollectRequest, CollectResponse, WorkerConfig


class WorkerClient(Protocol):
    """The connection to one `RolloutWorker`. Calls run in order."""

    def submit_request(self, request: CollectRequest) -> Future[Any]: ...

    def read_response(self, future: Future[Any]) -> CollectResponse:
        """Return the response in the completed `future`. It has a `failure` if the worker died."""

    def submit_close(self) -> Future[Any]:
        """Ask the worker to stop its players."""

    def kill(self) -> None: ...


class WorkerLauncher(Protocol):
    """Starts `worker_count` workers, and restarts any of them."""

    worker_count: int
    requests_per_buffer: int
    """Each worker's requests for one `buffer_size`. More requests reduce the policy lag."""
    max_policy_lag: float
    """Steps whose policy is more updates old when they are stored are excluded from training."""

    def get_label(self, index: int) -> str:
        """Return the name of worker `index` in messages."""

    def launch_worker(self, config: WorkerConfig) -> WorkerClient: ...
