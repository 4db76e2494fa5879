"""A postcondition's relations. Each lists the calls of a case, and how their results must agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract, Relation
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FORMATS, wide
from basalt_cert.ops.domain import Domain
from basalt_cert.ops.inference import along
from basalt_cert.ops.model import Args, Trait
from basalt_cert.trials.limits import Limits, Standard
from basalt_cert.trials.trial import BITWISE, REPEATABLE, Agreement, Attempt

COMPARE_BITS = ("scaled", "repeatable", "ranks_agree", "scheduled")
_REPEAT_BUDGET = 1 << 15  # elements over all repeats of a case; a large case gets fewer, down to _MIN_REPEATS
_MIN_REPEATS = 8
_HEADROOM = 2.0**16  # for the intermediates of a fused op, whose steps we have not seen


@dataclass(frozen=True)
class Offer:
    """All of a stack that the calls of a case depend on."""

    schedules: tuple[str, ...] = ()
    domain: Domain = field(default_factory=Domain)


@dataclass(frozen=True)
class Start:
    """A case's first call, from which a relation makes the others."""

    contract: Contract
    case: Case
    args: Args
    limits: tuple[Limits, ...]
    offer: Offer


def close(start: Start) -> Iterator[Attempt]:
    yield Attempt(start.args)


def scaled(start: Start) -> Iterator[Attempt]:
    yield Attempt(start.args)
    case, op = start.case, start.case.op
    formats = [case.input_format, *(each.format for each in start.limits)]
    headroom = _HEADROOM if op.has(Trait.FUSES) else 1
    tiny, largest = max(f.tiny for f in formats) * headroom, min(f.largest for f in formats) / headroom
    magnitude = max(
        float(each.magnitude.max()) for each in Standard(op, Arithmetic(case.input_format)).expect(start.args)
    )
    for position, operand in enumerate(op.operands):
        if not (degree := op.homogeneous.get(operand.name)):
            continue
        values, format = wide(start.args[position]), FORMATS.get(operand.dtype, case.input_format)
        sizes = np.abs(values[values != 0])
        for exponent in start.contract.terms.protocol.scales:
            factor, gain = 2.0**exponent, 2.0 ** (exponent * degree)
            # Leave room for products and differences of the smallest inputs to stay normal too.
            lowest, highest = sizes.min(initial=1) * factor / 4, sizes.max(initial=0) * factor
            fits = format.tiny <= lowest and highest <= format.largest
            if fits and lowest**degree >= tiny and max(highest, 2 * magnitude * gain) <= largest:
                args = (*start.args[:position], format.store(values * factor), *start.args[position + 1 :])
                yield Attempt(
                    args, f"with {operand.name} scaled by 2^{exponent}", Agreement(REPEATABLE, gain=gain)
                )


def reordered(start: Start) -> Iterator[Attempt]:
    yield Attempt(start.args)
    op = start.case.op
    summed = [pair for pair in zip(op.operands, start.args, strict=True) if op.summed in pair[0].axes]
    for operand, arg in summed[:1]:
        terms = np.moveaxis(wide(arg), operand.axes.index(op.summed), 0)
        keys = terms.reshape(len(terms), -1)[:, 0]
        orders = {
            "reversed": np.arange(len(keys))[::-1],
            "shuffled": Draws(start.case.id).order(keys.shape),
            "sorted": np.argsort(keys, kind="stable"),
        }
        for name, order in orders.items():
            yield Attempt(along(op, start.args, op.summed, order), f"with the terms {name}")


def repeatable(start: Start) -> Iterator[Attempt]:
    case = start.case
    yield Attempt(start.args, watch=True)
    yield Attempt(case.other_inputs(1), "on other values of the same shape", watch=True)
    affordable = max(_REPEAT_BUDGET // case.op.elements(case.sizes), _MIN_REPEATS)
    for number in range(2, min(start.contract.terms.protocol.repeats, affordable) + 1):
        yield Attempt(
            start.args, f"on call {number} with the same inputs", Agreement(REPEATABLE), watch=number < 4
        )
    yield Attempt(case.other_inputs(2), "after new values were put in the same buffers", in_place=True)


def _smaller_batches(start: Start, topic: str) -> Iterator[Attempt]:
    op, limits = start.case.op, start.offer.domain.axes
    if not op.batch or any(limit.same_as == op.batch for limit in limits.values()):
        return
    size, limit = start.case.sizes[op.batch], limits.get(op.batch)
    parts = {1, size // 2, size - 1} if not limit else {limit.nearest(1), limit.nearest(size // 2)}
    for part in sorted(part for part in parts if 0 < part < size and not (limit and limit.same_as)):
        args = along(op, start.args, op.batch, np.arange(part))
        yield Attempt(args, f"with {op.batch} cut from {size} to {part}", Agreement(BITWISE, topic))


def ranks_agree(start: Start) -> Iterator[Attempt]:
    yield Attempt(start.args)
    yield from _smaller_batches(start, "message_size")


def scheduled(start: Start) -> Iterator[Attempt]:
    yield Attempt(start.args, "on the first call")
    schedules = start.offer.schedules
    other = start.case.other_inputs(1) if schedules else ()
    for name in schedules:
        yield Attempt(other)  # so that a recycled buffer cannot hold the right answer already
        yield Attempt(start.args, f"under the schedule {name}", Agreement(BITWISE, "schedules"), name)
    yield from _smaller_batches(start, "batch_size")
    yield Attempt(start.args, "on a later call than the first", Agreement(REPEATABLE))


RELATIONS: dict[Relation, Callable[[Start], Iterator[Attempt]]] = {
    "close": close,
    "scaled": scaled,
    "reordered": reordered,
    "repeatable": repeatable,
    "ranks_agree": ranks_agree,
    "fused": close,  # and then the steps, each of which waits for the last; see judge/cases.py
    "scheduled": scheduled,
}
