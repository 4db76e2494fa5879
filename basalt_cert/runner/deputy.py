"""A second judge in a process of its own, with its own workers, since oracles hold the interpreter's lock.

No device code runs in it, so unlike a worker it is trusted, and it answers in pickles.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, Self, cast

from threadpoolctl import threadpool_limits

from basalt_cert.certificate.model import Check, Traits
from basalt_cert.contract.model import Contract
from basalt_cert.errors import DeviceError, KcertError
from basalt_cert.processes import command_serving
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.check import Checker
from basalt_cert.runner.lanes import tune_allocator
from basalt_cert.runner.settings import Settings
from basalt_cert.runner.subjects import Subject, open_stack
from basalt_cert.runner.worker import Worker, end_with_parent


class Deputy:
    """Stands in for a `Checker`. It starts to load the stack at once."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command_serving(__name__), stdin=pipe, stdout=pipe, start_new_session=True
        )
        self._requests, self._replies = (
            cast(IO[bytes], self._process.stdin),
            cast(IO[bytes], self._process.stdout),
        )
        _send(self._requests, (subject, settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def has_loaded(self) -> bool:
        """Ask once. A stack may load a first time and not a second, as when memory is short."""
        with suppress(EOFError):
            return bool(pickle.load(self._replies))
        return False

    def check(self, contract: Contract, op: str, dtype: str) -> Check:
        return cast(Check, self._ask("check", contract, op, dtype))

    def fingerprint(self, op: str, checks: Sequence[Check]) -> dict[str, Traits]:
        return cast(dict[str, Traits], self._ask("fingerprint", op, checks))

    def _ask(self, *request: object) -> Any:
        try:
            _send(self._requests, request)
            reply = pickle.load(self._replies)
        except (EOFError, OSError) as error:
            raise DeviceError("kcert's second judging process ended early; memory may be short") from error
        if isinstance(reply, KcertError):
            raise reply
        return reply


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that the workers are closed.
    end_with_parent(signal.SIGTERM)
    tune_allocator()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt, KcertError), threadpool_limits(1, "blas"):
        _judge(sys.stdin.buffer, sys.stdout.buffer)
    os._exit(0)


def _judge(requests: IO[bytes], replies: IO[bytes]) -> None:
    subject, settings = pickle.load(requests)
    with Worker() as tested, Worker() as control:
        checker = Checker(
            open_stack(tested, subject, settings.call_seconds), Calibrator(control, settings), settings
        )
        reply: object = True
        while True:
            _send(replies, reply)
            method, *args = pickle.load(requests)
            try:
                reply = getattr(checker, method)(*args)
            except KcertError as error:
                reply = error
