"""kcert's side of the worker: start it, hold it to a time limit, and replace it when it dies."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Self, TypeVar, cast

import msgspec

from basalt_cert.errors import DeviceError, InputError
from basalt_cert.home import cache_dir
from basalt_cert.processes import command_serving, kill_group, last_line
from basalt_cert.runner.messages import Reply, Request, Trouble, receive, send

R = TypeVar("R")

_PIPE_BYTES = 1 << 18  # Most calls then cross in one write.
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
_PR_SET_PDEATHSIG = 1


class HungError(DeviceError):
    """The worker passed its time limit and was killed."""


def end_with_parent(how: signal.Signals) -> None:
    """If kcert is killed outright, a hung kernel must not outlive it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, how)


def _environment() -> dict[str, str]:
    defaults = {
        "POCL_CACHE_DIR": str(cache_dir("pocl")),
        "CUPY_CACHE_DIR": str(cache_dir("cupy")),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_dir("inductor")),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin between calls would starve the judge.
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "PYOPENCL_NO_CACHE": "1",  # Drivers keep their own.
    }
    # PoCL links with `ld`, and a scheduler's health check may give us no PATH.
    path = os.pathsep.join(filter(None, [os.environ.get("PATH"), os.defpath]))
    return {**defaults, **os.environ, "PATH": path}


class Worker:
    def __init__(self) -> None:
        self.generation = 0  # how many processes have been started
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        self._deadline = float("inf")
        self._hung = False
        self._closed = threading.Event()
        # Linux ends the worker with the thread that started it, so that thread must last.
        self._parent_thread = ThreadPoolExecutor(1)
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> subprocess.Popen[bytes]:
        if self._closed.is_set():
            raise KeyboardInterrupt  # Another thread is shutting the run down.
        if self._process is None:
            self._log.truncate(0)
            self._log.seek(0)
            # In a session of its own, so that Ctrl-C reaches kcert alone and we can kill its children too.
            self._process = self._parent_thread.submit(
                subprocess.Popen,
                command_serving("basalt_cert.runner.serve"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=_environment(),
                pipesize=_PIPE_BYTES,
                start_new_session=True,
            ).result()
            self.generation += 1
        return self._process

    def ask(self, request: Request, expected: type[R], seconds: float) -> R:
        process = self.start()
        self._hung, self._deadline = False, time.monotonic() + seconds
        try:
            send(cast(IO[bytes], process.stdin), request)
            reply = receive(cast(IO[bytes], process.stdout), _REPLIES)
        except (EOFError, OSError, ValueError, MemoryError, OverflowError) as error:
            raise self._post_mortem(process, seconds) from error
        finally:
            self._deadline = float("inf")
        if isinstance(reply, expected):
            return reply
        if isinstance(reply, Trouble) and reply.users_fault:
            raise InputError(reply.text)
        self.stop()
        raise DeviceError(reply.text if isinstance(reply, Trouble) else "the worker gave a garbled reply")

    def stop(self) -> None:
        """End the process. The next request starts another."""
        process, self._process = self._process, None
        if process:
            kill_group(process)
            with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot be reaped.
                process.wait(10)
            for pipe in (process.stdin, process.stdout):
                with suppress(OSError):
                    cast(IO[bytes], pipe).close()

    def close(self) -> None:
        self._closed.set()
        self.stop()
        self._parent_thread.shutdown(wait=False)
        self._log.close()

    def _watch(self) -> None:
        while not self._closed.wait(0.1):
            process = self._process
            if process and time.monotonic() > self._deadline:
                self._hung = True
                kill_group(process)
            elif process and process.poll() is not None:
                kill_group(process)  # Its children may still hold the pipe open.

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


def _signal_name(number: int) -> str:
    return {s.value: s.name for s in signal.Signals}.get(number, f"signal {number}")
