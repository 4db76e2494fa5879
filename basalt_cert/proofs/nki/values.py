"""The kernel's Python values that are neither numbers nor tensors: lists, ranges, modules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from basalt_cert.proofs.nki.machine import Bound, DType, Scope, Tensor, all_lanes, counters, current
from basalt_cert.proofs.nki.objects import KernelObject, in_iteration
from basalt_cert.proofs.nki.scalars import is_on_device, on_device
from basalt_cert.proofs.nki.shapes import integer, steps_between
from basalt_cert.proofs.nki.stops import Stop, Undecided, Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Atom, Cond, Int, Poly, every, substitution
from basalt_cert.proofs.nki.views import NegativeLiteral


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that we do not have. Harmless until the kernel uses it."""

    why: Stop


@dataclass(frozen=True)
class Assumed:
    """A value that we had to choose. A proof that uses it says so."""

    value: Any
    remark: str


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    members: dict[str, Any]
    is_file: bool = False  # one of the kernel's, and not one of our models
    submodules: dict[str, "Module"] = field(default_factory=dict)  # of a package, as far as they are imported

    def member(self, name: str) -> Any:
        found = self.members[name] if name in self.members else self.submodules.get(name)
        if found is None and name not in self.members:
            raise Unmodelled(f"`{self.name}.{name}` is not modelled")
        return usable(found)


@dataclass(frozen=True)
class Subscriptable:
    """Something like `nl.mgrid`, which is called with square brackets."""

    get: Callable[[Any], Any]


IN_ORDER = object()  # what `nl.no_reorder()` gives. We run everything in order anyway.


class ArgumentShape(tuple[Int, ...]):
    """The shape of a tensor that the proof file gave, so that a wrong rank is blamed on that file."""


@dataclass(frozen=True, eq=False)
class Steps:
    """A sequence whose length may be symbolic, such as a `range`."""

    count: Int
    at: Callable[[Int], Any]

    def __iter__(self) -> Iterator[Any]:
        for i in range(self.count):
            current().tick()
            yield self.at(i)


@Sequence.register
class Frozen(Steps):
    """A tuple that a summarised loop filled. It can be indexed and walked; the rest needs a fixed length."""

    def __len__(self) -> int:
        return int(self.count)

    def __getitem__(self, key: Any) -> Any:
        return tuple(self)[key]

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __hash__(self) -> int:
        return hash(tuple(self))


def usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        raise value.why
    if isinstance(value, Assumed):
        current().remarks.add(value.remark)
        return value.value
    return value


def counting(*args: Any) -> Steps:
    """`range`."""
    piece = slice(*(integer(arg, "a bound of a range") for arg in args))
    start, step = (0 if piece.start is None else piece.start), (1 if piece.step is None else piece.step)
    return Steps(steps_between(start, piece.stop, step), lambda i: start + step * i)


class Items(Sequence[Any]):
    """A list. If a summarised loop fills it, with one `append` an iteration, it is kept as one element."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = list(items)
        self._scopes: tuple[Scope, ...] | None = current().scopes
        self._was_read = False
        self._loop: Scope | None = None
        self._count: Int = 0
        self._at: Callable[[Int], Any] = self._items.__getitem__

    def _plain(self) -> list[Any]:
        if self._loop:
            raise Undecided("this needs a list of a fixed length", counters([self._loop]))
        self._was_read = True
        return self._items

    def changeable(self) -> list[Any]:
        scopes = current().scopes
        if self._scopes != scopes:
            raise Undecided("a list changes inside a loop", counters(set(scopes) - set(self._scopes or ())))
        return self._plain()

    def append(self, value: Any) -> None:
        machine = current()
        loop = machine.scopes[-1] if machine.scopes else None
        is_untouched = not (self._items or self._was_read or self._loop)
        if not (loop and loop.counter and is_untouched and self._scopes == machine.scopes[:-1]):
            return self.changeable().append(value)
        counter = loop.counter
        self._loop, self._count = loop, loop.count
        self._at = lambda i: _instantiated(value, counter, i)
        machine.iterations_are_independent = False
        return None

    def steps(self) -> Steps:
        if self._loop and self._loop not in current().scopes:
            return Steps(self._count, self._at)
        return Steps(len(self), self._at)

    def instantiated(self, counter: Atom, value: Int) -> "Items":
        copy, steps = Items(), self.steps()
        copy._scopes, copy._loop = None, self._loop
        if self._loop:
            copy._count = _instantiated(steps.count, counter, value)
            copy._at = lambda i: _instantiated(steps.at(i), counter, value)
        else:
            copy._items += [_instantiated(item, counter, value) for item in self._items]
        self._scopes = None  # A later change would reach one iteration's list, which we cannot express.
        return copy

    def frozen(self) -> "tuple[Any, ...] | Steps":
        """`tuple(self)`, which keeps the summary if a loop filled the list."""
        steps = self.steps()
        return Frozen(steps.count, steps.at) if isinstance(steps.count, Poly) else tuple(steps)

    def __len__(self) -> int:
        return len(self._plain())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.steps())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Items(self._plain()[key])
        return item(self.steps(), key) if self._loop else item(self._plain(), key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Items) and self._plain() == other._plain()


def item(sequence: Any, key: Any) -> Any:
    if isinstance(sequence, Steps) and not isinstance(key, slice):
        count = sequence.count
        i = count + key if isinstance(key, NegativeLiteral) else integer(key, "an index")
        if not current().knows(i >= 0) and i < 0:
            i += count
        message = "Index {} is outside a sequence of length {}."
        current().require(every(i >= 0, i < count), "out_of_range", lambda: message.format(key, count))
        return sequence.at(i)
    try:
        return sequence[key]
    except IndexError:
        raise Violation(
            "out_of_range", f"Index {key} is outside a sequence of length {len(sequence)}."
        ) from None


def _instantiated(value: Any, counter: Atom, i: Int) -> Any:
    """What `value`, made in any iteration, is in iteration `i`."""
    put = substitution({counter: i})
    match value:
        case Poly() | Cond():
            return on_device(put(value)) if is_on_device(value) else put(value)
        case Tensor() if value.index is None:
            return replace(
                value,
                shape=tuple(map(put, value.shape)),
                layout=tuple(map(put, value.layout)),
                instance=tuple(map(put, value.instance)),
                locate=lambda at: tuple(map(put, value.locate(at))),
                bounds=lambda at: [Bound(*map(put, bound)) for bound in value.bounds(at)],
                live=all_lanes if value.live is all_lanes else lambda at: put(value.live(at)),
                made_under=all_lanes
                if value.made_under is all_lanes
                else lambda at: put(value.made_under(at)),
            )
        case Items():
            return value.instantiated(counter, i)
        case KernelObject():
            return in_iteration(value, counter, lambda part: _instantiated(part, counter, i))
        case tuple():
            return tuple.__new__(type(value), (_instantiated(part, counter, i) for part in value))
        case None | int() | float() | str() | DType() | Enum():
            return value
    raise Undecided(f"a loop fills a list with a {type(value).__name__}", [counter])
