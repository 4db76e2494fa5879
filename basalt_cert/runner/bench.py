"""A loaded stack, and one call on it: lay the inputs out, call, read back, look for damage."""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from basalt_cert.errors import DeviceError, describe
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.numerics.ops import OPS, Op
from basalt_cert.runner.arena import Arena, NoRoom, huge_padding, lay_out, lay_out_huge
from basalt_cert.runner.messages import Call, Loaded, Outcome, Packed, Repeated
from basalt_cert.stacks.model import MalformedResult, Stack

# Frameworks report it under many types, and it must never count as the exception that a bad index asks for.
_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "can't allocate memory",
    "resource_exhausted",
    "allocation_failure",
)


@dataclass(frozen=True)
class Placed:
    arena: Arena
    buffer: Any
    view: Any


@dataclass
class Bench:
    stack: Stack
    inputs: dict[str, Placed] = field(default_factory=dict)  # of the latest call
    watched: deque[tuple[Call, Any, bytes]] = field(default_factory=lambda: deque(maxlen=2))
    kept: tuple[Call, list[Any], Any] | None = None  # a call, its arguments and a copy of its result

    def summary(self) -> Loaded:
        stack = self.stack
        checks = {
            (op, dtype)
            for op in stack.ops
            for dtype in OPS[op].dtypes
            if OPS[op].input_format(dtype).name in stack.dtypes
        }
        return Loaded(
            checks=frozenset(checks - stack.lacks),
            on_host=stack.memory.on_host,
            arrays=stack.arrays,
            versions=dict(stack.versions),
            declarations=stack.declarations,
            schedules=dict(stack.schedules),
            ranks=stack.ranks,
            compiles_each_shape=stack.memory.compiles_each_shape,
            index_bits=stack.memory.index_bits,
        )

    def call(self, call: Call) -> Outcome:
        if call.in_place or not call.watch:
            self.watched.clear()  # A result may be a view of the inputs that are about to be refilled.
        try:
            args = self._huge_arguments(call) if call.layout == "huge" else self._arguments(call)
        except NoRoom as error:
            return Outcome("withheld", text=str(error))
        options = {"schedule": call.schedule} if call.schedule else {}
        try:
            result = self.stack.ops[call.op](*args, **options)
            values, guards_intact = self._read(call, result)
        except NotImplementedError as error:
            return Outcome("declined", text=str(error)[:200])
        except MalformedResult as error:
            return Outcome("malformed", text=str(error))
        except Exception as error:
            return self._raised(call, error)
        packed = Packed.of(values)
        changed_input, broken_guard = self._damage(call)
        self.kept = (call, args, self.stack.memory.snapshot(result)) if call.keep else None
        if call.watch:
            self.watched.append((call, result, packed.data))
        changed_earlier = any(
            self._read(then, kept)[0].tobytes() != seen for then, kept, seen in self.watched
        )
        broken_guard = broken_guard or ("" if guards_intact else "the result")
        return Outcome("returned", packed, "", changed_input, broken_guard, changed_earlier)

    def repeat(self, seconds: float) -> Repeated:
        """The inputs stay on the device, and so does the comparison where it can, to keep the device busy."""
        assert self.kept
        (call, args, snapshot), deadline = self.kept, time.monotonic() + seconds
        for calls in count(1):
            result = self.stack.ops[call.op](*args)
            if not self.stack.memory.matches(snapshot, result):
                return Repeated(calls, Outcome("returned", Packed.of(self._read(call, result)[0])))
            if time.monotonic() >= deadline:
                break
        return Repeated(calls)

    def _raised(self, call: Call, error: Exception) -> Outcome:
        text = describe(error)
        if isinstance(error, MemoryError) or any(words in text.lower() for words in _OUT_OF_MEMORY):
            if call.layout == "huge":
                return Outcome("withheld", text=text)
            raise DeviceError(f"out of memory: {text}") from error
        if isinstance(error, DeviceError):
            raise error
        try:
            self.stack.memory.check_health()
        except Exception:
            return Outcome("raised", text=text, spoiled=True)
        return Outcome("raised", None, text, *self._damage(call))

    def _arguments(self, call: Call) -> list[Any]:
        given = {operand.name: arg for operand, arg in zip(OPS[call.op].operands, call.args, strict=True)}
        self.inputs = {name: self._place(name, a, call) for name, a in given.items() if isinstance(a, Packed)}
        return [self.inputs[name].view if name in self.inputs else arg for name, arg in given.items()]

    def _place(self, name: str, packed: Packed, call: Call) -> Placed:
        memory = self.stack.memory
        layout = call.layout if call.layout in memory.layouts else "dense"
        arena = lay_out(packed.array(), layout, indexed=name == "table")
        before = self.inputs.get(name) if call.in_place else None
        if before and before.arena.window == arena.window and memory.overwrite(before.buffer, arena.flat):
            return Placed(arena, before.buffer, before.view)
        buffer = memory.upload(arena.flat)
        return Placed(arena, buffer, memory.view(buffer, arena.window))

    def _huge_arguments(self, call: Call) -> list[Any]:
        """The first operand as the last rows of a tensor of over 2^31 elements; indices move to match."""
        memory, self.inputs = self.stack.memory, {}
        first, *others = (arg.array() if isinstance(arg, Packed) else arg for arg in call.args)
        assert isinstance(first, np.ndarray)
        arenas: list[Any] = [lay_out_huge(first), *others]
        for place, other in enumerate(others, start=1):
            if isinstance(other, np.ndarray):
                moved = other + huge_padding(first.shape) if other.dtype == np.int64 else other
                arenas[place] = lay_out(moved, "dense", indexed=False)
        try:
            return [
                memory.view(memory.upload(a.flat), a.window) if isinstance(a, Arena) else a for a in arenas
            ]
        except Exception as error:
            raise NoRoom(describe(error)) from error

    def _read(self, call: Call, result: Any) -> tuple[Array, bool]:
        op = OPS[call.op]
        parts = [
            self.stack.memory.read(part)
            for part in (self._gradients(op, result) if op.backward_of else [result])
        ]
        for values, _ in parts:
            if values.dtype != storage(call.result_dtype):
                raise MalformedResult(f"returned {values.dtype.name}, not {call.result_dtype}")
        intact = all(guards for _, guards in parts)
        if op.backward_of:
            for operand, arg, (values, _) in zip(op.differentiated, call.args, parts, strict=False):
                if isinstance(arg, Packed) and values.shape != arg.shape:
                    raise MalformedResult(f"returned a gradient of shape {values.shape} for {operand.name}")
            return np.concatenate([values.ravel() for values, _ in parts]), intact
        values, first = parts[0][0], call.args[0]
        if call.layout == "huge" and isinstance(first, Packed) and op.result.startswith("R"):
            values = values[huge_padding(first.shape) :]
        return values, intact

    def _gradients(self, op: Op, result: Any) -> list[Any]:
        gradients = list(result) if isinstance(result, tuple | list) else [result]
        if len(gradients) != len(op.differentiated):
            names = ", ".join(operand.name for operand in op.differentiated)
            raise MalformedResult(f"returned {len(gradients)} gradients, not one each for {names}")
        return gradients

    def _damage(self, call: Call) -> tuple[str, str]:
        """The first input that was written to, and the first whose guard bands were."""
        inspected = self.inputs.items() if call.inspect else ()
        damage = {name: p.arena.damage(self.stack.memory.download(p.buffer)) for name, p in inspected}
        changed, strayed = (next((name for name, d in damage.items() if d[kind]), "") for kind in (0, 1))
        return changed, strayed
