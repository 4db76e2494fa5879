"""Where an honest kernel rounds, and by how much. Every function takes and gives arrays of float64.

Below, u is the roundoff of the dtype in which the reference holds a step, and w that of the working format.

    an input                 w, so that a kernel may scale, fold or merge its operands first
    a step                   u of its result; for a sum of two, u of both terms
    a constant               u, the same wherever it is used
    a parameter near 1       w, and so much in its powers, before Python works out such as 1 - beta**step
    a math function          u, and at least 8 w; an exponent may also be a difference of running sums
    a factor or a term       the roundoff of the dtype under test, as matrix units take it
    a sum of K terms         the accumulator's roundoff, times (2 sum|t| + sqrt(K) |sum t|); sqrt(K) / 6
                             takes the place of the 2 in a long plain sum, which may be sorted
    several steps in one     u of each input, and 2 u of the result
    a comparison, a choice   its operand moves by several times its own spread, one way and then the other

Each error has a random sign and the size 1/sqrt(3) of these, the root mean square of a uniform one.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.draws import Draws, Shape
from basalt_cert.numerics.formats import FLOAT16, FORMATS, Array, Format, finite

RMS = 3**-0.5
FUNCTION_ROUNDINGS = 8
_CHUNK = 16  # terms in the running sums of a chunked recurrence
_MARGIN = 5  # A choice is open within so many times the spread of what it compares.
_POOL = 1 << 17
_PRIME = _POOL - 1


@cache
def _pool() -> Array:
    return Draws("signs").signs((2 * _POOL,)) * RMS


def row_size(x: Array) -> Array:
    """The root mean square of each row's finite values."""
    values = np.atleast_1d(finite(np.abs(x) if x.dtype.kind == "c" else x))
    size = np.sqrt(np.einsum("...i,...i->...", values, values) / max(values.shape[-1], 1))
    return np.asarray(size[..., None] if x.ndim else size)


def scale_of_rows(x: Array) -> Array:
    """A row that is zero in one form of an op may be what cancels in another, at the size of the rest."""
    sizes = row_size(x)
    return sizes if sizes.all() else np.where(sizes > 0, sizes, math.sqrt(np.mean(sizes**2)))


def is_mask(x: Array | float) -> bool:
    """Zeros and ones are exact in every form of an op, and `(1 - mask) * -1e9` needs them to be."""
    sizes = np.ravel(x)
    return abs(sizes[:1].sum()) in (0, 1) and bool(((sizes == 0) | (np.abs(sizes) == 1)).all())


def repeats_in(args: Sequence[object]) -> float:
    """Indices that come many times pick the same terms again and again."""
    indices = (
        arg for arg in args if isinstance(arg, np.ndarray) and arg.dtype.kind == "i" and arg.itemsize > 2
    )
    return max((each.size / len(np.unique(each)) for each in indices if each.size), default=1.0)


class Inputs(Enum):
    ORDINARY = auto()  # random and independent, and so are their errors
    REAL = auto()  # as a program has them: many may be alike, and round alike
    HOSTILE = auto()  # they may also underflow, overflow, or be infinite


@dataclass
class Rounding:
    """One run of a reference. Turn 0 is the true one, which rounds nothing and must come first."""

    how: Arithmetic
    turn: int = 0
    inputs: Inputs = Inputs.ORDINARY
    is_backward: bool = False
    compared: list[Array] = field(default_factory=list)  # the true operand of each choice, in order
    repeats: float = 1.0  # how often a sum may meet the same term, whose errors then add up
    steps: list[tuple[int, int]] = field(default_factory=list)  # of each rounding, its cells and its terms
    _choices: int = 0

    def __post_init__(self) -> None:
        self._dice, self._units = random.Random(self.turn), dict[str, float]()

    def format_of(self, dtype: str) -> Format:
        held = FORMATS.get(dtype, self.how.working)
        return held if held.bits < self.how.working.bits else self.how.working

    def unit(self, dtype: str) -> float:
        if dtype not in self._units:
            narrowed = self.how.step if self.how.operands != self.how.inputs else 0
            self._units[dtype] = max(self.format_of(dtype).u, self.how.accumulator.u, narrowed)
        return self._units[dtype]

    def _signs(self, shape: Shape) -> Array:
        if (count := math.prod(shape)) <= _POOL:
            start = self._dice.getrandbits(17)
            return _pool()[start : start + count].reshape(shape)
        bits = np.unpackbits(np.frombuffer(self._dice.randbytes(count // 8 + 1), np.uint8), count=count)
        return np.asarray(bits * (2 * RMS) - RMS).reshape(shape)

    def _noise(self, like: Array) -> Array:
        """Both parts of a complex number err by its whole size."""
        signs = self._signs(like.shape)
        return signs + 1j * self._signs(like.shape) if like.dtype.kind == "c" else signs

    def moved(self, x: Array, share: float | Array) -> Array:
        """Each cell off by that share of itself."""
        if not self.turn:
            return x
        factors = self._noise(x) * share
        factors += 1
        return np.asarray(factors * x)

    def _shifted(self, x: Array, size: float | Array) -> Array:
        return np.asarray(x + self._noise(x) * size)

    def _biased(self, x: Array, share: float | Array) -> Array:
        """All cells off the same way."""
        return np.asarray(x * (1 + self._dice.choice((-RMS, RMS)) * share))

    def input(self, x: Array) -> Array:
        if not self.turn or is_mask(x) or (not x.ndim and x == np.rint(x.real)):  # It may be an exponent.
            return x
        x = self.moved(x, self.unit(self.how.working.name))
        x = self._shifted(x, self.how.slack(x)) if self.how.flushes else x
        # What an Inf leads to depends on the formula, so all that it reaches is left open.
        return np.where(np.isinf(x), np.nan, x) if self.inputs is Inputs.HOSTILE else x

    def constant(self, number: float, dtype: str) -> float:
        if not self.turn or number.is_integer() or not math.isfinite(number):
            return number
        return number * (1 + (RMS if hash((number, self.turn)) >> 7 & 1 else -RMS) * self.unit(dtype))

    def step(self, y: Array, dtype: str, roundings: float = 1) -> Array:
        return self._in_range(self.moved(y, roundings * self.unit(dtype)), dtype) if self.turn else y

    def quotient(self, y: Array, dtype: str) -> Array:
        declared = self.how.declared_error("reciprocal")
        if self.turn and declared:
            y = self._biased(self.moved(y, declared), declared)
        return self.step(y, dtype)

    def narrowed(self, x: Array, dtype: str) -> Array:
        """A cast. A program's equal values, such as those of its padding, all round the same way."""
        if not self.turn or self.inputs is not Inputs.REAL or x.dtype != np.float64:
            return self.step(x, dtype)
        leading_bits = x.view(np.int64) >> 36
        signs = _pool()[(leading_bits + self._dice.getrandbits(17)) % _PRIME]
        return self._in_range(np.asarray(x * (1 + signs * self.unit(dtype))), dtype)

    def _in_range(self, y: Array, dtype: str) -> Array:
        held = self.format_of(dtype)
        self.steps.append((y.size, 1))
        if held is FLOAT16 or self.inputs is Inputs.HOSTILE:
            y = self._shifted(y, self.how.underflow(held) * (y != 0))
        # A complex product that overflows gives Inf or NaN, as its terms happen to meet.
        if self.inputs is not Inputs.HOSTILE and y.dtype.kind != "c":
            return y
        return np.where((np.abs(y) > held.largest) & np.isfinite(y), y * np.nan, y)

    def added(self, y: Array, term: Array | float, dtype: str) -> Array:
        """`term` is one of the two. Grouped otherwise, a kernel rounds at their size, even if they cancel."""
        if not self.turn:
            return y
        if is_mask(y) and is_mask(term):
            return self._in_range(y, dtype)
        size = np.maximum(np.abs(y), np.minimum(np.abs(term), np.abs(y - term)))
        return self._in_range(self._shifted(y, finite(size) * self.unit(dtype)), dtype)

    def function(self, y: Array, x: Array, dtype: str, name: str) -> Array:
        if not self.turn:
            return y
        working = self.how.working.u
        # Kernels for 16 bits may use a card's quick approximations.
        share: float | Array = max(self.unit(dtype), FUNCTION_ROUNDINGS * working, self.how.inputs.u / 4)
        declared = self.how.declared_error(name, "exp" if name == "sigmoid" else name)
        if name in ("exp", "exp2"):
            share = share + _CHUNK * working * np.minimum(np.abs(finite(x)), 100)
        y = self._biased(self.moved(y, share + declared), declared) if declared else self.moved(y, share)
        if name in ("tanh", "log1p", "expm1", "erf", "erfc", "sigmoid", "sin", "cos", "log"):
            y = self._shifted(y, 2 * working)  # It may be worked out through a number near 1.
        if self.inputs is Inputs.HOSTILE:
            y = np.where(np.isinf(y) & np.isfinite(x), np.nan, y)
        return self._in_range(y, dtype)

    def factor(self, x: Array) -> Array:
        return x if self.how.operands == self.how.working else self.moved(x, self.how.step)

    def summed(self, y: Array, magnitude: Array, terms: int, dtype: str, may_sort: bool = False) -> Array:
        """If the terms may be sorted, all of one sign come first, and the partial sums are large."""
        how, size, magnitude = self.how, np.abs(finite(y)), finite(magnitude)
        self.steps.append((y.size, terms))
        partial_sums = min(math.sqrt(terms), 2) if self.inputs is Inputs.ORDINARY else 2 * terms**0.25
        drift = math.sqrt(terms * min(self.repeats, terms / 16 + 1))
        partial_sums *= math.sqrt(drift) / terms**0.25
        partial_sums = max(partial_sums, may_sort * math.sqrt(terms) / 6)
        y = self._shifted(y, how.accumulator.u * (partial_sums * magnitude + drift * size))
        if self.format_of(dtype) is FLOAT16 and self.inputs is Inputs.REAL:  # Each term may be lost.
            lost = np.minimum(how.underflow(FLOAT16) * terms, magnitude)
            y = self._biased(self._shifted(y, lost), lost / (magnitude + how.working.tiny))
        # Matrix units cut their operands and their sums short, which errs one way.
        bias: float | Array = how.step if how.operands != how.inputs else 0.0
        if how.operands != how.working:
            bias = bias + terms * how.working.u / 4
        if how.accumulator != how.working or self.inputs is not Inputs.ORDINARY:  # Terms round alike.
            bias = bias + min(terms * how.accumulator.u / 2, 1) * size / (magnitude + how.working.tiny)
        if how.behaviour.algorithm == "transform":
            y = self._shifted(y, 16 * how.step * magnitude.max(initial=0))
        return self.step(self._biased(y, bias), dtype)

    def compound(self, y: Array, first: Array, dtype: str) -> Array:
        """Such as GELU, whose usual formula cancels below zero. `first` is its first operand."""
        if not self.turn:
            return y
        unit = max(self.unit(dtype), FUNCTION_ROUNDINGS * self.how.working.u, 2 * self.how.declared_error())
        return self.step(self._shifted(y, unit * np.abs(finite(first)) / 2), dtype, 2)

    def fused(self, y: Array, terms: int, dtype: str) -> Array:
        """The result of an op that we do not see into, whose inputs have been `moved` already."""
        if not self.turn:
            return y
        self.steps.append((y.size, terms))
        summing = self.how.accumulator.u * math.sqrt(terms) / 2 + self.how.declared_error()
        y = self._shifted(
            self._biased(y, summing), (FUNCTION_ROUNDINGS * self.how.working.u + summing) * row_size(y)
        )
        return self.step(y, dtype, 2)

    def log_of_sum(self, y: Array, dtype: str) -> Array:
        """A rounding of a sum is an absolute error in its logarithm, however near zero that is."""
        return self._shifted(y, self.unit(dtype)) if self.turn else y

    def cancelled(self, y: Array, size: float) -> Array:
        """Terms of that size have cancelled in it, in the working format."""
        return self._shifted(y, 2 * self.how.working.u * size) if self.turn else y

    def margin(self, x: Array) -> Array | float:
        """How far the operand of a choice moves, to show what depends on a near tie. Its sign alternates."""
        place, self._choices = self._choices, self._choices + 1
        if not self.turn:
            self.compared.append(x.copy())
            return 0.0
        true = self.compared[place] if place < len(self.compared) else None
        if true is None or true.shape != x.shape:  # An earlier choice has gone another way.
            off = np.abs(finite(x)) * self.how.step
        else:
            off = np.abs(finite(x - true))
            size = np.abs(finite(true))
            # Large cells have errors of their own size. The others have that of their row, or less.
            off = np.maximum(off, np.minimum(row_size(off), 8 * (off + size * self.how.step)))
        return np.asarray(_MARGIN * off * (-1) ** self.turn)

    def compared_with(self, a: Array, b: Array | float) -> Array:
        """`a`, moved for a comparison. Where the two are equal, they are one value."""
        margin = self.margin(np.asarray(a - b))
        return np.asarray(a + margin * (a != b)) if self.turn else a

    def ranked(self, x: Array, axis: int | None) -> Array:
        """Moved for a sort or an argmax, so that neighbours in the order go opposite ways."""
        margin = self.margin(x)
        if not self.turn or not x.ndim:
            return x
        ranks = x.argsort(axis).argsort(axis).reshape(x.shape)
        return np.asarray(x + margin * (1 - ranks % 2 * 2))

    def jostled(self, x: Array) -> Array:
        """Moved for choices among any of its cells. Two turns in a row move each cell opposite ways."""
        margin = self.margin(x)
        if not self.turn:
            return x
        return np.asarray(x + margin * Draws(f"{(self.turn + 1) // 2}/{self._choices}").signs(x.shape))
