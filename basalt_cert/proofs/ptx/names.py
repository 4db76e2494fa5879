"""Kernels' names as C++ spells them: `ns::softmax<float, 128>`, with a list of parameters if need be."""

import ctypes
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from basalt_cert.errors import InputError

MAX_LENGTH = 4096

_PATH = re.compile(r"(?:::)?((?:[A-Za-z_$][\w$]*::)*[A-Za-z_$][\w$]*)")
_FOREIGN = re.compile(r"[^\w$:<>,*&()\[\] .+-]")
_MADE_UP = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::")
_PARTNERS = {">": "<", ")": "(", "]": "["}


@dataclass(frozen=True)
class KernelName:
    path: tuple[str, ...]  # namespaces, then the name itself
    template_arguments: str = ""  # with their brackets
    parameters: str = ""  # likewise

    def __str__(self) -> str:
        return "::".join(self.path) + self.template_arguments + self.parameters

    def describes(self, full: "KernelName") -> bool:
        """Whether the two agree in all that this one spells out."""
        pairs = (self.template_arguments, full.template_arguments), (self.parameters, full.parameters)
        return full.path[-len(self.path) :] == self.path and all(
            not own or _plain(own) == _plain(other) for own, other in pairs
        )


def _plain(types: str) -> str:
    """One spelling of `const float *` and `float const*`, and of `128` and `128u`."""
    types = re.sub(r"\bconst\s+((?:unsigned\s+)?[\w:]+)", r"\1 const", types)
    return re.sub(r"\s+", "", re.sub(r"\b(\d+)[uUlL]+\b", r"\1", types))


def parse_name(text: str) -> KernelName:
    if len(text) > MAX_LENGTH:
        raise InputError(f"a kernel's name has at most {MAX_LENGTH:,} characters")
    path = _PATH.match(text := text.strip())
    groups = _bracketed(text[path.end() :]) if path and not _FOREIGN.search(text) else None
    if not path or groups is None or "".join(group[0] for group in groups) not in ("", "<", "(", "<("):
        raise InputError(f"{text[:80]!r} is not a kernel's name, such as 'ns::softmax<float, 128>'")
    by_bracket = {group[0]: group for group in groups}
    return KernelName(tuple(path[1].split("::")), by_bracket.get("<", ""), by_bracket.get("(", ""))


def _bracketed(text: str) -> list[str] | None:
    """The outermost pairs of brackets, with their contents. None if the text has anything else."""
    groups, opened, start = [], list[str](), 0
    for at, character in enumerate(text):
        if character in "<([":
            start = start if opened else at
            opened.append(character)
        elif character in _PARTNERS:
            if not opened or opened.pop() != _PARTNERS[character]:
                return None
            groups += [] if opened else [text[start : at + 1]]
        elif not opened and character != " ":
            return None
    return None if opened else groups


def name_of(symbol: str) -> KernelName:
    """The name behind an entry's symbol."""
    with suppress(InputError):
        return parse_name(full_name(symbol).removeprefix("void "))
    return KernelName((symbol,))


def full_name(symbol: str) -> str:
    """Without the namespaces that the compiler makes up, which differ from one build to the next."""
    return _MADE_UP.sub("", _demangled(symbol))


def variable_name(symbol: str) -> str:
    """Without the function that it is declared in."""
    return full_name(symbol).rpartition(")::")[2]


def matching(name: KernelName, symbols: Iterable[str]) -> list[str]:
    """A name that is complete beats one that leaves out a namespace."""
    found = {symbol: full for symbol in symbols if name.describes(full := name_of(symbol))}
    return [symbol for symbol, full in found.items() if full.path == name.path] or list(found)


@cache
def _demangled(symbol: str) -> str:
    for library in ("libstdc++.so.6", "libc++.dylib") if symbol.startswith("_Z") else ():
        with suppress(OSError):
            demangle = ctypes.CDLL(library)["__cxa_demangle"]
            demangle.restype = ctypes.c_char_p
            return bytes(demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()
    return symbol
