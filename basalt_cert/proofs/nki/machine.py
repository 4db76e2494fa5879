"""What the model of NKI asks of a run, be it concrete or symbolic."""

import ast
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.proofs.nki.stops import Exhausted, Place, Stop
from basalt_cert.proofs.nki.terms import Atom, Int, Truth, variables

Shape: TypeAlias = tuple[Int, ...]
Coords: TypeAlias = tuple[Int, ...]
Lanes: TypeAlias = Callable[[Coords], Truth]  # says which elements take part
Memory: TypeAlias = Literal["HBM", "SBUF", "PSUM", "registers"]


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    def __str__(self) -> str:
        return self.name


class Address(NamedTuple):
    partition: Int
    byte: Int


@dataclass(frozen=True, eq=False)
class Storage:
    """One allocation. In a summarised loop it stands for one in each iteration."""

    name: str
    memory: Memory
    dtype: DType
    place: Place
    shape: Shape
    blocks: int = 0  # axes in front of the partition axis
    loops: tuple[Atom, ...] = ()  # the counters of the summarised loops around the allocation
    is_argument: bool = False  # it has a value in every cell before the kernel starts
    is_shared: bool = False  # among the programs of a launch
    is_placed: bool = False  # the kernel chose its address
    address: Address | None = None  # that address, unless each block has its own
    sums: "Storage | None" = None  # in PSUM, a twin whose cells only the Tensor Engine writes

    @property
    def bytes_a_partition(self) -> Int:
        return math.prod(self.shape[self.blocks + 1 :]) * self.dtype.itemsize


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
    is_loaded: bool = False  # from `nl.load`: assigning it is a DMA, straight to where it is assigned
    accumulates: bool = False  # from `nl.loop_reduce`: assigning it adds to what is there
    is_whole: bool = True  # the view is its layout, cell for cell
    is_row: bool = False  # one-dimensional, and cut along the last axis of something larger
    blocks: int = 0  # axes in front of the partition axis
    cast: DType | None = None  # the bytes are taken as this dtype, and `locate` counts in its elements
    index: "Indirection | None" = None  # `locate` gives the cells as if all of its values were 0

    @property
    def dtype(self) -> DType:
        return self.cast or self.storage.dtype

    @property
    def is_on_chip(self) -> bool:
        return self.storage.memory in ("SBUF", "PSUM")


class Indirection(NamedTuple):
    """A tile whose values move a view at run time, by some multiple of `step` cells."""

    tile: Tensor
    step: Int


class Flow(NamedTuple):
    """An operand. Its shape is the target's, followed by the axes that are reduced."""

    source: Tensor
    may_be_unwritten: bool = False  # the first matmul into PSUM overwrites, and later ones add
    is_certain: bool = True  # False if values that we do not know decide which of its cells are read


@dataclass(frozen=True, eq=False)
class Scope:
    """A summarised loop, or one side of a branch that depends on such a loop."""

    holds: Truth
    counter: Atom | None = None
    count: Int = 0
    site: Hashable = None


def counters(scopes: Iterable[Scope]) -> frozenset[Atom]:
    return variables(*(scope.counter.term if scope.counter else scope.holds for scope in scopes))


@dataclass
class Core:
    """What each program of a launch has to itself."""

    program: tuple[tuple[Int, Int], ...] = ()  # (id, count) along each axis of the launch grid
    shared_taken: dict[Place, int] = field(default_factory=dict)
    accumulators: dict[Hashable, Tensor] = field(default_factory=dict)
    # The tiles with an `address=` that hold a value, and that the kernel can still reach.
    occupants: WeakKeyDictionary[Storage, None] = field(default_factory=WeakKeyDictionary)


class Crowding(NamedTuple):
    """The tiles that are live once the one at `place` is first used do not fit, `when` this holds."""

    memory: Memory
    place: Place
    when: Truth


_active: ContextVar["Machine"] = ContextVar("machine")


def current() -> "Machine":
    return _active.get()


class Machine(ABC):
    is_exact = False  # every number is fixed, and every iteration of every loop is run

    def __init__(self, limits: TileLimits, deadline: float) -> None:
        self.limits, self.deadline = limits, deadline
        self.place = Place("", 0)
        self.calling: ast.Call | None = None  # the last call that the kernel made
        self.scopes: tuple[Scope, ...] = ()
        self.is_importing = False
        self.is_older_style = False  # the last call went to `neuronxcc.nki`, whose compiler does more for you
        self.is_target_chosen = True  # by the proof file, and not by default
        self.core = Core()
        self.shared: dict[Place, list[Tensor]] = {}  # what the programs of a launch allocate in common
        self.first_addresses: dict[Place, Address] = {}  # that each line has had from an allocator
        self.from_arguments: set[Storage] = set()  # those that hold something computed from an argument
        self.iterations_are_independent = True
        self.remarks: set[str] = set()
        self.crowdings: list[Crowding] = []  # known once the run is finished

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

    def room(self, memory: Memory) -> int:
        """Bytes in each partition."""
        return self.limits.sbuf_bytes if memory == "SBUF" else self.limits.psum_bytes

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
    def holds_for_all(self, shape: Shape, holds: Lanes) -> bool: ...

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
