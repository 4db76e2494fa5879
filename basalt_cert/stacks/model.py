"""What a stack is, and how its arrays reach the device and come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
from msgspec import Struct

from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.numerics.ops import MAX_RANKS, OPS

THREAD_SCHEDULES = {f"threads{count}": count for count in (1, 2, 3, 4)}


class StackSpec(Struct, frozen=True):
    """Names a stack: `opencl`, `torch` with a mode, or `file` with a path."""

    kind: str
    mode: str = ""
    path: str = ""


@dataclass(frozen=True)
class Window:
    """Where a tensor lies in its flat, guarded buffer, in elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, flat: Array) -> Array:
        """The tensor's cells within `flat`, as unsigned integers."""
        size = storage(self.dtype).itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, f"u{size}", flat.view(np.uint8), self.offset * size, strides)


class MalformedResult(Exception):
    """The kernel returned something other than a finished array on its device."""


class Memory(ABC):
    on_host = False
    index_bits = 64
    compiles_each_shape = False
    layouts: tuple[str, ...] = ("transposed", "strided", "padded", "offset")  # the views that it can express

    @abstractmethod
    def upload(self, flat: Array) -> Any: ...

    @abstractmethod
    def overwrite(self, buffer: Any, flat: Array) -> bool:
        """Put new values in the same buffer; False where arrays are immutable."""

    @abstractmethod
    def view(self, buffer: Any, window: Window) -> Any: ...

    @abstractmethod
    def download(self, buffer: Any) -> Array: ...

    @abstractmethod
    def read(self, result: Any) -> tuple[Array, bool]:
        """A kernel's result as it stands now, and whether the guard bands round it, if any, are intact."""

    def snapshot(self, result: Any) -> Any:
        return self.read(result)[0].tobytes()

    def matches(self, snapshot: Any, result: Any) -> bool:
        """Whether the result has the snapshot's bits."""
        return bool(self.read(result)[0].tobytes() == snapshot)

    def check_health(self) -> None:  # noqa: B027 (most devices cannot be spoiled)
        """Raise if an error has left the device unusable for this process."""

    def backward(self, op: Callable[..., Any]) -> Callable[..., Any] | None:
        """The backward pass of `op`, where the library can differentiate."""
        return None


def ops_in(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in OPS if hasattr(module, name)}


def require_type(result: Any, expected: type) -> None:
    """Exactly that type: a subclass could put off its work, or answer the judge and not the user."""
    if type(result) is not expected:
        got, wanted = (f"{t.__module__}.{t.__qualname__}" for t in (type(result), expected))
        raise MalformedResult(f"returned a {got.removeprefix('builtins.')}, not a {wanted}")


@dataclass(frozen=True)
class Stack:
    memory: Memory
    ops: Mapping[str, Callable[..., Any]]
    dtypes: tuple[str, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    declarations: tuple[Declaration, ...] = ()
    schedules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by op; passed as `schedule=`
    lacks: frozenset[tuple[str, str]] = frozenset()  # pairs of op and dtype that it does not ship
    ranks: int = MAX_RANKS  # the most that its all_reduce can have on this machine
    arrays: str = ""  # of a user's kernels
