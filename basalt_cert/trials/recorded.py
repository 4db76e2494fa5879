"""A call that a program has made, as its worker reports it: ATen's steps, their inputs and results."""

from typing import Any

import numpy as np
from msgspec import Struct

from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array, name_of, storage


class Packed(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "Packed":
        return cls(name_of(array.dtype), array.shape, array.tobytes())

    def array(self) -> Array:
        return np.frombuffer(self.data, storage(self.dtype)).reshape(self.shape)


class Step(Struct, frozen=True, array_like=True):
    """Among its arguments, {"value": n} is the nth tensor, {"torch": name} a dtype or the like, and
    {"complex": [x, y]} that number.

    The inputs are the first tensors, and each step's results are those that follow.
    """

    op: str  # such as aten.addmm.default
    args: list[Any]
    options: dict[str, Any]
    results: int = 1


class Recorded(Struct, frozen=True, tag=True, omit_defaults=True):
    op: str  # such as aten.addmm, or compiled
    module: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]  # of its inputs
    steps: tuple[Step, ...] = ()  # one, but for a graph
    arrays: tuple[Packed, ...] = ()
    strides: tuple[tuple[int, ...], ...] = ()  # that those had, where later steps may view them
    outputs: tuple[int, ...] = ()  # which tensors the results should be
    results: tuple[Packed, ...] = ()
    switches: tuple[Declaration, ...] = ()  # that the program has set
    is_backward: bool = False
    obstacle: str = ""  # why it cannot be judged
    is_draw: bool = False  # It only draws random numbers.
    device: str = "cpu"
    complex_inputs: tuple[int, ...] = ()  # Their arrays, like complex results, hold pairs of real numbers.
    written: tuple[int, ...] = ()  # the inputs that a custom op writes to
    is_aside: bool = False  # It is of another thread or rank than the first, and so has no fixed place.
    narrowed: tuple[str, ...] = ()  # the fewest ops of a compiled graph that differ from their eager form
    script: str = ""  # that shows that
    is_numbered: bool = True  # A call that takes no tensor has the number of the one before.


class Weights(Struct, frozen=True, tag=True):
    """Of a module, as it was when it was first called."""

    digest: str


class Share(Struct, frozen=True, tag=True):
    """One rank's part in a collective."""

    op: str
    kind: str  # all_reduce, reduce, broadcast, all_gather or reduce_scatter
    key: str  # the same in all ranks of this one call
    rank: int
    ranks: int
    module: str
    sent: Packed
    received: Packed
    reduction: str = ""  # the ATen op that does the same along an axis
    root: int = 0
