"""What a sum's results give away about how it was computed.

Most probes add a large term, its negative and a small one. The small one survives if the large two meet
first, or if the accumulator is wide enough to hold it beside one of them.
"""

from collections.abc import Iterator, Mapping
from itertools import product, takewhile

import numpy as np

from basalt_cert.diagnose.fingerprint.adder import ROWS, TERMS, Adder
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FLOAT16

_LARGE = 2.0**14
_LAST = TERMS - 1
_PLACES = (
    (1, _LAST),
    (_LAST, 1),
)  # of the small term and the negative; in one, the large two do not meet first
PIVOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, _LAST)


def sum_traits(adder: Adder) -> Iterator[tuple[str, int | str]]:
    reach = 28 if adder.format == FLOAT16 else 60  # how far below _LARGE a term can be and stay normal
    bits, places = _accumulator_bits(adder, reach)
    partner = 1  # the term that is added to the first before any other
    if bits > reach:
        yield "accumulator_bits", f"over {reach}"
    elif bits > 1:
        yield "accumulator_bits", bits
        yield "rounding", _rounding(adder, bits, places)
        merged = _merged_sizes(adder, _LARGE * 2.0**-reach)
        partner = min(merged, key=merged.__getitem__)
        yield "order", _order(merged)
        yield "order_tree", " ".join(map(str, merged.values()))
    kept = _input_bits(adder, partner)
    yield "input_bits", kept
    if adder.multiplies and 1 < bits <= 2 * (kept - 1):
        yield "fma", _fuses(adder, bits, partner)
    yield "subnormals", _subnormals(adder)
    yield "batch_invariant", _batch_invariant(adder)


def _leading(flags: np.ndarray) -> int:
    return len(list(takewhile(bool, flags)))


def _accumulator_bits(adder: Adder, reach: int) -> tuple[int, tuple[int, int]]:
    """And the places at which the small term is rounded."""
    small = _LARGE * 2.0 ** -np.arange(1, reach + 1)
    trials = list(product(_PLACES, (1, -1)))
    rows = [
        {0: _LARGE, at: sign * term, negative: -_LARGE} for (at, negative), sign in trials for term in small
    ]
    sums = adder.sums(rows).reshape(len(trials), reach)
    return min(
        (1 + _leading(got == sign * small), places) for got, (places, sign) in zip(sums, trials, strict=True)
    )


def _rounding(adder: Adder, bits: int, places: tuple[int, int]) -> str:
    ulp, fractions = _LARGE * 2.0 ** (1 - bits), (0.25, -0.25, 0.75, -0.75)
    rows = [
        {0: 1.5 * sign * _LARGE, places[0]: sign * fraction * ulp, places[1]: -1.5 * sign * _LARGE}
        for sign in (1, -1)
        for fraction in fractions
    ]
    plain, mirrored = (adder.sums(rows) / ulp).reshape(2, -1)
    if np.array_equal(plain, -mirrored):
        return "nearest" if plain.tolist() == [0, 0, 1, -1] else "truncating"
    return "upward" if (plain + mirrored).sum() > 0 else "downward"


def _merged_sizes(adder: Adder, small: float) -> dict[int, int]:
    """For each pivot, how many terms are in the first partial sum that holds both it and term 0."""
    rows = [{0: _LARGE, j: -_LARGE, k: small} for j in PIVOTS for k in range(1, TERMS) if k != j]
    survivors = (adder.sums(rows) == small).reshape(len(PIVOTS), -1).sum(axis=1)
    return {pivot: TERMS - int(count) for pivot, count in zip(PIVOTS, survivors, strict=True)}


def _order(merged: Mapping[int, int]) -> str:
    if all(size == pivot + 1 for pivot, size in merged.items()):
        return "serial"
    if all(size == 1 << pivot.bit_length() for pivot, size in merged.items()):
        return "pairwise"
    if all(size == TERMS for size in merged.values()):
        return "backwards, or all at once"
    partner = min(merged, key=merged.__getitem__)
    if partner == TERMS // 2 and all(size.bit_count() == 1 for size in merged.values()):
        return "pairwise, by halves"
    if partner > 1:
        return f"{partner} interleaved lanes"
    if merged[1] > 2:
        return f"{merged[1]} terms at a time"
    block = next(pivot for pivot, size in merged.items() if size != pivot + 1)
    return f"blocks of {block}" if merged[block] == 2 * block else "irregular"


def _input_bits(adder: Adder, partner: int) -> int:
    """Beside its own leading one, negated, a wide input is not mistaken for a narrow accumulator."""
    last_bits = 2.0 ** -np.arange(1, adder.format.bits)
    places = ((0, partner), (partner, 0))
    sums = adder.sums([{wide: 1 + bit, one: -1.0} for wide, one in places for bit in last_bits])
    return 1 + max(_leading(got == last_bits) for got in sums.reshape(len(places), -1))


def _fuses(adder: Adder, bits: int, partner: int) -> str:
    """The last bit of (1 + e)^2 is too low for the accumulator, so it survives only an unrounded product."""
    e, found = 2.0 ** -((bits + 1) // 2), []
    for square, addend in ((partner, 0), (0, partner)):
        factors = np.where(np.arange(TERMS) == square, 1 + e, 1.0)
        found += list(adder.sums([{square: 1 + e, addend: -(1 + 2 * e)}], factors))
    return "yes" if e * e in found else "no"


def _subnormals(adder: Adder) -> str:
    tiny = adder.format.tiny
    read, written = adder.sums([{0: tiny, 1: tiny / 2}, {0: 1.5 * tiny, 1: -tiny}]) == [1.5 * tiny, tiny / 2]
    lost = [name for name, kept in (("inputs", read), ("results", written)) if not kept]
    return f"flushed in {' and '.join(lost)}" if lost else "kept"


def _batch_invariant(adder: Adder) -> str:
    """On terms that cancel inexactly, since there a change of order shows even in 16 bits."""
    draws, half = Draws("fingerprint"), (ROWS, TERMS // 2)
    large = np.ldexp(draws.uniform(half, 1, 2), draws.integers(half, -10, 12))
    terms = draws.shuffled(np.hstack([large, -large]))
    together = adder.dense(terms)
    alone = np.concatenate([adder.dense(terms[row : row + 1]) for row in range(4)])
    return "yes" if np.array_equal(alone, together[:4], equal_nan=True) else "no"
