"""Float constants, and the numbers that they were rounded from: 0.33333334 is 1/3, 1.442695 is 1/ln 2."""

from dataclasses import dataclass
from fractions import Fraction

from basalt_cert.proofs.ptx.numbers import Real, decode, encode, mp
from basalt_cert.proofs.ptx.terms import FLOATS, NON_FINITE, Term, remembered

# For a plain fraction and for the others, the most that the odd parts of its two numbers may multiply to.
_SIMPLE, _VERY_SIMPLE = 20_000, 1_024


@dataclass(frozen=True)
class Meaning:
    """`ratio`, or its square root, times a power of ln 2."""

    ratio: Fraction
    is_root: bool
    ln2_power: int

    def __str__(self) -> str:
        size = f"sqrt({self.ratio})" if self.is_root else str(self.ratio)
        return size + {0: "", 1: " * ln 2", -1: " / ln 2"}[self.ln2_power]


def fraction(x: Real) -> Fraction:
    return int(mp.sign(x)) * Fraction(abs(int(x.man))) * Fraction(2) ** int(x.exp)


def is_round(bits: int, kind: str) -> bool:
    """Whether the constant looks exact: a whole number, or one whose last bits are zeros."""
    value, fraction_bits = abs(decode(bits, kind)), FLOATS[kind][1]
    return bits % (1 << fraction_bits // 3) == 0 or bool(mp.isint(value) and value < 2**fraction_bits)


def is_inexact(term: Term) -> bool:
    return (
        term.op == "const"
        and term.kind in FLOATS
        and not term.flags & NON_FINITE
        and not is_round(term.data, term.kind)
    )


def doubt(term: Term) -> Real:
    """How far an inexact constant may be from what its author meant, after a compiler's folding."""
    step = abs(decode(term.data ^ 1, term.kind) - decode(term.data, term.kind))
    # Nobody gets 1.0000001 by rounding 1.
    is_near_round = any(is_round(term.data + by, term.kind) for by in (-2, -1, 1, 2) if term.data + by >= 0)
    return step / 2 if is_near_round else 2 * step


@remembered
def meaning(term: Term) -> Meaning | None:
    """The simplest number, of a few families, that rounds to this constant's magnitude."""
    if not is_inexact(term) or term.kind not in ("f32", "f64"):  # Halves have too few bits to tell.
        return None
    value, found = abs(decode(term.data, term.kind)), []
    for ln2_power in (0, 1, -1):
        for degree in (1, 2):
            scaled, exponent = mp.frexp((value / mp.ln2**ln2_power) ** degree)
            near = fraction(scaled).limit_denominator(_SIMPLE)
            size = _odd_part(near.numerator) * _odd_part(near.denominator)
            meant = mp.root(mp.ldexp(near.numerator, exponent) / near.denominator, degree) * mp.ln2**ln2_power
            is_simple = size <= (_SIMPLE if (ln2_power, degree) == (0, 1) else _VERY_SIMPLE)
            if is_simple and encode(meant, term.kind) == encode(value, term.kind):
                found.append((size, Meaning(near * Fraction(2) ** exponent, degree == 2, ln2_power)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _odd_part(whole: int) -> int:
    return whole // (whole & -whole)
