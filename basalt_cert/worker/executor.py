"""A loaded stack, and one call on it: lay the inputs out, call, read back, look for damage."""

import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from basalt_cert.errors import DeviceError, OutOfMemoryError, describe
from basalt_cert.numerics.formats import FNUZ_DTYPES, Array
from basalt_cert.privacy import printable_everywhere
from basalt_cert.stacks.files.autotuning import autotuned_as
from basalt_cert.stacks.model import FixedShapes, Forms, MalformedResult, NotDifferentiable, Stack
from basalt_cert.trials.recorded import Packed
from basalt_cert.worker.guarded_buffer import (
    GuardedBuffer,
    NoRoom,
    lay_out,
    lay_out_huge,
    layout_of,
    require_room,
)
from basalt_cert.worker.protocol import Batch, Call, Loaded, Outcome, Padding, Repeated, Status

# Frameworks report it under many types, and it must never count as the exception that a bad index asks for.
_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "can't allocate memory",
    "resource_exhausted",
    "allocation_failure",
)
_REFUSALS: dict[type[Exception], Status] = {
    NotImplementedError: Status.DECLINED,
    NotDifferentiable: Status.ABSENT,
    MalformedResult: Status.MALFORMED,
    NoRoom: Status.NO_ROOM,
    FixedShapes: Status.FIXED,
}
_FRAMES = 8  # of a traceback, the innermost
_OWN_FOLDER = str(Path(__file__).parent)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in describe(error).lower() for words in _OUT_OF_MEMORY)


@dataclass(frozen=True)
class Placed:
    guarded: GuardedBuffer
    buffer: Any
    view: Any


def _frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    """Those of its cause too: Triton, for one, wraps the exception that names the kernel's line."""
    cause = error.__cause__
    return [
        *traceback.extract_tb(error.__traceback__),
        *traceback.extract_tb(cause.__traceback__ if cause else None),
    ]


def _parts(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


@dataclass
class Executor:
    stack: Stack
    forms: Forms
    inputs: dict[str, Placed] = field(default_factory=dict)  # of the latest call
    watched: deque[tuple[Any, tuple[Packed, ...]]] = field(default_factory=lambda: deque(maxlen=2))
    kept: tuple[Call, list[Any], Any] | None = None  # a call, its arguments and a copy of its result

    def summary(self) -> Loaded:
        stack, memory = self.stack, self.stack.memory
        checks = {
            (op, dtype)
            for op in stack.ops.keys() & self.forms.keys()
            for dtype, inputs in self.forms[op].formats.items()
            if inputs in ("", *stack.dtypes) and (dtype not in FNUZ_DTYPES or dtype in stack.dtypes)
        }
        return Loaded(
            checks=frozenset(checks - stack.lacks),
            on_host=memory.on_host,
            arrays=stack.arrays,
            versions=dict(stack.versions),
            declarations=stack.declarations,
            schedules=dict(stack.schedules),
            domains=dict(stack.domains),
            layouts=("dense", "huge", *memory.layouts),
            has_guards=memory.has_guards,
            holds_empty_tensors=memory.holds_empty_tensors,
            ranks=stack.ranks,
            compiles_each_shape=memory.compiles_each_shape,
            index_bits=memory.index_bits,
            hints=tuple(map(printable_everywhere, stack.hints)),
        )

    def run(self, batch: Batch) -> Iterator[Outcome]:
        arrays = [packed.array() for packed in batch.arrays]
        for call in batch.calls:
            outcome = self.call(call, [arrays[arg[0]] if isinstance(arg, list) else arg for arg in call.args])
            yield outcome
            if outcome.spoiled:
                return

    def call(self, call: Call, values: list[Any]) -> Outcome:
        if call.in_place or not call.watch:
            self.watched.clear()  # A result may be a view of the inputs that are about to be refilled.
        options = (
            {"schedule": call.schedule} if call.schedule in self.stack.schedules.get(call.op, ()) else {}
        )
        try:
            args = (
                self._huge_arguments(call.padding, values) if call.padding else self._arguments(call, values)
            )
            with self.stack.memory.calling(), autotuned_as(call.schedule) as configurations:
                result = self.stack.ops[call.op](*args, **options)
            if writes := self.forms[call.op].writes:
                result = [*(() if result is None else _parts(result)), *(args[place] for place in writes)]
            results, guards_intact = self._read(result, call.padding)
        except tuple(_REFUSALS) as error:
            status = _REFUSALS.get(type(error), Status.DECLINED)
            return Outcome(status, text=printable_everywhere(str(error)[:200]))
        except Exception as error:
            return self._raised(call, error)
        changed_inputs, broken_guard = self._damage(call)
        self.kept = (call, args, self.stack.memory.snapshot(_parts(result)[0])) if call.keep else None
        if call.watch:
            self.watched.append((result, results))
        changed_earlier = any(self._read(earlier)[0] != seen for earlier, seen in self.watched)
        broken_guard = broken_guard or ("" if guards_intact else "the result")
        return Outcome(
            Status.RETURNED,
            results,
            "",
            "",
            changed_inputs,
            broken_guard,
            changed_earlier,
            configurations=tuple(configurations),
        )

    def repeat(self, seconds: float) -> Repeated:
        """The inputs stay on the device, and so does the comparison where it can, to keep the device busy."""
        assert self.kept
        (call, args, snapshot), deadline = self.kept, time.monotonic() + seconds
        for calls in count(1):
            result = self.stack.ops[call.op](*args)
            if not self.stack.memory.matches(snapshot, _parts(result)[0]):
                return Repeated(calls, Outcome(Status.RETURNED, self._read(result)[0]))
            if time.monotonic() >= deadline:
                break
        return Repeated(calls)

    def _raised(self, call: Call, error: Exception) -> Outcome:
        text = printable_everywhere(describe(error))
        if is_out_of_memory(error):
            if call.padding:
                return Outcome(Status.NO_ROOM, text=text)
            # A card may be full of other people's work. The host's memory is the kernel's own doing.
            raise (DeviceError if self.stack.memory.on_host else OutOfMemoryError)(
                f"out of memory: {text}"
            ) from error
        if isinstance(error, DeviceError):
            raise error
        frames = [frame for frame in _frames_of(error) if not frame.filename.startswith(_OWN_FOLDER)]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames[-_FRAMES:]), text]
        shown = printable_everywhere("".join(lines))
        try:
            self.stack.memory.check_health()
        except Exception:
            return Outcome(Status.RAISED, (), text, shown, spoiled=True)
        return Outcome(Status.RAISED, (), text, shown, *self._damage(call))

    def _arguments(self, call: Call, values: list[Any]) -> list[Any]:
        given = dict(zip(self.forms[call.op].operands, values, strict=True))
        self.inputs = {
            name: self._place(name, array, call, indexed=call.indexed and array is values[0])
            for name, array in given.items()
            if isinstance(array, np.ndarray)
        }
        return [self.inputs[name].view if name in self.inputs else arg for name, arg in given.items()]

    def _place(self, name: str, array: Array, call: Call, indexed: bool) -> Placed:
        memory = self.stack.memory
        layout = call.layout if call.layout in memory.layouts else "dense"
        guarded = lay_out(array, layout_of(layout, self.forms[call.op].operands.index(name)), indexed)
        before = self.inputs.get(name) if call.in_place else None
        if (
            before
            and before.guarded.window == guarded.window
            and memory.overwrite(before.buffer, guarded.flat)
        ):
            return Placed(guarded, before.buffer, before.view)
        buffer = memory.upload(guarded.flat)
        return Placed(guarded, buffer, memory.view(buffer, guarded.window))

    def _huge_arguments(self, padding: Padding, values: list[Any]) -> list[Any]:
        memory, self.inputs = self.stack.memory, {}
        require_room([(values[place], axis) for place, axis in padding.axes.items()], padding.count)
        for place, value in enumerate(values):
            if isinstance(value, np.ndarray):
                moved = value + padding.count if place in padding.indices else value
                axis = padding.axes.get(place)
                guarded = (
                    lay_out(moved, "dense", False)
                    if axis is None
                    else lay_out_huge(moved, axis, padding.count)
                )
                try:
                    values[place] = memory.view(memory.upload(guarded.flat), guarded.window)
                except Exception as error:  # Drivers refuse a buffer of this size in many ways.
                    raise NoRoom(describe(error)) from error
        return values

    def _read(self, result: Any, padding: Padding | None = None) -> tuple[tuple[Packed, ...], bool]:
        memory, packed, intact = self.stack.memory, [], True
        for part in _parts(result):
            shape = tuple(getattr(part, "shape", ())) if padding else ()
            ends = [
                (axis, size - padding.count)
                for axis, size in enumerate(shape)
                if padding and size > padding.count
            ]
            for axis, length in ends:
                part = memory.last(part, axis, length)
            values, guards = memory.read(part)
            for axis, length in ends:
                values = values.take(range(-length, 0), axis)
            if values.dtype.hasobject or values.dtype.kind in "SU" or values.dtype.names:
                raise MalformedResult(f"returned an array of {values.dtype}")
            packed.append(Packed.of(values))
            intact &= guards
        return tuple(packed), intact

    def _damage(self, call: Call) -> tuple[tuple[str, ...], str]:
        """The inputs that were written to, and the first whose guard bands were."""
        if not call.inspect:
            return (), ""
        damage = {
            name: p.guarded.damage(self.stack.memory.download(p.buffer)) for name, p in self.inputs.items()
        }
        form = self.forms[call.op]
        written = [form.operands[place] for place in form.writes]
        changed = tuple(name for name, (inside, _) in damage.items() if inside and name not in written)
        return changed, next((name for name, (_, around) in damage.items() if around), "")
