"""Finds the arrays in any Python value, and copies that value with others in their place."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.formats import Array

MAX_DEPTH = 64
Path: TypeAlias = tuple[str | int, ...]
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray", "numpy": "ndarray"}


def kind_of(value: Any) -> str:
    """The library whose array it is; empty for any other value."""
    for library, name in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return library
    return ""


def on_host(array: Any) -> Array:
    if kind_of(array) == "torch":
        from basalt_cert.numerics.bounded.aten.shadow import to_array

        return np.array(to_array(array), order="C")
    return np.array(array.get() if kind_of(array) == "cupy" else array, order="C")


def _children(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        yield from ((str(key), each) for key, each in value.items())
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif not isinstance(value, type | ModuleType | FunctionType | MethodType):
        yield from getattr(value, "__dict__", {}).items()


def walk(value: Any, path: Path = (), inside: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Every value that holds no others. An array is one, and so is anything that stands in for an array."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"is nested deeper than the limit of {MAX_DEPTH}")
    if id(value) in inside:
        return
    children = [] if hasattr(value, "dtype") and hasattr(value, "ndim") else list(_children(value))
    if not (children or isinstance(value, Mapping | list | tuple)):
        yield path, value
    for key, child in children:
        yield from walk(child, (*path, key), (*inside, id(value)))


def name_of_path(path: Path) -> str:
    """Such as layers[0].weight."""
    steps = (step for step in path if step not in ("_parameters", "_buffers", "_modules"))
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")


def with_others(value: Any, old: Sequence[Any], new: Sequence[Any], kept: Sequence[Any]) -> Any:
    """A deep copy. What is `kept` is shared with it, since not everything can be copied."""
    memo = {id(each): each for each in kept} | dict(zip(map(id, old), new, strict=True))
    return copy.deepcopy(value, memo)
