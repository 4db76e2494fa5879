"""The part of a reproducer that launches a kernel with PyOpenCL or CuPy alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.devices.model import Device, Extent
from basalt_cert.diagnose.reproducer.source import lifted, packed
from basalt_cert.numerics.formats import Array
from basalt_cert.stacks.clblast import clblast_library
from basalt_cert.stacks.model import StackSpec
from basalt_cert.stacks.portable import FAST_MATH
from basalt_cert.stacks.portable.launches import GROUP_SIZES, DeviceKernels, source
from basalt_cert.stacks.portable.tensor import Tensor, poisoned
from basalt_cert.trials.trial import Attempt
from basalt_cert.worker.guarded_buffer import lay_out

_OPENCL = """import pyopencl as cl
{mend}

devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
device = next((d for d in devices if d.name.strip() == {name!r}), devices[0])
{mending}queue = cl.CommandQueue(cl.Context([device]))


def build(source):
    return cl.Program(queue.context, source).build({options})


def upload(data):
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)


def launch(kernel, groups, group, *args):
    cl.Kernel(program, kernel)(queue, (groups * group,), (group,), *args)


def copy(target, target_at, source, source_at, size):
    cl.enqueue_copy(queue, target, source, byte_count=size, src_offset=source_at, dst_offset=target_at)


def download(buffer):
    cl.enqueue_copy(queue, data := np.empty(buffer.size, "u1"), buffer)
    return data
"""

_CUDA = """import cupy

upload, download = cupy.asarray, cupy.asnumpy


def build(source):  # Not RawModule(code=...), which would add -ftz=true.
    module = cupy.cuda.Module()
    module.load(cupy.cuda.compiler.compile_using_nvrtc(source, tuple({options}))[0])
    return module


def launch(kernel, groups, group, *args):
    program.get_function(kernel)((groups,), (group,), args)


def copy(target, target_at, source, source_at, size):
    target[target_at : target_at + size] = source[source_at : source_at + size]
"""

_SHARED = """

def view(*words):
    return np.array(words, "i8").view([("words", "i8", (10,))])


def to_host(result):
    buffer, dtype, offset, shape = result
    dtype = dtype if hasattr(np, dtype) else getattr(__import__("ml_dtypes"), dtype)
    return download(buffer).view(dtype)[offset:-offset].reshape(shape).astype(np.float64)
"""


class _Recorder:
    """A runtime that writes down what it is asked to do, on one queue."""

    max_group = max(GROUP_SIZES)

    def __init__(self) -> None:
        self.lines: list[str] = []

    def build(self, source: str, options: Sequence[str] = ()) -> None:
        pass

    def group_limit(self, program: None, kernel: str) -> int:
        return self.max_group

    def upload(self, host: Array) -> str:
        name = f"buffer{len(self.lines)}"
        self.lines.append(f"{name} = upload({packed(host.tobytes(), 'u1')})")
        return name

    def download(self, buffer: str) -> Array:
        return np.zeros(1)

    def launch(
        self, program: None, kernel: str, groups: Extent, group: Extent, args: Sequence[Any], queue: int
    ) -> None:
        def spelled(arg: Any) -> str:
            if isinstance(arg, np.ndarray):
                return f"view{tuple(arg['words'][0].tolist())}"
            return arg if isinstance(arg, str) else repr(arg)

        self.lines.append(f"launch({kernel!r}, {groups[0]}, {group[0]}, {', '.join(map(spelled, args))})")

    def copy(self, target: str, target_at: int, source: str, source_at: int, size: int, queue: int) -> None:
        self.lines.append(f"copy({target}, {target_at}, {source}, {source_at}, {size})")

    def wait(self, queue: int, on: Sequence[int]) -> None:
        pass


def preamble(spec: StackSpec, device: Device) -> str:
    fast = spec.mode == FAST_MATH
    if spec.kind == "cuda":
        runtime = _CUDA.format(options=["--use_fast_math"] * fast)
    else:
        mends = "compiler target" in device.details
        runtime = _OPENCL.format(
            name=device.name,
            options=["-cl-fast-relaxed-math"] * fast,
            mend=lifted(
                ["basalt_cert.devices.host", "basalt_cert.devices.pocl"], ["name_unknown_cpu"] * mends
            ),
            mending="name_unknown_cpu(device)\n" * mends,
        )
    if spec.kind == "clblast":
        return "\n".join([runtime, _SHARED, lifted(["basalt_cert.stacks.clblast.calls"], ["gemm"])])
    return f"{runtime}{_SHARED}\n\nprogram = build(r'''\n{source('good.c')}''')\n"


def call_body(spec: StackSpec, case: Case, attempt: Attempt) -> list[str]:
    recorder: Any = _Recorder()
    layout = "dense" if spec.kind == "clblast" and case.layout != "offset" else case.layout

    def placed(values: Array) -> Tensor:
        guarded = lay_out(values, layout, indexed=False)
        return Tensor(recorder.upload(guarded.flat), **vars(guarded.window))

    args: list[Any] = [placed(arg) if isinstance(arg, np.ndarray) else arg for arg in attempt.args]
    if spec.kind == "clblast":
        a, b = args
        results: tuple[Tensor, ...] = (poisoned(recorder, (a.shape[0], b.shape[1]), a.dtype),)
        places = ", ".join(f"({t.buffer}, {t.offset})" for t in (a, b, *results))
        sizes = f"{a.shape[0]}, {a.shape[1]}, {b.shape[1]}"
        recorder.lines.append(f"gemm({clblast_library()!r}, queue, {a.dtype!r}, {sizes}, {places})")
    else:
        results = DeviceKernels(recorder).run(case.op.name, *args, schedule=attempt.schedule)
    returned = ", ".join(f"({y.buffer}, {y.dtype!r}, {y.offset}, {y.shape})" for y in results)
    return [*recorder.lines, f"return [{returned}]"]
