"""Whether blocks that were run as one keep out of each other's cells."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from basalt_cert.proofs.ptx.spreads import Numbers
from basalt_cert.proofs.ptx.stops import NotAlike

_MAX_STRETCHES = 1 << 24


@dataclass(frozen=True)
class Footprint:
    """Elements of one buffer that each block of a group touches."""

    indices: Collection[int]  # in the first block
    offsets: Numbers  # of each block
    blocks: Numbers

    def stretches(self) -> tuple[list[Numbers], list[Numbers], int | None]:
        """Their starts and their ends; and an element that two of the blocks are seen to share."""
        firsts, lasts = _merged(np.sort(np.fromiter(self.indices, np.int64)), 1)
        offsets, starts, ends, shared = np.sort(self.offsets, kind="stable"), [], [], None
        for length in np.unique(lasts - firsts):
            own, (lows, highs) = firsts[lasts - firsts == length], _merged(offsets, length)
            if len(own) * len(lows) > _MAX_STRETCHES:
                raise NotAlike
            if (too_near := np.diff(offsets) < length).any():
                shared = int(own[0] + offsets[too_near.argmax() + 1])
            starts.append(np.add.outer(own, lows).ravel())
            ends.append(np.add.outer(own, highs).ravel())
        return starts, ends, shared

    def blocks_at(self, element: int) -> list[int]:
        return list(map(int, self.blocks[np.isin(element - self.offsets, list(self.indices))][:2]))


class Overlap(NotAlike):
    """These blocks touch one element, and one of them writes it."""

    def __init__(self, element: int, footprints: Sequence[Footprint]) -> None:
        super().__init__()
        self.blocks = [block for footprint in footprints for block in footprint.blocks_at(element)]


def _merged(starts: Numbers, length: int) -> tuple[Numbers, Numbers]:
    """Sorted stretches of one length, with those that touch made one."""
    gaps = np.flatnonzero(np.diff(starts) > length)
    return starts[np.append(0, gaps + 1)], starts[np.append(gaps, -1)] + length


def count_written(writes: Sequence[Footprint], reads: Sequence[Footprint]) -> int:
    """Raises Overlap if a block writes an element that another touches."""
    all_starts, all_ends = list[Numbers](), list[Numbers]()
    for footprint in writes:
        own_starts, own_ends, shared = footprint.stretches()
        all_starts, all_ends = all_starts + own_starts, all_ends + own_ends
        if shared is not None:
            raise Overlap(shared, writes)
        if sum(map(len, all_starts)) > _MAX_STRETCHES:
            raise NotAlike
    # Stretches that are apart have their ends in the order of their starts.
    starts, ends = (np.sort(np.concatenate(parts), kind="stable") for parts in (all_starts, all_ends))
    if (too_near := starts[1:] < ends[:-1]).any():
        raise Overlap(int(starts[too_near.argmax() + 1]), writes)
    for footprint in reads:
        for lows, highs in zip(*footprint.stretches()[:2], strict=True):
            following = np.searchsorted(ends, lows, side="right")
            if (hits := following < np.searchsorted(starts, highs)).any():
                element = max(lows[hits.argmax()], starts[following[hits.argmax()]])
                raise Overlap(int(element), [*writes, footprint])
    return int((ends - starts).sum())
