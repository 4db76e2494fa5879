"""A worker's side: the loop that answers requests, and the answers of the worker in which kernels run."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.devices.nvidia_libraries import loaded_versions
from basalt_cert.errors import InputError, KcertError, describe
from basalt_cert.privacy import printable_everywhere
from basalt_cert.processes import importing, live_as_child, tune_allocator
from basalt_cert.stacks.files import loading
from basalt_cert.stacks.files.interpreters import interpreters
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import CALIBRATION, FILE, Forms, Stack, StackSpec
from basalt_cert.stacks.portable import BACKENDS
from basalt_cert.trials.recorded import Packed
from basalt_cert.worker import protocol as p
from basalt_cert.worker.executor import Executor


def serve_forever(answer: Callable[[Any], Iterable[msgspec.Struct]], requests_are: Any) -> None:
    # Take the pipes out of reach of code that prints or reads.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tune_allocator()
    sys.dont_write_bytecode = True  # Leave nothing beside a user's files.
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    decoder = msgspec.msgpack.Decoder(requests_are)
    while True:
        try:
            request = p.receive(requests, decoder)
        except EOFError:
            return
        try:
            for reply in answer(request):
                p.send(replies, reply)
        except Exception as error:
            known = isinstance(error, KcertError)
            text = printable_everywhere(str(error) if known else describe(error))
            p.send(replies, p.Trouble(text, type(error).__name__ if known else "DeviceError"))


def load_stack(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    if spec.kind == FILE:
        return loading.load(spec, device, forms)
    library = libraries()[device.backend if spec.kind in CALIBRATION else spec.kind]
    stack: Stack = import_module(library.module).load(spec, device, forms)
    return stack


def _outcome_of(source: str, arrays: Iterable[Packed]) -> p.Outcome:
    names: dict[str, Any] = {}
    try:
        exec(source, names)
        result = names["run"](*(each.array().copy() for each in arrays))
    except Exception as error:
        return p.Outcome(p.Status.DECLINED, text=printable_everywhere(describe(error)[:200]))
    return p.Outcome(p.Status.RETURNED, (Packed.of(np.asarray(result)),))


class Kernels:
    """Answers the requests that need a driver or a kernel."""

    def __init__(self, load: Callable[[StackSpec, Device, Forms], Stack] = load_stack) -> None:
        self._load, self._executors = load, dict[int, Executor]()
        self._may_use_cuda = False

    def answer(self, request: p.Request) -> Iterator[p.Reply]:
        match request:
            case p.Discover(library=name):
                yield p.Devices(tuple(import_module(libraries()[name].finder).discover()))
            case p.TryDevice(device=device):
                if device.backend in BACKENDS:
                    import_module(libraries()[device.backend].module).self_test(device)
                yield p.Devices((device,))
            case p.Preload(path=path):
                with suppress(InputError), importing():
                    loading.run_once(Path(path))
            case p.Load(slot=slot, spec=spec, device=device, forms=forms):
                self._may_use_cuda |= device.backend != "opencl"
                self._executors[slot] = Executor(self._load(spec, device, forms), forms)
                yield self._executors[slot].summary()
            case p.Batch(slot=slot):
                yield from self._executors[slot].run(request)
            case p.Repeat(slot=slot, seconds=seconds):
                yield self._executors[slot].repeat(seconds)
            case p.RunModel(path=path, device=device, runtime=runtime, seed=seed) if runtime:
                from basalt_cert.worker import onnx_models

                yield from onnx_models.calls_of(Path(path), runtime, device, seed)
            case p.RunModel(path=path, device=device):
                with importing():
                    from basalt_cert.worker.watching.models import calls_of

                yield from calls_of(Path(path), device)
            case p.ListOwnOps(op_set=op_set):
                with importing():
                    names = import_module(f"basalt_cert.worker.op_sets.{op_set}").names()
                yield p.Names(tuple(names))
            case p.RunOwnOp(op=op):
                yield from import_module(f"basalt_cert.worker.op_sets.{op.partition('.')[0]}").calls_of(
                    request
                )
                yield p.ModelEnd()
            case p.RunGenerated(source=source, arrays=arrays):
                yield _outcome_of(source, arrays)
            case p.Describe(slot=slot):
                stack = self._executors[slot].stack
                libraries_now = loaded_versions() if self._may_use_cuda and not stack.memory.on_host else {}
                libraries_now |= interpreters() if stack.dependencies else {}
                yield p.Described(stack.dependencies() if stack.dependencies else None, libraries_now)


def serve() -> None:
    live_as_child(has_workers=False)
    serve_forever(Kernels(importing()(load_stack)).answer, p.Request)
    os._exit(0)
