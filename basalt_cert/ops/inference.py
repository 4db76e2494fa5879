"""Finds an op's properties by running its reference on small inputs of several sizes."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.value import IsRandom, NoRule, Trace, Undecided
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FLOAT32, Array, is_real, wide
from basalt_cert.ops.axes import Allowed, Sizes
from basalt_cert.ops.drafts import Draft, Probe, build_inputs
from basalt_cert.ops.expected import Expected, expect, expect_by_replays
from basalt_cert.ops.model import ROLES, Args, Op, Trait, Variant
from basalt_cert.ops.references import replays, run_plain, traced
from basalt_cert.ops.signature import Kind, axes_of
from basalt_cert.ops.writes import with_writes

MAX_LOOPED = 130  # an axis that the reference walks in a Python loop; just past a block of 128
_MAX_SAMPLE = 1 << 22  # elements
_STARTS = (8, 32, 128, 256, 1024)
_MOST_STEPS, _HEAVY_WORK = 150, 1 << 23  # of a reference: its roundings, and the cells in them
_HOW = Arithmetic(FLOAT32)


def sample(op: Op, sizes: Sizes, variant: Variant | None = None, dtype: str = "") -> Args:
    dtype = dtype or op.dtypes[0]
    chosen = next(iter(op.variants(dtype).values())) if variant is None else variant
    return build_inputs(Probe(lambda _: {}), Draft(op, sizes, op.input_format(dtype), chosen, Draws(op.name)))


def _try(op: Op, sizes: Sizes) -> None:
    for variant in op.variants(op.dtypes[0]).values():
        run_plain(op, sample(op, sizes, variant))


def _works(op: Op, sizes: Sizes) -> bool:
    with suppress(Exception):
        _try(op, op.fit(sizes))
        return True
    return False


def _first_sizes(op: Op) -> Sizes:
    """A reference may need a long last axis, or whole blocks. If no size will do, its error is raised."""
    last = {axis for operand in op.operands for dim in operand.dims[-1:] for axis in dim.axes}
    tried = [op.fit({axis: size if axis in last else 8 for axis in op.friendly}) for size in _STARTS]
    tried += [op.fit(dict.fromkeys(op.friendly, size)) for size in _STARTS[1:]]
    small = [sizes for sizes in tried if op.elements(sizes) <= _MAX_SAMPLE] or [op.fit(op.friendly)]
    if op.elements(small[0]) > 16 * _MAX_SAMPLE:
        raise InputError(f"its smallest inputs are larger than the limit of {16 * _MAX_SAMPLE:,} elements")
    for sizes in small:
        if _works(op, sizes):
            return sizes
    _try(op, small[0])
    return small[0]


def _learnt_limits(op: Op, base: Sizes, axis: str) -> Allowed:
    """The multiple and the least size at which the reference does not raise."""
    given, size = op.allowed.get(axis, Allowed()), base[axis]
    if given.only or given.same_as:
        return given
    steps = (1 << power for power in range(size.bit_length()))
    step = next((step for step in steps if _works(op, {**base, axis: size + step})), 0)
    if not step:
        return Allowed(only=(size,))
    smaller = [*range(step, min(size, 8 * step), step), size]
    return given & Allowed(
        min=next(low for low in smaller if _works(op, {**base, axis: low})), multiple_of=step
    )


def _trace_at(op: Op, sizes: Sizes) -> Trace | None:
    try:
        if not op.by_replays:
            return traced(op, _HOW, sample(op, sizes))[1]
        steps = replays(op, _HOW, sample(op, sizes), 1).steps
    except (NoRule, InputError):
        raise
    except Exception:
        return None
    sums = [("sum", terms) for _, terms in steps if terms > 1]
    return Trace(_HOW, [("sum" if terms > 1 else "step", cells) for cells, terms in steps], sums)


def with_way_to_judge(op: Op, sizes: Sizes) -> Op:
    """By the error rules, unless they lack a primitive, take too long, or allow nearly anything."""
    args, how = sample(op, sizes), Arithmetic(op.input_format(op.dtypes[0]))
    unreplayable, steps = None, list[tuple[int, int]]()
    try:
        steps = replays(op, how, args, 1).steps
    except IsRandom:
        raise
    except NoRule as missing:
        unreplayable = missing
    is_heavy = sum(cells * (1 + terms // 64) for cells, terms in steps) > _HEAVY_WORK
    if is_heavy or len(steps) > _MOST_STEPS or op.by_replays:
        return replace(op, by_replays=True, is_heavy=is_heavy)
    try:
        results = expect(op, how, args)
    except Undecided:
        return op
    except IsRandom:
        raise
    except NoRule as missing:
        if unreplayable:
            raise unreplayable from None
        return replace(op, by_replays=True, unruled=str(missing))
    is_blunt = any(
        np.median(each.roundoff + each.unjudged) > np.abs(each.value).mean() / 100 for each in results
    )
    return replace(op, by_replays=is_blunt and how.inputs == FLOAT32 and not unreplayable)


def _require_sound(op: Op, base: Sizes) -> None:
    """The reference is not random, and what kcert makes of it is what a plain run gives."""
    how = Arithmetic(op.input_format(op.dtypes[0]))
    for variant in op.variants(op.dtypes[0]).values():
        args = sample(op, base, variant)
        plain = run_plain(op, args)
        if not all(
            np.array_equal(wide(a), wide(b), True) for a, b in zip(plain, run_plain(op, args), strict=True)
        ):
            raise InputError("is random: two calls with the same inputs give different results")
        with suppress(Undecided, NoRule), np.errstate(all="ignore"):
            if op.by_replays:
                results = expect_by_replays(op, how, args, replays(op, how, args, 2))
            else:
                _require_one_answer(op, args)
                results = expect(op, how, args)
            if not all(map(_is_near, plain, results)):
                raise InputError(
                    "gives another result on error-carrying arrays than on plain ones; "
                    "it may write through a view, or keep state between calls"
                )


def _is_near(values: Array, expected: Expected) -> bool:
    if values.shape != expected.value.shape:
        return False
    apart = np.abs(wide(values) - expected.value) > 4 * expected.roundoff + 2**-6 * expected.magnitude + 1e-6
    return not (apart & ~np.asarray(expected.unjudged)).any()


def _require_one_answer(op: Op, args: Args) -> None:
    results, trace = traced(op, _HOW, args)
    if not trace.has_open_order:
        return
    turned, _ = traced(op, _HOW, args, turn=1)
    if not all(
        np.allclose(a.value, b.value, 1e-9, 1e-12, True) for a, b in zip(results, turned, strict=True)
    ):
        raise InputError(
            "depends on the order that a partition or an unsorted topk gives, which is up to the kernel; "
            "sort those cells"
        )


def _length(trace: Trace, kinds: tuple[str, ...] = ("sum", "order", "product")) -> int:
    return sum(length for kind, length in trace.reductions if kind in kinds)


def _footprint(base: Sizes, first: Trace, doubled: dict[str, Trace]) -> Callable[[Sizes], int]:
    """Each intermediate grows as a product of powers of the axes. Doubling an axis shows its power."""
    terms: dict[tuple[int, ...], int] = {}
    for place, (_, size) in enumerate(first.steps):
        growth = [
            t.steps[place][1] / max(size, 1) if len(t.steps) == len(first.steps) else 2
            for t in doubled.values()
        ]
        powers = tuple(max(0, round(math.log2(max(ratio, 1)))) for ratio in growth)
        terms[powers] = max(size, terms.get(powers, 0))

    def largest(sizes: Sizes) -> int:
        ratios = [sizes[axis] / base[axis] for axis in doubled]
        return max(
            (int(size * math.prod(map(pow, ratios, powers))) for powers, size in terms.items()), default=0
        )

    return largest


def along(op: Op, args: Args, axis: str, picks: Array) -> Args:
    """The arguments with only those positions of `axis`, in that order."""

    def picked(arg: Array, axes: tuple[str, ...]) -> Array:
        for place in (place for place, name in enumerate(axes) if name == axis):
            arg = np.take(arg, picks, place)
        return arg

    return tuple(
        picked(arg, operand.axes) if isinstance(arg, np.ndarray) else arg
        for operand, arg in zip(op.operands, args, strict=True)
    )


def _is_batch(op: Op, base: Sizes, axis: str) -> bool:
    formulas = [each for operand in op.operands for each in (*operand.dims, *(operand.limits or ()))]
    tied = any(axis in each.axes and each.text != axis for each in formulas) or any(
        axis in limit.axes for operand in op.operands for limit in operand.limits or ()
    )
    if tied or op.allowed[axis] != Allowed() or any(limit.same_as == axis for limit in op.allowed.values()):
        return False
    args = sample(op, base)
    pairs = zip(
        run_plain(op, args), run_plain(op, along(op, args, axis, np.arange(base[axis] // 2))), strict=True
    )
    return all(
        part.size < whole.size
        and np.allclose(wide(whole[tuple(map(slice, part.shape))]), wide(part), 1e-4, 1e-5, True)
        for whole, part in pairs
    )


def _degree(op: Op, base: Sizes, name: str) -> int:
    """By what power of two every real result grows when that operand is doubled; 0 if there is none."""
    args = sample(op, base)
    doubled = tuple(2 * wide(a) if o.name == name else a for o, a in zip(op.operands, args, strict=True))
    pairs = list(zip(run_plain(op, args), run_plain(op, doubled), strict=True))
    if not all(is_real(before) for before, _ in pairs) or not any(wide(before).any() for before, _ in pairs):
        return 0
    return next((d for d in (1, 2) if all(np.array_equal(wide(a) * 2**d, wide(b)) for a, b in pairs)), 0)


def _roles(op: Op, long_axes: list[str], batch: str) -> Iterator[dict[str, str]]:
    free = [axis for axis in op.friendly if not op.allowed[axis].same_as]
    last = [axis for operand in op.operands for dim in operand.dims[-1:] for axis in dim.axes if axis in free]
    for turn, long in enumerate((long_axes or last or free)[: 3 if long_axes else 1]):
        others = sorted((axis for axis in free if axis != long), key=lambda axis: axis != batch)
        widths = others[1:][::-1]
        yield dict(zip(ROLES, [long, *others[:1], *widths[turn % max(len(widths), 1) :][:1]], strict=False))


def inferred(op: Op) -> Op:
    """`op` has a signature and a reference, and nothing else yet. Errors of the reference pass through."""
    op = replace(op, friendly=dict.fromkeys(axes_of(op.operands), 1))
    base = _first_sizes(op)
    op = with_writes(op, (sample(op, base, variant) for variant in op.variants(op.dtypes[0]).values()))
    op = with_way_to_judge(op, base)
    _require_sound(op, base)
    op = replace(op, allowed={axis: _learnt_limits(op, base, axis) for axis in base})
    return _with_properties(op, base)


def inferred_at(op: Op, sizes: Sizes) -> Op:
    """For an op that comes with sizes of its own. No axis is a batch, since a kernel may fix them all."""
    op = replace(op, friendly=sizes, allowed={axis: Allowed(max=2 * size) for axis, size in sizes.items()})
    op = with_way_to_judge(op, sizes)
    _require_sound(op, sizes)
    return replace(_with_properties(op, sizes), friendly=sizes, summed="", batch="")


def _with_properties(op: Op, base: Sizes) -> Op:
    first = _trace_at(op, base) or Trace(_HOW)
    traces = {axis: _trace_at(op, op.fit({**base, axis: 2 * size}, {})) for axis, size in base.items()}
    doubled = {axis: trace for axis, trace in traces.items() if trace and first.steps}
    looped = [axis for axis, trace in doubled.items() if len(trace.steps) > len(first.steps)]
    batch = "" if op.problem else next(filter(partial(_is_batch, op, base), base), "")
    long_axes = [
        axis
        for axis in reversed(doubled)
        if axis != batch and (axis in looped or _length(doubled[axis]) > 1.2 * _length(first))
    ]
    long_axes.sort(
        key=lambda axis: (
            bool(op.allowed[axis].only),
            _length(doubled[axis], ("sum",)) <= _length(first, ("sum",)),
        )
    )
    names = [name for name, _ in first.steps]
    found = {
        Trait.REDUCES: first.reductions or looped,
        Trait.SUMS: _length(first, ("sum",)) or set(looped) & set(long_axes),
        Trait.MULTIPLIES: "matmul" in names,
        Trait.FUSES: len(set(names) - {"index", "move", "cast"}) > 1
        or {"softmax", "norm", "variance"} & set(names)
        or op.by_replays,
        Trait.INDEXES: any(operand.kind == Kind.WHOLE and operand.limits for operand in op.operands),
    }
    roles = tuple(_roles(op, long_axes, batch)) or ({},)
    degrees = {
        operand.name: _degree(op, base, operand.name)
        for operand in op.reals
        if not (operand.limits or op.is_heavy)
    }
    limits = {axis: Allowed(max=max(MAX_LOOPED, base[axis])) for axis in looped if not op.allowed[axis].only}
    op = replace(
        op, allowed={axis: limit & limits.get(axis, Allowed()) for axis, limit in op.allowed.items()}
    )
    smoke = op.fit({axis: max(32, base[axis]) if axis == roles[0].get("K") else 4 for axis in base})
    return replace(
        op,
        friendly=smoke if _works(op, smoke) else base,
        roles=roles,
        traits=frozenset(trait for trait, holds in found.items() if holds),
        summed=next((axis for axis in long_axes if any(axis in o.axes for o in op.operands)), ""),
        batch=batch,
        homogeneous={name: degree for name, degree in degrees.items() if degree},
        footprint=_footprint(base, first, doubled),
        by_replays=op.by_replays or bool(looped),
    )
