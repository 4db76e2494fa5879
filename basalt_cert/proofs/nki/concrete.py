"""A run on fixed numbers: every loop is unrolled and every cell is tracked. No solver takes part."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.proofs.nki import lifetimes
from basalt_cert.proofs.nki.cells import DEFINED, UNWRITTEN, Cells, lanes
from basalt_cert.proofs.nki.machine import Coords, Flow, Lanes, Machine, Shape, Storage, Tensor
from basalt_cert.proofs.nki.shapes import show
from basalt_cert.proofs.nki.stops import Place, Rejected, Undecided, Violation
from basalt_cert.proofs.nki.terms import Int, Truth

# The states of undefined cells. Where two meet the higher one wins, so a sure fault beats a doubt.
_DOUBTS, _FAULTS = range(DEFINED + 1, 64), range(64, 256)


class _Origin(NamedTuple):
    """Where an undefined value comes from. With no `kind` it is a doubt: the values of tiles decide."""

    place: Place
    kind: str
    message: str


def _first(where: Any, rank: int) -> Coords:
    """The coordinates of the first true element."""
    found = np.asarray(where)
    return tuple(map(int, np.unravel_index(found.argmax(), found.shape))) if found.ndim else (0,) * rank


class Concrete(Machine):
    is_exact = True

    def __init__(self, limits: TileLimits, deadline: float) -> None:
        super().__init__(limits, deadline)
        self._cells = Cells()
        self._states: dict[_Origin, int] = {}
        self._unused = {False: iter(_DOUBTS), True: iter(_FAULTS)}
        self._undefined_stores: dict[Storage, tuple[int, Place]] = {}  # the first to each tensor in HBM
        self._serial = 0
        self._lifetimes: list[lifetimes.Lifetime] = []
        self._lifetime_of: WeakKeyDictionary[Storage, lifetimes.Lifetime] = WeakKeyDictionary()

    def assume(self, truth: Truth, source: str) -> None:
        if not truth:
            raise Rejected(source)

    def require(self, truth: Truth, kind: str, explain: Callable[[], str]) -> None:
        if not truth:
            raise Violation(kind, explain())

    def holds_for_all(self, shape: Shape, holds: Lanes) -> bool:
        return 0 in shape or bool(np.all(holds(lanes(shape))))

    def require_all(self, shape: Shape, holds: Lanes, kind: str, explain: Callable[[Coords], str]) -> None:
        if not self.holds_for_all(shape, holds):
            raise Violation(kind, explain(_first(np.logical_not(holds(lanes(shape))), len(shape))))

    def was_written(self, storage: Storage) -> bool:
        return storage in self._cells

    def write(self, target: Tensor, flows: list[Flow]) -> None:
        storage = target.storage
        if 0 in target.shape:
            return self._cells.store(target, DEFINED)
        self._note_uses(target, flows)
        state: Any = DEFINED
        for flow in flows:
            state = np.maximum(state, self._read(flow, len(target.shape)))
        worst = int(np.max(state))
        if worst > DEFINED and storage.memory == "HBM":
            earlier, _ = self._undefined_stores.get(storage, (DEFINED, None))
            if earlier not in _FAULTS and worst > earlier:
                self._undefined_stores[storage] = (worst, self.place)
        if target.index is None:
            self._cells.store(target, state if worst > DEFINED else DEFINED)
        else:  # Any cell may be hit, and none is sure to be.
            doubt = self._doubt(f"which cells of {storage.name} are written")
            self._cells.change(
                storage, lambda old: np.where((old == DEFINED) & (worst == DEFINED), old, doubt)
            )
        if storage.address:
            self._overwrite_neighbours(target)
        return None

    def _note_uses(self, target: Tensor, flows: list[Flow]) -> None:
        self._serial += 1
        if any(
            number for number, _ in self.core.program
        ):  # Each core has its own SBUF. We look at the first.
            return
        for tile in lifetimes.tiles_of(target, (flow.source for flow in flows)):
            if tile.storage not in self._lifetime_of:
                self._lifetime_of[tile.storage] = lifetimes.begun(tile.storage, self._serial)
                self._lifetimes.append(self._lifetime_of[tile.storage])
            self._lifetime_of[tile.storage].last = self._serial

    def _overwrite_neighbours(self, target: Tensor) -> None:
        """That does no harm to a tile that is never read again, so it only marks the cells."""
        writer, occupants = target.storage, self.core.occupants
        for victim in [
            other for other in occupants if other is not writer and lifetimes.overlap(writer, other)
        ]:
            if target.index is None:
                message = f"This writes to {writer.name}, over cells of {victim.name} that are read later."
                state = self._state(_Origin(self.place, "overlap", message))
            else:
                state = self._doubt(f"whether this overwrites {victim.name}")
            if not self._cells.overwrite(victim, target, state):
                del occupants[victim]
        occupants[writer] = None

    def _state(self, origin: _Origin) -> int:
        if origin not in self._states:
            if (state := next(self._unused[bool(origin.kind)], None)) is None:
                raise Undecided("too many lines give undefined values to keep them apart")
            self._states[origin] = state
        return self._states[origin]

    def _doubt(self, question: str) -> int:
        return self._state(_Origin(self.place, "", f"the values in tiles decide {question}"))

    def _read(self, flow: Flow, rank: int) -> Any:
        source, storage = flow.source, flow.source.storage
        if storage.is_argument:
            return DEFINED
        if source.index is None:
            states = np.asarray(self._cells.of(source), np.uint8)
        else:
            states = np.asarray(DEFINED if self._cells.is_defined_wherever(source) else UNWRITTEN, np.uint8)
        if source.index is not None or not flow.is_certain:
            if (states != DEFINED).any():
                doubt = self._doubt(f"whether undefined cells of {storage.name} are used")
                states = np.where(states == DEFINED, states, np.uint8(doubt))
        elif not flow.may_be_unwritten and not states.all():
            message = f"This reads cells of {storage.name} that were never written."
            state = self._state(_Origin(self.place, "unwritten_read", message))
            states = np.where(states == UNWRITTEN, np.uint8(state), states)
        return states.max(axis=tuple(range(rank, states.ndim)))

    def finish(self, outputs: list[Tensor]) -> None:
        origins = {state: origin for origin, state in self._states.items()}
        doubts = []
        for state, store in self._undefined_stores.values():
            place, kind, message = origins[state]
            if kind:
                line = f"Line {store.line}" if store.file == place.file else str(store)
                sequel = "" if store == place else f" {line} stores what comes of them."
                raise Violation(kind, message + sequel, place)
            doubts.append(state)
        for output in outputs:
            states = self._cells.of(output)
            if not np.all(states):
                cell = _first(np.equal(states, UNWRITTEN), len(output.shape))
                rest = "" if np.any(states) else " Nor is any other."
                what = f"{output.storage.name}, an output of shape {show(output.shape)},"
                message = f"Cell {show(cell)} of {what} is never written.{rest}"
                raise Violation("unwritten_output", message, output.storage.place)
            if (worst := int(np.max(states))) > DEFINED:
                doubts.append(worst)
        if doubts:
            raise Undecided(origins[doubts[0]].message, place=origins[doubts[0]].place)
        self.crowdings = list(lifetimes.crowdings(self._lifetimes))


class Focused(Concrete):
    """Runs just one iteration of the loops in `chosen`, to confirm a failure deep inside a long run.

    With iterations left out it cannot know what was written, so it does not judge that.
    """

    is_exact = False

    def __init__(self, limits: TileLimits, deadline: float, chosen: Mapping[Hashable, int]) -> None:
        super().__init__(limits, deadline)
        self._chosen = chosen

    def iterations(self, site: Hashable, count: Int) -> Iterable[int]:
        return range(count)[self._chosen[site] :][:1] if site in self._chosen else range(count)

    def write(self, target: Tensor, flows: list[Flow]) -> None:
        self._cells.change(target.storage, lambda _: DEFINED)

    def finish(self, outputs: list[Tensor]) -> None:
        pass
