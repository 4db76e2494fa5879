"""Python's operators, subscripts and attributes, for every kind of value that a kernel holds."""

import operator
from collections.abc import Container, Mapping
from enum import Enum, EnumMeta
from functools import partial
from typing import Any, cast

from basalt_cert.proofs.nki import indices, language, methods, objects, scalars, tiles, views
from basalt_cert.proofs.nki.indices import Grid, Index
from basalt_cert.proofs.nki.launch import Kernel
from basalt_cert.proofs.nki.machine import DType, Tensor, counters, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.stops import Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import COMPARE, Cond, Poly, Truth, equal, every, negate, some
from basalt_cert.proofs.nki.values import Frozen, Items, Module, Steps, Subscriptable, item, usable

_READING_METHODS: dict[type, str] = {
    Mapping: "copy get items keys values",
    str: "endswith join lower removeprefix removesuffix replace split startswith strip upper",
    tuple: "count index",
    int: "bit_length",
    property: "getter setter",
}


def truth(value: Any) -> Truth:
    if isinstance(value, Tensor) and not current().is_older_style and value.dtype.name != "bool":
        return True  # As in `if bias:`. The newer compiler settles every `if` before any value exists.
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
    if isinstance(a, objects.KernelObject) or isinstance(b, objects.KernelObject):
        return objects.arithmetic(op, a, b)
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
    plain = (list(x) if isinstance(x, Items) else tuple(x) if isinstance(x, Frozen) else x for x in (a, b))
    return _as_items(scalars.OPERATORS[op](*plain))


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
            objects.require_identities(a, b)
        return (a is b) == (op == "is")
    if op in ("in", "not in"):
        if isinstance(b, str | objects.KernelObject):
            found = operator.contains(cast(Container[Any], b), a)
        else:
            found = some(*(x is a or truth(compare("==", a, x)) for x in b))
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
        case Items() | Mapping() | EnumMeta():
            return value[key]
        case Steps() | tuple() | str():
            return item(value, key)
    if method := objects.special_method(value, "getitem"):
        return method(key)
    raise Unmodelled(f"a subscript of a {type(value).__name__} is not modelled")


def set_item(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, Tensor):
        tiles.assign(views.subscript(target, key), value)
    elif method := objects.special_method(target, "setitem"):
        method(key, value)
    else:
        _changeable(target)[key] = value


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Module) and owner.is_file and not current().scopes:
        owner.members[name] = value
    else:
        objects.set_attribute(owner, name, value)


def _changeable(container: Any) -> Any:
    if isinstance(container, Items):
        return container.changeable()
    if current().scopes:
        raise Undecided("a dictionary changes inside a loop", counters(current().scopes))
    return container


def _as_items(result: Any) -> Any:
    return Items(result) if isinstance(result, list) else result


def attribute(value: Any, name: str) -> Any:
    if objects.is_own(value):
        return usable(objects.get_attribute(value, name))
    match value, name:
        case Module(), _:
            return value.member(name)
        case Tensor(), _ if name in methods.FIELDS:
            return methods.FIELDS[name](value)
        case Tensor(), _ if name in methods.METHODS:
            return partial(methods.METHODS[name], value)
        case Grid(), "p" | "x" | "y" | "z":
            return value["pxyz".index(name)]
        case (Items(), "clear" | "extend" | "insert" | "pop" | "remove" | "reverse" | "sort") | (
            dict(),
            "clear" | "pop" | "setdefault" | "update",
        ):
            return lambda *args, **named: getattr(_changeable(value), name)(*args, **named)
        case type(), "__setattr__" if value is object:  # how a frozen dataclass fills in a field
            return lambda *args: objects.set_attribute(args[0], args[1], args[2], object.__setattr__)
        case Items(), "copy":
            return lambda: Items(value)
        case Poly(), "bit_length":
            return int(value).bit_length
        case (
            (Items(), "append" | "count" | "index")
            | (Index(), "shape")
            | (DType(), "itemsize" | "name")
            | (Enum(), "name" | "value")
            | (slice(), "start" | "stop" | "step")
        ):
            return getattr(value, name)
    if any(isinstance(value, kind) and name in names.split() for kind, names in _READING_METHODS.items()):
        return lambda *args, **named: _as_items(getattr(value, name)(*args, **named))
    raise Unmodelled(f"`{type(value).__name__.lower()}.{name}` is not modelled")
