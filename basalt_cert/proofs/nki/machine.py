"""What the model of NKI asks of a run, be it concrete or symbolic."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.proofs.nki.stops import Exhausted, Place, Stop
from basalt_cert.proofs.nki.terms import Atom, Int, Truth

Shape: TypeAlias = tuple[Int, ...]
Coords: TypeAlias = tuple[Int, ...]
Lanes: TypeAlias = Callable[[Coords], Truth]  # says which elements take part
Memory: TypeAlias = Literal["HBM", "SBUF", "PSUM"]


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name


@dataclass(frozen=True, eq=False)
class Storage:
    """One allocation. In a summarised loop it stands for one in each iteration."""

    name: str
    memory: Memory
    dtype: DType
    place: Place
    is_argument: bool = False
    is_placed: bool = False  # the kernel chose its address


class Bound(NamedTuple):
    position: Int
    axis: int
    extent: Int


def all_lanes(_: Coords) -> Truth:
    return True


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of a storage. Its functions take the coordinates of one of its elements.

    Indices are checked when a view is used and not when it is made, since the mask comes only then.
    """

    storage: Storage
    shape: Shape
    layout: Shape  # the shape in which `locate` addresses the storage
    instance: Coords = ()  # the iteration of each summarised loop around the allocation
    locate: Callable[[Coords], Coords] = tuple
    bounds: Callable[[Coords], list[Bound]] = lambda _: []
    live: Lanes = all_lanes  # from `tile[mask]`
    made_under: Lanes = all_lanes  # the mask of the call that returned this very tile
    accumulates: bool = False  # from `nl.loop_reduce`: assigning it adds to what is there
    is_whole: bool = True  # the view is its layout, cell for cell
    is_row: bool = False  # one-dimensional, and cut along the last axis of something larger
    blocks: int = 0  # axes in front of the partition axis


class Flow(NamedTuple):
    """An operand. Its shape is the target's, followed by the axes that are reduced."""

    source: Tensor
    may_be_unwritten: bool = False  # the first matmul into PSUM overwrites, and later ones add


@dataclass(frozen=True, eq=False)
class Scope:
    """A summarised loop, or one side of a branch that depends on such a loop."""

    holds: Truth
    counter: Atom | None = None
    count: Int = 0
    site: Hashable = None


_active: ContextVar["Machine"] = ContextVar("machine")


def current() -> "Machine":
    return _active.get()


class Machine(ABC):
    def __init__(self, limits: TileLimits, deadline: float) -> None:
        self.limits, self.deadline = limits, deadline
        self.place = Place("", 0)
        self.scopes: tuple[Scope, ...] = ()
        self.is_importing = False
        self.program: tuple[tuple[Int, Int], ...] = ()  # (id, count) along each axis of the launch grid
        self.shared: dict[Place, list[Tensor]] = {}  # what the programs of a launch allocate in common
        self.shared_taken: dict[Place, int] = {}
        self.iterations_are_independent = True
        self.remarks: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        except Stop as stop:
            stop.place = stop.place or self.place
            raise
        finally:
            _active.reset(token)

    def tick(self) -> None:
        if time.monotonic() > self.deadline:
            raise Exhausted("the time is up")

    def iterations(self, site: Hashable, count: Int) -> Iterable[int] | None:
        """The iterations to run one by one, or None if the loop is to be summarised."""
        return range(count)

    def any_iteration(self, site: Hashable, count: Int) -> AbstractContextManager[Int]:
        raise NotImplementedError

    def supposing(self, truth: Truth) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def settle(self, truth: Truth) -> Truth:
        """A bool, unless `truth` differs from one iteration of a summarised loop to another."""
        return bool(truth)

    def knows(self, truth: Truth) -> bool:
        """Whether `truth` is sure to hold here. Only for shortcuts: False proves nothing."""
        return bool(truth)

    @abstractmethod
    def assume(self, truth: Truth, source: str) -> None:
        """The kernel asserts `truth`."""

    @abstractmethod
    def require(self, truth: Truth, kind: str, explain: Callable[[], str]) -> None: ...

    @abstractmethod
    def require_all(self, shape: Shape, holds: Lanes, kind: str, explain: Callable[[Coords], str]) -> None:
        """Require something of every element of `shape`."""

    @abstractmethod
    def write(self, target: Tensor, flows: list[Flow]) -> None:
        """Give the live elements of `target` values that depend on `flows`."""

    @abstractmethod
    def was_written(self, storage: Storage) -> bool: ...

    @abstractmethod
    def finish(self, outputs: list[Tensor]) -> None:
        """Require that `outputs` are written in full, and that nothing undefined went to HBM."""
