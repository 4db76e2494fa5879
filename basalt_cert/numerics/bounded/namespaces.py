"""NumPy and SciPy as a user's reference sees them, for the calls that NumPy's dispatch does not reach."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import numpy_composed, stable  # noqa: F401 (the first fills FUNCTIONS)
from basalt_cert.numerics.bounded.numpy_rules import filled
from basalt_cert.numerics.bounded.tracked import Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, IsRandom, along_last, stored
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.numerics.spread.arrays import Replayed, opaque


class _TrackingNumpy:
    """NumPy as a reference sees it. Functions that make arrays are here, since dispatch misses them."""

    def __getattr__(self, name: str) -> Any:
        if name == "random":
            raise IsRandom("numpy.random")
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


class _ReplayedNumpy:
    """NumPy whose conversions keep a replay's arrays what they are."""

    def __getattr__(self, name: str) -> Any:
        if name in ("asarray", "array", "ascontiguousarray"):
            return self._converted
        return _TrackingNumpy().vectorize if name == "vectorize" else getattr(np, name)

    def _converted(self, values: Any, dtype: Any = None, **options: Any) -> Any:
        if not isinstance(values, Replayed):
            return np.array(values, dtype)
        return values.astype(dtype) if dtype else values.copy()


def _opaque_in_scipy(name: str, x: Any, *args: Any, **options: Any) -> Any:
    return opaque(lambda given: getattr(sys.modules["scipy.special"], name)(given, *args, **options), x)


def _stand_in(value: Any, numpy: object, scipys: Mapping[str, Callable[..., Any]]) -> Any:
    """What takes the place of one of a module's names; None if it stays."""
    if isinstance(value, ModuleType):
        match value.__name__:
            case "numpy":
                return numpy
            case "scipy.special":
                return SimpleNamespace(**{**vars(value), **scipys})
            case "scipy":
                return SimpleNamespace(**vars(value) | {"special": _stand_in(value.special, numpy, scipys)})
    is_scipys = isinstance(value, FunctionType) and str(value.__module__).startswith("scipy.special")
    return scipys.get(value.__name__) if is_scipys else None


@contextmanager
def _standing_in(
    reference: Callable[..., Any], numpy: object, scipys: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    names: dict[str, Any] = getattr(inspect.unwrap(reference), "__globals__", {})
    stand_ins = {name: other for name, value in names.items() if (other := _stand_in(value, numpy, scipys))}
    before = {name: names[name] for name in stand_ins}
    names.update(stand_ins)
    try:
        yield
    finally:
        names.update(before)


def tracking_new_arrays(reference: Callable[..., Any]) -> AbstractContextManager[None]:
    """While it lasts, `np.zeros` and the like make tracked arrays in the module of `reference`."""
    return _standing_in(reference, _TrackingNumpy(), _SCIPYS)


def keeping_replayed_arrays(reference: Callable[..., Any]) -> AbstractContextManager[None]:
    return _standing_in(
        reference, _ReplayedNumpy(), {name: partial(_opaque_in_scipy, name) for name in _SCIPYS}
    )
