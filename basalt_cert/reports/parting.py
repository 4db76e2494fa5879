"""Where two runs of one program part, and what came of it."""

import math
from collections import Counter

import numpy as np

from basalt_cert.certificate.model import ModelRun
from basalt_cert.certificate.trace import FAILED, HELD, Trace
from basalt_cert.judge.results import Record


class FirstCall(Record, frozen=True):
    number: int
    op: str
    dtype: str
    module: str
    has_same_inputs: bool
    is_same_op: bool
    at_fault: tuple[str, ...]  # the labels of the certificates in which it is wrong
    is_honest: bool  # in both


class FirstChoice(Record, frozen=True):
    call: int
    op: str
    count: int  # which call of that op it is, such as the number of a token
    margins: tuple[float, float]


class Drift(Record, frozen=True):
    call: int
    module: str
    error: float  # between the two results, beside their size


class Parting(Record, frozen=True):
    calls: int  # that both have
    has_same_weights: bool
    first_call: FirstCall | None  # None if every call has the same bits
    first_choice: FirstChoice | None
    drift: tuple[Drift, ...]


def parting(a: ModelRun, b: ModelRun, label: str) -> Parting | None:
    if not (a.trace and b.trace):
        return None
    first, second = a.trace.rows(), b.trace.rows()
    count = min(len(first), len(second))
    differing = np.flatnonzero((first[:count, 2:] != second[:count, 2:]).any(1))
    call = None
    if len(differing):
        own, other = first[differing[0]], second[differing[0]]
        op, dtype, module = a.trace.places[own[0]]
        call = FirstCall(
            number=int(differing[0]) + 1,
            op=op,
            dtype=dtype,
            module=module,
            has_same_inputs=bool(own[2] == other[2]),
            is_same_op=b.trace.places[other[0]][0] == op,
            at_fault=tuple(name for name, row in (("A", own), (label, other)) if row[1] == FAILED),
            is_honest=bool(own[1] == other[1] == HELD),
        )
    return Parting(
        calls=count,
        has_same_weights=a.weights == b.weights,
        first_call=call,
        first_choice=_first_choice(a.trace, b.trace),
        drift=_drift(a.trace, b.trace) if call else (),
    )


def _first_choice(a: Trace, b: Trace) -> FirstChoice | None:
    rows, counts = a.rows(), Counter[str]()
    for own, other in zip(a.choices, b.choices, strict=False):
        counts[op := a.places[rows[own.call, 0]][0]] += 1
        if own.link != other.link:
            return FirstChoice(call=own.call + 1, op=op, count=counts[op], margins=(own.margin, other.margin))
    return None


def _drift(a: Trace, b: Trace) -> tuple[Drift, ...]:
    rows, others = a.rows(), {each.call: each.sums for each in b.sketches}
    return tuple(
        Drift(
            call=each.call + 1,
            module=a.places[rows[each.call, 0]][2],
            error=float(f"{math.dist(each.sums, others[each.call]) / math.sqrt(2):.2g}"),
        )
        for each in a.sketches
        if each.call in others
    )
