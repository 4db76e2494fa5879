"""ONNX Runtime, on the host or through any other execution provider of its build."""

import sys
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec

from basalt_cert.stacks.numpy import NARROWED, STRIDED
from basalt_cert.stacks.plugin import Library, Script


@cache
def _has_accelerators() -> bool:
    """Builds with more providers have longer names, such as onnxruntime-gpu. That for macOS has Core ML."""
    builds = ("gpu", "directml", "migraphx", "openvino", "qnn", "rocm", "cann", "webgpu")
    return sys.platform == "darwin" or any(any(distributions(name=f"onnxruntime-{b}")) for b in builds)


LIBRARIES = (
    Library(
        "onnxruntime",
        f"{__name__}.stack",
        maker="Microsoft and the ONNX Runtime project",
        needs="onnxruntime",
        op_set="onnx",
        oldest="1.24",
        install="pip install onnx onnxruntime",
        backends=("cpu", "onnxruntime"),
        default_on=("onnxruntime",),
        modes=("unoptimised",),
        finder=f"{__name__}.devices",
        has_providers=True,
        has_accelerators=_has_accelerators,
        is_complete=lambda: find_spec("onnx") is not None,
        script=Script(
            imports='import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"',
            upload=NARROWED,
            view=STRIDED.format("np"),
            download="np.array(y, np.float64)",
            calls=(f"{__name__}.sessions", f"{__name__}.calls"),
        ),
    ),
)
