"""Numba, as the audit uses it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# The loops allocate nothing, so they need no reference counts, which would take most of their time.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True}


def compiled(function: F) -> F:
    """An entry point: compiled at its first call, and kept on disk."""
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # There is no folder that Numba can write to.
        return cast(F, numba.njit(**_OPTIONS)(function))


def helper(function: F) -> F:
    """Only for compiled code to call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
