"""Pairs the stacks asked for with the devices that they really run on, and records what each was."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from basalt_cert.certificate.model import StackRecord
from basalt_cert.contract.fitting import require_room
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import arithmetic_variables, cited_declarations
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.privacy import printable_everywhere, scrubbed
from basalt_cert.runs import known_files
from basalt_cert.stacks.libraries import default_stacks, libraries, parse_stack
from basalt_cert.stacks.model import EVERY_STACK, FILE, StackSpec
from basalt_cert.stacks.portable.launches import source
from basalt_cert.user_files import Dependencies
from basalt_cert.worker.process import Server
from basalt_cert.worker.remote import RemoteStack


class Subject(Struct, frozen=True):
    spec: StackSpec
    device: Device


def is_portable(spec: StackSpec) -> bool:
    return spec.kind != FILE and libraries()[spec.kind].portable


def subjects_for(devices: Sequence[Device], specs: Sequence[StackSpec]) -> list[Subject]:
    if not specs:
        return [Subject(spec, device) for device in devices for spec in default_stacks(device)]
    every = [
        StackSpec(name)
        for name, library in libraries().items()
        if any(library.reaches(device) for device in (*devices, host_device()))
    ]
    named = [spec for spec in specs if spec.kind != EVERY_STACK]
    chosen = dict.fromkeys(each for spec in specs for each in (every if spec.kind == EVERY_STACK else [spec]))
    return [Subject(spec, device) for spec in chosen for device in _homes(spec, devices, spec in named)]


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def model_subjects(
    paths: Sequence[Path], devices: Sequence[Device], is_named: bool, runtimes: Sequence[StackSpec] = ()
) -> list[Subject]:
    """A model runs on the host where its library does not reach the default device."""
    subjects = []
    for path in dict.fromkeys(paths):
        for spec in (runtimes or [parse_stack("onnxruntime")]) if is_onnx(path) else [parse_stack("torch")]:
            if is_onnx(path) and not (spec.kind in libraries() and libraries()[spec.kind].has_providers):
                raise InputError(
                    f"{path}: an ONNX file runs on --stack onnxruntime or openvino, not {spec.name}"
                )
            at_path = replace(spec, path=str(path.resolve()))
            subjects += [Subject(at_path, home) for home in _homes(spec, devices, is_named)]
    return subjects


def _homes(spec: StackSpec, devices: Sequence[Device], is_named: bool) -> Sequence[Device]:
    if spec.kind == FILE:  # Which arrays it takes is known only once it is loaded.
        return devices
    library = libraries()[spec.kind]
    if fitting := [device for device in devices if library.reaches(device)]:
        return fitting
    names = ", ".join(device.id for device in devices)
    if is_named and any(device.backend in library.backends for device in devices):
        raise InputError(
            f"this build of {spec.kind} does not reach {names}; install one that does, or give --device cpu"
        )
    if library.runs_on_host:
        return [host_device()]
    raise InputError(
        f"the stack {spec.kind} needs a device of kind {library.backends[0]}, not {names}; "
        "see `kcert devices`"
    )


def open_stack(worker: Server, subject: Subject, catalogue: Catalogue, seconds: float) -> RemoteStack:
    """Load it with its declarations. On host arrays it runs on the host, and is recorded as doing so."""
    spec = subject.spec
    try:
        stack = RemoteStack(worker, spec, subject.device, catalogue, seconds)
    except DeviceError as error:
        if spec.kind == FILE:
            raise InputError(f"{spec.path}: does not import: {error}") from error
        raise
    for name, domain in stack.info.domains.items():
        try:
            require_room(catalogue[name], domain)
        except InputError as error:
            raise InputError(f"{spec.path or 'domain'}: DOMAIN: {error}") from None
    cited = [] if spec.kind == FILE else cited_declarations(stack.device, spec.name, stack.info.versions)
    # What a device says of itself holds for a user's kernels on it too.
    queried = stack.device.declarations if spec.kind == FILE else ()
    stack.declarations = (*cited, *queried, *stack.info.declarations)
    return stack


def stack_record(spec: StackSpec, stack: RemoteStack | None) -> StackRecord:
    record = StackRecord(name=printable_everywhere(spec.name), origin="library")
    described = stack.described() if stack else None
    if stack and described:
        versions = scrubbed(stack.info.versions | described.libraries)
        record = replace(record, versions=versions, declarations=stack.declarations)
    if spec.kind != FILE:
        record = replace(record, maker=libraries()[spec.kind].maker)
        return (
            replace(record, origin="portable", digest=text_digest(source("good.c")))
            if is_portable(spec)
            else record
        )
    return file_record(record, Path(spec.path), described.dependencies if described else None)


def file_record(record: StackRecord, path: Path, found: Dependencies | None) -> StackRecord:
    record = replace(
        record, origin="user", maker="the user", place=text_digest(ascii(os.path.realpath(path)))[:12]
    )
    if found:
        variables = found.variables | arithmetic_variables()
        record = replace(
            record,
            versions=record.versions | found.packages,
            modules=found.modules,
            variables=scrubbed(variables),
        )
    return _with_digest(record, path)


def _with_digest(record: StackRecord, path: Path) -> StackRecord:
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if is_onnx(path) else text_digest(read_text(path))
    if record.modules:
        digest = text_digest(repr((digest, sorted(record.modules.items()))))
    known_files.remember(digest, path)
    return replace(record, digest=digest)


def merged_records(spec: StackSpec, records: Sequence[StackRecord]) -> StackRecord:
    """Each job has seen what the ops that it ran import."""
    merged = records[0] if records else stack_record(spec, None)
    for name in ("versions", "modules", "variables"):
        found = {key: value for record in records for key, value in getattr(record, name).items()}
        merged = replace(merged, **{name: dict(sorted(found.items()))})
    return _with_digest(merged, Path(spec.path)) if spec.kind == FILE else merged
