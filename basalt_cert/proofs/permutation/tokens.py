"""Runs a Python function on opaque tokens. If it never looks at one, it only moves values."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from basalt_cert.numerics.formats import Array
from basalt_cert.proofs.permutation.spec import Shape

ZERO = -1  # In a map: a cell of padding, which comes from no input.
OTHER = -2  # In a map: a cell that is neither, such as one that was never written.

_LOOKS = (
    "bool int float complex index hash repr str format round trunc floor ceil abs neg pos invert "
    "eq ne lt le gt ge add sub mul truediv floordiv mod pow divmod matmul and or xor lshift rshift "
    "radd rsub rmul rtruediv rfloordiv rmod rpow rand ror rxor reduce reduce_ex"
)


class Looked(Exception):
    """The function did more with a value than move it."""


def trace(function: Callable[..., Any], shape: Shape) -> Array:
    """For each cell of the output, the flat index of the input that it holds. Raises if that is not shown."""
    looks: list[str] = []

    def refuse(name: str) -> Callable[..., NoReturn]:
        def method(*_: object) -> NoReturn:
            looks.append(name)  # Remembered, in case the function swallows the exception.
            raise Looked(f"it applies {name} to a value")

        return method

    methods: dict[str, Any] = {f"__{name}__": refuse(f"`{name}`") for name in _LOOKS.split()}
    token = type(
        "Token", (), {"__slots__": (), "__copy__": lambda t: t, "__deepcopy__": lambda t, _: t, **methods}
    )
    tokens = [token() for _ in range(int(np.prod(shape)))]
    labels = {id(each): index for index, each in enumerate(tokens)}
    output = np.asarray(function(np.fromiter(tokens, object, len(tokens)).reshape(shape)))
    if looks:
        raise Looked(f"it applies {looks[0]} to a value")
    if output.dtype != object:
        raise Looked("its result holds none of the values that it was given")

    def source(cell: object) -> int:
        return labels.get(
            id(cell), ZERO if isinstance(cell, int | float | np.number) and cell == 0 else OTHER
        )

    return np.fromiter(map(source, output.flat), np.int64, output.size).reshape(output.shape)
