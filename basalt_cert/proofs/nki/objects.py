"""A kernel's own classes, dataclasses and enums.

They are real Python classes whose methods we interpret, so inheritance, `dataclasses` and `enum` mean exactly
what they mean in Python. What keeps a kernel inside the interpreter is that it cannot name Python's special
attributes, nor define the ones that Python would call behind our back.
"""

import dataclasses
import enum
import types
import typing
from collections.abc import Callable
from typing import Any, NoReturn

from basalt_cert.proofs.nki.machine import Scope, counters, current
from basalt_cert.proofs.nki.stops import Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import Atom

_MODULE = "<kernel>"
_BORN = "__scopes__"
_ARITHMETIC = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "@": "matmul",
}
_METHODS = "init post_init call iter getitem setitem len bool contains eq ne lt le gt ge hash str repr"
_SPECIAL = {
    f"__{name}__"
    for name in (*_METHODS.split(), *(side + op for op in _ARITHMETIC.values() for side in ("", "r")))
}
_READABLE = _SPECIAL | {"__name__", "__members__"}


class KernelObject:
    """The base of the kernel's classes. It remembers in which summarised loops an object was made."""

    def __new__(cls, *args: Any, **named: Any) -> "KernelObject":
        if (args or named) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        made = super().__new__(cls)
        vars(made)[_BORN] = current().scopes
        return made

    def __eq__(self, other: object) -> bool:
        if isinstance(other, KernelObject):
            require_identities(self, other)
        return self is other

    def __hash__(self) -> int:
        require_identities(self)
        return id(self)

    def __iter__(self) -> NoReturn:
        # Python would count up through `__getitem__` until it fails, and we would take that for a fault.
        raise Unmodelled(
            f"iteration over a `{type(self).__name__}`, which has no `__iter__`, is not modelled"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        _require_changeable(self)
        super().__setattr__(name, value)


class NkiObject(KernelObject):
    """`nl.NKIObject`. NKI's compiler makes each such class a dataclass, whose fields default to None."""


def fields(value: KernelObject) -> dict[str, Any]:
    return {name: part for name, part in vars(value).items() if name != _BORN}


def in_iteration(value: KernelObject, counter: Atom, convert: Callable[[Any], Any]) -> KernelObject:
    """`value` in one iteration of the summarised loop that `counter` counts."""
    born = vars(value)[_BORN]
    if born is not None and all(scope.counter is not counter for scope in born):
        return value
    made = object.__new__(type(value))
    vars(made).update({name: convert(part) for name, part in fields(value).items()})
    # The copies stand for one object. A change to one of them would not reach the others.
    vars(made)[_BORN] = None
    vars(value)[_BORN] = None
    return made


def require_identities(*values: Any) -> None:
    if all(isinstance(value, KernelObject) and vars(value)[_BORN] is None for value in values):
        raise Undecided("this needs to tell apart the objects that a loop has made")


def _require_changeable(value: Any) -> None:
    born: tuple[Scope, ...] | None = vars(value).get(_BORN, ())
    if born != (scopes := current().scopes):
        raise Undecided("an object changes inside a loop", counters(set(scopes) ^ set(born or ())))


def is_own_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == _MODULE


def is_own(value: Any) -> bool:
    """Whether it is one of the kernel's classes, or an instance of one."""
    return type(value).__module__ == _MODULE or is_own_class(value) or type(value) is super


def _is_special(name: str) -> bool:
    """Python's own names, and the enum module's, through which one can reach anything."""
    return name.startswith("_") and name.endswith("_")


def _reads_attributes(value: Any, name: str) -> bool:
    """An enum of strings inherits `str.format`, whose fields can name any attribute."""
    kind = value if isinstance(value, type) else type(value)
    return name in ("format", "format_map") and issubclass(kind, str | super)


def new_class(name: str, bases: list[Any], members: dict[str, Any], annotations: dict[str, Any]) -> type:
    for member in members:
        if _is_special(member) and member not in _SPECIAL:
            raise Unmodelled(f"`{member}` in a class is not modelled")
    bases = [base for base in bases if base is not object]
    is_enum = any(isinstance(base, enum.EnumMeta) for base in bases)
    for base in bases:
        is_known = base in (NkiObject, typing.NamedTuple) or (is_enum and base in (int, str))
        if not (is_known or is_own_class(base) or isinstance(base, enum.EnumMeta)):
            raise Unmodelled(f"a class that derives from `{getattr(base, '__name__', base)}` is not modelled")
    if any(isinstance(base, type) and issubclass(base, NkiObject) for base in bases):
        plain = [
            name for name, value in members.items() if value is None or isinstance(value, int | float | str)
        ]
        annotations = annotations | {name: Any for name in plain if name not in annotations}
        own = (name for name, kind in annotations.items() if kind is Any)
        members = {name: None for name in own if not any(hasattr(base, name) for base in bases)} | members

    def fill(namespace: dict[str, Any]) -> None:
        usual = {"__module__": _MODULE, "__doc__": name, "__annotations__": annotations}
        for key, value in (usual | members).items():  # one by one, since an enum watches what is added
            namespace[key] = value

    return types.new_class(name, tuple(bases) or (KernelObject,), exec_body=fill)


def completed(made: Any) -> Any:
    """A class after its decorators, with the initialiser that NKI's compiler would give it."""
    if not (is_own_class(made) and issubclass(made, NkiObject)) or "__init__" in vars(made):
        return made
    is_inherited = made.__init__ is not object.__init__ and not dataclasses.is_dataclass(made)
    return made if is_inherited else dataclasses.dataclass(made, eq=False, repr=False)


def get_attribute(value: Any, name: str) -> Any:
    if name == "__class__" and not isinstance(value, type | super):
        return type(value)
    if (_is_special(name) and name not in _READABLE) or _reads_attributes(value, name):
        raise Unmodelled(f"`{name}` is not modelled")
    return getattr(value, name)


def set_attribute(
    owner: Any, name: str, value: Any, assign: Callable[[Any, str, Any], None] = setattr
) -> None:
    if not is_own(owner) or _is_special(name):
        raise Unmodelled(f"assignment to `{name}` of a {type(owner).__name__} is not modelled")
    _require_changeable(owner)
    assign(owner, name, value)


def special_method(value: Any, name: str) -> Callable[..., Any] | None:
    """The method with which one of the kernel's objects gives meaning to an operator, such as `getitem`."""
    return getattr(value, f"__{name}__", None) if isinstance(value, KernelObject) else None


def arithmetic(op: str, a: Any, b: Any) -> Any:
    if op in _ARITHMETIC:
        if method := special_method(a, _ARITHMETIC[op]):
            return method(b)
        if method := special_method(b, f"r{_ARITHMETIC[op]}"):
            return method(a)
    raise Unmodelled(f"`{op}` on a {type(a).__name__} and a {type(b).__name__} is not modelled")
