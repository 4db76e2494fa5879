"""From executions to findings: the executor's faults, unwritten memory, and outputs that differ."""

from collections.abc import Mapping
from typing import Any

from basalt_cert.proofs.model import Finding, ProofVerdict
from basalt_cert.proofs.ptx.decide import Decider
from basalt_cert.proofs.ptx.execute import Execution
from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.routines import Routines
from basalt_cert.proofs.ptx.spec import Buffer
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused, Undecided
from basalt_cert.proofs.ptx.terms import (
    FLOATS,
    JUNK,
    ORDERED,
    Junk,
    Term,
    Value,
    both,
    either,
    make,
    negate,
    variables,
)
from basalt_cert.proofs.ptx.values import as_float, as_kind, integer
from basalt_cert.proofs.ptx.witness import Sample, shown

_JUNK_BYTES = (0x3C, 0x7B, 0xFB, 0xFF)  # In every float format: small, huge, hugely negative, and NaN.
_MAX_PER_KIND = 3
_MAX_UNDECIDED = 3


class Judge:
    def __init__(self, buffers: Mapping[str, Buffer], deadline: Deadline) -> None:
        self.buffers, self.deadline = buffers, deadline
        self.decider, self.routines = Decider(deadline), Routines(deadline)
        self.bugs: list[Finding] = []
        self.refusals: list[Finding] = []
        self.doubts: list[Finding] = []

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.bugs, *self.refusals, *self.doubts)

    @property
    def verdict(self) -> ProofVerdict:
        return (
            "refuted" if self.bugs else "refused" if self.refusals else "unknown" if self.doubts else "proved"
        )

    def note_stop(self, stop: Exception | None) -> None:
        if isinstance(stop, Refused):
            self.refusals.append(Finding(kind="not_modelled", message=f"{stop}.", where=stop.where))
        elif isinstance(stop, LimitReached):
            self.doubts.append(Finding(kind=stop.kind, message=str(stop), where=stop.where))

    def inspect(self, run: Execution) -> None:
        """What is wrong with one kernel, whatever the other does."""
        self.note_stop(run.stop)
        for (kind, where), faults in sorted(
            run.faults.groups.items(), key=lambda item: not item[1][0].is_certain
        ):
            if sum(bug.kind == kind for bug in self.bugs) < _MAX_PER_KIND:
                try:
                    self._settle(run, faults)
                except Undecided:
                    message = f"It could not be decided whether, in the {run.side}, {faults[0].message}."
                    self.doubts.append(Finding(kind="undecided", message=message, where=where))
        if not run.stop:
            for name, buffer in self.buffers.items():
                if buffer.is_result:
                    self._inspect_results(run, name)

    def _settle(self, run: Execution, faults: list[Fault]) -> None:
        fault, witness = faults[0], dict[str, Any]()
        if not fault.is_certain:
            conditions = {self.routines.named(_condition(fault)): fault for fault in faults}
            left = [condition for condition in conditions if not self.decider.is_plainly_false(condition)]
            any_left: Value = 0
            for condition in left:
                any_left = either(any_left, condition)
            sample = self.decider.occurrence(as_kind(any_left, "pred")) if left else None
            if sample is None:
                return
            condition = next(filter(sample.exact.value, left))
            fault, witness = conditions[condition], {"inputs": sample.inputs(self.buffers, condition)}
            if condition.flags & ORDERED:
                raise Undecided
        message = f"In the {run.side}, {fault.message}."
        if fault.kind == "race" and run.has_fence:
            message += " Memory fences might order them, and are not modelled."
            self.refusals.append(Finding(kind="not_modelled", message=message, where=fault.where))
        else:
            witness = {"kernel": run.side} | fault.details | witness
            self.bugs.append(Finding(kind=fault.kind, message=message, where=fault.where, witness=witness))

    def _inspect_results(self, run: Execution, name: str) -> None:
        unwritten, has_junk_bug, count = [], False, self.buffers[name].count
        for index in range(count):
            self.deadline.check()
            if run.is_unwritten(name, index):
                unwritten.append(index)
            elif (term := run.result(name, index)).flags & ORDERED:
                source = next(v.data for v in variables(term) if v.flags & ORDERED)
                reason = f"In the {run.side}, {name}[{index}] depends on {source.what}, and so on timing"
                raise Refused(reason, source.where)
            elif term.flags & JUNK and not has_junk_bug and not self._has_strayed():
                term = self.routines.named(term)
                has_junk_bug = any(
                    self._shows_junk(run, name, index, term, s) for s in self.decider.samples[:4]
                )
        if unwritten:
            more = f", nor {len(unwritten) - 1} more of its {count} cells" if unwritten[1:] else ""
            message = f"The {run.side} never writes {name}[{unwritten[0]}]{more}."
            witness = {"kernel": run.side, "buffer": name, "index": unwritten[0], "cells": len(unwritten)}
            self.bugs.append(Finding(kind="never_written", message=message, witness=witness))

    def _has_strayed(self) -> bool:
        """After a race, values come from just one of the possible orders, and say little."""
        return any(bug.kind == "race" for bug in self.bugs)

    def _shows_junk(self, run: Execution, name: str, index: int, term: Term, sample: Sample) -> bool:
        zeroed = sample.with_junk(0, term)
        for byte in _JUNK_BYTES:
            filled = sample.with_junk(byte, term)
            before, after = (shown(s.rounded.bits(term), self.buffers[name]) for s in (zeroed, filled))
            if before != after:
                source: Junk = next(v.data for v in filled.values if isinstance(v.data, Junk))
                message = (
                    f"In the {run.side}, {name}[{index}] depends on {source.what}, which was never written: "
                    f"it is {before} if that memory holds zeros, and {after} if it holds bytes of {byte:#x}."
                )
                inputs = sample.inputs(self.buffers, term)
                witness = {"kernel": run.side, "buffer": name, "index": index, "inputs": inputs}
                self.bugs.append(
                    Finding(kind="uninitialized_read", message=message, where=source.where, witness=witness)
                )
                return True
        return False

    def compare(self, reference: Execution, candidate: Execution) -> None:
        for name, buffer in self.buffers.items():
            for index in range(buffer.count if buffer.is_result else 0):
                self.deadline.check()
                if len(self.doubts) >= _MAX_UNDECIDED or self._differs(reference, candidate, name, index):
                    break

    def _differs(self, reference: Execution, candidate: Execution, name: str, index: int) -> bool:
        a, b = reference.result(name, index), candidate.result(name, index)
        if a is b:
            return False
        a, b = self.routines.named(a), self.routines.named(b)
        try:
            sample = self.decider.difference(a, b)
        except Undecided:
            message = (
                f"{name}[{index}] was not proved equal, and on no input tried does it differ by more than "
                "the rounding of constants or the error of a math routine."
            )
            self.doubts.append(Finding(kind="undecided", message=message))
            return False
        if sample is None:
            return False
        for run, term in ((reference, a), (candidate, b)):
            if term.flags & JUNK and self._shows_junk(run, name, index, term, sample):
                return True
        expected, got = (shown(sample.rounded.bits(term), self.buffers[name]) for term in (a, b))
        witness = {"buffer": name, "index": index, "reference": expected, "candidate": got}
        message = f"{name}[{index}] is {got} in the candidate and {expected} in the reference."
        inputs = {"inputs": sample.inputs(self.buffers, a, b)}
        where = candidate.last_store(name, index)
        self.bugs.append(
            Finding(kind="output_differs", message=message, where=where, witness=witness | inputs)
        )
        return True


def _condition(fault: Fault) -> Term:
    if fault.unless_equal is None:
        return as_kind(fault.condition, "pred")
    a, b, width = fault.unless_equal
    kind = next((value.kind for value in (a, b) if isinstance(value, Term) and value.kind in FLOATS), None)
    equal = make("eq", "pred", as_float(a, kind), as_float(b, kind)) if kind else integer("ieq", width)(a, b)
    return as_kind(both(fault.condition, negate(equal)), "pred")
