"""Strings that a kernel builds, mostly for messages and for the names of tiles."""

from enum import Enum
from typing import Any, NoReturn

from basalt_cert.proofs.nki.machine import DType
from basalt_cert.proofs.nki.objects import is_own
from basalt_cert.proofs.nki.stops import Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import Atom, variables


class Text:
    """A string whose letters we do not know. With `variables` fixed, we might."""

    def __init__(self, *parts: Any) -> None:
        unknown = (part.variables if isinstance(part, Text) else variables(part) for part in parts)
        self.variables: frozenset[Atom] = frozenset().union(*unknown)

    def _unknown(self, *_: object) -> NoReturn:
        if self.variables:
            raise Undecided("this needs the letters of a formatted string", self.variables)
        raise Unmodelled("the letters of this formatted string are not modelled")

    __eq__ = __ne__ = __hash__ = __bool__ = _unknown

    def __add__(self, other: Any) -> "Text":
        return Text(self, other)

    __radd__ = __add__


def formatted(value: Any = "", spec: str = "") -> str | Text:
    """`format(value, spec)`, where our value prints as the kernel's would."""
    if (
        value is None
        or isinstance(value, str | int | float | DType)
        or (isinstance(value, Enum) and is_own(value))
    ):
        return format(value, spec)
    return Text(value)


def joined(parts: list[str | Text]) -> str | Text:
    known = [part for part in parts if isinstance(part, str)]
    return "".join(known) if len(known) == len(parts) else Text(*parts)
