"""The host processor."""

import platform
import subprocess
from contextlib import suppress
from pathlib import Path

from basalt_cert.devices.model import HOST, Device

# The codes of the MIDR register, which Linux shows in place of a name on Arm.
_ARM_IMPLEMENTERS = {
    "0x41": "Arm",
    "0x48": "HiSilicon",
    "0x4e": "NVIDIA",
    "0x51": "Qualcomm",
    "0x61": "Apple",
}


def cpu_facts() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty on other systems."""
    try:
        first = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    except OSError:
        return {}
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.split("\n"))
    }


def host_device() -> Device:
    facts = cpu_facts()
    maker = facts.get("vendor_id") or _ARM_IMPLEMENTERS.get(facts.get("CPU implementer", ""), "")
    name = facts.get("model name") or _system_name() or f"{maker} {platform.machine()}".strip()
    details = {
        key: fact for key, fact in facts.items() if key in ("cpu family", "model", "CPU part", "microcode")
    }
    return Device(id=HOST, name=name, maker=maker or name, kind="cpu", details=details)


def _system_name() -> str:
    if platform.system() == "Darwin":
        with suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=5).strip()
    return "" if platform.system() == "Linux" else platform.processor()
