"""Which cells a symbolic run leaves unwritten, and where values read from such cells end up.

"Was written" is only ever understated and "is undefined" overstated, so silence here is a proof.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from basalt_cert.proofs.nki.machine import Coords, Flow, Scope, Shape, Storage, Tensor, all_lanes
from basalt_cert.proofs.nki.shapes import identical, reshaped
from basalt_cert.proofs.nki.stops import Place, Undecided
from basalt_cert.proofs.nki.terms import (
    Atom,
    Int,
    Truth,
    below,
    equal,
    every,
    interval,
    negate,
    same,
    some,
    substitution,
    variable,
)
from basalt_cert.proofs.nki.witness import witnessed

_MAX_TRACED = 2000  # reads followed back from one store


@dataclass(frozen=True, eq=False)
class Write:
    serial: int
    place: Place
    scopes: tuple[Scope, ...]
    target: Tensor
    flows: list[Flow]


@dataclass(frozen=True, eq=False)
class _Read:
    by: Write
    flow: Flow


def any_lane(shape: Shape) -> tuple[Coords, Truth]:
    """The coordinates of an arbitrary element, and the condition that they are those of one."""
    at = tuple(0 if same(extent, 1) else below(extent).term for extent in shape)
    return at, every(*(i < extent for i, extent in zip(at, shape, strict=True)))


def reached(scopes: tuple[Scope, ...]) -> Truth:
    return every(*(scope.holds for scope in scopes))


def _common(a: tuple[Scope, ...], b: tuple[Scope, ...]) -> int:
    return next(
        (depth for depth, (x, y) in enumerate(zip(a, b, strict=False)) if x is not y), min(len(a), len(b))
    )


def _renamed(scopes: tuple[Scope, ...]) -> dict[Atom, Atom]:
    """New counters, for speaking of other iterations of these loops."""
    return {s.counter: variable(s.counter.lo, s.counter.hi) for s in scopes if s.counter}


def _in_layout(cell: Coords, tensor: Tensor, other: Tensor) -> Coords:
    """From the instance and position of a cell of `tensor` to those in the layout of `other`."""
    split = len(tensor.instance)
    return cell[:split] + reshaped(cell[split:], tensor.layout, other.layout)


def _cell(tensor: Tensor, at: Coords) -> Coords:
    return tensor.instance + tensor.locate(at)


class Dataflow:
    def __init__(self, writes: list[Write], is_possible: Callable[[Truth], bool]) -> None:
        self._writes = writes
        self._to: dict[Storage, list[Write]] = defaultdict(list)
        for write in writes:
            self._to[write.target.storage].append(write)
        self._reads = {
            write: [_Read(write, flow) for flow in write.flows if not flow.source.storage.is_argument]
            for write in writes
        }
        reads = [read for reads in self._reads.values() for read in reads]
        self._exposed = {read for read in reads if self._may_find_unwritten(read, is_possible)}
        self._suspect = {read.by for read in self._exposed}
        while more := {
            read.by
            for read in reads
            if read.by not in self._suspect and self._suspect.intersection(self._sources(read)[1])
        }:
            self._suspect |= more
        self._traced = 0

    def unwritten(self, output: Tensor) -> Truth:
        """Holds for some element of `output`, if one is never written."""
        if output.is_whole and (writes := self._to[output.storage]):
            layout = writes[0].target.layout
            output = Tensor(output.storage, layout, layout, output.instance)
        at, inside = any_lane(output.shape)
        return every(inside, negate(self._written(output, at, len(self._writes), ())))

    def undefined_stores(self) -> Iterator[tuple[Write, Truth]]:
        for write in self._writes:
            if write in self._suspect and write.target.storage.memory == "HBM":
                self._traced = 0
                at, inside = any_lane(write.target.shape)
                yield write, every(reached(write.scopes), inside, self._gives_undefined(write, at, {}))

    def _may_find_unwritten(self, read: _Read, is_possible: Callable[[Truth], bool]) -> bool:
        if read.flow.may_be_unwritten or self._last_overwrite(read):
            return False
        source, by = read.flow.source, read.by
        at, inside = any_lane(source.shape)
        written = self._written(source, at, by.serial, by.scopes)
        return is_possible(every(reached(by.scopes), inside, source.live(at), negate(written)))

    def _last_overwrite(self, read: _Read) -> Write | None:
        """The last write of the whole tile that is sure to have run, in this very iteration."""
        source, by = read.flow.source, read.by
        for write in reversed(self._to[source.storage]):
            target = write.target
            if (
                write.serial < by.serial
                and target.is_whole
                and target.live is all_lanes
                and _common(write.scopes, by.scopes) == len(write.scopes)
                and identical(target.instance, source.instance)
            ):
                return write
        return None

    def _written(self, tensor: Tensor, at: Coords, serial: int, scopes: tuple[Scope, ...]) -> Truth:
        """Implies that the element was written before instruction `serial` ran in `scopes`."""
        ways = []
        cell, own = _cell(tensor, at), own_depth(tensor, scopes)
        for write in self._to[tensor.storage]:
            common = _common(write.scopes, scopes)
            if write.serial < serial:
                ways.append(_covers(write, tensor, cell, common, earlier=False))
            for depth in range(own, common):
                if scopes[depth].counter:
                    ways.append(_covers(write, tensor, cell, depth, earlier=True))
        return some(*ways)

    def _sources(self, read: _Read) -> tuple[int, list[Write]]:
        """The writes whose values the read may see, and how many scopes they share with it for sure."""
        source, by = read.flow.source, read.by
        overwrite = self._last_overwrite(read)
        depth = len(overwrite.scopes) if overwrite else own_depth(source, by.scopes)
        return depth, [
            write
            for write in self._to[source.storage]
            if (overwrite is None or write.serial >= overwrite.serial)
            and (
                write.serial < by.serial
                or any(scope.counter for scope in by.scopes[depth : _common(write.scopes, by.scopes)])
            )
        ]

    def _gives_undefined(self, write: Write, at: Coords, open_reads: dict[_Read, Coords]) -> Truth:
        ways = []
        for read in self._reads[write]:
            source = read.flow.source
            reduced, inside = any_lane(source.shape[len(at) :])
            lane = at + reduced
            undefined = self._finds_undefined(read, lane, open_reads)
            if read in self._exposed:
                undefined = some(undefined, negate(self._written(source, lane, write.serial, write.scopes)))
            ways.append(every(inside, source.live(lane), undefined))
        return every(write.target.live(at), some(*ways))

    def _finds_undefined(self, read: _Read, at: Coords, open_reads: dict[_Read, Coords]) -> Truth:
        """Holds if some write may have put an undefined value in this element."""
        source, scopes = read.flow.source, read.by.scopes
        depth, writes = self._sources(read)
        if not (writes := [write for write in writes if write in self._suspect]):
            return False
        self._traced += 1
        if self._traced > _MAX_TRACED:
            raise Undecided("undefined values take too many paths to follow", place=read.by.place)
        if len(writes) == 1 and _is_plain_result(writes[0], read, depth):
            return self._gives_undefined(writes[0], source.locate(at), open_reads)
        cell = _cell(source, at)
        question = cell + tuple(scope.counter.term for scope in scopes[:depth] if scope.counter)
        if read in open_reads:  # An accumulator leads back to itself. Only another cell would be news.
            return negate(equal(question, open_reads[read]))
        # Variables of its own keep the question clear of the renaming below.
        asked = tuple(variable(*interval(part)).term for part in question)
        ways = []
        for write in writes:
            lane, inside = any_lane(write.target.shape)
            hits = equal(_cell(write.target, lane), _in_layout(asked[: len(cell)], source, write.target))
            undefined = self._gives_undefined(write, lane, open_reads | {read: asked})
            others = _renamed(write.scopes[min(depth, _common(write.scopes, scopes)) :])
            rename = substitution({old: new.term for old, new in others.items()})
            ways.append(rename(every(reached(write.scopes), inside, hits, undefined)))
        return every(equal(asked, question), some(*ways))


def _is_plain_result(write: Write, read: _Read, depth: int) -> bool:
    """Whether `write` made the whole tile earlier in this iteration. Then a cell is its own lane."""
    target, source = write.target, read.flow.source
    return (
        write.serial < read.by.serial
        and write.scopes == read.by.scopes[:depth]
        and target.is_whole
        and identical(target.instance + target.layout, source.instance + source.layout)
    )


def own_depth(tensor: Tensor, scopes: tuple[Scope, ...]) -> int:
    """How many of `scopes` make the tensor anew in each iteration, so that no earlier one can reach it."""
    loops = [(depth, scope.counter) for depth, scope in enumerate(scopes) if scope.counter]
    own = 0
    for (depth, counter), i in zip(loops, tensor.instance, strict=False):
        if not same(counter.term, i):
            break
        own = depth + 1
    return own


def _covers(write: Write, tensor: Tensor, cell: Coords, shared: int, earlier: bool) -> Truth:
    """Implies that `write` hits `cell` in the reader's iteration of the first `shared` scopes.

    With `earlier`, it does so in an earlier iteration of the next scope.
    """
    scopes, target = write.scopes[shared:], write.target
    counters = _renamed(scopes)
    rename = substitution({old: new.term for old, new in counters.items()})
    unknowns: dict[Atom, Int] = {counters[s.counter]: rename(s.count) for s in scopes if s.counter}
    if earlier and (first := scopes[0].counter):
        unknowns[counters[first]] = first.term
    shape = tuple(map(rename, target.shape))
    lanes = [below(extent) for extent in shape]
    unknowns |= dict(zip(lanes, shape, strict=True))
    at = tuple(lane.term for lane in lanes)
    # The reader's cell may mention the old counters, so only the writer's side is renamed.
    wanted = _in_layout(cell, tensor, Tensor(target.storage, shape, tuple(map(rename, target.layout))))
    zeros = [rename(own) - other for own, other in zip(_cell(target, at), wanted, strict=True)]
    branches = (scope.holds for scope in scopes if not scope.counter)
    return witnessed(unknowns, zeros, rename(every(target.live(at), *branches)))
