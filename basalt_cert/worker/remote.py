"""A stack that lives in a worker, seen from outside."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from msgspec.structs import replace

from basalt_cert.contract.case import Case
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.domain import Domain
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import FILE, Form, StackSpec
from basalt_cert.trials.recorded import Packed
from basalt_cert.worker import protocol as p
from basalt_cert.worker.process import Server

CALL_SECONDS = 30.0
LOAD_SECONDS = 120.0  # A framework's first import from a cold disk is slow.
PATIENCE = 20  # times the limit, for a call that compiles a library or fills gigabytes
_LARGE_BYTES = 1 << 25
_slots = count()


class RemoteStack:
    def __init__(
        self,
        worker: Server,
        spec: StackSpec,
        device: Device,
        catalogue: Catalogue,
        seconds: float = CALL_SECONDS,
    ) -> None:
        self.spec, self.device, self.catalogue = spec, device, catalogue
        self.calls: Counter[str] = Counter()  # that have been answered, by op, in the present process
        self.declarations: tuple[Declaration, ...] = ()  # Calibration ignores them; a subject sets them.
        self._worker, self._seconds, self._slot = worker, seconds, next(_slots)
        self._load_request = p.Load(
            self._slot, spec, device, {name: Form.of(op) for name, op in catalogue.items()}
        )
        self._unanswered: deque[p.Call] = deque()
        self._configurations: dict[str, dict[str, None]] = {}  # by op, as far as its calls have shown
        self._behaviours: dict[object, Behaviour] = {}
        self._latest, self._is_sent = "", False
        self._is_slow = spec.kind in libraries() and spec.mode in libraries()[spec.kind].slow_modes
        try:
            self.info = self._load()
        except DeviceError as error:
            if (
                type(error) is not DeviceError
                or spec.kind == FILE
                or not worker.was_cache_at_fault(self._load)
            ):
                raise
            self.info = self._load()
        if self.info.on_host:
            self.device = host_device()

    def offers(self, op: str, dtype: str) -> bool:
        return (op, dtype) in self.info.checks

    def behaviour(self, op: str, dtype: str, sizes: Sizes | None = None) -> Behaviour:
        shape = (sizes or {}).items()
        fitting = tuple(n for n, each in enumerate(self.declarations) if each.sizes.items() <= shape)
        key = op, dtype, id(self.declarations), fitting
        if key not in self._behaviours:
            self._behaviours[key] = behaviour_of([self.declarations[n] for n in fitting], op, dtype)
        return self._behaviours[key]

    def behaviour_in(self, case: Case) -> Behaviour:
        return self.behaviour(case.op.name, case.dtype, case.sizes)

    def schedules(self, op: str) -> tuple[str, ...]:
        return *self.info.schedules.get(op, ()), *self._configurations.get(op, ())

    def domain(self, op: str) -> Domain:
        return self.info.domains.get(op, Domain())

    def _load(self) -> p.Loaded:
        self._worker.send(self._load_request)
        info = self._worker.receive(p.Loaded, max(LOAD_SECONDS * self._seconds / CALL_SECONDS, 10))
        self._generation = self._worker.generation
        self.calls.clear()
        return info

    def _ensure_loaded(self) -> None:
        self._worker.start()
        if self._generation != self._worker.generation:
            try:
                self._load()
            except InputError as error:  # It loaded before, so this is no longer bad usage.
                raise DeviceError(str(error)) from error

    def _send(self, calls: Sequence[p.Call]) -> None:
        self._ensure_loaded()
        places: dict[int, int] = {}
        arrays: list[Packed] = []

        def sent(arg: Any) -> Any:
            if not isinstance(arg, np.ndarray):
                return arg
            if id(arg) not in places:
                places[id(arg)] = len(arrays)
                arrays.append(Packed.of(arg))
            return [places[id(arg)]]

        self._worker.send(
            p.Batch(self._slot, arrays, [replace(c, args=tuple(map(sent, c.args))) for c in calls])
        )

    def submit(self, calls: Sequence[p.Call]) -> None:
        """Start on these calls. `outcome` must then be asked once for each, unless it raises."""
        self._unanswered, self._is_sent = deque(calls), False
        try:
            self._send(calls)
            self._is_sent = True
        except DeviceError:
            return  # `outcome` tries again, and lays the error at the first call.

    def outcome(self) -> p.Outcome:
        call = self._unanswered[0]
        try:
            if not self._is_sent:
                self._send(self._unanswered)
            outcome = self._receive(call)
        except DeviceError as error:
            has_caches = self.spec.kind != FILE or not self.info.on_host
            if type(error) is not DeviceError or not has_caches:
                raise
            if not self._worker.was_cache_at_fault(partial(self._alone, call)):
                raise
            self._send(self._unanswered)
            outcome = self._receive(call)
        self._unanswered.popleft()
        self._latest, self._is_sent = call.op, not outcome.spoiled
        self.calls[call.op] += 1
        self._configurations.setdefault(call.op, {}).update(dict.fromkeys(outcome.configurations))
        if outcome.spoiled:
            self._worker.stop()
        return outcome

    def _receive(self, call: p.Call) -> p.Outcome:
        is_large = call.padding or any(getattr(arg, "nbytes", 0) > _LARGE_BYTES for arg in call.args)
        return self._worker.receive(p.Outcome, self._seconds * (PATIENCE if is_large or self._is_slow else 1))

    def _alone(self, call: p.Call) -> None:
        self._send([call])
        self._receive(call)

    def call(self, call: p.Call) -> p.Outcome:
        self.submit([call])
        return self.outcome()

    def repeat(self, seconds: float) -> p.Repeated:
        """The latest call, which must have been made with `keep`."""
        self._worker.send(p.Repeat(self._slot, seconds))
        repeated = self._worker.receive(p.Repeated, seconds + self._seconds)
        self.calls[self._latest] += repeated.calls
        return repeated

    def described(self) -> p.Described:
        self._ensure_loaded()
        self._worker.send(p.Describe(self._slot))
        return self._worker.receive(p.Described, LOAD_SECONDS)
