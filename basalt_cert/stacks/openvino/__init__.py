"""OpenVINO, on the host or on Intel's GPUs and NPUs."""

import sys
from pathlib import Path

from basalt_cert.stacks.numpy import NARROWED, STRIDED
from basalt_cert.stacks.plugin import Library, Script


def _has_accelerators() -> bool:
    """Every build has the plug-ins. On Linux they need one of these nodes, the last under WSL."""
    return sys.platform == "win32" or any(Path("/dev", node).exists() for node in ("dri", "accel", "dxg"))


LIBRARIES = (
    Library(
        "openvino",
        f"{__name__}.stack",
        maker="Intel and the OpenVINO project",
        needs="openvino",
        op_set="onnx",
        oldest="2025.3",
        install="pip install openvino",
        backends=("cpu", "openvino"),
        default_on=("openvino",),
        modes=("accuracy",),
        finder=f"{__name__}.devices",
        has_providers=True,
        has_accelerators=_has_accelerators,
        script=Script(
            imports='import sys\n\nsys.modules["openvino_telemetry"] = None  # so that it reports nothing',
            upload=NARROWED,
            view=STRIDED.format("np"),
            download="np.array(y, np.float64)",
            calls=(f"{__name__}.models", f"{__name__}.calls"),
        ),
    ),
)
