"""The rule for solving a triangular system, as the delta rule of linear attention does."""

import numpy as np

from basalt_cert.numerics.bounded.arithmetic import division_error
from basalt_cert.numerics.bounded.value import Bounded, computed, either, error_array, trace
from basalt_cert.numerics.formats import Array, finite


def _substituted(diagonal: Array, below: Array, b: Array) -> Array:
    x: Array = np.zeros(np.broadcast_shapes((*below.shape[:-1], 1), b.shape))
    for row in range(x.shape[-2]):
        known = below[..., [row], :row] @ x[..., :row, :]
        x[..., [row], :] = (b[..., [row], :] - known) / diagonal[..., [row], :]
    return x


def solved(a: Bounded, b: Bounded, has_unit_diagonal: bool) -> Bounded:
    """x for which tril(a) @ x = b.

    It is bounded by solving again with every term made to add up (Higham, Accuracy and Stability of Numerical
    Algorithms, chapter 8). That covers substitution, and a product with an inverse that was built in blocks.
    """
    how, length = trace().how, a.shape[-1]
    trace().reductions.append(("sum", length))
    is_read = np.tri(length, k=-has_unit_diagonal, dtype=bool)
    matrix = np.where(is_read, a.value, np.eye(length))
    relative = 2 * (how.summing(length) + division_error() + 2 * how.step)
    size = np.abs(finite(matrix))
    moved = np.where(is_read, error_array(a), 0) + relative * size

    def solve(cells: Array, sign: int, side: Array) -> Array:
        return _substituted(np.diagonal(cells, 0, -2, -1)[..., None], sign * cells, side)

    worst = np.where(np.eye(length, dtype=bool), np.maximum(size - moved, 0), size + moved)
    most = solve(worst, -1, (b.size + error_array(b)) * (1 + relative) + length * how.floor * b.size.any())
    error = most - solve(size, -1, b.size)
    # Where a NaN, an Inf or an overflow goes depends on the algorithm.
    spoiled = (either(~np.isfinite(a.value), a.nan_ok) & is_read).any((-2, -1), keepdims=True)
    spoiled = spoiled | either(~np.isfinite(b.value), b.nan_ok, ~(most < b.format.largest)).any(
        -2, keepdims=True
    )
    return computed("solve", solve(matrix, 1, b.value), b.dtype, np.where(spoiled, np.inf, error))
