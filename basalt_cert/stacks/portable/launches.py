"""Launches the kernels of good.c on a CUDA or OpenCL runtime."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from basalt_cert.devices.model import Runtime
from basalt_cert.stacks.portable.tensor import Tensor, poisoned

GROUP_SIZES = (16, 64, 256)  # squares, so that each is also a tile of matmul
DEFAULT_GROUP = 64
_ROW_KERNELS = (
    "reduce_sum",
    "reduce_max",
    "variance",
    "logsumexp",
    "softmax",
    "layernorm",
    "rmsnorm",
    "cumsum",
)
# The shape of each op's result, from those of its arguments.
_RESULT_SHAPES: dict[str, Callable[..., tuple[int, ...]]] = {
    **dict.fromkeys(("matmul", "linear_gelu"), lambda a, b, *_: (a[0], b[1])),
    "conv2d": lambda x, w: (x[0], w[0], x[2] - w[2] + 1, x[3] - w[3] + 1),
    **dict.fromkeys(("reduce_sum", "reduce_max", "variance", "logsumexp"), lambda x: x[:1]),
    **dict.fromkeys(("attention", "softmax", "layernorm", "rmsnorm", "cumsum"), lambda x, *_: x),
    **dict.fromkeys(("relu", "gelu", "exp", "cast", "all_reduce"), lambda x, *_: x),
    "transpose": lambda x: x[::-1],
    "gather": lambda table, index: (index[0], table[1]),
    "scatter_add": lambda values, index, rows: (rows, values[1]),
}
PORTABLE_OPS = tuple(_RESULT_SHAPES)


def source(name: str) -> str:
    return "".join((Path(__file__).parent / part).read_text(encoding="utf-8") for part in ("prelude.h", name))


@cache
def program(runtime: Runtime, name: str) -> Any:
    return runtime.build(source(name))


@cache
def group_limit(runtime: Runtime) -> int:
    """The largest work group that the device, and each kernel on it, can take."""
    limits = (runtime.group_limit(program(runtime, "good.c"), f"op_{op}") for op in PORTABLE_OPS)
    return min(runtime.max_group, *limits)


def kernel_args(args: Sequence[Any]) -> list[Any]:
    return [part for arg in args for part in (arg.kernel_args() if isinstance(arg, Tensor) else [arg])]


class DeviceKernels:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        fitting = [size for size in GROUP_SIZES if size <= group_limit(runtime)] or [1]
        self.schedules = {f"group{size}": size for size in fitting}
        self._default_group = min(DEFAULT_GROUP, fitting[-1])

    def run(self, name: str, *args: Any, schedule: str | None = None) -> Tensor:
        group = self.schedules.get(schedule or "", self._default_group)
        y = self.result(name, args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        match name:
            case "matmul" | "linear_gelu":
                tile = math.isqrt(group)
                tiles = math.ceil(y.shape[0] / tile) * math.ceil(y.shape[1] / tile)
                self.launch(name, tiles * group, group, [y, *tensors, np.int32(tile)])
            case "attention":
                mask = [] if len(tensors) == 4 else [self._all_true()]
                self.launch(name, y.shape[0] * y.shape[1], group, [y, *tensors, *mask, self._zeros(y.size)])
            case "gather":
                self._indexed(name, y.size, group, [y, *tensors])
            case "scatter_add":
                self._indexed(name, y.shape[1], group, [y, *tensors], self._zeros(y.size))
            case "all_reduce":
                self._all_reduce(y, args[0], group)
            case _:
                eps = [np.float32(args[-1])] if isinstance(args[-1], float) else []
                items = args[0].shape[0] * group if name in _ROW_KERNELS else y.size
                self.launch(name, items, group, [y, *tensors, *eps])
        return y

    def result(self, op: str, args: Sequence[Any]) -> Tensor:
        shape = _RESULT_SHAPES[op](*(getattr(arg, "shape", arg) for arg in args))
        return poisoned(self.runtime, shape, args[-1] if op == "cast" else args[0].dtype)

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
