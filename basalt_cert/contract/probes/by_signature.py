"""Probes that are worked out from a signature, for ops that bring none of their own.

Any inputs are fair, since the bound is derived from them. These aim to be sharp: where the reference allows,
its sums are exact on them, and the bound is then near zero.
"""

from collections.abc import Callable

import numpy as np

from basalt_cert.numerics.draws import Shape
from basalt_cert.numerics.formats import FLOAT16, Array
from basalt_cert.ops.drafts import ACCUMULATOR_BITS, Draft, Probes, Values, ordinary, probe
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import Kind, Operand

BY_SIGNATURE: Probes = {}
_MOST_OPERANDS = 3  # that a probe singles out, one case each


def _free(op: Op) -> list[Operand]:
    """The real operands that have no range to keep to."""
    return [operand for operand in op.reals if not operand.limits]


def _each_operand(op: Op) -> list[str]:
    return [operand.name for operand in _free(op)[:_MOST_OPERANDS]]


def _each_with(*options: str) -> Callable[[Op], list[str]]:
    return lambda op: [f"{name}.{option}" for name in _each_operand(op)[:2] for option in options]


def _where_summing(options: Callable[[Op], list[str]]) -> Callable[[Op], list[str]]:
    return lambda op: options(op) if op.has(Trait.SUMS) else []


def _long_axis(draft: Draft, operand: Operand) -> int | None:
    """Its dimension along which the op sums, or the longest of them in this case."""
    summed = {roles["K"] for roles in draft.op.roles if roles}
    places = [place for place, dim in enumerate(operand.dims) if summed & set(dim.axes)]
    return max(places, key=lambda place: operand.dims[place](draft.sizes), default=None)


def _by_rows(draft: Draft, operand: Operand, make: Callable[[int, int], Array]) -> Array:
    """`make` is given a count of rows and their length, which runs along the long axis."""
    shape, axis = list(operand.shape(draft.sizes)), _long_axis(draft, operand)
    if not shape:
        return make(1, 1).reshape(())
    axis = len(shape) - 1 if axis is None else axis
    length = shape.pop(axis)
    return np.moveaxis(make(int(np.prod(shape)), length).reshape(*shape, length), -1, axis)


def _one_hot(draft: Draft, rows: int, length: int) -> Array:
    """At the end of the first row, the start of the second, and anywhere in the rest."""
    places = draft.draws.integers((rows,), 0, length)
    places[:2] = (length - 1, 0)[:rows]
    return np.asarray(np.arange(length) == places[:, None], np.float64)


def _singled_out(draft: Draft, make: Callable[[int, int], Array], others: float | None = None) -> Values:
    """The operand that the option names, with the others constant or else ordinary."""
    operand = draft.op.operand(draft.option.partition(".")[0])
    values = {} if others is None else draft.fill(lambda shape: np.full(shape, others))
    return values | {operand.name: _by_rows(draft, operand, make)}


def _as_terms(draft: Draft, make: Callable[[int, int], Array]) -> Values:
    """Ones leave a product's terms as they are, and zeros leave a sum's. Indices all point one way."""
    values = _singled_out(draft, make, 0.0 if ".zeros" in draft.option else 1.0)
    for operand in draft.op.operands:
        if operand.kind == Kind.WHOLE and (operand.dtype == "bool" or operand.limits) and not operand.draw:
            usual = ordinary(draft, operand)
            values[operand.name] = np.full_like(usual, usual.max())
    return values


def _term_options(op: Op) -> list[str]:
    summing = [
        o.name for o in _free(op) if any(roles.get("K") in dim.axes for roles in op.roles for dim in o.dims)
    ]
    fills = ("ones", "zeros") if len(op.reals) > 1 and not op.has(Trait.MULTIPLIES) else ("ones",)
    return [f"{name}.{fill}" for name in summing[:2] for fill in fills] if op.has(Trait.SUMS) else []


@probe("exact.cover", BY_SIGNATURE, options=lambda op: ["signs", "spikes"] if op.has(Trait.REDUCES) else [""])
def cover(draft: Draft) -> Values:
    """Signs, whose sums are exact; or one term in each row that outweighs the rest."""
    if draft.option != "spikes":
        return draft.fill(draft.draws.signs) if draft.option else {}

    def spiked(rows: int, length: int) -> Array:
        height = 2.0 ** min(length.bit_length() // 2 + 2, 7)
        return draft.draws.normal((rows, length)) + height * _one_hot(draft, rows, length)

    return {operand.name: _by_rows(draft, operand, spiked) for operand in _free(draft.op)[:1]}


@probe("exact.ones", BY_SIGNATURE, options=_where_summing(lambda op: [""]))
def ones(draft: Draft) -> Values:
    return draft.fill(np.ones)


@probe("exact.accumulator", BY_SIGNATURE, options=_term_options)
def accumulator(draft: Draft) -> Values:
    bits = int(draft.option.rpartition(".")[2]) if draft.option.count(".") > 1 else ACCUMULATOR_BITS

    def small_between_large(rows: int, length: int) -> Array:
        terms, count = np.zeros((rows, length)), min(length, 33)
        terms[:, np.arange(count) * (length - 1) // max(count - 1, 1)] = 2.0 ** (11 - bits)
        if length > 2:
            terms[:, 0], terms[:, -1] = 2.0**10, -(2.0**10)
        return terms

    return _as_terms(draft, small_between_large)


@probe("exact.large_sums", BY_SIGNATURE, options=_term_options)
def large_sums(draft: Draft) -> Values:
    def rising_then_falling(rows: int, length: int) -> Array:
        return np.tile(np.where(np.arange(length) <= length // 2, 2.0**7, -(2.0**7)), (rows, 1))

    return _as_terms(draft, rising_then_falling)


@probe("exact.input_width", BY_SIGNATURE, options=_each_operand)
def input_width(draft: Draft) -> Values:
    name, _, bits = draft.option.partition(".")
    steps = 2 ** (int(bits or draft.format_of(draft.op.operand(name)).bits) - 1)

    def full_width(rows: int, length: int) -> Array:
        values = 1 + (draft.draws.integers((rows, length), 0, steps) | 1) / steps
        return np.asarray(values * _one_hot(draft, rows, length) if draft.op.has(Trait.SUMS) else values)

    return _singled_out(draft, full_width, 1.0)


@probe("far_logits", BY_SIGNATURE, options=_each_with("high", "low"))
def far_from_zero(draft: Draft) -> Values:
    level = 120.0 if draft.option.endswith("high") else -120.0
    return _singled_out(draft, lambda *shape: level + 2 * draft.draws.normal(shape))


@probe("row_scales", BY_SIGNATURE, options=lambda op: _each_operand(op)[:1])
def row_scales(draft: Draft) -> Values:
    exponents = [0, 5, -5, 3] if draft.format == FLOAT16 else [0, 20, -20, 8]
    return _singled_out(
        draft, lambda rows, n: np.ldexp(draft.draws.normal((rows, n)), np.resize(exponents, (rows, 1)))
    )


@probe("large_mean", BY_SIGNATURE, options=_where_summing(lambda op: _each_operand(op)[:1]))
def large_mean(draft: Draft) -> Values:
    mean = 1.25 * 2.0 ** min(draft.format.bits - 1, 12)
    return _singled_out(draft, lambda *shape: mean + draft.draws.integers(shape, -3, 4))


@probe("large_squares", BY_SIGNATURE, options=_where_summing(lambda op: _each_operand(op)[:1]))
def large_squares(draft: Draft) -> Values:
    return _singled_out(draft, lambda *shape: 256 * draft.draws.normal(shape))


@probe("near_eps", BY_SIGNATURE, options=lambda op: ["-5", "-9", "-13", "-24"])
def small_inputs(draft: Draft) -> Values:
    """The largest operands are small, so that a small constant which is added to them matters."""
    scale, rank = (
        max(2.0 ** int(draft.option), 2 * draft.format.tiny),
        max(len(o.dims) for o in draft.op.operands),
    )
    values = {
        o.name: scale * draft.draws.normal(o.shape(draft.sizes))
        for o in _free(draft.op)
        if len(o.dims) == rank
    }
    # An operand with a range, such as a second moment, goes as low as its square.
    for operand in (o for o in draft.op.reals if o.limits and len(o.dims) == rank):
        values[operand.name] = scale**2 * draft.draws.uniform(operand.shape(draft.sizes), 0.5, 2)
    return values


@probe("whole_range", BY_SIGNATURE, options=_each_operand)
def many_binades(draft: Draft) -> Values:
    reach = 6 if draft.format == FLOAT16 else 24

    def spread(*shape: int) -> Array:
        exponents = draft.draws.integers(shape, -reach, reach + 1)
        exponents = np.where(draft.draws.signs(shape) > 0, exponents, exponents % 7)
        return np.asarray(np.ldexp(draft.draws.uniform(shape, 1, 2), exponents) * draft.draws.signs(shape))

    return _singled_out(draft, spread)


def _unbounded_integers(op: Op) -> list[Operand]:
    wide = (o for o in op.operands if o.kind == Kind.WHOLE and o.dtype in ("int16", "int32", "int64"))
    return [] if op.reals else [operand for operand in wide if not (operand.limits or operand.draw)]


@probe("large_integers", BY_SIGNATURE, options=lambda op: [o.name for o in _unbounded_integers(op)])
def large_integers(draft: Draft) -> Values:
    """Whole numbers of every size that their dtype holds, up to 2^50, in an op that takes no real ones."""
    operand, shape = draft.op.operand(draft.option), draft.shape(draft.option)
    bits = min(np.iinfo(operand.dtype).bits - 2, 50)
    values = draft.draws.integers(shape, -(2**bits), 2**bits) >> draft.draws.integers(shape, 0, bits // 2)
    return {operand.name: np.asarray(values, operand.dtype)}


@probe("minus_inf_runs", BY_SIGNATURE, options=lambda op: _each_operand(op)[:1] * op.has(Trait.REDUCES))
def minus_inf_runs(draft: Draft) -> Values:
    def with_runs(rows: int, length: int) -> Array:
        x = draft.draws.normal((rows, length))
        x[0::3, : length - 1] = x[1::3, 1 + length // 8 :] = x[2::3, : length // 2] = -np.inf
        return x

    return _singled_out(draft, with_runs)


def _moderate(draft: Draft, shape: Shape) -> Array:
    return draft.draws.uniform(shape, 0.5, 2) * draft.draws.signs(shape)


@probe("subnormal_inputs", BY_SIGNATURE, options=_each_operand, subnormal=True)
def subnormal_inputs(draft: Draft) -> Values:
    tiny = draft.format_of(draft.op.operand(draft.option)).tiny
    values = draft.fill(lambda shape: _moderate(draft, shape))
    return values | _singled_out(draft, lambda *shape: draft.draws.integers(shape, 8, 16) * (tiny / 16))


@probe("colliding", BY_SIGNATURE, options=lambda op: [""] * op.has(Trait.INDEXES))
def colliding(draft: Draft) -> Values:
    values = draft.fill(lambda shape: np.ldexp(draft.draws.normal(shape), draft.draws.integers(shape, -8, 3)))
    for operand in (o for o in draft.op.operands if o.kind == Kind.WHOLE and o.limits and not o.draw):
        usual = ordinary(draft, operand)
        values[operand.name] = np.minimum(
            usual, usual.min() + draft.draws.integers(usual.shape, 0, 2)
        ).astype(usual.dtype)
    return values
