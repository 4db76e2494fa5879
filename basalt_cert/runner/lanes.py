"""Two lanes of work at once, each with a worker of its own."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import TypeVar

from basalt_cert.devices.model import Device

Job = TypeVar("Job")
Lane = TypeVar("Lane")

LANES = 2  # Each loads the stack, which for a framework takes up to a gigabyte.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def lanes_on(device: Device) -> int:
    return LANES if device.kind == "cpu" else 1


def share_out(jobs: Sequence[Job], lanes: Sequence[Lane], do: Callable[[Lane, Job], None]) -> None:
    """Each lane takes the next job until none is left. The first exception ends the wait at once."""
    waiting = deque(jobs)

    def work(lane: Lane, finished: Future[None]) -> None:
        try:
            while waiting:
                try:
                    job = waiting.popleft()
                except IndexError:  # Another lane took the last.
                    break
                do(lane, job)
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    futures: list[Future[None]] = [Future() for _ in lanes]
    for pair in zip(lanes, futures, strict=True):
        # Daemons, so that Ctrl-C need not wait for a lane; it ends when its worker is closed.
        threading.Thread(target=work, args=pair, daemon=True).start()
    try:
        for future in as_completed(futures):
            future.result()
    finally:
        waiting.clear()


def tune_allocator() -> None:
    """Stop glibc from handing each large temporary back to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
