"""The part of a reproducer that makes a call on an array library."""

from dataclasses import dataclass

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError
from basalt_cert.runner.arena import lay_out
from basalt_cert.runner.claims import Matches
from basalt_cert.runner.reproducer.source import lifted, literal
from basalt_cert.stacks.catalogue import FILE
from basalt_cert.stacks.model import THREAD_SCHEDULES, StackSpec


@dataclass(frozen=True)
class Library:
    imports: str
    upload: str  # the NumPy array `flat` as `dtype` on the device
    view: str  # of `buffer`, with `strides` and `offset` in elements
    download: str  # `y` as a NumPy array of doubles


_STRIDED = (
    "{0}.lib.stride_tricks.as_strided(buffer[offset:], values.shape, [s * buffer.itemsize for s in strides])"
)
_NARROW = (
    'flat.astype(getattr(__import__("ml_dtypes"), dtype) if "bfloat" in dtype or "_e" in dtype else dtype)'
)

LIBRARIES = {
    "numpy": Library("", _NARROW, _STRIDED.format("np"), "np.array(y, np.float64)"),
    "cupy": Library(
        "import cupy", f"cupy.asarray({_NARROW})", _STRIDED.format("cupy"), "y.get().astype(np.float64)"
    ),
    "torch": Library(
        "import torch",
        "torch.from_numpy(flat).to(getattr(torch, dtype)).to(DEVICE)",
        "buffer.as_strided(values.shape, strides, offset)",
        "y.detach().cpu().double().numpy()",
    ),
    "jax": Library(
        'import jax\n\njax.config.update("jax_num_cpu_devices", 8)',
        _NARROW,
        f'jax.device_put({_STRIDED.format("np")}, jax.devices(DEVICE.partition(":")[0])[0])',
        "np.array(y, np.float64)",
    ),
}

_HELPERS = '''
DEVICE = {device!r}
buffers = []


def array(values, dtype, strides, offset):
    """The values on the device, laid out with those strides between bands of NaN."""
    cells = offset + sum(index * stride for index, stride in zip(np.indices(values.shape), strides))
    flat = np.full(cells.max() + 1 + offset, nan if values.dtype.kind == "f" else 0, values.dtype)
    flat[cells] = values
    buffer = {upload}
    buffers.append((buffer, to_host(buffer)))
    return {view}


def to_host(y):
    if isinstance(y, (tuple, list)):  # gradients
        return np.concatenate([to_host(part).ravel() for part in y])
    return {download}
'''


def preamble(kind: str, spec: StackSpec, device: Device, case: Case) -> str:
    """Defines `op`, `array` and `to_host`."""
    if case.layout == "huge":
        raise InputError(
            "there is no script for a tensor of over 2^31 elements; `replay` without --script runs it"
        )
    library, op = LIBRARIES[kind], case.op
    modules = [
        f"stacks/calls/{name}.py" for name in dict.fromkeys(["numpy" if kind == "cupy" else kind, kind])
    ]
    forward = op.backward_of or op.name
    if spec.kind == FILE:
        names = ["backward"] if op.backward_of else []
        lines = ["import runpy", "import sys", "from pathlib import Path", f"\nPATH = {spec.path!r}"]
        lines += ["sys.path.append(str(Path(PATH).parent))", "kernels = runpy.run_path(PATH)"]
        derived = f"lambda *args: backward(kernels[{forward!r}], *args)"
        lines += [
            f"op = kernels.get({op.name!r}) or ({derived})"
            if op.backward_of
            else f"op = kernels[{op.name!r}]"
        ]
    else:
        moded = kind in ("torch", "jax") and forward != "all_reduce" and (kind == "jax" or bool(spec.mode))
        names = [forward, *["backward"] * bool(op.backward_of), *["in_mode"] * moded]
        call = f"in_mode({forward}, {spec.mode!r})" if moded and kind == "torch" else forward
        call = f"lambda *args: backward({call}, *args)" if op.backward_of else call
        lines = [f"op = in_mode({call}, {spec.mode!r})" if moded and kind == "jax" else f"op = {call}"]
    helpers = _HELPERS.format(device=device.framework_name(kind), **vars(library))
    return "\n".join([library.imports, lifted(modules, names), "\n", *lines, helpers])


def call_body(kind: str, spec: StackSpec, case: Case, claim: Matches) -> list[str]:
    """Statements that end by returning the library's own result."""
    lines = []
    for operand, arg in zip(case.op.operands, claim.args, strict=True):
        if isinstance(arg, np.ndarray):
            window = lay_out(arg, case.layout, indexed=operand.name == "table").window
            lines.append(
                f"{operand.name} = array({literal(arg)}, {window.dtype!r}, {window.strides}, {window.offset})"
            )
        else:
            lines.append(f"{operand.name} = {arg!r}")
    names = [operand.name for operand in case.op.operands]
    if claim.schedule and spec.kind == FILE:
        names.append(f"schedule={claim.schedule!r}")
    elif claim.schedule:
        setter = (
            "torch.set_num_threads" if kind == "torch" else '__import__("threadpoolctl").threadpool_limits'
        )
        lines.append(f"{setter}({THREAD_SCHEDULES[claim.schedule]})")
    return [*lines, f"return op({', '.join(names)})"]
