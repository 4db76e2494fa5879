"""The devices that OpenVINO's plug-ins find."""

from basalt_cert.devices.model import HOST, Device
from basalt_cert.stacks.openvino.models import VERSION, core


def discover() -> list[Device]:
    return [describe(name) for name in core().available_devices]


def describe(name: str) -> Device:
    """`name` is OpenVINO's, such as GPU.1. The maker is in the full name, where the profiles find it."""
    kind, _, index = name.lower().partition(".")
    return Device(
        id=HOST if kind == HOST else f"openvino-{kind}:{index if index.isdecimal() else 0}",
        name=core().get_property(name, "FULL_DEVICE_NAME").strip(),
        kind=kind if kind in (HOST, "gpu") else "accelerator",
        driver=f"OpenVINO {VERSION}",
        details={"provider": f"the {name} plug-in"},
    )
