"""Finds and numbers the devices. Drivers are asked from a worker, since they too crash and hang."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import HOST, Device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.errors import DeviceError, InputError, unknown
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.plugin import Library
from basalt_cert.worker.executor import is_out_of_memory
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import Devices, Discover, TryDevice

DISCOVERY_SECONDS = 120.0


@dataclass(frozen=True)
class Inventory:
    usable: tuple[Device, ...]  # in the order of their numbers
    unusable: tuple[Device, ...]

    def pick(self, wanted: str) -> Device:
        """By number, by ID, or by a part of the name that only one device has."""
        text = wanted.strip().lower()
        if text.isdecimal():
            if len(text) < 6 and int(text) < len(self.usable):
                return self.usable[int(text)]
            raise InputError(
                f"there is no device {text}: the last is {len(self.usable) - 1}; see `kcert devices`"
            )
        everything = self.usable + self.unusable
        by_id = [d for d in everything if text in (d.backend, d.uuid, *_names(d))]
        matches = by_id[:1] or [d for d in everything if text and text in d.name.lower()]
        if len(matches) > 1:
            raise InputError(f"{wanted!r} fits more than one device: {', '.join(d.id for d in matches)}")
        if not matches:
            raise InputError(unknown("device", wanted, [d.id for d in self.usable]))
        if matches[0].problem:
            raise InputError(f"{matches[0].id} cannot be used: {matches[0].problem}")
        return matches[0]


def _names(device: Device) -> list[str]:
    """`cuda:0` is what PyTorch's users call a card, with or without CuPy."""
    return [name.lower() for each in device.ids for name in (each, each.removeprefix("torch-"))]


def discover(worker: Worker) -> Inventory:
    cuda = _found(worker, libraries()["cuda"])
    usable_cards = [device for device in cuda if not device.problem]
    opencl = [
        d
        for d in _found(worker, libraries()["opencl"])
        if not any(_same_card(d, card) for card in usable_cards)
    ]
    devices = [*cuda, *opencl]
    frameworks = (each for each in libraries().values() if each.finder and not each.portable)
    for framework in sorted(frameworks, key=lambda each: each.name != "torch"):  # Its ID then names a card.
        if not (framework.installed() and framework.has_accelerators()):
            continue
        worker.stop()  # Two runtimes in one process may fight over a card.
        for found in (each for each in _found(worker, framework) if each.id != HOST):
            devices = _with_device(devices, found)
    devices = [*sorted(devices, key=_preference), host_device()]
    return Inventory(tuple(d for d in devices if not d.problem), tuple(d for d in devices if d.problem))


def _with_device(devices: list[Device], found: Device) -> list[Device]:
    """Like cards pair off in the order in which each library lists them."""
    for place, known in enumerate(devices):
        is_free = not (found.problem or known.problem or known.is_found_by(found.backend))
        if is_free and known.kind != "cpu" and _is_alike(known, found):
            merged = replace(known, also=(*known.also, found.id), details=found.details | known.details)
            return [*devices[:place], merged, *devices[place + 1 :]]
    return [*devices, found]


def _is_alike(known: Device, found: Device) -> bool:
    """AMD's OpenCL calls a card by its architecture, and a Mac has one GPU, whatever it is called."""
    architecture = found.details.get("architecture", "").partition(":")[0]
    return (
        known.name.partition(":")[0] in (found.name, architecture)
        or vendor_of(known) == vendor_of(found) == "Apple"
    )


def _preference(device: Device) -> tuple[bool, bool]:
    """Accelerators first. One that only OpenCL reaches is often the built-in GPU, and is the last of them."""
    return device.kind == "cpu", device.backend == "opencl" and not device.also


def providers(worker: Worker) -> dict[str, dict[str, str]]:
    """By device and then by stack, the part of an inference runtime that computes there."""
    found: dict[str, dict[str, str]] = {}
    for runtime in (each for each in libraries().values() if each.has_providers and each.installed()):
        worker.stop()
        for device in (each for each in _found(worker, runtime) if not each.problem):
            found.setdefault(device.id, {})[runtime.name] = device.details["provider"]
    return found


def inventory_for(wanted: str, worker: Worker) -> Inventory:
    """The host needs no driver, so asking for it wakes none."""
    return Inventory((host_device(),), ()) if wanted.strip().lower() == HOST else discover(worker)


def _same_card(opencl: Device, cuda: Device) -> bool:
    # By name too: OpenCL also lists the like cards that CUDA_VISIBLE_DEVICES leaves to others.
    architecture = cuda.details.get("architecture", "").partition(":")[0]
    return bool(cuda.uuid and opencl.uuid == cuda.uuid) or opencl.name.partition(":")[0] in (
        cuda.name,
        architecture,
    )


def _found(worker: Worker, entry: Library) -> list[Device]:
    backend = entry.name

    def absent(problem: str) -> list[Device]:
        return [Device(id=backend, name=f"devices through {entry.needs}", problem=problem)]

    if not find_spec(entry.needs):
        has_driver = backend != "cuda" or Path("/proc/driver/nvidia/version").exists()
        return absent(f"{entry.needs} is not installed: {entry.install}") if has_driver else []
    if problem := entry.why_too_old():
        return absent(problem)
    try:
        devices = worker.ask(Discover(backend), Devices, DISCOVERY_SECONDS).devices
    except DeviceError as error:
        return absent(str(error) if "; " in str(error) else f"{error}; install or mend the driver")
    return [device if device.problem else _tried(worker, device) for device in devices]


def _tried(worker: Worker, device: Device) -> Device:
    def attempt() -> None:
        worker.ask(TryDevice(device), Devices, DISCOVERY_SECONDS)

    try:
        attempt()
    except DeviceError as error:
        if is_out_of_memory(error):
            return replace(
                device, problem="it is out of memory; stop what else runs on it, or choose another device"
            )
        if type(error) is DeviceError and worker.was_cache_at_fault(attempt):
            return device
        return replace(device, problem=f"a trial kernel did not run: {error}; update or mend its driver")
    return device
