"""Baseline, Bad and Good as stacks: real kernels on CUDA and OpenCL, and NumPy on the host."""

from functools import partial

from basalt_cert.devices.model import Device
from basalt_cert.kernels import device_bad, host_bad
from basalt_cert.kernels.device_good import DeviceKernels
from basalt_cert.kernels.faults import FAULTS
from basalt_cert.kernels.host_good import HOST_GOOD
from basalt_cert.kernels.host_gradients import HOST_GRADIENTS
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES
from basalt_cert.numerics.ops import OPS
from basalt_cert.stacks import portable
from basalt_cert.stacks.model import Stack, StackSpec
from basalt_cert.stacks.numpy import NumpyMemory


def load(spec: StackSpec, device: Device) -> Stack:
    return _on_device(spec, device) if device.backend in portable.BACKENDS else _on_host(spec)


def _on_device(spec: StackSpec, device: Device) -> Stack:
    runtime = portable.runtime_of(device.backend, device.index)
    if spec.kind == "bad":
        return portable.stack_of(device_bad.bad_kernels(runtime, spec.mode), device, [FAULTS[spec.mode].op])
    return portable.stack_of(
        DeviceKernels(runtime) if spec.kind == "good" else device_bad.Baseline(runtime), device
    )


def _on_host(spec: StackSpec) -> Stack:
    if spec.kind == "bad":
        op = FAULTS[spec.mode].op
        schedules = {op: host_bad.SCHEDULES.get(spec.mode, ())}
        return Stack(NumpyMemory(), {op: host_bad.bad_kernel(spec.mode)}, DTYPES, schedules=schedules)
    ops = (
        HOST_GOOD | HOST_GRADIENTS
        if spec.kind == "good"
        else {op: partial(host_bad.baseline, op) for op in OPS}
    )
    return Stack(NumpyMemory(), ops, DTYPES + FP8_DTYPES)
