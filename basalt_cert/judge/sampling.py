"""Judges a model-sized call on some of its rows, so that the oracle's time and memory stay small."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Array
from basalt_cert.ops.inference import along
from basalt_cert.ops.model import Args, Op

SAMPLED_FROM = 1 << 24  # elements in a case's largest array
_ROWS, _AT_EACH_END = 37, 4


@dataclass(frozen=True)
class Sample:
    """Rows along the op's batch axis. No other axis has their count, so a result's shape shows that axis."""

    op: Op
    rows: Array
    among: int

    def of_inputs(self, args: Args) -> Args:
        return along(self.op, args, self.op.batch, self.rows)

    def whole_shape(self, sampled: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.among if size == len(self.rows) else size for size in sampled)

    def of_result(self, result: Array, sampled: tuple[int, ...]) -> Array:
        return result.take(self.rows, sampled.index(len(self.rows)))

    def whole_cell(self, cell: tuple[int, ...], sampled: tuple[int, ...]) -> tuple[int, ...]:
        axis = sampled.index(len(self.rows))
        return *cell[:axis], int(self.rows[cell[axis]]), *cell[axis + 1 :]


def sample_of(case: Case) -> Sample | None:
    op, among = case.op, case.sizes.get(case.op.batch, 0)
    if op.is_users or among < 4 * _ROWS or op.elements(case.sizes) < SAMPLED_FROM:
        return None
    # Results are as long as an axis, or a little shorter where a window slides along it.
    size = next(size for size in count(_ROWS) if all(abs(size - each) > 8 for each in case.sizes.values()))
    inner = _AT_EACH_END + Draws(case.id).order((among - 2 * _AT_EACH_END,))[: size - 2 * _AT_EACH_END]
    return Sample(op, np.sort([*range(_AT_EACH_END), *inner, *range(among - _AT_EACH_END, among)]), among)
