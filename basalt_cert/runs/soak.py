"""Hunts silent data corruption: the same products again and again, with every bit of each checked."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from basalt_cert.certificate.model import Event, EventKind, Predicate, Soak, now
from basalt_cert.contract.case import Case
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import Contract
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.diagnose.explain import witness
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.judge.claims import Assessment
from basalt_cert.judge.findings import Fault, Finding
from basalt_cert.judge.results import Witness
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.numerics.formats import DTYPES, FORMATS, Array, bits_of, wide
from basalt_cert.numerics.freivalds.screen import screen_exactly
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.model import Args
from basalt_cert.privacy import scrub
from basalt_cert.runs.record import Evidence, contract_records, record
from basalt_cert.runs.settings import Progress, Settings
from basalt_cert.runs.subjects import Subject, open_stack, stack_record
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import Call, Outcome, Status
from basalt_cert.worker.remote import RemoteStack

MAX_EVENTS = 1000
RERUNS = 3

_EXACT, _DENSE = "exact.odd", "normal"
_SMALLEST, _LARGEST = 64, 8192
_CALL_SECONDS = 0.02  # The size grows until one product takes about this long.
_BURST_SECONDS = 0.25  # at least; and long enough to dwarf the making of its inputs
_MAX_ERRORS_IN_A_ROW = 3
_MAX_DECLINED_IN_A_ROW = 100


class _Declined(Exception):
    """The stack does not take this case."""


def soak(subject: Subject, seconds: float, settings: Settings, progress: Progress) -> Predicate:
    """Ctrl-C ends it early, and what was done is returned."""
    # Its cases are this contract's, so that `replay` can run them.
    contract = next(c for c in shipped_contracts() if c.terms.postcondition.relation == "repeatable")
    created, cut_short = now(), []
    with Worker() as worker:
        stack = open_stack(worker, subject, shipped_ops(), settings.call_seconds)
        tested = stack_record(subject.spec, stack)
        dtypes = [dtype for dtype in DTYPES if stack.offers("matmul", dtype)]
        if not dtypes:
            raise InputError(f"{tested.name} offers no matmul, and that is what a soak runs")
        hunt = _Hunt(stack, contract, settings.seed, seconds, dict.fromkeys(dtypes, _SMALLEST))
        task, total = f"soaking {tested.name} on {stack.device.id}", max(1, round(seconds))
        try:
            for case in hunt.cases():
                progress(task, hunt.summary, min(int(hunt.elapsed), total - 1), total)
                hunt.run(case)
        except KeyboardInterrupt:
            cut_short.append(f"it was interrupted after {hunt.elapsed:.0f} of {seconds:g} s")
    progress(task, hunt.summary, total, total)
    result = Soak(
        vendor=vendor_of(stack.device),
        device=stack.device,
        stack=tested,
        seconds=round(hunt.elapsed, 1),
        calls={dtype: hunt.calls[dtype] for dtype in dtypes},
        operations=float(f"{hunt.operations:.4g}"),
        events=tuple(hunt.events),
    )
    reasons = cut_short or list(filter(None, [hunt.reason_to_stop]))
    return record(
        created, hunt.elapsed, settings, contract_records([contract]), reasons, Evidence(soaks=(result,))
    )


@dataclass
class _Hunt:
    stack: RemoteStack
    contract: Contract
    seed: int
    seconds: float
    sizes: dict[str, int]  # the largest so far, by dtype
    calls: Counter[str] = field(default_factory=Counter)
    settled: set[str] = field(default_factory=set)  # the dtypes whose size has stopped growing
    operations: float = 0.0
    events: list[Event] = field(default_factory=list)
    errors_in_a_row: int = 0
    declined_in_a_row: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def summary(self) -> str:
        return f"{self.calls.total():,} products checked, events: {len(self.events):,}"

    @property
    def reason_to_stop(self) -> str:
        if len(self.events) >= MAX_EVENTS:
            return f"it stopped at the limit of {MAX_EVENTS:,} events"
        if self.errors_in_a_row >= _MAX_ERRORS_IN_A_ROW:
            return f"it stopped after {_MAX_ERRORS_IN_A_ROW} errors in a row"
        return "the stack declines its cases" if self.declined_in_a_row >= _MAX_DECLINED_IN_A_ROW else ""

    def cases(self) -> Iterator[Case]:
        """Large products load the device, and small ones make many calls. Dense ones toggle every bit."""
        dtypes = list(self.sizes)
        for number in count():
            if self.elapsed >= self.seconds or self.reason_to_stop:
                return
            dtype, turn = dtypes[number % len(dtypes)], number // len(dtypes) % 4
            size = _SMALLEST if turn == 3 else self.sizes[dtype]
            steady = self.stack.behaviour("matmul", dtype).determinism != "none"
            # With no more terms than the dtype can count, even a narrow accumulator gives the exact result.
            sizes = {"M": size, "K": min(size, 2 ** FORMATS[dtype].bits), "N": size}
            probe = _DENSE if turn == 2 and steady else _EXACT
            yield Case(
                self.contract.id,
                self.stack.catalogue["matmul"],
                dtype,
                sizes,
                "",
                "dense",
                probe,
                "",
                self.seed + number,
            )

    def run(self, case: Case) -> None:
        try:
            self._burst(case)
            self.errors_in_a_row = self.declined_in_a_row = 0
        except _Declined:
            self.declined_in_a_row += 1
            self.sizes[case.dtype] = max(_SMALLEST, self.sizes[case.dtype] // 2)
        except DeviceError as error:
            self.errors_in_a_row += 1
            found = Witness(case=case.id, fault="error", detail=scrub(str(error)))
            self._note("error", case, found, self.elapsed)

    def _burst(self, case: Case) -> None:
        before, args = time.monotonic(), case.inputs()
        first = self._call(case, args)
        if case.probe == _EXACT and _first_wrong(args, first):
            self._examine(case, args, [first])
            return
        started = time.monotonic()
        repeats = self.stack.repeat(
            min(self._burst_seconds(case, started - before), self.seconds - self.elapsed)
        )
        self._count(case, repeats.calls)
        size, brisk = case.sizes["M"], 4 * (time.monotonic() - started) < _CALL_SECONDS * repeats.calls
        if repeats.odd:
            self._examine(case, args, [first, self._result(case, repeats.odd)])
        elif size == self.sizes[case.dtype] and brisk and size < _LARGEST:
            self.sizes[case.dtype] = 2 * size
        elif size == self.sizes[case.dtype]:
            self.settled.add(case.dtype)

    def _burst_seconds(self, case: Case, preparation: float) -> float:
        """Short while the size is still being found."""
        return max(_BURST_SECONDS, 10 * preparation) if case.dtype in self.settled else _CALL_SECONDS

    def _call(self, case: Case, args: Args) -> Array:
        result = self._result(case, self.stack.call(Call("matmul", args, keep=True)))
        self._count(case, 1)
        return result

    def _result(self, case: Case, outcome: Outcome) -> Array:
        if outcome.status == Status.DECLINED:
            raise _Declined
        if [(y.dtype, y.shape) for y in outcome.results] != [
            (case.dtype, (case.sizes["M"], case.sizes["N"]))
        ]:
            raise DeviceError(
                f"the kernel gave no usable result: {outcome.text or 'its shape or dtype is wrong'}"
            )
        return outcome.results[0].array()

    def _count(self, case: Case, calls: int) -> None:
        self.calls[case.dtype] += calls
        self.operations += calls * 2.0 * case.sizes["M"] * case.sizes["K"] * case.sizes["N"]

    def _examine(self, case: Case, args: Args, seen: Sequence[Array]) -> None:
        """Run the case again. A fault that then stays away is transient."""
        seconds, calls_before = self.elapsed, self.stack.calls["matmul"] - 1
        results = [*seen, *(self._call(case, args) for _ in range(RERUNS))]
        if case.probe == _EXACT:
            findings = [_first_wrong(args, result) for result in results]
        else:
            usual = max(
                results, key=lambda result: sum(result.tobytes() == other.tobytes() for other in results)
            )
            findings = [_first_unlike(usual, result) for result in results]
        if wrong := list(filter(None, findings)):
            failure = Judgement(case, Ending.FAILED, Assessment(wrong[0]), calls_before=calls_before)
            self._note("repeatable" if len(wrong) > 1 else "transient", case, witness(failure), seconds)

    def _note(self, kind: EventKind, case: Case, found: Witness, seconds: float) -> None:
        self.events.append(Event(kind=kind, seconds=round(seconds, 1), dtype=case.dtype, witness=found))


@np.errstate(all="ignore")
def _first_wrong(args: Args, result: Array) -> Finding | None:
    a, b = args
    for row in np.flatnonzero(screen_exactly(a, b, result, 1.0, np.random.default_rng()))[:1]:
        expected = wide(a[row]) @ wide(b)
        column = int(np.argmax(wide(result[row]) != expected))
        return Finding(
            Fault.VALUE, "", (int(row), column), np.asarray(result[row, column]), expected[column], 0.0
        )
    return None


def _first_unlike(usual: Array, result: Array) -> Finding | None:
    for cell in map(tuple, np.argwhere(bits_of(usual) != bits_of(result))[:1].tolist()):
        when = "as in other calls with the same inputs"
        return Finding(Fault.BITS, "", cell, np.asarray(result[cell]), float(usual[cell]), 0.0, when=when)
    return None
