"""From executions to findings: the executor's faults, unwritten memory, and outputs that differ."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from basalt_cert.proofs.model import Finding, ProofVerdict
from basalt_cert.proofs.ptx.decide import Decider
from basalt_cert.proofs.ptx.execute import Call, Execution, Purpose, execute
from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.regions import Moved
from basalt_cert.proofs.ptx.routines import Routines
from basalt_cert.proofs.ptx.spec import Buffer
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused, RoundingDecides, Undecided
from basalt_cert.proofs.ptx.terms import (
    ARBITRARY,
    FLOATS,
    JUNK,
    Term,
    both,
    make,
    negate,
    source_of,
)
from basalt_cert.proofs.ptx.tickets import Tickets
from basalt_cert.proofs.ptx.unwritten import dependence, left_alone
from basalt_cert.proofs.ptx.values import as_float, as_kind, integer
from basalt_cert.proofs.ptx.witness import shown

_MAX_PER_KIND = 3
_MAX_UNDECIDED = 3
_MAX_RERUNS = 4


class Judge:
    def __init__(self, buffers: Mapping[str, Buffer], deadline: Deadline) -> None:
        self.buffers, self.deadline = buffers, deadline
        self.decider, self.routines = Decider(deadline), Routines()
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

    def run(self, calls: Sequence[Call], side: str, purpose: Purpose) -> Execution:
        """Again and again, for as long as a run has something to teach the next."""
        run = execute(calls, self.buffers, side, self.deadline, purpose, None, self._shows_bug)
        for _ in range(_MAX_RERUNS):
            if not _has_uncounted_tickets(run) and not any(
                map(self._has_reads_to_follow, run.memories.values())
            ):
                return run
            run = execute(calls, self.buffers, side, self.deadline, purpose, run, self._shows_bug)
        if _has_uncounted_tickets(run):  # Then accesses were left out, and nothing in the run can be trusted.
            run.memories, run.stop = (
                {},
                Refused(f"In the {side}, how many threads take a slot depends on their order"),
            )
        return run

    def _shows_bug(self, memory: Memory) -> bool:
        return any(
            self._is_bug(faults) for faults in memory.faults.groups.values() if memory.ends_the_run(faults[0])
        )

    def _has_reads_to_follow(self, memory: Memory) -> bool:
        groups = memory.faults.groups
        unfollowed = [key for key, faults in groups.items() if faults[0].unless_unused]
        others = (
            [key for key in groups if key not in unfollowed]
            if unfollowed and memory.racy_reads.followed
            else []
        )
        if any(self._is_bug(groups[key]) for key in others):  # That settles it, and they may be harmless.
            for key in unfollowed:
                del groups[key]
            return False
        return any(self._is_bug(groups[key]) for key in unfollowed)

    def _is_bug(self, faults: list[Fault]) -> bool:
        with suppress(Undecided):
            found = None if faults[0].doubt else self._occurrence(faults)
            return found is not None and not found[0].doubt
        return False

    def inspect(self, run: Execution, is_for_safety: bool = False) -> None:
        """What is wrong with one side, whatever the other does.

        For safety, no result is asked for: it may be left unwritten or depend on timing.
        """
        self.inspect_faults(run)
        for name, buffer in self.buffers.items() if not run.stop else ():
            if buffer.is_result or is_for_safety:
                self._inspect_results(run, name, is_for_safety)

    def inspect_faults(self, run: Execution) -> None:
        self.note_stop(run.stop)
        groups = [
            (key, group) for key, memory in run.memories.items() for group in memory.faults.groups.values()
        ]
        for key, faults in sorted(groups, key=lambda item: not item[1][0].is_certain):
            if sum(bug.kind == faults[0].kind for bug in self.bugs) < _MAX_PER_KIND:
                try:
                    self._settle(key, faults, run.memories[key].tickets)
                except Undecided:
                    message = f"It could not be decided whether, in the {key}, {faults[0].message}."
                    self.doubts.append(Finding(kind="undecided", message=message, where=faults[0].where))

    def _occurrence(self, faults: list[Fault]) -> tuple[Fault, dict[str, Any]] | None:
        """One of the faults that can happen, with the inputs that it takes."""
        if faults[0].is_certain:
            return faults[0], {}
        for condition, fault in {self.routines.named(_condition(fault)): fault for fault in faults}.items():
            self.deadline.check()
            # Stores that are equal but for rounding are as good as each other.
            if fault.unless_equal and self.decider.is_plainly_false(condition):
                continue
            if sample := self.decider.occurrence(condition):
                if condition.flags & ARBITRARY:
                    doubt = f"Whether that can happen depends on {source_of(condition, ARBITRARY).what}."
                    fault = replace(fault, doubt=doubt)
                return fault, {"inputs": sample.inputs(self.buffers, condition)}
        return None

    def _settle(self, key: str, faults: list[Fault], tickets: Tickets) -> None:
        if not (found := self._occurrence(faults)):
            return
        if found[0].doubt and tickets.in_our_order:
            found = self._occurrence([tickets.as_it_came(fault) for fault in reversed(faults)]) or found
        fault, witness = found
        message = f"In the {key}, {fault.message}."
        if not fault.doubt:
            witness = {"kernel": key} | fault.details | witness
            self.bugs.append(Finding(kind=fault.kind, message=message, where=fault.where, witness=witness))
        elif len(self.refusals) < _MAX_PER_KIND:
            self.refusals.append(
                Finding(kind="not_modelled", message=f"{message} {fault.doubt}", where=fault.where)
            )

    def _inspect_results(self, run: Execution, name: str, is_for_safety: bool) -> None:
        region, buffer = run.regions[name], self.buffers[name]
        # After a race, values come from just one of the possible orders, and say little.
        looks_for_junk, written = not any(bug.kind == "race" for bug in self.bugs), region.written()
        for index in written:
            self.deadline.check()
            if run.moved(name, index):  # Such a result holds nothing but inputs.
                continue
            term = run.result(name, index)
            if term.flags & ARBITRARY and not is_for_safety:
                source = source_of(term, ARBITRARY)
                raise Refused(f"In the {run.side}, {name}[{index}] depends on {source.what}", source.where)
            if term.flags & JUNK and looks_for_junk:
                first = as_kind(region.initial(index), buffer.kind)
                stored = left_alone(term, first) if is_for_safety and not buffer.is_given else term
                looks_for_junk = self._is_clean(run, name, index, self.routines.named(stored))
        if buffer.role == "output" and (missing := buffer.count - len(written)) and not is_for_safety:
            index = next((n for n, found in enumerate(written) if n != found), len(written))
            more = f", nor {missing - 1} more of its {buffer.count} cells" if missing > 1 else ""
            message = f"The {run.side} never writes {name}[{index}]{more}."
            witness = {"kernel": run.side, "buffer": name, "index": index, "cells": missing}
            self.bugs.append(Finding(kind="never_written", message=message, witness=witness))

    def _is_clean(self, run: Execution, name: str, index: int, term: Term) -> bool:
        cell = f"In the {run.side}, {name}[{index}]"
        try:
            found = dependence(term, self.decider)
        except Undecided:
            source = source_of(term, JUNK)
            message = f"{cell} may depend on {source.what}, which has no defined value."
            self.doubts.append(Finding(kind="undecided", message=message, where=run.last_store(name, index)))
            return False
        if found:
            before, after = (
                shown(bits, self.buffers[name]) for bits in (found.with_zeros, found.with_filling)
            )
            message = (
                f"{cell} depends on {found.source.what}, which has no defined value: it is {before} "
                f"if that is zeros, and {after} if it is bytes of {found.filling:#x}."
            )
            inputs, where = (
                found.sample.inputs(self.buffers, term),
                found.source.where or run.last_store(name, index),
            )
            witness = {"kernel": run.side, "buffer": name, "index": index, "inputs": inputs}
            kind = "race" if isinstance(found.source.owner, Fault) else "uninitialized_read"
            self.bugs.append(Finding(kind=kind, message=message, where=where, witness=witness))
        return not found

    def compare(self, reference: Execution, candidate: Execution) -> None:
        for name, buffer in self.buffers.items():
            written = {*reference.regions[name].written(), *candidate.regions[name].written()}
            seen: set[Hashable] = set()
            for index in sorted(written) if buffer.is_result else ():
                self.deadline.check()
                if (key := _up_to_offset(reference.moved(name, index), candidate.moved(name, index))) in seen:
                    continue
                if len(self.doubts) >= _MAX_UNDECIDED or self._differs(reference, candidate, name, index):
                    break
                seen |= {key} - {None}

    def _differs(self, reference: Execution, candidate: Execution, name: str, index: int) -> bool:
        a, b, where = (
            reference.result(name, index),
            candidate.result(name, index),
            candidate.last_store(name, index),
        )
        if a is b:
            return False
        a, b = self.routines.named(a), self.routines.named(b)
        try:
            sample = self.decider.difference(a, b)
        except RoundingDecides as reason:
            message = f"{name}[{index}] is equal over the reals, but rounding decides it: {reason}."
            self.doubts.append(Finding(kind="rounding", message=message, where=where))
            return True
        except Undecided:
            message = (
                f"{name}[{index}] was not proved equal, and on no input tried does it differ by more than "
                "the rounding of constants or the error of a math routine."
            )
            self.doubts.append(Finding(kind="undecided", message=message))
            return False
        if sample is None:
            return False
        expected, got = (shown(sample.rounded.bits(term), self.buffers[name]) for term in (a, b))
        witness = {"buffer": name, "index": index, "reference": expected, "candidate": got}
        message = f"{name}[{index}] is {got} in the candidate and {expected} in the reference."
        inputs = {"inputs": sample.inputs(self.buffers, a, b)}
        self.bugs.append(
            Finding(kind="output_differs", message=message, where=where, witness=witness | inputs)
        )
        return True


def _has_uncounted_tickets(run: Execution) -> bool:
    return any(memory.tickets.need_another_run for memory in run.memories.values())


def _up_to_offset(a: Moved | None, b: Moved | None) -> Hashable:
    """Two pairs of results share this if an offset in each input buffer turns one pair into the other."""
    if not a or not b:
        return None
    others = dict(b.offsets)
    return a.template, b.template, *((name, at - others[name]) for name, at in a.offsets if name in others)


def _condition(fault: Fault) -> Term:
    if fault.unless_equal is None:
        return as_kind(fault.condition, "pred")
    a, b, width = fault.unless_equal
    kind = next((value.kind for value in (a, b) if isinstance(value, Term) and value.kind in FLOATS), None)
    equal = make("eq", "pred", as_float(a, kind), as_float(b, kind)) if kind else integer("ieq", width)(a, b)
    return as_kind(both(fault.condition, negate(equal)), "pred")
