"""What a stack is, and how its arrays reach the device and come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, get_args

import numpy as np
from msgspec import Struct

from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.ops.domain import Domain, Layout
from basalt_cert.ops.model import MAX_RANKS, Op
from basalt_cert.ops.signature import Kind
from basalt_cert.user_files import Dependencies

FILE, EVERY_STACK = "file", "all"
CALIBRATION = ("baseline", "bad", "good")
THREAD_SCHEDULES = {f"threads{count}": count for count in (1, 2, 3, 4)}
Kernel: TypeAlias = Callable[..., Any]


class StackSpec(Struct, frozen=True):
    """Names a stack: `opencl`, `torch` with a mode, `file` with a path, or a role in calibration."""

    kind: str
    mode: str = ""
    path: str = ""

    @property
    def name(self) -> str:
        return Path(self.path).name or (f"{self.kind}:{self.mode}" if self.mode else self.kind)


class Form(Struct, frozen=True):
    """All that a stack is told of an op. It never sees the reference."""

    operands: tuple[str, ...]
    axes: tuple[str, ...]
    parameters: tuple[str, ...]
    formats: dict[str, str]  # by dtype, that of its inputs; empty where the op fixes their dtypes
    is_users: bool
    forward: str = ""
    differentiated: tuple[int, ...] = ()  # the places of the operands whose gradients it returns

    problem: str = ""
    given_shapes: tuple[tuple[int, ...], ...] = ()
    writes: tuple[int, ...] = ()  # the places of the operands that are results too
    examples_file: str = ""

    @classmethod
    def of(cls, op: Op) -> "Form":
        names = tuple(operand.name for operand in op.operands)
        varied = {name for dtype in op.dtypes for values in op.variants(dtype).values() for name in values}
        return cls(
            names,
            tuple(op.friendly),
            tuple(sorted(varied | {o.name for o in op.operands if o.kind == Kind.PARAMETER})),
            {dtype: "" if op.has_fixed_dtypes else op.input_format(dtype).name for dtype in op.dtypes},
            op.is_users,
            op.forward.name if op.forward else "",
            tuple(map(names.index, op.differentiated)),
            op.problem,
            op.given_shapes,
            op.writes,
            op.examples_file,
        )


Forms: TypeAlias = Mapping[str, Form]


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


class NotDifferentiable(Exception):
    """Autograd cannot follow the kernel, as with a Triton one. Its backward pass is then not offered."""


class FixedShapes(Exception):
    """A solution raised at a shape other than its problem's, which it need not take."""


class Memory(ABC):
    on_host = False
    has_guards = True  # its arrays are views of kcert's buffers, and not copies
    holds_empty_tensors = True
    index_bits = 64
    compiles_each_shape = False
    layouts: tuple[str, ...] = get_args(Layout)[1:-1]  # the views that it can express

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

    def last(self, result: Any, axis: int, count: int) -> Any:
        """The end of a huge result, if it can be cut off before it is read."""
        return result[(slice(None),) * axis + (slice(-count, None),)]

    def snapshot(self, result: Any) -> Any:
        return self.read(result)[0].tobytes()

    def matches(self, snapshot: Any, result: Any) -> bool:
        """Whether the result has the snapshot's bits."""
        return bool(self.read(result)[0].tobytes() == snapshot)

    def calling(self) -> AbstractContextManager[object]:
        """What must hold while a kernel runs."""
        return nullcontext()

    def check_health(self) -> None:  # noqa: B027 (most devices cannot be spoiled)
        """Raise if an error has left the device unusable for this process."""

    # Where the library differentiates. It takes the op, the places of the inputs to differentiate in, the
    # count of the op's arguments, those arguments, and the results' gradients.
    backward: Kernel | None = None


def ops_in(module: ModuleType, forms: Forms) -> dict[str, Kernel]:
    return {
        name: getattr(module, name)
        for name, form in forms.items()
        if not form.is_users and hasattr(module, name)
    }


def gradients(ops: Mapping[str, Kernel], backward: Kernel | None, forms: Forms) -> dict[str, Kernel]:
    """The backward passes of those ops, by the library's own differentiation."""
    return {
        name: partial(backward, ops[form.forward], form.differentiated, len(forms[form.forward].operands))
        for name, form in forms.items()
        if backward and form.forward in ops
    }


def require_type(result: Any, expected: type) -> None:
    if not isinstance(result, expected):
        got, wanted = (f"{t.__module__}.{t.__qualname__}" for t in (type(result), expected))
        raise MalformedResult(f"returned a {got.removeprefix('builtins.')}, not a {wanted}")


@dataclass(frozen=True)
class Stack:
    memory: Memory
    ops: Mapping[str, Kernel]
    dtypes: tuple[str, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    declarations: tuple[Declaration, ...] = ()
    schedules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by op; passed as `schedule=`
    lacks: frozenset[tuple[str, str]] = frozenset()  # pairs of op and dtype that it does not ship
    ranks: int = MAX_RANKS  # the most that its all_reduce can have on this machine
    domains: Mapping[str, Domain] = field(default_factory=dict)  # by op
    # Of a user's kernels.
    arrays: str = ""
    hints: tuple[str, ...] = ()  # about functions that look like ops and are not offered
    dependencies: Callable[[], Dependencies] | None = None
