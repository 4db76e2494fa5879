"""The part of a reproducer that makes a call on an array library."""

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.devices.model import Device
from basalt_cert.diagnose.reproducer.source import lifted, literal, path_literal
from basalt_cert.errors import InputError
from basalt_cert.judge.cases import call_of
from basalt_cert.ops.model import Trait
from basalt_cert.stacks.model import FILE, THREAD_SCHEDULES, Form, StackSpec
from basalt_cert.stacks.plugin import Library, Script
from basalt_cert.trials.trial import Attempt
from basalt_cert.worker.guarded_buffer import lay_out, layout_of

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
    return {download}
'''


def preamble(library: Library, script: Script, spec: StackSpec, device: Device, case: Case) -> str:
    """Defines `op`, `array` and `to_host`."""
    if case.layout == "huge":
        raise InputError(
            "there is no script for a tensor of over 2^31 elements; `replay` without --script runs it"
        )
    op, names = case.op, ["backward"] * bool(case.op.forward)

    def derived(forward: str) -> str:
        count = len(op.forward.operands) if op.forward else 0
        return (
            f"lambda *args: backward({forward}, {Form.of(op).differentiated}, {count}, *args)"
            if count
            else forward
        )

    if spec.kind == FILE:
        lines = [
            "import runpy",
            "import sys",
            "from pathlib import Path",
            f"\nPATH = {path_literal(spec.path)}",
        ]
        lines += ["sys.path.append(str(Path(PATH).parent))", "kernels = runpy.run_path(PATH)"]
        forward = f"kernels[{op.family!r}]"
        lines += [
            f"op = kernels.get({op.name!r}) or ({derived(forward)})" if op.forward else f"op = {forward}"
        ]
    else:
        is_moded = bool(library.modes) and not op.has(Trait.COLLECTIVE)
        names += [op.family, *["in_mode"] * is_moded]
        lines = [f"op = {derived(op.family)}", *[f"op = in_mode(op, {spec.mode!r})"] * is_moded]
    helpers = _HELPERS.format(device=device.framework_name(library.name), **vars(script))
    return "\n".join([script.imports, lifted(script.calls, names), "\n", *lines, helpers])


def call_body(script: Script, spec: StackSpec, case: Case, attempt: Attempt) -> list[str]:
    """Statements that end by returning the library's own results, as a list."""
    lines, names = [], [operand.name for operand in case.op.operands]
    for place, (name, arg) in enumerate(zip(names, attempt.args, strict=True)):
        if isinstance(arg, np.ndarray):
            window = lay_out(
                arg, layout_of(case.layout, place), indexed=call_of(case, attempt).indexed and not place
            ).window
            lines.append(
                f"{name} = array({literal(arg)}, {window.dtype!r}, {window.strides}, {window.offset})"
            )
        else:
            lines.append(f"{name} = {arg!r}")
    if attempt.schedule and spec.kind == FILE:
        names.append(f"schedule={attempt.schedule!r}")
    elif attempt.schedule:
        lines.append(f"{script.set_threads}({THREAD_SCHEDULES[attempt.schedule]})")
    return [*lines, f"y = op({', '.join(names)})", "return list(y) if isinstance(y, (tuple, list)) else [y]"]
