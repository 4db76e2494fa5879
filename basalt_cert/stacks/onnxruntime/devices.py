"""The execution providers of this build. Each but the host's is a device of its own."""

import numpy as np
from msgspec.structs import replace

from basalt_cert.devices.model import HOST, Device
from basalt_cert.errors import describe
from basalt_cert.stacks.onnxruntime import calls, sessions


def discover() -> list[Device]:
    return [_tried(device) for name in sessions.providers() for device in _devices_of(name)]


def _devices_of(name: str) -> list[Device]:
    provider = sessions.providers()[name]
    plain = Device(
        id=HOST if name == HOST else f"onnxruntime-{name}:0",
        name=provider,
        kind="accelerator",
        driver=f"ONNX Runtime {sessions.VERSION}",
        details={"provider": provider},
    )
    # Only some providers say what hardware they have found.
    found = [each for each in sessions.hardware() if each.ep_name == provider and name != HOST]
    by_number = {each.ep_options.get("device_id", "0"): each.device for each in found}
    return [
        replace(
            plain,
            id=f"onnxruntime-{name}:{number}",
            name=f"{hardware.metadata.get('Description', hardware.type.name)} through {provider}",
            maker=hardware.vendor,
        )
        for number, hardware in by_number.items()
    ] or [plain]


def _tried(device: Device) -> Device:
    """A build lists its providers whether or not their hardware and libraries are there."""
    x = np.ones((2, 2), np.float32)
    try:
        sessions.in_mode(calls.matmul, "", device.framework_name("onnxruntime"))(x, x)
    except Exception as error:
        return replace(device, problem=f"a trial model did not run: {describe(error)}")
    return device
