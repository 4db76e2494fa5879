"""Pairs the stacks asked for with the devices that they really run on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.certificate.model import StackRecord
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import HOST, Device
from basalt_cert.devices.profiles import cited_declarations
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.kernels.device_good import source
from basalt_cert.runner import ledger
from basalt_cert.runner.privacy import scrub
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.worker import Worker
from basalt_cert.stacks.catalogue import EVERY_STACK, FILE, STACKS, default_stacks, stack_name, usable_stacks
from basalt_cert.stacks.model import StackSpec


@dataclass(frozen=True)
class Subject:
    spec: StackSpec
    device: Device


def subjects_for(devices: Sequence[Device], specs: Sequence[StackSpec]) -> list[Subject]:
    if not specs:
        return [Subject(spec, device) for device in devices for spec in default_stacks(device)]
    every = [StackSpec(name) for name, entry in STACKS.items() if entry.installed()]
    fitting = [spec for spec in every if STACKS[spec.kind].runs_on_host or _reached(spec, devices)]
    chosen = dict.fromkeys(
        each for spec in specs for each in (fitting if spec.kind == EVERY_STACK else [spec])
    )
    return [Subject(spec, device) for spec in chosen for device in _homes(spec, devices)]


def _reached(spec: StackSpec, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if spec.kind in usable_stacks(device)]


def _homes(spec: StackSpec, devices: Sequence[Device]) -> Sequence[Device]:
    if spec.kind == FILE:  # Which arrays it takes is known only once it is loaded.
        return devices
    backends = STACKS[spec.kind].backends
    if fitting := _reached(spec, devices):
        return fitting
    if HOST in backends:
        return [host_device()]
    names = ", ".join(device.id for device in devices)
    raise InputError(
        f"the stack {spec.kind} needs a device of kind {backends[0]}, not {names}; see `kcert devices`"
    )


def open_stack(worker: Worker, subject: Subject, seconds: float) -> RemoteStack:
    """Load it with its declarations. On host arrays it runs on the host, and is recorded as doing so."""
    spec = subject.spec
    try:
        stack = RemoteStack(worker, spec, subject.device, seconds)
    except DeviceError as error:
        if spec.kind == FILE:
            raise InputError(f"{spec.path}: does not import: {error}") from error
        raise
    if stack.info.on_host:
        stack.device = host_device()
    cited = [] if spec.kind == FILE else cited_declarations(stack.device, stack_name(spec))
    stack.declarations = (*cited, *stack.info.declarations)
    return stack


def stack_record(spec: StackSpec, stack: RemoteStack | None) -> StackRecord:
    record = StackRecord(name=stack_name(spec).encode(errors="replace").decode(), origin="library")
    if stack:
        versions = {library: scrub(version) for library, version in stack.info.versions.items()}
        record = replace(record, versions=versions, declarations=stack.declarations)
    if spec.kind == FILE:
        digest = text_digest(read_text(Path(spec.path)))
        ledger.remember(digest, Path(spec.path))
        return replace(record, origin="user", digest=digest)
    if STACKS[spec.kind].portable:
        return replace(record, origin="portable", digest=text_digest(source("good.c")))
    return record
