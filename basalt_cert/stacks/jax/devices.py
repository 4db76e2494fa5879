"""Accelerators as JAX sees them: TPU, Trainium, and whatever else has a PJRT plug-in."""

from typing import Any

import jax

from basalt_cert.devices.model import Device

_MAKERS = {"tpu": "Google", "neuron": "AWS", "metal": "Apple", "sycl": "Intel"}


def discover() -> list[Device]:
    return [
        describe(handle, index)
        for index, handle in enumerate(jax.local_devices())
        if handle.platform != "cpu"
    ]


def describe(handle: Any, index: int) -> Device:
    # A GPU's maker is in its name, where the vendor profiles find it.
    maker = _MAKERS.get(handle.platform.lower(), "")
    capability = str(getattr(handle, "compute_capability", ""))  # 9.0, or for AMD gfx90a
    architecture = f"sm_{capability.replace('.', '')}" if capability[:1].isdigit() else capability
    architecture = handle.device_kind if handle.platform == "tpu" else architecture
    return Device(
        id=f"jax-{handle.platform}:{index}",
        name=handle.device_kind,
        maker=maker,
        driver=f"JAX {jax.__version__}",
        details={"architecture": architecture} if architecture else {},
    )
