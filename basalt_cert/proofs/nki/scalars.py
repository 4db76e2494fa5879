"""Python's arithmetic on numbers that may be symbolic, with the checks that it needs."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from basalt_cert.proofs.nki.machine import current
from basalt_cert.proofs.nki.stops import Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import Atom, Cond, Int, Poly, Truth, choose, every, interval, variables

_EXACT_IN_A_FLOAT = 2**53
_LARGEST_POWER = 4096

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}


class DeviceInt(int):
    """A loop index, a program ID or something computed from one. The device holds it in 32 bits."""


class DevicePoly(Poly):
    """The symbolic form of a `DeviceInt`."""


@dataclass(frozen=True, eq=False)
class Real:
    """A float that depends on symbolic integers. Its value is known only if it is a ratio of two."""

    variables: frozenset[Atom]
    is_positive: bool
    ratio: tuple[Int, Int] | None = None

    def _unknown(self, *_: object) -> NoReturn:
        raise Undecided("this needs the value of a float", self.variables)

    __bool__ = __float__ = __hash__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


def is_number(value: object) -> bool:
    return isinstance(value, int | float | Poly | Cond | Real)


def is_on_device(value: object) -> bool:
    return isinstance(value, DeviceInt | DevicePoly)


def on_device(value: Any) -> Any:
    if isinstance(value, Poly):
        return DevicePoly(value.terms)
    return DeviceInt(value) if isinstance(value, int) and not isinstance(value, bool) else value


def fits_index(value: Int) -> Truth:
    half = 1 << (current().limits.index_bits - 1)
    return every(value >= -half, value < half)


def overflow(value: Int) -> str:
    return f"The index arithmetic reaches {value}, which does not fit {current().limits.index_bits} bits."


def as_index(value: Any) -> Any:
    if isinstance(value, int | Poly):
        current().require(fits_index(value), "overflow", lambda: overflow(value))
    return on_device(value)


def require_divisor(value: Any) -> None:
    if not (isinstance(value, Real) and value.is_positive):
        current().require(value != 0, "division_by_zero", lambda: "The divisor is zero.")


def arithmetic(op: str, a: Any, b: Any) -> Any:
    a, b = (choose(x, 1, 0) if isinstance(x, Cond) else x for x in (a, b))
    if op in ("/", "//", "%"):
        require_divisor(b)
    if isinstance(a, Poly | Real) or isinstance(b, Poly | Real):
        result = _symbolic(op, a, b)
    elif op in ("**", "<<") and abs(b) > _LARGEST_POWER:
        raise Unmodelled(f"powers above {_LARGEST_POWER} are not modelled")
    else:
        result = OPERATORS[op](a, b)
    return as_index(result) if is_on_device(a) or is_on_device(b) else result


def _symbolic(op: str, a: Any, b: Any) -> Any:
    involved = frozenset().union(*(x.variables for x in (a, b) if isinstance(x, Poly | Real)))
    if isinstance(a, int | Poly) and isinstance(b, int | Poly):
        if op in ("+", "-", "*", "//", "%"):
            return OPERATORS[op](a, b)
        if op == "/":
            return Real(involved, _is_positive(a) and _is_positive(b), (a, b))
        if isinstance(b, int) and 0 <= b <= 64:
            if op == "**":
                return math.prod([a] * b)
            if op in ("<<", ">>"):
                return a * 2**b if op == "<<" else a // 2**b
        if op == "&" and isinstance(b, int) and b >= 0 and b & (b + 1) == 0:
            return a % (b + 1)
    elif op in ("+", "-", "*", "/"):
        return Real(involved, op != "-" and _is_positive(a) and _is_positive(b))
    elif op == "**" and _is_positive(a) and isinstance(b, int | float) and abs(b) <= 2:
        return Real(involved, True)
    raise Undecided(f"`{op}` needs fixed numbers here", involved)


def _is_positive(value: Any) -> bool:
    return value.is_positive if isinstance(value, Real) else current().knows(value > 0)


def _exact_ratio(value: Real) -> tuple[Int, Int]:
    """Below 2^53 a float quotient never rounds to an integer that the true quotient is not."""
    if value.ratio is None or max(map(abs, interval(value.ratio[0]))) >= _EXACT_IN_A_FLOAT:
        raise Undecided("this needs the value of a float", value.variables)
    return value.ratio


def floor(value: Any) -> Int:
    if isinstance(value, Real):
        a, b = _exact_ratio(value)
        return a // b
    return value if isinstance(value, Poly) else math.floor(value)


def ceil(value: Any) -> Int:
    if isinstance(value, Real):
        a, b = _exact_ratio(value)
        return (a + b - 1) // b if current().knows(b > 0) else -(-a // b)
    return value if isinstance(value, Poly) else math.ceil(value)


def truncate(value: Any = 0) -> Int:
    if isinstance(value, Real):
        a, b = _exact_ratio(value)
        return (
            floor(value) if current().knows(every(a >= 0, b > 0)) else choose(a * b >= 0, a // b, ceil(value))
        )
    if isinstance(value, Cond):
        return choose(value, 1, 0)
    return value if isinstance(value, Poly | DeviceInt) else int(value)


def to_float(value: Any = 0.0) -> Any:
    if isinstance(value, Poly):
        return Real(variables(value), _is_positive(value), (value, 1))
    return value if isinstance(value, Real) else float(value)


def sqrt(value: Any) -> Any:
    return arithmetic("**", value, 0.5) if isinstance(value, Poly | Real) else math.sqrt(value)
