"""Assigns behaviors to learner processes, so that they learn in parallel on enough cores."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from unity_ppo.processes import count_usable_cores
from unity_ppo.rpc_process import RpcProcess

# Each process loads its own copy of PyTorch, which takes several hundred MiB.
_MAX_PROCESS_COUNT = 4


class LearnerPool:
    """The learner processes. Each first runs `init_job` with its index.

    Half of the cores are left to the environment. `behavior_count` is the number of behaviors that
    the configuration lists, which may differ from the number that the environment reports.
    """

    def __init__(self, init_job: Callable[[int], None], behavior_count: int) -> None:
        self._init_job, self._core_count = init_job, max(1, count_usable_cores() // 2)
        self._max_count = min(self._core_count, _MAX_PROCESS_COUNT)
        self._processes: list[RpcProcess] = []
        self._assigned_count = 0
        self.init_future = self._start_process()
        # Starting now overlaps with the players' startup. A longer list probably has unused names.
        for _ in range(1, behavior_count if behavior_count <= self._max_count else 1):
            self._start_process()

    @property
    def first_process(self) -> RpcProcess:
        return self._processes[0]

    @property
    def cores_per_process(self) -> int:
        return self._core_count // len(self._processes)

    def assign_process(self) -> RpcProcess:
        """Return the process for a new behavior, which is shared only above the process limit."""
        index = self._assigned_count % self._max_count
        self._assigned_count += 1
        if index == len(self._processes):
            self._start_process()
        return self._processes[index]

    def pop_errors(self, wait: bool) -> Iterator[BaseException]:
        for process in self._processes:
            yield from process.pop_errors(wait)

    def abort(self) -> None:
        for process in self._processes:
            process.abort()

    def close(self) -> None:
        # A process without a behavior has nothing to save, and may still be importing PyTorch.
        for process in self._processes[max(1, self._assigned_count) :]:
            process.abort()
        for process in self._processes:
            process.close()

    def _start_process(self) -> Future[None]:
        init_job = partial(self._init_job, len(self._processes))
        self._processes.append(process := RpcProcess("The learner"))
        return process.watch_future(process.submit(init_job))
