"""NumPy and SciPy as a user's reference sees them, for the calls that NumPy's dispatch does not reach."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import numpy_composed, stable  # noqa: F401 (the first fills FUNCTIONS)
from basalt_cert.numerics.bounded.numpy_rules import filled
from basalt_cert.numerics.bounded.tracked import Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, NoRule, along_last, stored
from basalt_cert.numerics.formats import Array, storage


class _TrackingNumpy:
    """NumPy as a reference sees it. Functions that make arrays are here, since dispatch misses them."""

    def __getattr__(self, name: str) -> Any:
        if name == "random":
            raise NoRule("numpy.random: a reference must give the same result each time")
        if name in ("zeros", "ones", "empty", "arange", "linspace"):
            make = np.zeros if name == "empty" else getattr(np, name)
            return lambda *args, **options: _made(make(*args, **options), exact=name != "linspace")
        return self.array if name in ("asarray", "asanyarray", "ascontiguousarray") else getattr(np, name)

    def array(self, values: Any, dtype: Any = None, **_: Any) -> Tracked:
        made = Tracked(as_bounded(values))
        return made.astype(dtype) if dtype else made

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Tracked:
        return Tracked(filled(None, fill_value, dtype or storage(as_bounded(fill_value).dtype), shape))

    def vectorize(self, function: Any, *args: Any, **options: Any) -> Any:
        known = function in (math.erf, math.erfc)
        return np.frompyfunc(function, 1, 1) if known else np.vectorize(function, *args, **options)


def _made(array: Array, exact: bool) -> Tracked:
    exact = exact and np.abs(array).max(initial=0) <= 1
    return Tracked(stored(array) if exact else as_bounded(array))


def _along(rule: Callable[[Bounded], Bounded], x: Any, axis: Any = None) -> Tracked:
    return Tracked(along_last(rule, as_bounded(x), axis))


def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    return Tracked(along_last(stable.logsumexp, as_bounded(a), axis, keepdims))


_SCIPYS: dict[str, Callable[..., Tracked]] = {
    "softmax": partial(_along, stable.softmax),
    "log_softmax": partial(_along, stable.log_softmax),
    "logsumexp": _logsumexp,
}


def _stand_in(value: Any) -> Any:
    """What takes the place of one of a module's names; None if it stays."""
    if isinstance(value, ModuleType):
        match value.__name__:
            case "numpy":
                return _TrackingNumpy()
            case "scipy.special":
                return SimpleNamespace(**vars(value) | _SCIPYS)
            case "scipy":
                return SimpleNamespace(**vars(value) | {"special": _stand_in(value.special)})
    is_scipys = isinstance(value, FunctionType) and str(value.__module__).startswith("scipy.special")
    return _SCIPYS.get(value.__name__) if is_scipys else None


@contextmanager
def tracking_new_arrays(reference: Callable[..., Any]) -> Iterator[None]:
    """While it lasts, `np.zeros` and the like make tracked arrays in the module of `reference`."""
    names: dict[str, Any] = getattr(reference, "__globals__", {})
    stand_ins = {name: other for name, value in names.items() if (other := _stand_in(value))}
    before = {name: names[name] for name in stand_ins}
    names.update(stand_ins)
    try:
        yield
    finally:
        names.update(before)
