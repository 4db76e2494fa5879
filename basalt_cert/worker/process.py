"""kcert's side of a worker: start it, hold it to a time limit, and replace it when it dies."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar, cast

import msgspec
import numpy as np

from basalt_cert import errors
from basalt_cert.errors import DeviceError, HungError, InputError
from basalt_cert.home import cache_dir, for_children
from basalt_cert.processes import command_serving, is_stopped, kill_tree, last_line
from basalt_cert.worker.protocol import Reply, Trouble, receive, send

R = TypeVar("R")
_PIPE_BYTES = 1 << 20  # A batch, or its replies, then crosses without a wait.
_TICK = 0.1
_CACHES = {"POCL_CACHE_DIR": "pocl", "CUPY_CACHE_DIR": "cupy", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_DEFAULTS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin between calls would starve the judge.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "PYOPENCL_NO_CACHE": "1",  # Drivers keep their own.
}


class Server(Protocol):
    generation: int  # how many processes have been started

    def start(self) -> object: ...

    def stop(self) -> None: ...

    def send(self, request: msgspec.Struct) -> None: ...

    def receive(self, expected: type[R], seconds: float) -> R: ...

    def was_cache_at_fault(self, attempt: Callable[[], object]) -> bool: ...


class Worker:
    """By default the one in which drivers and kernels run. `module` has the `serve` of another kind."""

    def __init__(self, module: str = "basalt_cert.worker.serve", replies: Any = Reply) -> None:
        self.generation = 0
        self._module, self._decoder = module, msgspec.msgpack.Decoder(replies)
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        self._spare_caches: tempfile.TemporaryDirectory[str] | None = None
        self._waits = 0  # how many have begun
        self._allowed = float("inf")  # for the present one
        self._hung = self._caches_were_tried = False
        self._closed = threading.Event()
        # Linux ends the worker with the thread that started it, so that thread must last.
        self._parent_thread = ThreadPoolExecutor(1)
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _environment(self) -> dict[str, str]:
        # PoCL links with `ld`, and a scheduler's health check may give us no PATH.
        path = os.pathsep.join(filter(None, [os.environ.get("PATH"), os.defpath]))
        usual = {variable: str(cache_dir(name)) for variable, name in _CACHES.items()}
        spare = (
            {v: str(Path(self._spare_caches.name, n)) for v, n in _CACHES.items()}
            if self._spare_caches
            else {}
        )
        return {**_DEFAULTS, **usual, **for_children(), **os.environ, **spare, "PATH": path}

    def start(self) -> subprocess.Popen[bytes]:
        if self._closed.is_set():
            raise KeyboardInterrupt  # Another thread is shutting the run down.
        if self._process is None:
            self._log.truncate(0)
            self._log.seek(0)
            # In a session of its own, so that Ctrl-C reaches kcert alone and we can kill its children too.
            self._process = self._parent_thread.submit(
                subprocess.Popen,
                command_serving(self._module),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment(),
                start_new_session=True,
            ).result()
            for pipe in (self._process.stdin, self._process.stdout):
                _enlarge(cast(IO[bytes], pipe))
            self.generation += 1
        return self._process

    def send(self, request: msgspec.Struct) -> None:
        with suppress(OSError, ValueError):  # If it has died, the wait for its reply says how.
            send(cast(IO[bytes], self.start().stdin), request)

    def receive(self, expected: type[R], seconds: float) -> R:
        process = self.start()
        self._hung, self._waits, self._allowed = False, self._waits + 1, seconds
        try:
            reply = receive(cast(IO[bytes], process.stdout), self._decoder)
        except (EOFError, OSError, ValueError, MemoryError, OverflowError) as error:
            raise self._post_mortem(process, seconds) from error
        finally:
            self._allowed = float("inf")
        if isinstance(reply, expected):
            return reply
        if not isinstance(reply, Trouble):
            self.stop()
            raise DeviceError("the worker gave a garbled reply")
        kind = {each.__name__: each for each in (InputError, errors.OutOfMemoryError)}.get(
            reply.kind, DeviceError
        )
        if kind is not InputError:
            self.stop()
        raise kind(reply.text)

    def ask(self, request: msgspec.Struct, expected: type[R], seconds: float) -> R:
        self.send(request)
        return self.receive(expected, seconds)

    def was_cache_at_fault(self, attempt: Callable[[], object]) -> bool:
        """After a crash: whether `attempt` crashes again as things are, and not with empty compiler caches.

        Ours are then thrown away, and nobody is blamed. It is tried once: most crashes are real.
        """

        def succeeds() -> bool:
            self.stop()
            with suppress(DeviceError):
                attempt()
                return True
            return False

        tried, self._caches_were_tried = self._caches_were_tried, True
        if tried or succeeds():
            return False
        self._spare_caches = tempfile.TemporaryDirectory(prefix="kcert-caches-", ignore_cleanup_errors=True)
        if not succeeds():
            self._spare_caches = None
            return False
        for entry in (entry for name in _CACHES.values() for entry in cache_dir(name).iterdir()):
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)
        return True

    def stop(self) -> None:
        """End the process. The next request starts another."""
        process, self._process = self._process, None
        if process:
            kill_tree(process)
            with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot be reaped.
                process.wait(10)
            for pipe in (process.stdin, process.stdout):
                with suppress(OSError, RuntimeError):
                    cast(IO[bytes], pipe).close()

    def close(self) -> None:
        self._closed.set()
        self.stop()
        self._parent_thread.shutdown(wait=False)
        self._log.close()

    def _watch(self) -> None:
        """Time counts only while both processes run, so that a suspended job is not taken for a hung one."""
        watched, waited, before = 0, 0.0, time.monotonic()
        while not self._closed.wait(_TICK):
            process, now = self._process, time.monotonic()
            if watched != self._waits:
                watched, waited = self._waits, 0.0
            elif process and self._allowed < float("inf") and not is_stopped(process.pid):
                waited += min(now - before, 5 * _TICK)
            before = now
            if process and waited > self._allowed:
                self._hung = True
                kill_tree(process)
            elif process and process.poll() is not None:
                kill_tree(process)  # Its children may still hold the pipe open.

    def _post_mortem(self, process: subprocess.Popen[bytes], seconds: float) -> DeviceError:
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        code = process.returncode
        self.stop()
        if self._closed.is_set():
            raise KeyboardInterrupt
        if self._hung:
            return HungError(f"no answer within the time limit of {seconds:g} s")
        how = f"was killed by {_signal_name(-code)}" if code and code < 0 else f"exited with status {code}"
        last_words = last_line(self._log)
        return DeviceError(f"the worker {how}" + (f"; its last output: {last_words}" if last_words else ""))


def _enlarge(pipe: IO[bytes]) -> None:
    with suppress(ImportError, AttributeError, OSError):  # Linux alone can, and only within a user's quota.
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _signal_name(number: int) -> str:
    return {s.value: s.name for s in signal.Signals}.get(number, f"signal {number}")


class InProcess:
    """Stands in for a worker where the kernels are no device code, or live in the caller's own process."""

    generation = 1

    def __init__(self, answer: Callable[[Any], Iterator[Any]]) -> None:
        self._answer, self._replies = answer, deque[Any]()

    def start(self) -> None:
        pass

    def stop(self) -> None:
        self._replies.clear()

    def send(self, request: msgspec.Struct) -> None:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                self._replies.extend(self._answer(request))
            except DeviceError as error:
                self._replies.append(error)

    def receive(self, expected: type[R], seconds: float) -> R:
        if isinstance(reply := self._replies.popleft(), DeviceError):
            raise reply
        return cast(R, reply)

    def was_cache_at_fault(self, attempt: Callable[[], object]) -> bool:
        return False
