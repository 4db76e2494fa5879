"""A pool of workers, each of which takes the next task until none is left."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import Any, Self, TypeVar

from basalt_cert.processes import memory_to_spare
from basalt_cert.worker.process import Worker

Task = TypeVar("Task")
MAX_DEFAULT_JOBS = 8  # Past this a GPU's memory, not the cores, runs short: each job has a context on it.
_BYTES_A_JOB = 3 << 29  # A framework takes up to a gigabyte.


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, memory_to_spare() // _BYTES_A_JOB, MAX_DEFAULT_JOBS))


class Pool:
    """A worker's process starts when it is first asked something."""

    def __init__(self, size: int, module: str, replies: Any) -> None:
        self.workers = [Worker(module, replies) for _ in range(size)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def share_out(
        self,
        tasks: Sequence[Task],
        do: Callable[[Worker, Task], None],
        most: int,
        joins: Callable[[Worker], bool] = lambda _: True,
    ) -> None:
        """The first worker always takes part, and another if it `joins`. An exception ends the wait."""
        waiting = deque(tasks)

        def work(worker: Worker, finished: Future[None]) -> None:
            try:
                takes_part = worker is self.workers[0] or joins(worker)
                while takes_part and (task := _next(waiting)):
                    do(worker, task[0])
                finished.set_result(None)
            except BaseException as error:
                finished.set_exception(error)

        futures = {worker: Future[None]() for worker in self.workers[: min(most, len(tasks))]}
        for pair in futures.items():
            # Daemons, so that Ctrl-C need not wait for one; it ends when its worker is closed.
            threading.Thread(target=work, args=pair, daemon=True).start()
        try:
            for future in as_completed(futures.values()):
                future.result()
        finally:
            waiting.clear()


def _next(waiting: deque[Task]) -> list[Task]:
    try:
        return [waiting.popleft()]
    except IndexError:
        return []
