"""Starting and ending kcert's own child processes: workers, judges and provers."""

import ctypes
import gc
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

_TAIL_BYTES = 300
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def command_serving(module: str, *arguments: str, flags: tuple[str, ...] = ()) -> list[str]:
    """The package's own folder goes last on the path, and the working folder not at all (-P)."""
    boot = f"import sys; sys.path.append(sys.argv.pop()); from {module} import serve; serve()"
    return [sys.executable, "-P", *flags, "-c", boot, *arguments, str(Path(__file__).parents[1])]


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """The process and its children. It must have been started with `start_new_session`."""
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Like `kill_group`, and also those of its descendants that have left the group."""
    if process.returncode is None:
        _kill_descendants(process.pid)
    kill_group(process)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """Orphans, such as a daemon that a kernel started, become our children, and end with the block."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _kill_descendants(os.getpid())


def live_as_child(has_workers: bool) -> None:
    """End with kcert, even if it is killed outright, and not before."""

    def end(*_: object) -> None:
        _kill_descendants(os.getpid())
        os._exit(0)

    # A scheduler sends its SIGTERM to every process of the job. To die of it would look like a crash.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Where ROCm can dump a core, it aborts the process.
        signal.signal(signal.SIGUSR1, end)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1 if has_workers else signal.SIGKILL)


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def memory_to_spare() -> int:
    """What the system says is available, within this process's control group."""
    available = int(psutil.virtual_memory().available)
    return min([available, *cgroup_limits()])


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, where Slurm sets a job's."""
    with suppress(OSError):
        own = (root / "proc/self/cgroup").read_text().partition("0::")[2].strip()
        for group in (Path(own or "/"), *Path(own).parents):
            with suppress(OSError, ValueError):  # It says `max` where there is none.
                yield int((root / f"sys/fs/cgroup{group}" / "memory.max").read_text())


def tune_allocator() -> None:
    """Stop glibc from handing each large temporary back to the system, only to fault it in again."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


@contextmanager
def importing() -> Iterator[None]:
    """A framework makes a million objects that last. Python would search them for cycles over and over.

    It is for kcert's own child processes only: what exists by its end is never collected.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]
