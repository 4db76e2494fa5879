"""Few combinations that still bring every pair of values together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, product
from typing import TypeVar

T = TypeVar("T")
Row = tuple[int, ...]


def pairwise(factors: Sequence[Sequence[T]]) -> list[tuple[T, ...]]:
    """A covering array of strength two, built greedily and the same each time."""
    if len(factors) <= 2:
        return list(product(*factors))
    return [
        tuple(values[i] for values, i in zip(factors, row, strict=True)) for row in cover(map(len, factors))
    ]


def cover(
    counts: Iterable[int], cost: Callable[[Row], int] = lambda row: 0, usual: int = 0, most: int = 0
) -> list[Row]:
    """Rows of places, one for each factor, in which all pairs meet. Place 0 of a factor must cost least.

    A pair that cannot cost less than `most` is left out, unless one of its values is that dear by itself and
    the other is its factor's first. The rest of a row is filled up to the `usual` cost, or that of its pair.
    """
    sizes = list(counts)

    def cost_of(places: Mapping[int, int]) -> int:
        return cost(tuple(places.get(i, 0) for i in range(len(sizes))))

    missing = {
        ((i, a), (j, b)): None
        for i, j in combinations(range(len(sizes)), 2)
        for a, b in product(range(sizes[i]), range(sizes[j]))
        if not (a and b) or cost_of({i: a, j: b}) <= max(most, cost_of({i: a}), cost_of({j: b}))
    }
    rows: list[Row] = []
    while missing:
        row = dict(next(iter(missing)))
        limit = max(usual, cost_of(row))
        for i in (i for i in range(len(sizes)) if i not in row):
            # Ties go to a value that turns with the row's number, which spreads the triples.
            turned = [(a + len(rows)) % sizes[i] for a in range(sizes[i])]
            gains = {a: sum((min((i, a), p), max((i, a), p)) in missing for p in row.items()) for a in turned}
            by_gain = sorted(turned, key=gains.__getitem__, reverse=True)
            row[i] = next(a for a in by_gain if not a or cost_of(row | {i: a}) <= limit)
        for pair in combinations(sorted(row.items()), 2):
            missing.pop(pair, None)
        rows.append(tuple(row[i] for i in range(len(sizes))))
    return rows
