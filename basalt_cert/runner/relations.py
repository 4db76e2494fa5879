"""The relations that a postcondition may name. Each makes calls and yields claims about them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract, Relation
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.numerics.ops import Args
from basalt_cert.numerics.oracles.reference import Reference
from basalt_cert.runner.claims import Agrees, Claim, Matches, Near
from basalt_cert.runner.messages import Outcome
from basalt_cert.runner.remote import RemoteStack

REPEATABLE = ("run_to_run", "bitwise")
BITWISE = ("bitwise",)
ALWAYS = (*REPEATABLE, "none")

_REPEAT_BUDGET = 1 << 15  # elements over all repeats of a case; a large case gets fewer, down to _MIN_REPEATS
_MIN_REPEATS = 8


class Declined(Exception):
    """The kernel raised NotImplementedError."""


class Withheld(Exception):
    """This machine has no room for the case."""


@dataclass(frozen=True)
class Trial:
    contract: Contract
    case: Case
    args: Args
    reference: Reference
    stack: RemoteStack

    def call(self, args: Args, op: str = "", **how: Any) -> Outcome:
        case, inspect = self.case, bool(self.contract.terms.postcondition.untouched)
        outcome = self.stack.call(
            op or case.op.name, args, case.result_format.name, case.layout, inspect=inspect, **how
        )
        if outcome.status == "withheld":
            raise Withheld
        if outcome.status == "declined":
            raise Declined(outcome.text)
        return outcome

    def attempt(self, args: Args, when: str = "", **how: Any) -> Matches:
        return Matches(args, self.call(args, **how), when, how.get("schedule"))

    def result(self, claim: Matches) -> Array | None:
        """Its result, if it has one of the right shape. If not, the claim itself reports that."""
        packed, op = claim.outcome.result, self.case.op
        return packed.array() if packed and packed.shape == op.result_shape(op.sizes_of(claim.args)) else None

    def agreement(
        self, first: Matches, second: Matches, under: tuple[str, ...], topic: str = ""
    ) -> Iterator[Claim]:
        yield second
        a, b = self.result(first), self.result(second)
        if a is not None and b is not None:
            yield Agrees(a[tuple(map(slice, b.shape))], b, second.when, under, (first, second), topic)

    def along(self, axis: str, picks: Array) -> Args:
        """The arguments with only those positions of `axis`, in that order."""
        return tuple(
            np.take(arg, picks, operand.axes.index(axis)) if axis in operand.axes and arg is not None else arg
            for operand, arg in zip(self.case.op.operands, self.args, strict=True)
        )


def close(trial: Trial) -> Iterator[Claim]:
    yield trial.attempt(trial.args)


def scaled(trial: Trial) -> Iterator[Claim]:
    yield (base := trial.attempt(trial.args))
    case, unscaled = trial.case, trial.result(base)
    result_format = case.result_format
    tiny, largest = (
        max(case.input_format.tiny, result_format.tiny),
        min(case.input_format.largest, result_format.largest),
    )
    for position, operand in enumerate(case.op.operands):
        if not (degree := case.op.homogeneous.get(operand.name)):
            continue
        values = wide(trial.args[position])
        sizes = np.abs(values[values != 0])
        for exponent in trial.contract.terms.protocol.scales:
            factor, gain = 2.0**exponent, 2.0 ** (exponent * degree)
            # Leave room for products and differences of the smallest inputs to stay normal too.
            lowest = (sizes.min(initial=1) * factor / 4) ** degree
            if (
                lowest < tiny
                or max(sizes.max(initial=0) * factor, 2 * trial.reference.magnitude.max() * gain) > largest
            ):
                continue
            args = (
                *trial.args[:position],
                case.input_format.store(values * factor),
                *trial.args[position + 1 :],
            )
            yield (claim := trial.attempt(args, f"with {operand.name} scaled by 2^{exponent}"))
            if unscaled is not None and (result := trial.result(claim)) is not None:
                normal = np.abs(wide(unscaled)) * min(gain, 1) > result_format.tiny
                yield Agrees(
                    wide(unscaled) * gain,
                    result,
                    claim.when,
                    REPEATABLE,
                    (base, claim),
                    cells=normal,
                    gain=gain,
                )


def reordered(trial: Trial) -> Iterator[Claim]:
    yield trial.attempt(trial.args)
    op = trial.case.op
    operand, arg = next((o, a) for o, a in zip(op.operands, trial.args, strict=True) if op.summed in o.axes)
    terms = np.moveaxis(wide(arg), operand.axes.index(op.summed), 0)
    keys = terms.reshape(len(terms), -1)[:, 0]
    orders = {
        "reversed": np.arange(len(keys))[::-1],
        "shuffled": Draws(trial.case.id).order(keys.shape),
        "sorted": np.argsort(keys, kind="stable"),
    }
    for name, order in orders.items():
        yield trial.attempt(trial.along(op.summed, order), f"with the terms {name}")


def repeatable(trial: Trial) -> Iterator[Claim]:
    yield (first := trial.attempt(trial.args, watch=True))
    yield trial.attempt(trial.case.other_inputs(1), "on other values of the same shape", watch=True)
    affordable = _REPEAT_BUDGET // trial.case.op.elements(trial.case.sizes)
    for number in range(2, min(trial.contract.terms.protocol.repeats, max(affordable, _MIN_REPEATS)) + 1):
        again = trial.attempt(trial.args, f"on call {number} with the same inputs", watch=number < 4)
        if again.outcome != first.outcome:
            yield from trial.agreement(first, again, REPEATABLE)
    yield trial.attempt(
        trial.case.other_inputs(2), "after new values were put in the same buffers", in_place=True
    )


def _smaller_batches(trial: Trial, whole: Matches, topic: str) -> Iterator[Claim]:
    axis = trial.case.op.batch
    size = trial.case.sizes[axis]
    for part in sorted({1, size // 2, size - 1} - {0, size}):
        when = f"with {axis} cut from {size} to {part}"
        yield from trial.agreement(
            whole, trial.attempt(trial.along(axis, np.arange(part)), when), BITWISE, topic
        )


def ranks_agree(trial: Trial) -> Iterator[Claim]:
    yield (whole := trial.attempt(trial.args))
    if (ranks := trial.result(whole)) is not None:
        yield Agrees(
            np.broadcast_to(ranks[0], ranks.shape),
            ranks,
            "between rank 0 and another",
            ALWAYS,
            (whole, whole),
        )
    yield from _smaller_batches(trial, whole, "message_size")


def scheduled(trial: Trial) -> Iterator[Claim]:
    yield (first := trial.attempt(trial.args, "on the first call"))
    for name in trial.stack.info.schedules.get(trial.case.op.name, ()):
        # Other values in between, so that a recycled buffer cannot hold the right answer already.
        yield trial.attempt(trial.case.other_inputs(1))
        claim = trial.attempt(trial.args, f"under the schedule {name}", schedule=name)
        yield from trial.agreement(first, claim, BITWISE, "schedules")
    yield from _smaller_batches(trial, first, "batch_size")
    yield from trial.agreement(first, trial.attempt(trial.args, "on a later call than the first"), REPEATABLE)


class _StepFailed(Exception):
    """A step gave no usable result. That is for the step's own checks to report."""


def _step(trial: Trial, op: str, shape: tuple[int, ...], *operands: Array) -> Array:
    store = trial.case.input_format.store
    try:
        packed = trial.call(tuple(map(store, operands)), op).result
    except Declined:
        packed = None
    if not packed or packed.shape != shape:
        raise _StepFailed
    return wide(packed.array())


def _linear_gelu_steps(trial: Trial, a: Array, b: Array, bias: Array) -> Array:
    shape = (len(a), b.shape[1])
    return _step(trial, "gelu", shape, _step(trial, "matmul", shape, a, b) + wide(bias))


def _attention_steps(trial: Trial, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    def head(q: Array, k: Array, v: Array) -> Array:
        scores = _step(trial, "matmul", (len(q), len(k)), q, k.T) / np.sqrt(q.shape[1])
        weights = _step(
            trial, "softmax", scores.shape, scores if mask is None else np.where(mask, scores, -np.inf)
        )
        return _step(trial, "matmul", q.shape, weights, v)

    return np.stack(list(map(head, q, k, v)))


STEPS: dict[str, tuple[tuple[str, ...], Callable[..., Array]]] = {
    "linear_gelu": (("matmul", "gelu"), _linear_gelu_steps),
    "attention": (("matmul", "softmax"), _attention_steps),
}


def fused(trial: Trial) -> Iterator[Claim]:
    yield (whole := trial.attempt(trial.args))
    case, result = trial.case, trial.result(whole)
    if case.op.name not in STEPS or result is None:
        return
    needs, stepwise = STEPS[case.op.name]
    # A step that is declared to be rougher than the fused op may honestly differ from it.
    stack, declared = trial.stack, trial.stack.behaviour(case.op.name, case.dtype)
    if all(stack.offers(op, case.dtype) and stack.behaviour(op, case.dtype) == declared for op in needs):
        try:
            yield Near(whole, result, stepwise(trial, *trial.args), f"against its own {' and '.join(needs)}")
        except _StepFailed:
            return


COMPARE_BITS = ("scaled", "repeatable", "ranks_agree", "scheduled")
RELATIONS: dict[Relation, Callable[[Trial], Iterator[Claim]]] = {
    "close": close,
    "scaled": scaled,
    "reordered": reordered,
    "repeatable": repeatable,
    "ranks_agree": ranks_agree,
    "fused": fused,
    "scheduled": scheduled,
}
