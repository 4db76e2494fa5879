"""Compares A(Br) with Cr for random signs r. It accuses nobody, so its threshold need not be a bound."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array
from basalt_cert.numerics.freivalds.arrays import Library

VECTORS = 16
MISS_PROBABILITY = 2.0**-VECTORS  # Of the two signs that meet a wrong cell, at most one can hide it.

_SCRAMBLED = 8  # further vectors, which read the size of a row's terms where their sum cancels
_SAMPLED_ROWS = 64
_PIECE_ELEMENTS = {True: 1 << 20, False: 1 << 26}  # widened at a time, by whether that is on the host
# Honest noise, in multiples of roundoff times a row's typical projection. They set the cost, not the verdict.
_RESULT_NOISE, _SUMMING_NOISE = 4.2, 2.5
_MARGINAL, _MOST_MARGINAL = 3, 256  # times the threshold; and rows


@dataclass(frozen=True)
class Product:
    """The claim that c = a @ b + bias."""

    library: Library
    how: Arithmetic
    a: Any
    b: Any
    c: Any
    bias: Any = None


@dataclass(frozen=True)
class Screened:
    suspects: Array  # true for each row of c that needs a closer look
    sensitivity: float  # in the rows that are not suspect


def screen(product: Product, generator: np.random.Generator) -> Screened:
    library, how, (terms, columns) = product.library, product.how, product.b.shape[-2:]
    weights = _column_weights(product)
    r = library.beside(
        product.c, (weights[..., None] * _signs(generator, columns, VECTORS)).astype(np.float32)
    )
    y = _projected(library, product.b, r)
    scrambled = y[..., :_SCRAMBLED] * library.beside(y, _signs(generator, terms, _SCRAMBLED))
    both = _projected(library, product.a, library.xp.concatenate([y, scrambled], -1))
    expected = both[..., :VECTORS]
    if product.bias is not None:
        expected = expected + _projected(library, product.bias, r)
    residual = library.xp.amax(abs(expected - _projected(library, product.c, r)), -1)
    result_size, term_size = (
        library.host(abs(part).mean(-1)).astype(np.float64) for part in (expected, both[..., VECTORS:])
    )

    narrowed = how.operands.u if how.operands != how.inputs else 0.0
    summing = _SUMMING_NOISE * how.summing(1) * math.sqrt(terms + columns) + 4 * _RESULT_NOISE * narrowed
    underflow = (how.inputs.least + terms * FLOAT32.tiny) * np.linalg.norm(weights, axis=-1, keepdims=True)
    threshold = (
        _RESULT_NOISE * how.inputs.u * result_size + summing * (result_size + term_size) + 2 * underflow
    )
    ratios = np.where(np.isfinite(threshold), library.host(residual) / threshold, np.inf)
    cleared, unseen = ratios <= 1, threshold / weights.min(axis=-1, keepdims=True)  # never true of a NaN
    rows = np.flatnonzero(~cleared & (ratios <= _MARGINAL))
    if product.c.ndim == 2 and 0 < len(rows) <= _MOST_MARGINAL:
        cleared[rows] = _largest_differences(product, rows) <= unseen[rows]
    return Screened(~cleared, float(np.where(cleared, unseen, 0.0).max(initial=0)))


def _largest_differences(product: Product, rows: Array) -> Array:
    """Those rows multiplied once more, in float32: one pass over b and one wait, however many they are.

    The noise of a whole row may just pass the threshold, but that of its single cells lies far below it.
    """
    library, picks = product.library, product.library.beside(product.c, rows)
    a, c = (library.cast(each[picks], FLOAT32.name) for each in (product.a, product.c))
    again = _projected(library, product.b.T, a.T).T
    if product.bias is not None:
        again = again + library.cast(
            library.xp.broadcast_to(product.bias, product.c.shape)[picks], FLOAT32.name
        )
    return library.host(library.xp.amax(abs(again - c), -1))


def screen_exactly(a: Array, b: Array, c: Array, grain: float, generator: np.random.Generator) -> Array:
    """The suspect rows, where every honest result is a small multiple of `grain`: one wrong bit shows."""
    library, r = Library(), _signs(generator, b.shape[1], VECTORS).astype(np.float64)
    differs = _projected(library, a, _projected(library, b, r)) != _projected(library, c, r)
    # A fraction of the grain could be lost in the sum, so it is looked for by itself.
    multiples = (piece.astype(np.float64) / grain for piece in _pieces(library, c))
    return np.asarray(
        differs.any(axis=1) | np.concatenate([(m != np.rint(m)).any(axis=1) for m in multiples])
    )


def _signs(generator: np.random.Generator, *shape: int) -> Array:
    return np.asarray(generator.integers(0, 2, shape, np.int8) * np.float32(2) - 1)


def _pieces(library: Library, x: Any) -> list[Any]:
    per_row = max(1, math.prod(x.shape) // x.shape[-2])
    rows = max(1, _PIECE_ELEMENTS[library.device(x) == "cpu"] // per_row)
    return [x[..., start : start + rows, :] for start in range(0, x.shape[-2], rows)]


def _projected(library: Library, x: Any, vectors: Any) -> Any:
    """On the host, pieces that fit the cache are quicker than the whole, even where none is widened."""
    dtype = library.dtype(vectors)
    if library.dtype(x) == dtype and library.device(x) != "cpu":
        return x @ vectors
    return library.xp.concatenate([library.cast(piece, dtype) @ vectors for piece in _pieces(library, x)], -2)


def _column_weights(product: Product) -> Array:
    """Powers of two that bring c's columns to one scale, so that a large one cannot drown a small one.

    Either sample may make a column look too small: b's if it is sparse, and c's if its sums cancel.
    """

    def sizes(x: Any) -> Array:
        sample = product.library.cast(x[..., :: -(-x.shape[-2] // _SAMPLED_ROWS), :], FLOAT32.name)
        means = product.library.host(abs(sample).mean(-2)).astype(np.float64)
        return np.where(np.isfinite(means), means, 0.0)

    of_b, of_c = sizes(product.b), sizes(product.c)
    top_b, top_c = (each.max(axis=-1, keepdims=True) for each in (of_b, of_c))
    # Batches that share one b share its weights, so that it is projected once.
    shares = np.nan_to_num(of_c / top_c)
    shares = shares if shares.shape == of_b.shape else shares.reshape(-1, shares.shape[-1]).max(axis=0)
    shares = np.fmax(of_b / top_b, shares)
    doublings = 2 * np.floor(-np.log2(np.where(shares > 0, shares, 1.0)) / 2)
    return np.asarray(2.0 ** np.clip(doublings - np.frexp(top_b)[1], -100, 100))
