"""Baseline and Bad on a device: the launches of Good, with one thing swapped."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from basalt_cert.contract.faults import AWAITED_RANKS
from basalt_cert.devices.model import Runtime
from basalt_cert.stacks.portable.launches import DeviceKernels
from basalt_cert.stacks.portable.tensor import Tensor


class Baseline(DeviceKernels):
    def launch(self, op: str, items: int, group: int, args: Sequence[Any], queue: int = 0) -> None:
        self.enqueue("bad.c", "baseline", items, group, args[:1], queue)


class _SwappedKernel(DeviceKernels):
    def __init__(self, runtime: Runtime, kernel: str) -> None:
        super().__init__(runtime)
        self._kernel = kernel
        self._calls: Counter[object] = Counter()

    def launch(self, op: str, items: int, group: int, args: Sequence[Any], queue: int = 0) -> None:
        shapes = tuple((arg.dtype, arg.shape) for arg in args if isinstance(arg, Tensor))
        self.enqueue("bad.c", self._kernel, items, group, [*args, np.int32(self._calls[shapes])], queue)
        self._calls[shapes] += 1


class _ReusedOutput(DeviceKernels):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._kept: dict[object, Tensor] = {}

    def results(self, op: str, args: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(self._kept.setdefault((y.dtype, y.shape), y) for y in super().results(op, args))


class _UnawaitedCopy(DeviceKernels):
    """The other copies are held back behind the sums' events, so that it loses the race every time."""

    def awaited(self, queues: range) -> range:
        return queues[:AWAITED_RANKS]


def bad_kernels(runtime: Runtime, fault: str) -> DeviceKernels:
    in_the_launch = {"reused_output": _ReusedOutput, "unawaited_copy": _UnawaitedCopy}
    return in_the_launch[fault](runtime) if fault in in_the_launch else _SwappedKernel(runtime, fault)
