"""Rules for whatever adds up many terms: reductions, scans, scatters and products of matrices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.arithmetic import division_error, wrapped
from basalt_cert.numerics.bounded.value import (
    Bounded,
    computed,
    either,
    error_after_rounding,
    error_array,
    joined,
    step_of,
    total,
    trace,
    working,
)
from basalt_cert.numerics.formats import FORMATS, Array, finite

Axes = int | tuple[int, ...] | None


def length_along(shape: tuple[int, ...], axis: Axes) -> int:
    return math.prod(shape if axis is None else [shape[a] for a in np.atleast_1d(axis)] if shape else ())


def _summing_error(magnitude: Array, terms: int, grain: float) -> Array | None:
    """The worst error of `terms` multiples of `grain`, summed in any order.

    It is zero where every partial sum fits the accumulator. That is all that makes a probe exact: it is
    shown from the inputs, not taken from the probe's name.
    """
    how = trace().how
    accumulator, largest = how.accumulator, magnitude.max(initial=0)
    underflow = how.underflow(accumulator)
    fits = min(grain / accumulator.u, accumulator.largest) if grain >= underflow else 0.0
    if largest < fits:
        return None
    error = how.summing(terms) * magnitude + terms * underflow * (magnitude > 0)
    if fits:
        error = np.where(magnitude < fits, 0.0, error)
    # Where a partial sum may overflow the declared accumulator, nothing can be said.
    return (
        np.where(magnitude > accumulator.largest, np.inf, error) if largest > accumulator.largest else error
    )


def _counted(terms: int, count: Callable[[], Array]) -> int:
    """Adding zero rounds nothing. That matters, and is worth counting, where the accumulator is narrow."""
    return terms if trace().how.accumulator == working() else int(np.max(count(), initial=1))


def summed(name: str, add: Callable[[Array], Array], x: Bounded, terms: int, dtype: str) -> Bounded:
    """`add` adds up at most `terms` cells of an array for each cell of its result."""
    trace().reductions.append(("sum", terms))
    if dtype not in FORMATS:
        unsure = None if x.error is None else add(x.error)
        return computed(name, wrapped(add(x.value.astype(np.int64)), dtype), dtype, unsure, stored=True)
    error = error_after_rounding(x)
    magnitude, moved = np.asarray(add(x.extent)), None if error is None else add(error)
    rounded = _counted(terms, lambda: add((x.extent > 0) * 1.0))
    own = _summing_error(np.asarray(total(magnitude, moved)), rounded, x.divisor)
    value = np.asarray(add(x.value.astype(np.float64, copy=False)))
    if not x.stored and not x.is_finite:  # Opposite infinities that arise midway depend on the formula.
        own = total(own, np.where(np.isnan(value) & (add(np.isnan(x.value) * 1.0) == 0), np.inf, 0.0))
    nan_ok = None if x.nan_ok is None else add(x.nan_ok * 1.0) > 0
    known = {"magnitude": magnitude, "terms": max(terms, 2), "grain": x.divisor}
    return computed(name, value, dtype, total(own, moved), nan_ok, **known)


def reduce_sum(x: Bounded, axis: Axes, keepdims: bool, dtype: str) -> Bounded:
    return summed("sum", lambda a: a.sum(axis, keepdims=keepdims), x, length_along(x.shape, axis), dtype)


def mean(x: Bounded, axis: Axes, keepdims: bool, dtype: str) -> Bounded:
    count, whole = length_along(x.shape, axis), reduce_sum(x, axis, keepdims, dtype)
    magnitude = whole.extent / count
    # Each term may be scaled before it is added, or the mean kept as a running one.
    error = whole.errors / count + (division_error() + trace().how.summing(min(count, 64))) * magnitude
    error += trace().how.floor * (magnitude > 0)
    return replace(whole, value=whole.value / count, error=error, magnitude=magnitude, grain=0.0)


def cumsum(x: Bounded, axis: int, dtype: str) -> Bounded:
    return summed("cumsum", lambda a: a.cumsum(axis), x, x.shape[axis], dtype)


def scattered(x: Bounded, cells: Array, shape: tuple[int, ...]) -> Bounded:
    """Each cell of `x` added into the flat position of an array of zeros that `cells` gives for it.

    The position just past the end stands for nowhere, as for what falls on a window's padding.
    """
    size, places = math.prod(shape), cells.ravel()

    def add(terms: Array) -> Array:
        if terms.dtype.kind != "i":
            return np.bincount(places, terms.ravel(), size)[:size].reshape(shape)
        np.add.at(totals := np.zeros(size + 1, terms.dtype), places, terms.ravel())
        return totals[:size].reshape(shape)

    return summed("scatter_add", add, x, int(np.bincount(places)[:size].max(initial=0)), x.dtype)


def multiplied_out(scan: Callable[[Array], Array], x: Bounded, factors: int, dtype: str) -> Bounded:
    """prod and cumprod. Their partial products may be rounded to the dtype, as a loop over `*` would."""
    trace().reductions.append(("product", factors))
    if dtype not in FORMATS and x.error is None:
        return computed("prod", wrapped(np.asarray(scan(x.value)), dtype), dtype, None, stored=True)
    value, size = np.asarray(scan(x.value)), np.asarray(scan(x.size))
    most = scan(x.size + error_array(x)) * (1 + math.expm1(min(factors * math.log1p(step_of(x)), 100)))
    growth = scan(np.maximum(x.size, 1))
    # In some order a partial product may underflow or overflow.
    error = np.where(growth > x.format.largest, np.inf, most - size + factors * trace().how.floor * growth)
    special = None if x.is_finite else scan(np.where(np.isinf(x.value), 2.0, 1.0)) > 1
    nan_ok = either(special, None if x.nan_ok is None else scan(x.nan_ok + 1.0) > 1)
    return computed("prod", value, dtype, np.where(np.isnan(value), 0, error), nan_ok)


def product(a: Array, b: Array) -> Array:
    """`a @ b`. A BLAS may skip zero terms, so special values take the plain loop."""
    if np.isfinite(a).all() and np.isfinite(b).all():
        return np.asarray(a @ b)
    return np.asarray(np.einsum("...ik,...kj->...ij", a, b))


def _as_factor(x: Bounded) -> Array | None:
    """Matrix units take their operands in the dtype under test, whatever the reference holds them in.

    A factor that is itself a product may be multiplied out in another order, so it is charged by its terms.
    """
    error = error_after_rounding(x, by_terms=True)
    return error if error is None or x.stored else error + trace().how.floor * (error > 0)


def matmul(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    if a.value.ndim == 1:
        return matmul(a.moved(lambda v: v[None]), b, dtype).moved(lambda v: v.squeeze(-min(b.value.ndim, 2)))
    if b.value.ndim == 1:
        return matmul(a, b.moved(lambda v: v[:, None]), dtype).moved(lambda v: v[..., 0])
    how, terms = trace().how, a.shape[-1]
    trace().reductions.append(("sum", terms))
    error_a, error_b = _as_factor(a), _as_factor(b)
    moved = total(
        None if error_a is None else error_a @ total(b.size, error_b),
        None if error_b is None else a.size @ error_b,
    )
    left, right = a.value.astype(np.float64, copy=False), b.value.astype(np.float64, copy=False)
    if dtype not in FORMATS:
        fits = terms * a.size.max(initial=0) * b.size.max(initial=0) < 2.0**53
        exact = (left @ right).astype(np.int64) if fits else a.value @ b.value
        return computed("matmul", wrapped(exact, dtype), dtype, moved, stored=True)
    magnitude, grain = _reach(a) @ _reach(b), a.divisor * b.divisor
    ordinary = a.is_finite and b.is_finite
    value = left @ right if ordinary else product(left, right)
    rounded = _counted(terms, lambda: ((a.size > 0) * 1.0) @ (b.size > 0))
    error = total(
        _summing_error(magnitude, rounded, grain), None if moved is None else moved * (1 + how.summing(terms))
    )
    nan_ok = either(_any_along(a.nan_ok, -1), _any_along(b.nan_ok, -2))
    if not ordinary and not (a.stored and b.stored):
        # An Inf that meets a computed factor, which may be zero or of either sign, may give anything.
        meets = _any_along(np.isinf(left), -1) | _any_along(np.isinf(right), -2)
        error = total(error, np.where(meets | _is_masked_nan(left, right, value), np.inf, 0.0))
    if how.behaviour.algorithm == "transform":
        error = total(error, _transformed(a, b, value))
    known = {"magnitude": magnitude, "terms": max(terms, 2), "grain": grain}
    return computed("matmul", value, dtype, error, nan_ok, **known)


def _reach(x: Bounded) -> Array:
    return x.extent if x.terms > 1 else x.size


def _is_masked_nan(left: Array, right: Array, value: Array) -> Array:
    """Cells that are NaN only because one meets a computed zero, such as the weight of a masked key."""
    seen = (np.isnan(left) * 1.0) @ (right != 0) + (left != 0) @ (np.isnan(right) * 1.0)
    return np.asarray(np.isnan(value) & (seen == 0))


def _any_along(flags: Array | None, axis: int) -> Any:
    return None if flags is None else flags.any(axis, keepdims=True)


def _transformed(a: Bounded, b: Bounded, value: Array) -> float:
    """Winograd, FFT and Strassen mix all cells: the error follows the largest row and column."""
    if not np.isfinite(value).all():
        return math.inf
    how, terms = trace().how, a.shape[-1]
    scale = np.linalg.norm(a.size, axis=-1).max() * np.linalg.norm(finite(b.size), axis=-2).max()
    return float((how.summing(8 * terms + 64) + 16 * how.step) * scale + terms * how.floor)


def einsum(inputs: Sequence[str], output: str, operands: Sequence[Bounded], dtype: str) -> Bounded:
    """Pair by pair, each as a batched matmul. Every subscript is one letter."""
    pairs = [_diagonal(letters, x) for letters, x in zip(inputs, operands, strict=True)]
    letters, result = pairs[0]
    for place, (others, other) in enumerate(pairs[1:], start=2):
        needed = set(output).union(*(later for later, _ in pairs[place:]))
        letters, result = _contracted(letters, result, others, other, needed, dtype)
    if gone := tuple(axis for axis, letter in enumerate(letters) if letter not in output):
        letters, result = "".join(c for c in letters if c in output), reduce_sum(result, gone, False, dtype)
    return result.moved(lambda array: array.transpose([letters.index(c) for c in output]))


def _diagonal(letters: str, x: Bounded) -> tuple[str, Bounded]:
    distinct = "".join(dict.fromkeys(letters))
    return distinct, x if distinct == letters else x.moved(lambda a: np.einsum(f"{letters}->{distinct}", a))


def _contracted(
    left: str, a: Bounded, right: str, b: Bounded, needed: set[str], dtype: str
) -> tuple[str, Bounded]:
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {c: max(size, sizes.get(c, 1)) for c, size in zip(right, b.shape, strict=True)}
    batch = [c for c in left if c in right and c in needed]
    inner = [c for c in left if c in right and c not in needed]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def as_matrices(x: Bounded, letters: str, *groups: list[str]) -> Bounded:
        axes = [letters.index(c) for group in groups for c in group]
        shape = [math.prod(sizes[c] for c in group) for group in groups]
        whole = [sizes[c] for c in letters]
        return x.moved(lambda array: np.broadcast_to(array, whole).transpose(axes).reshape(shape))

    result = matmul(
        as_matrices(a, left, batch, rows, inner), as_matrices(b, right, batch, inner, columns), dtype
    )
    letters = "".join([*batch, *rows, *columns])
    return letters, result.moved(lambda array: array.reshape([sizes[c] for c in letters]))


def added_into(target: Bounded, cells: Array, terms: Bounded) -> Bounded:
    """`target` with each of `terms` added at the flat position that `cells` gives for it."""
    if target.error is None and not target.value.any():
        return scattered(replace(terms, dtype=target.dtype), cells, target.shape)
    both = joined(lambda arrays: np.concatenate([a.ravel() for a in arrays]), [target, terms], target.dtype)
    return scattered(both, np.concatenate([np.arange(target.value.size), cells.ravel()]), target.shape)
