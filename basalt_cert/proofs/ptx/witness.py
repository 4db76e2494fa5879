"""Concrete inputs that show a bug. They never prove anything, and a suspicion without one is not reported."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from basalt_cert.proofs.ptx.constants import doubt, is_inexact
from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.numbers import Real, decode, encode, mp, signed
from basalt_cert.proofs.ptx.spec import Buffer
from basalt_cert.proofs.ptx.terms import (
    BITWISE,
    FLOATS,
    JUNK,
    NON_FINITE,
    RACY,
    WIDTH,
    Input,
    Term,
    subterms,
    variables,
)

Draw: TypeAlias = Callable[[random.Random], float]

# Small whole numbers come first, since a reader can check them. The rest reach for ties, tails and epsilons.
_DRAWS: tuple[Draw, ...] = (
    lambda r: r.randint(-4, 4),
    lambda r: 0,
    lambda r: -r.randint(1, 32) / 8,
    lambda r: r.randint(1, 32) / 8,
    lambda r: r.randint(-64, 64) / 64,
    lambda r: r.randint(-16, 16) / 4096,
    lambda r: 1,
    lambda r: r.choice((0, 0, 0, 1)),
    lambda r: r.randint(-100, 100),
    lambda r: r.choice((-1, 1)) * r.randint(8, 15) * 2.0 ** r.randint(-14, 10),
)
FILLINGS = (0x3C, 0x7B, 0xFB, 0xFF)  # In every float format: small, huge, hugely negative, and NaN.
_MAX_THRESHOLDS = 12
_APPROXIMATION = 4  # With this many constants of its own, a kernel may hold a fitted polynomial.


@dataclass
class Sample:
    """A value for every variable, drawn when first asked for."""

    draw: Draw
    seed: int = 0
    junk_byte: int = 0  # what unwritten memory is filled with
    values: dict[Term, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self.exact, self.rounded = Evaluator(self.bits), Evaluator(self.bits, rounded=True)

    def bits(self, variable: Term) -> int:
        if variable not in self.values:
            self.values[variable] = self._drawn(variable)
        return self.values[variable]

    def _drawn(self, variable: Term) -> int:
        source, size = variable.data, 1 << WIDTH[variable.kind]
        if not isinstance(source, Input):
            return int.from_bytes(bytes([self.junk_byte]) * 16) % size if variable.flags & JUNK else 0
        number = self.draw(self._random)
        if variable.kind in FLOATS:
            bits = encode(number, variable.kind)
            return bits if mp.isfinite(decode(bits, variable.kind)) else bits - 1
        if isinstance(number, float) or not source.low <= number <= source.high:
            number = self._random.randint(source.low, source.high)
        if source.is_distinct or source.is_sorted:
            number = self._in_order(source, number, size)
        return number % size

    def _in_order(self, source: Input, number: int, size: int) -> int:
        """The nearest number that suits the cells which have been drawn. Each is measured from its `low`."""
        others = {
            other.data.cell: (bits - other.data.low) % size
            for other, bits in self.values.items()
            if isinstance(other.data, Input) and other.data.buffer == source.buffer
        }
        height, span = number - source.low, source.high - source.low + 1
        if source.is_sorted:
            height = max([height, *(other for cell, other in others.items() if cell < source.cell)])
            return source.low + min(
                [height, *(other for cell, other in others.items() if cell > source.cell)]
            )
        taken = set(others.values())
        while height in taken:
            height = (height + 1) % span
        return source.low + height

    def holds(self, condition: Term) -> bool:
        return bool(self.exact.value(condition) and self.rounded.value(condition))

    def with_junk(self, byte: int, term: Term) -> "Sample":
        inputs = {v: self.bits(v) for v in variables(term) if not v.flags & JUNK}
        return Sample(self.draw, self.seed, byte, inputs)

    def inputs(self, buffers: Mapping[str, Buffer], *terms: Term) -> dict[str, dict[str, Any]]:
        """By buffer and index, the cells that the terms depend on. The others may hold anything."""
        found: dict[str, dict[str, Any]] = {}
        cells = [v for v in variables(*terms) if isinstance(v.data, Input) and v.data.buffer in buffers]
        for cell in sorted(cells, key=lambda v: v.data):
            value = shown(self.bits(cell), buffers[cell.data.buffer])
            found.setdefault(cell.data.buffer, {})[str(cell.data.cell)] = value
        return found


def shown(bits: int, buffer: Buffer) -> float | int | str:
    """As JSON can carry it."""
    if buffer.kind in FLOATS:
        value = decode(bits, buffer.kind)
        return float(value) if mp.isfinite(value) and abs(value) < 2**53 else str(float(value))
    whole = signed(bits, WIDTH[buffer.kind]) if buffer.dtype.startswith("int") else bits
    return whole if abs(whole) < 2**53 else str(whole)


def standard_samples() -> list[Sample]:
    return [Sample(draw, seed) for seed, draw in enumerate(_DRAWS)]


def junk_samples(*terms: Term) -> list[Sample]:
    return [Sample(_DRAWS[0], 0, byte) for byte in FILLINGS if any(term.flags & RACY for term in terms)]


def threshold_samples(*terms: Term) -> Iterator[Sample]:
    """Inputs at and around each constant that something is compared with."""
    tests = [term for term in subterms(*terms) if term.op in ("lt", "le", "eq", "min", "max")]
    constants = dict.fromkeys(
        a for test in tests for a in test.args if a.op == "const" and not a.flags & NON_FINITE
    )

    def around(value: float, others: tuple[float, ...]) -> Sample:
        return Sample(lambda r: r.choice((value, *others)))

    for constant in list(constants)[:_MAX_THRESHOLDS]:
        value = float(decode(constant.data, constant.kind))
        if abs(value) < 1e38:  # Further out is overflow, which is no concern of these proofs.
            yield from (around(x, ()) for x in (value, -value, 2 * value, value / 2))
            yield around(value, (0, 1, -1))


@dataclass
class Contrast:
    """Tells a real difference between two terms from one that rounding explains."""

    a: Term
    b: Term

    @cached_property
    def _own_constants(self) -> list[Term]:
        """The inexact constants that only one side has."""
        left, right = ([term for term in subterms(root) if is_inexact(term)] for root in (self.a, self.b))
        return [term for term in left + right if (term in left) != (term in right)]

    def only_one_defined(self, sample: Sample) -> bool:
        evaluators = sample.exact, sample.rounded
        return all(mp.isfinite(each.value(self.a)) != mp.isfinite(each.value(self.b)) for each in evaluators)

    def differs(self, sample: Sample) -> bool:
        """They must differ both over the reals and in the kernels' own floats."""
        x, y = mp.mpf(sample.exact.value(self.a)), mp.mpf(sample.exact.value(self.b))
        if x == y or abs(x - y) <= mp.ldexp(max(abs(x), abs(y)), -100) < mp.inf:
            return False
        p, q = mp.mpf(sample.rounded.value(self.a)), mp.mpf(sample.rounded.value(self.b))
        if not mp.isfinite(x) or not mp.isfinite(y):
            return self.only_one_defined(sample) or (mp.isinf(x) and x == p == -y == -q)
        if p == q or not (mp.isfinite(p) or mp.isfinite(q)):
            return False
        may_approximate = (self.a.flags | self.b.flags) & BITWISE or len(
            self._own_constants
        ) >= _APPROXIMATION
        if may_approximate and self.a.kind in FLOATS:  # It may be a math routine that we did not recognise.
            floor = max(abs(x), abs(y), 2**-4) / 2**12
            if abs(x - y) <= floor or abs(p - q) <= floor:
                return False
        return bool(abs(x - y) > sum(self._sway(sample, constant, x - y) for constant in self._own_constants))

    def _sway(self, sample: Sample, constant: Term, gap: Real) -> Real:
        """How much of the gap the rounding of one constant could account for."""
        value, changes = decode(constant.data, constant.kind), []
        for sign in (-1, 1):
            nudged = Evaluator(sample.bits, nudged={constant: value + sign * doubt(constant)})
            changes.append(abs(nudged.value(self.a) - nudged.value(self.b) - gap))
        return max(changes)
