"""A stack that lives in a worker, seen from outside."""

from collections import Counter
from itertools import count
from typing import Any, Protocol, TypeVar

import numpy as np

from basalt_cert.contract.model import Layout
from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.numerics.ops import Args
from basalt_cert.runner.messages import Call, Load, Loaded, Outcome, Packed, Repeat, Repeated, Request
from basalt_cert.stacks.catalogue import compiles_slowly
from basalt_cert.stacks.model import StackSpec

CALL_SECONDS = 30.0
LOAD_SECONDS = 120.0  # A framework's first import from a cold disk is slow.

PATIENCE = 20  # times the limit, for a call that compiles a library or fills gigabytes

_LARGE_BYTES = 1 << 25

R = TypeVar("R")

_slots = count()


class Server(Protocol):
    generation: int

    def start(self) -> object: ...

    def stop(self) -> None: ...

    def ask(self, request: Request, expected: type[R], seconds: float) -> R: ...


class RemoteStack:
    def __init__(
        self, worker: Server, spec: StackSpec, device: Device, seconds: float = CALL_SECONDS
    ) -> None:
        self.spec, self.device = spec, device
        self.calls: Counter[str] = Counter()  # by op, in the present process
        self._worker, self._seconds, self._slot = worker, seconds, next(_slots)
        self._latest = ""  # the op that was called last
        self.info = self._load()
        self.declarations: tuple[Declaration, ...] = ()  # Calibration ignores them; a subject sets them.

    def offers(self, op: str, dtype: str) -> bool:
        return (op, dtype) in self.info.checks

    def behaviour(self, op: str, dtype: str) -> Behaviour:
        return behaviour_of(self.declarations, op, dtype)

    def _load(self) -> Loaded:
        limit = LOAD_SECONDS * self._seconds / CALL_SECONDS
        info = self._worker.ask(Load(self._slot, self.spec, self.device), Loaded, max(limit, 10))
        self._generation = self._worker.generation
        self.calls.clear()
        return info

    def call(self, op: str, args: Args, result_dtype: str, layout: Layout = "dense", **how: Any) -> Outcome:
        self._worker.start()
        if self._generation != self._worker.generation:
            try:
                self._load()
            except InputError as error:  # It loaded before, so this is no longer bad usage.
                raise DeviceError(str(error)) from error
        packed = tuple(Packed.of(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
        self.calls[op] += 1
        self._latest = op
        large = layout == "huge" or any(
            len(arg.data) > _LARGE_BYTES for arg in packed if isinstance(arg, Packed)
        )
        seconds = self._seconds * (PATIENCE if large or compiles_slowly(self.spec) else 1)
        outcome = self._worker.ask(
            Call(self._slot, op, packed, result_dtype, layout, **how), Outcome, seconds
        )
        if outcome.spoiled:
            self._worker.stop()
        return outcome

    def repeat(self, seconds: float) -> Repeated:
        """The latest call, which must have been made with `keep`."""
        repeated = self._worker.ask(Repeat(self._slot, seconds), Repeated, seconds + self._seconds)
        self.calls[self._latest] += repeated.calls
        return repeated
