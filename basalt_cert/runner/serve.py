"""The worker's side: the one process in which drivers and kernels run."""

import ctypes
import os
import signal
import sys
import warnings
from collections import deque
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, InputError, KcertError, describe
from basalt_cert.kernels.device_good import self_test
from basalt_cert.numerics.formats import storage
from basalt_cert.numerics.ops import OPS
from basalt_cert.runner.arena import Arena, lay_out
from basalt_cert.runner.lanes import tune_allocator
from basalt_cert.runner.messages import (
    Call,
    Devices,
    Discover,
    Load,
    Loaded,
    Outcome,
    Packed,
    Reply,
    Request,
    Trouble,
    TryDevice,
    receive,
    send,
)
from basalt_cert.stacks import portable
from basalt_cert.stacks.catalogue import load_stack
from basalt_cert.stacks.model import MalformedResult, Stack

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Placed:
    arena: Arena
    buffer: Any
    view: Any


@dataclass
class Bench:
    """A loaded stack, with what it was last given and what it last returned."""

    stack: Stack
    inputs: dict[str, Placed] = field(default_factory=dict)
    watched: deque[tuple[Any, bytes]] = field(default_factory=lambda: deque(maxlen=2))

    def call(self, call: Call) -> Outcome:
        if call.in_place or not call.watch:
            self.watched.clear()  # A result may be a view of the inputs that are about to be refilled.
        names = [operand.name for operand in OPS[call.op].operands]
        given = dict(zip(names, call.args, strict=True))
        self.inputs = {name: self._place(name, a, call) for name, a in given.items() if isinstance(a, Packed)}
        args = [self.inputs[name].view if name in self.inputs else arg for name, arg in given.items()]
        options = {"schedule": call.schedule} if call.schedule else {}
        try:
            result = self.stack.ops[call.op](*args, **options)
            values, guards_intact = self.stack.memory.read(result)
            if values.dtype != storage(call.result_dtype):
                raise MalformedResult(f"returned {values.dtype.name}, not {call.result_dtype}")
        except NotImplementedError as error:
            return Outcome("declined", text=str(error)[:200])
        except MalformedResult as error:
            return Outcome("malformed", text=str(error))
        except (MemoryError, DeviceError):
            raise
        except Exception as error:
            if not self._healthy():
                return Outcome("raised", text=describe(error), spoiled=True)
            return Outcome("raised", None, describe(error), *self._damage(call))
        packed = Packed.of(values)
        changed_input, broken_guard = self._damage(call)
        if call.watch:
            self.watched.append((result, packed.data))
        changed_earlier = any(
            self.stack.memory.read(kept)[0].tobytes() != seen for kept, seen in self.watched
        )
        broken_guard = broken_guard or ("" if guards_intact else "the result")
        return Outcome("returned", packed, "", changed_input, broken_guard, changed_earlier)

    def _place(self, name: str, packed: Packed, call: Call) -> Placed:
        memory = self.stack.memory
        arena = lay_out(packed.array(), call.layout, indexed=name == "table" and call.inspect)
        before = self.inputs.get(name) if call.in_place else None
        if before and before.arena.window == arena.window and memory.overwrite(before.buffer, arena.flat):
            return Placed(arena, before.buffer, before.view)
        buffer = memory.upload(arena.flat)
        return Placed(arena, buffer, memory.view(buffer, arena.window))

    def _damage(self, call: Call) -> tuple[str, str]:
        """The first input that was written to, and the first whose guard bands were."""
        inspected = self.inputs.items() if call.inspect else ()
        damage = {name: p.arena.damage(self.stack.memory.download(p.buffer)) for name, p in inspected}
        changed, strayed = (next((name for name, d in damage.items() if d[kind]), "") for kind in (0, 1))
        return changed, strayed

    def _healthy(self) -> bool:
        try:
            self.stack.memory.check_health()
        except Exception:
            return False
        return True


def _summary(stack: Stack) -> Loaded:
    checks = {
        (op, dtype)
        for op in stack.ops
        for dtype in OPS[op].dtypes
        if OPS[op].input_format(dtype).name in stack.dtypes
    }
    on_host, versions = stack.memory.on_host, dict(stack.versions)
    return Loaded(
        frozenset(checks - stack.lacks), on_host, versions, stack.declarations, dict(stack.schedules)
    )


def _try(device: Device) -> Devices:
    if device.backend in portable.BACKENDS:
        self_test(portable.runtime_of(device.backend, device.index))
    return Devices((device,))


def _answer(request: Request, benches: dict[int, Bench]) -> Reply:
    match request:
        case Discover(backend=backend):
            return Devices(tuple(import_module(f"basalt_cert.devices.{backend}").discover()))
        case TryDevice(device=device):
            return _try(device)
        case Load(slot=slot, spec=spec, device=device):
            benches[slot] = Bench(load_stack(spec, device))
            return _summary(benches[slot].stack)
        case Call(slot=slot):
            return benches[slot].call(request)


def serve() -> None:
    if sys.platform == "linux":  # If kcert is killed outright, a hung kernel must not outlive it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Take the pipes out of reach of kernels that print or read.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tune_allocator()
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
    benches: dict[int, Bench] = {}
    while True:
        try:
            request = receive(requests, decoder)
        except EOFError:
            os._exit(0)
        try:
            reply = _answer(request, benches)
        except KcertError as error:
            reply = Trouble(str(error), users_fault=isinstance(error, InputError))
        except Exception as error:
            reply = Trouble(describe(error))
        send(replies, reply)


if __name__ == "__main__":
    serve()
