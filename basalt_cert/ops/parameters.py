"""Python works out 1 - 0.999**step in double precision, but a kernel may do so in float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32
from basalt_cert.ops.model import Args


class _PoweredInFloat32(float):
    roundings: int

    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return float(self) ** exponent * (1 - self.roundings * FLOAT32.u)

    def __repr__(self) -> str:
        return f"{float(self)} with rough powers"


def with_a_parameter_off(how: Arithmetic, args: Args, power_roundings: int) -> Iterator[Args]:
    """Each parameter near 1 in turn: off by two roundings, and then with its powers off by that many."""
    has_exponent = any(type(arg) is int for arg in args)
    for place, arg in enumerate(args) if how.working == FLOAT32 else ():
        if type(arg) is float and 0.5 < abs(arg) < 1.5 and float(np.float32(arg)) != arg:
            yield (*args[:place], arg * (1 - 2 * FLOAT32.u), *args[place + 1 :])
            if has_exponent:
                powered = _PoweredInFloat32(arg)
                powered.roundings = power_roundings
                yield (*args[:place], powered, *args[place + 1 :])
