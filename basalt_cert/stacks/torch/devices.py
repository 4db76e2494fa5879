"""Accelerators as PyTorch sees them: Apple MPS, ROCm, Intel XPU, Ascend, and whatever else plugs in."""

from functools import cache

import torch

from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device

_MAKERS = {"cuda": "AMD" if torch.version.hip else "NVIDIA", "mps": "Apple", "xpu": "Intel", "npu": "Huawei"}


def discover() -> list[Device]:
    if not torch.accelerator.is_available():
        return []
    accelerator = torch.accelerator.current_accelerator()
    return [describe(accelerator.type, index) for index in range(torch.accelerator.device_count())]


def describe(kind: str, index: int) -> Device:
    module = torch.get_device_module(kind)
    name = module.get_device_name(index) if hasattr(module, "get_device_name") else f"{kind.upper()} device"
    driver = f"PyTorch {torch.__version__}"
    details = {"architecture": _architecture(index)} if kind == "cuda" else {}
    maker = _MAKERS.get(kind, kind)
    return Device(id=f"torch-{kind}:{index}", name=name, maker=maker, driver=driver, details=details)


@cache
def device_of(name: str) -> Device:
    """That which PyTorch calls so."""
    place = torch.device(name)
    return host_device() if place.type == "cpu" else describe(place.type, place.index or 0)


def _architecture(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return str(card.gcnArchName) if torch.version.hip else f"sm_{card.major}{card.minor}"
