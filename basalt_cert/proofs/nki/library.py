"""The names of Python that a kernel can reach: its built-ins, and parts of its standard library."""

import dataclasses
import enum
import math
import typing
from collections.abc import Callable, Iterable
from functools import partial, reduce
from types import MappingProxyType
from typing import Any

from basalt_cert.proofs.nki import objects, scalars, texts, tiles
from basalt_cert.proofs.nki.machine import Tensor
from basalt_cert.proofs.nki.operators import attribute, binary, set_attribute, steps_of, truth
from basalt_cert.proofs.nki.scalars import Real, is_number
from basalt_cert.proofs.nki.shapes import reshaped, size
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Cond, Int, Poly, every, greatest, least, some
from basalt_cert.proofs.nki.values import Assumed, Frozen, Items, Module, Steps, counting


def _extreme(pick: Callable[[Any, Any], Any], *args: Any) -> Any:
    values = list(args[0]) if len(args) == 1 else args
    if not all(map(is_number, values)):
        raise Unmodelled("Python's `min` and `max` are modelled only for numbers")
    result = reduce(pick, values)
    return scalars.on_device(result) if any(map(scalars.is_on_device, values)) else result


def _length(value: Any) -> Any:
    if method := objects.special_method(value, "len"):
        return method()
    return value.shape[0] if isinstance(value, Tensor) else steps_of(value).count


def _enumerate(values: Any, start: Any = 0) -> Steps:
    steps = steps_of(values)
    return Steps(steps.count, lambda i: (start + i, steps.at(i)))


def _reversed(values: Any) -> Steps:
    steps = steps_of(values)
    return Steps(steps.count, lambda i: steps.at(steps.count - 1 - i))


def _zip(*columns: Any) -> Steps:
    steps = [steps_of(column) for column in columns]
    return Steps(reduce(least, (s.count for s in steps)), lambda i: tuple(s.at(i) for s in steps))


def _combinations(*columns: Any) -> Steps:
    steps = [steps_of(column) for column in columns]
    counts = tuple(column.count for column in steps)

    def at(i: Int) -> tuple[Any, ...]:
        return tuple(
            column.at(j) for column, j in zip(steps, reshaped((i,), (size(counts),), counts), strict=True)
        )

    return Steps(size(counts), at)


def _tuple(values: Any = ()) -> Any:
    return values.frozen() if isinstance(values, Items) else tuple(values)


def _class_of(value: Any) -> Any:
    """`type(value)`, as the kernel knows it."""
    if objects.is_own_class(type(value)):
        return type(value)
    for builtin, ours in _TYPES.items():
        if isinstance(value, ours):
            return builtin
    raise Unmodelled(f"the type of a {type(value).__name__} is not modelled")


def _isinstance(value: Any, kinds: Any) -> bool:
    """`kinds` may be a function that stands for the type that it `makes`, as `nl.ndarray` does."""
    if isinstance(kinds, tuple):
        return any(_isinstance(value, kind) for kind in kinds)
    return isinstance(value, _TYPES.get(kinds) or getattr(kinds, "makes", kinds))


def as_python_type(base: Any) -> Any:
    """For `class Mode(int, Enum)` and the like."""
    return {scalars.truncate: int, texts.formatted: str}.get(base, base)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    try:
        return attribute(value, name)
    except AttributeError:  # Only the kernel's own objects raise it. For the others we do not know.
        if not default:
            raise
        return default[0]


def _hasattr(value: Any, name: str) -> bool:
    absent = object()
    return value is not None and _getattr(value, name, absent) is not absent


def _product(values: Iterable[Any]) -> Any:
    return reduce(partial(binary, "*"), values, 1)


def ignore(*_args: Any, **_named: Any) -> None:
    """For what only prints."""


# What stands for each of Python's types, and which of our values are of that type.
_TYPES: dict[Any, Any] = {
    truth: bool | Cond,
    scalars.truncate: int | Poly | Cond,
    scalars.to_float: float | Real,
    texts.formatted: str | texts.Text,
    _tuple: tuple | Frozen,
    Items: Items,
    dict: dict,
}

BUILTINS: dict[str, Any] = {
    "abs": lambda x: (
        tiles.elementwise([x]) if isinstance(x, Tensor) else _extreme(greatest, x, binary("-", 0, x))
    ),
    "all": lambda values: every(*map(truth, values)),
    "any": lambda values: some(*map(truth, values)),
    "bool": truth,
    "classmethod": classmethod,
    "dict": dict,
    "divmod": lambda a, b: (binary("//", a, b), binary("%", a, b)),
    "enumerate": _enumerate,
    "float": scalars.to_float,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "int": scalars.truncate,
    "isinstance": _isinstance,
    "iter": lambda values: iter(steps_of(values)),
    "len": _length,
    "list": Items,
    "map": lambda function, *columns: Items(function(*row) for row in _zip(*columns)),
    "max": partial(_extreme, greatest),
    "min": partial(_extreme, least),
    "object": object,
    "pow": partial(binary, "**"),
    "print": ignore,
    "property": property,
    "range": counting,
    "reversed": _reversed,
    "round": lambda x: x if isinstance(x, Poly) else round(float(x)),
    "setattr": set_attribute,
    "slice": slice,
    "sorted": lambda values, **how: Items(sorted(values, **how)),
    "staticmethod": staticmethod,
    "str": texts.formatted,
    "sum": lambda values, start=0: reduce(partial(binary, "+"), values, start),
    "tuple": _tuple,
    "type": _class_of,
    "zip": _zip,
}

MATH: dict[str, Callable[..., Any]] = {
    "ceil": scalars.ceil,
    "floor": scalars.floor,
    "sqrt": scalars.sqrt,
    "prod": _product,
    **{name: getattr(math, name) for name in ("exp", "isqrt", "log", "log2", "gcd", "lcm", "pow")},
}


def _dataclass(cls: Any = None, /, **options: Any) -> Any:
    options.pop("slots", None)  # It only saves memory, and would hide the fields from us.
    if cls is None:
        return partial(_dataclass, **options)
    if not objects.is_own_class(cls):
        raise Unmodelled("`dataclass` on anything but a class of the kernel's is not modelled")
    return dataclasses.dataclass(cls, **options)


def standard_modules() -> dict[str, Module]:
    environment = Assumed(MappingProxyType({}), "No environment variable is taken to be set.")
    members: dict[str, dict[str, Any]] = {
        "abc": {"ABC": object, "abstractmethod": lambda method: method},
        "dataclasses": {"dataclass": _dataclass, "field": dataclasses.field, "replace": dataclasses.replace},
        "enum": {name: getattr(enum, name) for name in ("Enum", "IntEnum", "StrEnum", "auto", "unique")},
        "functools": {"partial": partial, "reduce": reduce, "wraps": lambda _: lambda function: function},
        "itertools": {"product": _combinations},
        "math": {**MATH, "inf": math.inf, "pi": math.pi, "e": math.e},
        "os": {"environ": environment, "getenv": Assumed(environment.value.get, environment.remark)},
        "typing": {"NamedTuple": typing.NamedTuple, "TYPE_CHECKING": False, "cast": lambda _, value: value},
    }
    return {name: Module(name, table) for name, table in members.items()}
