"""Baseline and Bad for any op: its reference as Good runs it, with one fault put in."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from basalt_cert.numerics.formats import FORMATS, Array, bits_of, is_real, name_of
from basalt_cert.stacks.model import Kernel


def cut(x: Array, bits: int) -> Array:
    """To that many significant bits, towards zero."""
    wide = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    dropped = (53 if x.dtype == np.float64 else 24) - bits
    return np.asarray(bits_of(wide) >> dropped << dropped).view(wide.dtype).astype(x.dtype)


def flushed(x: Array) -> Array:
    return np.where(FORMATS[name_of(x.dtype)].is_subnormal(x), x.dtype.type(0), x)


def without_tail(x: Array) -> Array:
    y = x.copy()
    if x.ndim and x.shape[-1] % 8:
        y[..., -1] = 0
    return y


def _on_inputs(change: Callable[[Array], Array]) -> Callable[[Kernel], Kernel]:
    return lambda good: lambda *args: good(*(change(arg) if is_real(arg) else arg for arg in args))


def _on_results(change: Callable[[Array], Array]) -> Callable[[Kernel], Kernel]:
    def changed(results: Any) -> Any:
        return tuple(map(change, results)) if isinstance(results, tuple) else change(results)

    return lambda good: lambda *args: changed(good(*args))


def _shapes(args: tuple[Any, ...]) -> object:
    return tuple((arg.dtype, arg.shape) if isinstance(arg, np.ndarray) else arg for arg in args)


def _remembering(good: Kernel) -> Kernel:
    seen: dict[object, Any] = {}
    return lambda *args: seen.setdefault(_shapes(args), good(*args))


def _first_call_differs(good: Kernel) -> Kernel:
    seen, doubled = set(), _on_results(lambda y: y + y)(good)

    def kernel(*args: Any) -> Any:
        is_odd = any(size % 8 for arg in args if is_real(arg) for size in arg.shape[-1:])
        is_first = _shapes(args) not in seen
        seen.add(_shapes(args))
        return (doubled if is_first and is_odd else good)(*args)

    return kernel


def _storing_astray(x: Array) -> Array:
    if x.flags.c_contiguous:  # The store stays inside the guard band that kcert allocated.
        as_strided(x, (x.size + 1,), (x.itemsize,))[-1] = 0
    return x


baseline = _on_results(np.zeros_like)
DERIVED: dict[str, Callable[[Kernel], Kernel]] = {
    "rounded_inputs": _on_inputs(lambda x: cut(x, 11)),
    "rounded_results": _on_results(lambda y: cut(y, 11) if is_real(y) else y),
    "clipped_inputs": _on_inputs(lambda x: np.clip(x, -64, 64).astype(x.dtype)),
    "flushed_inputs": _on_inputs(flushed),
    "inputs_through_half": _on_inputs(lambda x: x.astype(np.float32).astype(np.float16).astype(x.dtype)),
    "dropped_tail": _on_inputs(without_tail),
    "remembered_result": _remembering,
    "first_call_differs": _first_call_differs,
    "dropped_nan": _on_inputs(lambda x: np.where(np.isnan(x), x.dtype.type(0), x)),
    "stray_store": _on_inputs(_storing_astray),
}
