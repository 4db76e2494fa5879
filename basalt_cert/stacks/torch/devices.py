"""Accelerators as PyTorch sees them: Apple MPS, ROCm, Intel XPU, Ascend, and whatever else plugs in."""

import torch

from basalt_cert.devices.model import Device

_MAKERS = {"cuda": "AMD" if torch.version.hip else "NVIDIA", "mps": "Apple", "xpu": "Intel", "npu": "Huawei"}


def discover() -> list[Device]:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        return []
    return [describe(accelerator.type, index) for index in range(torch.accelerator.device_count())]


def describe(kind: str, index: int) -> Device:
    module = torch.get_device_module(kind)
    name = module.get_device_name(index) if hasattr(module, "get_device_name") else f"{kind.upper()} device"
    driver = f"PyTorch {torch.__version__}"
    details = {"architecture": _architecture(index)} if kind == "cuda" else {}
    maker = _MAKERS.get(kind, kind)
    return Device(id=f"torch-{kind}:{index}", name=name, maker=maker, driver=driver, details=details)


def _architecture(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return str(card.gcnArchName) if torch.version.hip else f"sm_{card.major}{card.minor}"
