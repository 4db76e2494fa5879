"""How each tensor of a test came to be. Any of them can then be written down as steps from its inputs.

Memory is followed, not tensors: a block has one `State` after each write, and a view is a geometry on it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from basalt_cert.numerics.bounded.aten.calls import outputs_of, written_by
from basalt_cert.numerics.bounded.aten.shadow import is_view
from basalt_cert.worker.watching.evidence import is_draw, obstacle_in, why_not_aten

MAX_BYTES = 2 << 30  # of tensors that one test's history keeps alive
_clock = count()


class Geometry(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Any) -> "Geometry":
        return cls(x.dtype, tuple(x.shape), x.stride(), x.storage_offset())


@dataclass(eq=False, slots=True)
class State:
    whole: Geometry  # of the tensor that first had it
    maker: "Made | None"  # None for what was there before, or was drawn at random
    memory: Any = None  # from its first use on: the block, or a copy once that has been written to again
    readers: int = 0

    def tensor(self, geometry: Geometry) -> Any:
        empty = torch.empty(0, dtype=geometry.dtype, device=self.memory.device)
        return empty.set_(self.memory, geometry.offset, geometry.shape, geometry.strides)


class Use(NamedTuple):
    state: State
    geometry: Geometry


@dataclass(eq=False, slots=True)
class Made:
    """One call. Among its arguments and results, a `Use` stands for each tensor."""

    op: Any  # None for a kernel that PyTorch does not see into
    args: list[Any]
    options: dict[str, Any]
    uses: list[Use]
    results: list[Use | None] = field(default_factory=list)
    time: int = field(default_factory=_clock.__next__)


class History(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._states: WeakKeyDictionary[Any, State] = WeakKeyDictionary()
        self._bytes, self.is_full = 0, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise what should be compiled runs eagerly.

    def forget(self) -> None:
        self._states.clear()

    def use(self, x: Any) -> Use:
        memory, geometry = x.untyped_storage(), Geometry.of(x)
        state = self._states.setdefault(memory, State(geometry, None))
        self._bytes += 0 if state.readers else memory.nbytes()
        state.memory, state.readers = memory, state.readers + 1
        return Use(state, geometry)

    def _spelled(self, arg: Any, uses: list[Use], tensors: list[Any]) -> Any:
        if isinstance(arg, list | tuple):
            return [self._spelled(each, uses, tensors) for each in arg]
        if not isinstance(arg, torch.Tensor):
            return arg
        tensors.append(arg)
        if obstacle_in([arg]) and not arg.is_complex():
            return None
        uses.append(self.use(arg))
        return uses[-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if self.is_full or not isinstance(op, torch._ops.OpOverload) or is_view(op):
            return op(*args, **options)
        uses, tensors = list[Use](), list[Any]()
        spelled = self._spelled(args, uses, tensors)
        made = Made(op, spelled, {k: self._spelled(v, uses, tensors) for k, v in options.items()}, uses)
        if why_not_aten(op) or len(uses) < len(tensors) or any(x.is_conj() or x.is_neg() for x in tensors):
            made.op = None
        written = {
            id(x.untyped_storage()): self._states[x.untyped_storage()]
            for x in written_by(op, args, options)
            if _is_dense(x)
        }
        for state in written.values():
            self._set_aside(state)
        result = op(*args, **options)
        maker = None if is_draw(op) else made
        for y in outputs_of(op, args, options, result):
            if not _is_dense(y):
                made.results.append(None)
                continue
            memory, geometry = y.untyped_storage(), Geometry.of(y)
            before = written.pop(id(memory), None)
            if before or memory not in self._states:
                self._states[memory] = State(before.whole if before else geometry, maker)
            made.results.append(Use(self._states[memory], geometry))
        if self._bytes > MAX_BYTES:
            self.is_full = True
            self.forget()
        return result

    def _set_aside(self, state: State) -> None:
        """Before it is written over. What can be made again needs no copy, unless both sides read it."""
        made = state.maker
        is_in_a_loop = made and any(use.state.whole is state.whole for use in made.uses)
        if made and made.op and (is_in_a_loop or state.readers == 1):
            self._bytes -= state.memory.nbytes()
            state.memory = None
        else:
            state.memory = state.memory.clone()

    @contextmanager
    def foreign(self, tensors: Sequence[Any]) -> Iterator[None]:
        """Round a kernel that is given these tensors, and writes to whichever it likes."""
        with _disable_current_modes():
            uses = [] if self.is_full else [self.use(x) for x in tensors if _is_dense(x)]
            copies = {use.state: use.state.memory.clone() for use in uses}
            yield
            made = Made(None, [], {}, uses)
            for state, copy in copies.items():
                if not _bytes_of(copy).equal(_bytes_of(state.memory)):
                    self._states[state.memory] = State(state.whole, made)
                    state.memory = copy


def _is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (not obstacle_in([x]) or x.is_complex())


def _bytes_of(memory: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def ancestors(state: State, stop_at: Any = ()) -> dict[State, None]:
    """It, and all that went into it, as far back as any state in `stop_at`."""
    found, waiting = {state: None}, [state]
    while waiting:
        current = waiting.pop()
        for use in current.maker.uses if current.maker and current not in stop_at else ():
            if use.state not in found:
                found[use.state] = None
                waiting.append(use.state)
    return found
