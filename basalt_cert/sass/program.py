"""Kernels as arrays: each instruction's control bits, registers and successors."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.cubin import WORD_BYTES, Kernel
from basalt_cert.sass.forms import Decoder, Form
from basalt_cert.sass.jit import compiled, helper

Records = NDArray[Any]
Indices = NDArray[np.int64]

_RETURN_ADDRESS_REACH = 64  # In instructions.


@dataclass(frozen=True)
class Program:
    """Many kernels end to end. No edge leads from one into another."""

    words: encoding.Words
    starts: Indices  # Of each kernel, and the end of the last.
    decoded: list[Form]
    forms: Records  # The same, packed.
    steps: Records
    uses: Records
    edges: Indices
    unchecked: dict[int, Counter[str]]  # By kernel.

    def is_known(self, index: int) -> bool:
        return bool(self.forms["known"][self.steps["form"][index]])

    def uses_of(self, index: int) -> Records:
        return self.uses[self.steps["first_use"][index] : self.steps["end_use"][index]]

    def kernel_of(self, index: int) -> int:
        return int(self.starts.searchsorted(index, "right")) - 1


def build_program(kernels: Sequence[Kernel], decoder: Decoder) -> Program:
    arch = decoder.table.arch
    words = encoding.as_words(b"".join(kernel.code for kernel in kernels))
    starts = np.cumsum([0, *(len(kernel.code) // WORD_BYTES for kernel in kernels)])
    keys = encoding.form_keys(words, arch)
    distinct = np.unique(keys)
    decoded = decoder.forms(distinct.tolist())
    forms, slots = _pack(decoded)
    form_of = distinct.searchsorted(keys)

    steps = np.zeros(len(words), layout.STEP)
    uses = np.empty((forms["end_slot"] - forms["first_slot"])[form_of].sum(), layout.USE)
    steps["form"] = form_of
    steps["stall"] = encoding.STALL.of(words)
    steps["waits"] = encoding.WAITS.of(words)
    steps["write_scoreboard"] = encoding.WRITE_SCOREBOARD.of(words)
    steps["read_scoreboard"] = encoding.READ_SCOREBOARD.of(words)
    _expand(words.view(np.int64), forms, slots, steps, uses)
    uses = uses[: steps["end_use"].max(initial=0)]  # RZ and PT have taken no room.
    edges, lost = _link(kernels, words, starts, steps, arch)
    steps["premise"] = layout.ALWAYS
    for index in np.flatnonzero(encoding.clears_predicates(words) & (steps["guard"] >= 0)).tolist():
        _note_premises(steps, uses, index)

    unknown = np.flatnonzero(~forms["known"][form_of])
    unchecked: dict[int, Counter[str]] = defaultdict(Counter)
    for indices, remark in ((unknown, ""), (lost, " to an unknown target")):
        owners = starts.searchsorted(indices, "right") - 1
        for kernel, form in zip(owners.tolist(), form_of[indices].tolist(), strict=True):
            unchecked[kernel][decoded[form].name + remark] += 1
    return Program(words, starts, decoded, forms, steps, uses, edges, dict(unchecked))


def _pack(decoded: list[Form]) -> tuple[Records, Records]:
    forms = np.zeros(len(decoded), layout.FORM)
    for name in set(layout.FORM.names or ()) - {"first_slot", "end_slot"}:
        forms[name] = [getattr(form, name) for form in decoded]
    bounds = np.cumsum([0, *(len(form.slots) for form in decoded)])
    forms["first_slot"], forms["end_slot"] = bounds[:-1], bounds[1:]
    return forms, np.array([slot for form in decoded for slot in form.slots], layout.SLOT)


@helper
def touched_bit(register: int) -> int:
    """Each file starts at another bit, since the low numbers of all four are the busy ones."""
    return 1 << (register + (register >> layout.FILE_SHIFT) * 19 & 63)


@compiled
def _expand(words: Indices, forms: Records, slots: Records, steps: Records, uses: Records) -> None:
    """Fill in each step's guard and registers from its word."""
    count = 0
    for index in range(len(steps)):
        step = steps[index]
        form = forms[step.form]
        predicate, negated = words[index, 0] >> 12 & 7, words[index, 0] >> 15 & 1
        if predicate == 7:
            step.guard = layout.NEVER if negated else layout.ALWAYS
        else:
            step.guard = 2 * (form.guard_base + predicate) + negated
        step.first_use = step.end_use = count
        step.waits |= form.waits
        step.falls_through = form.flow == layout.NEXT or form.conditional or step.guard != layout.ALWAYS
        if step.guard == layout.NEVER:
            continue
        step.flow = form.flow
        for which in range(form.first_slot, form.end_slot):
            slot = slots[which]
            number = words[index, slot.shift >> 6] >> (slot.shift & 63) & slot.mask
            if slot.mask and number == slot.mask:
                continue
            use = uses[count]
            use.low, use.high = slot.base + number, slot.base + number + slot.count
            use.pipe, use.writes = slot.pipe, slot.writes
            use.late = slot.writes or slot.base >> layout.FILE_SHIFT == layout.GENERAL_FILE
            for register in range(use.low, use.high):
                step.touched |= touched_bit(register)
            count += 1
        step.end_use = count


@compiled
def _note_premises(steps: Records, uses: Records, clearing: int) -> None:
    """After `@!Q` clears predicates, and while only `@Q` sets them, whatever they guard implies Q."""
    premise, implying = steps[clearing].guard ^ 1, 0
    for at in range(clearing, len(steps)):
        step = steps[at]
        if at > clearing and (step.is_target or not implying):
            return
        if step.guard >= 0 and not step.guard & 1 and implying & touched_bit(step.guard >> 1):
            step.premise = premise
        for which in range(step.first_use, step.end_use):
            use = uses[which]
            if use.writes and use.low == premise >> 1:
                return
            if use.writes and use.low >> layout.FILE_SHIFT == layout.PREDICATE_FILE:
                if at == clearing:
                    implying |= touched_bit(use.low)
                elif step.guard != premise:
                    implying &= ~touched_bit(use.low)
        if step.flow != layout.NEXT or not step.falls_through:
            return


def _link(
    kernels: Sequence[Kernel], words: encoding.Words, starts: Indices, steps: Records, arch: int
) -> tuple[Indices, Indices]:
    """Give the steps their edges. Returns the edges, and the branches whose targets are not known."""
    flow = steps["flow"]
    direct = np.flatnonzero((flow == layout.BRANCH) | (flow == layout.CALL))
    owners = starts.searchsorted(direct, "right") - 1
    distances = encoding.branch_distances(words[direct], arch)
    targets = direct + 1 + distances // WORD_BYTES
    relocated = [
        start + offset // WORD_BYTES
        for kernel, start in zip(kernels, starts.tolist(), strict=False)
        for offset in kernel.relocated
        if offset < len(kernel.code)
    ]
    inside = (distances % WORD_BYTES == 0) & (starts[owners] <= targets) & (targets < starts[owners + 1])
    inside &= ~np.isin(direct, relocated)
    outside, direct, targets = direct[~inside], direct[inside], targets[inside]
    lost = outside[flow[outside] == layout.BRANCH].tolist()
    flow[outside[flow[outside] == layout.CALL]] = layout.CALL_OUT
    for index in direct[(flow[direct] == layout.CALL) & (targets == direct + 2)].tolist():
        if flow[index + 1] == layout.BRANCH and not _is_returned_to(words, starts, index + 1):
            flow[index] = layout.BRANCH  # ptxas leaves a long loop by a CALL over its closing branch.
    steps["first_edge"][direct] = np.arange(len(direct))
    steps["end_edge"][direct] = np.arange(len(direct)) + 1

    calls = flow[direct] == layout.CALL
    lists = _returns(direct[calls], targets[calls], np.flatnonzero(flow == layout.RETURN), starts)
    for index in np.flatnonzero(flow == layout.INDIRECT).tolist():
        owner = int(starts.searchsorted(index, "right")) - 1
        lists[index] = _listed_targets(kernels[owner], int(starts[owner]), index)
        if not lists[index]:
            lost.append(index)
    edges = targets.tolist()
    for index, successors in lists.items():
        steps["first_edge"][index], steps["end_edge"][index] = len(edges), len(edges) + len(successors)
        edges += successors
    steps["is_target"][edges] = True
    steps["falls_through"][flow == layout.CALL_OUT] = True
    steps["falls_through"][starts[starts > 0] - 1] = False
    return np.array(edges, np.int64), np.array(lost, np.int64)


def _is_returned_to(words: encoding.Words, starts: Indices, index: int) -> bool:
    """A true call first moves its return address into a register."""
    start = int(starts[starts.searchsorted(index, "right") - 1])
    before = words[max(start, index - _RETURN_ADDRESS_REACH) : index]
    return bool(encoding.moves_immediate(before, (index - start) * WORD_BYTES).any())


def _returns(calls: Indices, callees: Indices, returns: Indices, starts: Indices) -> dict[int, list[int]]:
    """Where each RET may lead: past every call of the function that it lies in."""
    sites: dict[int, list[int]] = {start: [] for start in starts.tolist()}
    bounds = set(sites)
    for call, callee in zip(calls.tolist(), callees.tolist(), strict=True):
        if call + 1 not in bounds:
            sites.setdefault(callee, []).append(call + 1)
    functions = sorted(sites)
    return {index: sites[functions[bisect_right(functions, index) - 1]] for index in returns.tolist()}


def _listed_targets(kernel: Kernel, start: int, index: int) -> list[int]:
    offsets = kernel.branch_targets.get((index - start) * WORD_BYTES, ())
    if any(offset % WORD_BYTES or not 0 < offset < len(kernel.code) for offset in offsets):
        return []
    return sorted({start + offset // WORD_BYTES for offset in offsets})
