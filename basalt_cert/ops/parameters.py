"""Python works out 1 - 0.999**step in double precision, but a kernel may do so in float32."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32
from basalt_cert.ops.examples.calls import Altered
from basalt_cert.ops.model import Args, Op


class _PoweredInFloat32(float):
    roundings: int

    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return float(self) ** exponent * (1 - self.roundings * FLOAT32.u)

    def __repr__(self) -> str:
        return f"{float(self)} with powers {self.roundings} roundings off"

    # The records of a reference are kept by its arguments, so this must not pass for the plain number.
    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def with_a_parameter_off(op: Op, how: Arithmetic, args: Args, power_roundings: int) -> Iterator[Args]:
    """Each parameter near 1 in turn: off by two roundings, and then with its powers off by that many."""
    if how.working != FLOAT32:
        return
    if op.example:
        at = len(op.example.call().names)  # The call's number follows its tensors.
        for place, value in _nudged(op.example.call(args[at]).numbers, power_roundings):
            yield (*args[:at], Altered(args[at], place, value), *args[at + 1 :])
    else:
        for place, value in _nudged(args, power_roundings):
            yield (*args[:place], value, *args[place + 1 :])


def _nudged(args: Sequence[Any], power_roundings: int) -> Iterator[tuple[int, float]]:
    has_exponent = any(type(arg) is int for arg in args)
    for place, arg in enumerate(args):
        if type(arg) is float and 0.5 < abs(arg) < 1.5 and float(np.float32(arg)) != arg:
            yield place, arg * (1 - 2 * FLOAT32.u)
            if has_exponent:
                powered = _PoweredInFloat32(arg)
                powered.roundings = power_roundings
                yield place, powered
