"""Few combinations that still bring every pair of values together."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import TypeVar

T = TypeVar("T")


def pairwise(factors: Sequence[Sequence[T]]) -> list[tuple[T, ...]]:
    """A covering array of strength two, built greedily and the same each time."""
    if len(factors) <= 2:
        return list(product(*factors))
    missing = {
        ((i, a), (j, b)): None
        for i, j in combinations(range(len(factors)), 2)
        for a, b in product(range(len(factors[i])), range(len(factors[j])))
    }
    rows: list[tuple[T, ...]] = []
    while missing:
        row = dict(next(iter(missing)))
        for i, values in enumerate(factors):
            if i not in row:
                # Ties go to a value that turns with the row's number, which spreads the triples.
                turned = [(a + len(rows)) % len(values) for a in range(len(values))]
                gains = [
                    sum((min((i, a), pick), max((i, a), pick)) in missing for pick in row.items())
                    for a in turned
                ]
                row[i] = turned[gains.index(max(gains))]
        for pair in combinations(sorted(row.items()), 2):
            missing.pop(pair, None)
        rows.append(tuple(values[row[i]] for i, values in enumerate(factors)))
    return rows
