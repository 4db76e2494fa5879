"""The array that a NumPy reference is given. NumPy's dispatch protocols bring its calls to the rules."""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partialmethod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.selection import decided, indexed, where
from basalt_cert.numerics.bounded.value import Bounded, NoRule, constant, joined, stored
from basalt_cert.numerics.formats import Array, is_real, name_of, storage

# Filled by numpy_*.py. Rules take and give `Bounded`; they are keyed by name, so SciPy's ufuncs fit too.
UFUNCS: dict[str, Callable[..., Bounded]] = {}
UFUNC_METHODS: dict[tuple[str, str], Callable[..., Any]] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Tracked(NDArrayOperatorsMixin):
    __slots__ = ("bounded",)

    def __init__(self, bounded: Bounded) -> None:
        self.bounded = bounded

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bounded.shape

    @property
    def ndim(self) -> int:
        return self.bounded.value.ndim

    @property
    def size(self) -> int:
        return self.bounded.value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return storage(self.bounded.dtype)

    @property
    def T(self) -> "Tracked":
        return Tracked(self.bounded.moved(np.transpose))

    @property
    def mT(self) -> "Tracked":
        return Tracked(self.bounded.moved(lambda array: array.mT))

    def __len__(self) -> int:
        return len(self.bounded.value)

    def __iter__(self) -> Iterator["Tracked"]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if self.bounded.is_real:
            raise NoRule("a conversion to a plain NumPy array, which would lose the error bounds")
        return decided(self.bounded).astype(dtype or self.dtype)

    def item(self) -> Any:
        if self.bounded.is_real and not self.bounded.stored:
            raise NoRule(
                "a conversion of a computed value to a Python number, which would lose its error bound"
            )
        return decided(self.bounded).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def astype(self, dtype: Any, **_: Any) -> "Tracked":
        return Tracked(cast(self.bounded, name_of(np.dtype(dtype))))

    def __getitem__(self, key: Any) -> "Tracked":
        parts = key if isinstance(key, tuple) else (key,)
        places = [place for place, part in enumerate(parts) if isinstance(part, Tracked)]

        def pick(array: Array, indices: list[Any]) -> Any:
            given = dict(zip(places, indices, strict=True))
            return array[tuple(given.get(place, part) for place, part in enumerate(parts))]

        return Tracked(indexed(self.bounded, pick, [parts[place].bounded for place in places]))

    def __setitem__(self, key: Any, values: Any) -> None:
        dtype = self.bounded.dtype
        new = cast(as_bounded(values, dtype), dtype)
        if (
            isinstance(key, Tracked)
            and key.bounded.dtype == "bool"
            and key.shape == self.shape
            and not new.shape
        ):
            self.bounded = where(key.bounded, new, self.bounded, dtype)
            return
        plain = tuple(
            np.asarray(k) if isinstance(k, Tracked) else k for k in (key if type(key) is tuple else [key])
        )

        def assigned(arrays: list[Array]) -> Array:
            changed = arrays[0].copy()
            changed[plain] = arrays[1]
            return changed

        self.bounded = joined(assigned, [self.bounded, new], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__.removesuffix(" (vectorized)")
        if method != "__call__":
            if (name, method) not in UFUNC_METHODS:
                raise NoRule(f"numpy.{name}.{method}")
            return tracked(UFUNC_METHODS[name, method](*inputs, **options))
        if name not in UFUNCS or options.keys() - {"dtype", "where", "casting"}:
            raise NoRule(f"numpy.{name}" + "".join(f" with {option}=" for option in options))
        dtype = name_of(np.dtype(options["dtype"])) if options.get("dtype") else _result_dtype(ufunc, inputs)
        among = dtype if dtype != "bool" else common_dtype(*inputs)
        result = UFUNCS[name](*(as_bounded(x, among) for x in inputs), dtype)
        if not out:
            return Tracked(result)
        if not isinstance(target := out[0], Tracked):
            raise NoRule("a write into a plain NumPy array, which would lose the error bounds")
        kept = target.bounded
        result = cast(result, kept.dtype)
        target.bounded = (
            where(as_bounded(options["where"]), result, kept, kept.dtype) if "where" in options else result
        )
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _apply(function.__name__, *args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return lambda *args, **options: _apply(name, self, *args, **options)

    def _rearranged(self, method: str, *args: Any, **options: Any) -> "Tracked":
        return Tracked(self.bounded.moved(lambda array: getattr(array, method)(*args, **options)))

    reshape = partialmethod(_rearranged, "reshape")
    transpose = partialmethod(_rearranged, "transpose")
    flatten = partialmethod(_rearranged, "flatten")


def _apply(name: str, *args: Any, **options: Any) -> Any:
    if name not in FUNCTIONS or options.get("out") is not None:
        raise NoRule(f"numpy.{name}" + " with out=" * (name in FUNCTIONS))
    options.pop("out", None)
    try:
        return tracked(FUNCTIONS[name](*args, **options))
    except TypeError as error:
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise NoRule(f"numpy.{name} with {unknown[1]}=") from None
        raise


def tracked(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(map(tracked, result))
    return Tracked(result) if isinstance(result, Bounded) else result


def as_bounded(x: Any, dtype: str = "") -> Bounded:
    """A Python number takes `dtype`, as it does in NumPy."""
    if isinstance(x, Tracked):
        return x.bounded
    if isinstance(x, list | tuple):
        parts = [as_bounded(part, dtype) for part in x]
        return joined(np.stack, parts, common_dtype(*map(Tracked, parts))) if parts else stored(x)
    if type(x) in (int, float) and dtype:
        return _number(x, repr(x), dtype)
    array = np.asarray(x)
    return constant(array, name_of(array.dtype)) if is_real(array) else stored(array)


@lru_cache(256)
def _number(x: float, text: str, dtype: str) -> Bounded:
    """Kept, with what has been worked out about it. The text tells 0.0 from -0.0."""
    return constant(x, dtype)


def _kind(x: Any) -> Any:
    return (
        type(x) if type(x) in (int, float) else x.dtype if hasattr(x, "dtype") else as_bounded(x).value.dtype
    )


def common_dtype(*operands: Any) -> str:
    return (
        _resolved(np.add, (_kind(operands[0]), _kind(operands[-1])))
        if len(operands) < 3
        else common_dtype(np.zeros((), storage(common_dtype(*operands[:2]))), *operands[2:])
    )


def _result_dtype(ufunc: Any, inputs: tuple[Any, ...]) -> str:
    if ufunc.__name__.endswith("(vectorized)"):
        return "float64"
    return _resolved(ufunc, tuple(map(_kind, inputs)))


@cache
def _resolved(ufunc: Any, kinds: tuple[Any, ...]) -> str:
    return name_of(ufunc.resolve_dtypes((*kinds, None))[-1])
