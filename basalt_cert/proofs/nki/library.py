"""The names of Python that a kernel can reach: its built-ins, and parts of its standard library."""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from basalt_cert.proofs.nki import scalars, tiles
from basalt_cert.proofs.nki.machine import Tensor
from basalt_cert.proofs.nki.operators import binary, steps_of, truth
from basalt_cert.proofs.nki.scalars import Real, is_number
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Cond, Poly, every, greatest, least, some
from basalt_cert.proofs.nki.values import Items, Module, Steps, counting


def _extreme(pick: Callable[[Any, Any], Any], *args: Any) -> Any:
    values = list(args[0]) if len(args) == 1 else args
    if not all(map(is_number, values)):
        raise Unmodelled("Python's `min` and `max` are modelled only for numbers")
    result = reduce(pick, values)
    return scalars.on_device(result) if any(map(scalars.is_on_device, values)) else result


def _length(value: Any) -> Any:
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


def _isinstance(value: Any, kinds: Any) -> bool:
    known: dict[Any, Any] = {
        scalars.truncate: int | Poly | Cond,
        scalars.to_float: float | Real,
        truth: bool | Cond,
    }
    wanted: tuple[Any, ...] = kinds if isinstance(kinds, tuple) else (kinds,)
    return isinstance(value, tuple(known.get(kind, kind) for kind in wanted))


def _product(values: Iterable[Any]) -> Any:
    return reduce(partial(binary, "*"), values, 1)


def ignore(*_args: Any, **_named: Any) -> None:
    """For what only prints."""


BUILTINS: dict[str, Any] = {
    "abs": lambda x: (
        tiles.elementwise([x]) if isinstance(x, Tensor) else _extreme(greatest, x, binary("-", 0, x))
    ),
    "all": lambda values: every(*map(truth, values)),
    "any": lambda values: some(*map(truth, values)),
    "bool": truth,
    "dict": dict,
    "divmod": lambda a, b: (binary("//", a, b), binary("%", a, b)),
    "enumerate": _enumerate,
    "float": scalars.to_float,
    "int": scalars.truncate,
    "isinstance": _isinstance,
    "len": _length,
    "list": Items,
    "max": partial(_extreme, greatest),
    "min": partial(_extreme, least),
    "pow": partial(binary, "**"),
    "print": ignore,
    "range": counting,
    "reversed": _reversed,
    "round": lambda x: x if isinstance(x, Poly) else round(float(x)),
    "slice": slice,
    "sum": lambda values, start=0: reduce(partial(binary, "+"), values, start),
    "tuple": tuple,
    "zip": _zip,
}

MATH: dict[str, Callable[..., Any]] = {
    "ceil": scalars.ceil,
    "floor": scalars.floor,
    "sqrt": scalars.sqrt,
    "prod": _product,
    "log": lambda *args: math.log(*args),  # the original has no signature to inspect
    **{name: getattr(math, name) for name in ("exp", "log2", "gcd", "lcm", "pow")},
}


def standard_modules() -> dict[str, Module]:
    return {"math": Module("math", {**MATH, "inf": math.inf, "pi": math.pi, "e": math.e})}
