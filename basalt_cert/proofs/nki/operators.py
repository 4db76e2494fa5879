"""Python's operators, subscripts and attributes, for every kind of value that a kernel holds."""

from functools import partial
from typing import Any

from basalt_cert.proofs.nki import indices, language, methods, scalars, tiles, views
from basalt_cert.proofs.nki.indices import Grid, Index
from basalt_cert.proofs.nki.launch import Kernel
from basalt_cert.proofs.nki.machine import DType, Tensor, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.stops import Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import COMPARE, Cond, Poly, Truth, equal, every, negate, some
from basalt_cert.proofs.nki.values import Items, Module, Steps, Subscriptable, counters, item

_HARMLESS_METHODS: dict[type, tuple[str, ...]] = {
    dict: ("get", "items", "keys", "values"),
    str: ("lower", "startswith", "endswith"),
}


def truth(value: Any) -> Truth:
    if isinstance(value, Tensor | Index):
        raise Unmodelled("control flow that depends on a tile is not modelled")
    if isinstance(value, Items | Steps):
        return steps_of(value).count != 0
    return value if isinstance(value, Cond) else value != 0 if isinstance(value, Poly) else bool(value)


def steps_of(value: Any) -> Steps:
    if isinstance(value, Steps):
        return value
    if isinstance(value, Items):
        return value.steps()
    if isinstance(value, Tensor | Index):
        raise Unmodelled("iteration over a tile is not modelled")
    items = tuple(value)
    return Steps(len(items), items.__getitem__)


def binary(op: str, a: Any, b: Any) -> Any:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        if op == "@":
            return language.matmul(a, b)
        check_tile_operands(op, a, b)
        return tiles.elementwise([a, b])
    if op in ("&", "|") and _is_condition(a) and _is_condition(b):
        join = every if op == "&" else some
        on_lanes = isinstance(a, Index) or isinstance(b, Index)
        return indices.combine(join, a, b, is_mask=True) if on_lanes else join(a, b)
    if isinstance(a, Index) or isinstance(b, Index):
        return _index_arithmetic(op, a, b)
    if is_number(a) and is_number(b):
        return scalars.arithmetic(op, a, b)
    if op not in ("+", "*"):
        raise Unmodelled(f"`{op}` on a {type(a).__name__} is not modelled")
    result = scalars.OPERATORS[op](*(list(x) if isinstance(x, Items) else x for x in (a, b)))
    return Items(result) if isinstance(result, list) else result


def check_tile_operands(op: str, a: Any, b: Any) -> None:
    if op in ("&", "|", "^", "<<", ">>"):
        tiles.require_integers([a, b])


def _is_condition(value: Any) -> bool:
    return isinstance(value, bool | Cond) or (isinstance(value, Index) and value.is_mask)


def _index_arithmetic(op: str, a: Any, b: Any) -> Index:
    if op not in ("+", "-", "*", "//", "%") or _is_condition(a) or _is_condition(b):
        raise Unmodelled(f"this `{op}` on an index tile is not modelled")
    if op in ("//", "%"):
        if isinstance(b, Index):
            raise Unmodelled("division by an index tile is not modelled")
        scalars.require_divisor(b)
    for operand in (a, b):
        scalars.as_index(operand)
    result = indices.combine(scalars.OPERATORS[op], a, b)
    current().require_all(
        result.shape,
        lambda at: scalars.fits_index(result.at(at)),
        "overflow",
        lambda at: scalars.overflow(result.at(at)),
    )
    return result


def invert(value: Any) -> Any:
    if isinstance(value, Tensor):
        return binary("^", value, -1)
    if isinstance(value, Index) and value.is_mask:
        return indices.combine(negate, value, is_mask=True)
    if isinstance(value, bool | Cond):
        raise Unmodelled("`~` on a condition that is no index tile is not modelled; use `not`")
    return binary("-", -1, value)


def compare(op: str, a: Any, b: Any) -> Any:
    if op in ("is", "is not"):
        if a is not None and b is not None:
            a, b = (bool(x) if isinstance(x, Cond) else x for x in (a, b))
        return (a is b) == (op == "is")
    if op in ("in", "not in"):
        found = some(*(truth(compare("==", a, x)) for x in b)) if not isinstance(b, str) else a in b
        return found if op == "in" else negate(found)
    if a is not None and b is not None:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return tiles.elementwise([a, b], "bool")
        if isinstance(a, Index) or isinstance(b, Index):
            return indices.combine(COMPARE[op], a, b, is_mask=True)
    if op in ("==", "!=") and _is_shape(a) and _is_shape(b):
        agree = len(a) == len(b) and equal(a, b)
        return agree if op == "==" else negate(agree)
    if isinstance(a, DType) or isinstance(b, DType):
        a, b = (tiles.DTYPES.get(x, x) if isinstance(x, str) else x for x in (a, b))
    return COMPARE[op](*(scalars.truncate(x) if isinstance(x, Cond) else x for x in (a, b)))


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(extent, int | Poly) for extent in value)


def get_item(value: Any, key: Any) -> Any:
    match value:
        case Tensor():
            return views.subscript(value, key)
        case Index():
            return indices.with_new_axes(value, key if isinstance(key, tuple) else (key,))
        case Subscriptable() | Kernel():
            return value.get(key)
        case Items() | dict():
            return value[key]
        case Steps() | tuple() | str():
            return item(value, key)
    raise Unmodelled(f"a subscript of a {type(value).__name__} is not modelled")


def set_item(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, Tensor):
        tiles.assign(views.subscript(target, key), value)
    elif isinstance(target, Items):
        target.changeable()[key] = value
    elif current().scopes:
        raise Undecided("a dictionary changes inside a loop", counters(current().scopes))
    else:
        target[key] = value


def attribute(value: Any, name: str) -> Any:
    match value, name:
        case Module(), _:
            return value.member(name)
        case Tensor(), _ if name in methods.FIELDS:
            return methods.FIELDS[name](value)
        case Tensor(), _ if name in methods.METHODS:
            return partial(methods.METHODS[name], value)
        case Grid(), "p" | "x" | "y" | "z":
            return value["pxyz".index(name)]
        case Items(), "extend" | "insert" | "pop" | "reverse":
            return lambda *args: getattr(value.changeable(), name)(*args)
        case (
            (Items(), "append")
            | (Index(), "shape")
            | (DType(), "itemsize" | "name")
            | (slice(), "start" | "stop" | "step")
        ):
            return getattr(value, name)
    if name in _HARMLESS_METHODS.get(type(value), ()):
        return getattr(value, name)
    raise Unmodelled(f"`{type(value).__name__.lower()}.{name}` is not modelled")
