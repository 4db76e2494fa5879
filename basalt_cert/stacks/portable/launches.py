"""Launches the kernels of good.c on a CUDA or OpenCL runtime."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from basalt_cert.devices.model import Runtime
from basalt_cert.stacks.portable.results import PORTABLE_OPS, results_of
from basalt_cert.stacks.portable.tensor import Tensor, poisoned

GROUP_SIZES = (16, 64, 256)  # squares, so that each is also a tile of matmul
DEFAULT_GROUP = 64
_ROW_KERNELS = (
    *("reduce_sum", "reduce_max", "variance", "logsumexp", "softmax", "log_softmax", "cross_entropy"),
    *("layernorm", "rmsnorm", "cumsum"),
)
_MORE_FILES = {"good.c": ("attention.c", "layers.c", "quantised.c")}


def source(name: str) -> str:
    parts = ("prelude.h", name, *_MORE_FILES.get(name, ()))
    return "".join((Path(__file__).parent / part).read_text(encoding="utf-8") for part in parts)


@cache
def program(runtime: Runtime, name: str) -> Any:
    return runtime.build(source(name))


@cache
def group_limit(runtime: Runtime) -> int:
    """The largest work group that the device, and each kernel on it, can take."""
    limits = (runtime.group_limit(program(runtime, "good.c"), f"op_{op}") for op in PORTABLE_OPS)
    return min(runtime.max_group, *limits)


def _by_value(arg: Any) -> Any:
    return arg if isinstance(arg, Tensor) else np.float32(arg) if isinstance(arg, float) else np.int32(arg)


def kernel_args(args: Sequence[Any]) -> list[Any]:
    return [part for arg in args for part in (arg.kernel_args() if isinstance(arg, Tensor) else [arg])]


class DeviceKernels:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        fitting = [size for size in GROUP_SIZES if size <= group_limit(runtime)] or [1]
        self.schedules = {f"group{size}": size for size in fitting}
        self._default_group = min(DEFAULT_GROUP, fitting[-1])

    def run(self, name: str, *args: Any, schedule: str | None = None) -> tuple[Tensor, ...]:
        group, results = self.schedules.get(schedule or "", self._default_group), self.results(name, args)
        y, given = (
            results[0],
            [_by_value(arg) for arg in args if arg is not None and not isinstance(arg, str)],
        )
        match name:
            case "matmul" | "linear_gelu" | "linear":
                given[1], tile = given[1].transposed() if name == "linear" else given[1], math.isqrt(group)
                tiles = math.ceil(y.shape[0] / tile) * math.ceil(y.shape[1] / tile)
                self.launch(name, tiles * group, group, [y, *given, np.int32(tile)])
            case "attention" | "sdpa" | "paged_attention":
                mask = [self._all_true()] if args[3] is None else []
                self.launch(name, y.size // y.shape[-1], group, [y, *given, *mask, self._zeros(y.size)])
            case "add" | "mul":
                self.launch(name, y.size, group, [y, *(arg.broadcast_to(y.shape) for arg in args)])
            case "groupnorm":
                self.launch(name, y.shape[0] * args[1] * group, group, [y, *given])
            case "gather":
                self._indexed(name, y.size, group, [y, *given])
            case "scatter_add":
                self._indexed(name, y.shape[1], group, [y, *given[:2]], self._zeros(y.size))
            case "all_reduce":
                self._all_reduce(y, args[0], group)
            case _:
                items = args[0].shape[0] * group if name in _ROW_KERNELS else results[-1].size
                self.launch(name, items, group, [*results, *given])
        return results

    def results(self, op: str, args: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(poisoned(self.runtime, shape, dtype) for shape, dtype in results_of(op, args))

    def launch(self, op: str, items: int, group: int, args: Sequence[Any], queue: int = 0) -> None:
        self.enqueue("good.c", f"op_{op}", items, group, args, queue)

    def enqueue(
        self, file: str, kernel: str, items: int, group: int, args: Sequence[Any], queue: int
    ) -> None:
        built = program(self.runtime, file)
        self.runtime.launch(built, kernel, (math.ceil(items / group),), (group,), kernel_args(args), queue)

    def awaited(self, queues: range) -> range:
        """The queues whose copies are sent and awaited before the ranks sum."""
        return queues

    def _zeros(self, words: int) -> Any:
        return self.runtime.upload(np.zeros(words, np.int32))

    def _all_true(self) -> Tensor:
        return Tensor(self.runtime.upload(np.ones(1, np.uint8)), "bool", (1, 1), (0, 0), 0)

    def _indexed(self, op: str, items: int, group: int, args: list[Tensor], *scratch: Any) -> None:
        bad_indices = self._zeros(1)
        self.launch(op, items, group, [*args, bad_indices, *scratch])
        if self.runtime.download(bad_indices).any():
            raise IndexError("an index is out of range")

    def _all_reduce(self, y: Tensor, shards: Tensor, group: int) -> None:
        ranks, length = shards.shape
        outbox, inbox = (poisoned(self.runtime, y.shape, y.dtype) for _ in range(2))
        queues = range(1, ranks + 1)

        def send(rank: int) -> None:
            self.runtime.wait(queues[rank], [0])
            self.enqueue(
                "good.c", "pack_shard", length, group, [outbox, shards, np.int32(rank)], queues[rank]
            )
            at = (outbox.offset + rank * length) * y.itemsize
            self.runtime.copy(inbox.buffer, at, outbox.buffer, at, length * y.itemsize, queues[rank])

        awaited = self.awaited(queues)
        for rank in range(len(awaited)):
            send(rank)
        self.runtime.wait(0, awaited)
        for rank, queue in enumerate(queues):
            self.runtime.wait(queue, [0])
            self.launch("all_reduce", length, group, [y, inbox, np.int32(rank)], queue)
        self.runtime.wait(0, queues)
        for rank in range(len(awaited), ranks):
            send(rank)
            self.runtime.wait(0, [queues[rank]])
        # The boxes must outlive the queues' work: CuPy would hand their memory out again at once.
        self.runtime.download(self._zeros(1))
