"""The worker's side: the one process in which drivers and kernels run."""

import os
import signal
import sys
import warnings
from importlib import import_module

import msgspec
import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, KcertError, describe
from basalt_cert.kernels.device_good import self_test
from basalt_cert.runner.bench import Bench
from basalt_cert.runner.lanes import tune_allocator
from basalt_cert.runner.messages import (
    Call,
    Devices,
    Discover,
    Load,
    Repeat,
    Reply,
    Request,
    Trouble,
    TryDevice,
    receive,
    send,
)
from basalt_cert.runner.worker import end_with_parent
from basalt_cert.stacks import portable
from basalt_cert.stacks.catalogue import load_stack


def _try(device: Device) -> Devices:
    if device.backend in portable.BACKENDS:
        self_test(portable.runtime_of(device.backend, device.index))
    return Devices((device,))


def answer(request: Request, benches: dict[int, Bench]) -> Reply:
    match request:
        case Discover(backend=backend):
            return Devices(tuple(import_module(f"basalt_cert.devices.{backend}").discover()))
        case TryDevice(device=device):
            return _try(device)
        case Load(slot=slot, spec=spec, device=device):
            benches[slot] = Bench(load_stack(spec, device))
            return benches[slot].summary()
        case Call(slot=slot):
            return benches[slot].call(request)
        case Repeat(slot=slot, seconds=seconds):
            return benches[slot].repeat(seconds)


def serve() -> None:
    end_with_parent(getattr(signal, "SIGKILL", signal.SIGTERM))
    # Take the pipes out of reach of kernels that print or read.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tune_allocator()
    sys.dont_write_bytecode = True  # Leave nothing beside a user's files.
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
            reply = answer(request, benches)
        except KcertError as error:
            reply = Trouble(str(error), users_fault=isinstance(error, InputError))
        except Exception as error:
            reply = Trouble(describe(error))
        send(replies, reply)
