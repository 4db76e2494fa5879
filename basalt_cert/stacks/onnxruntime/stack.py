"""ONNX Runtime's own operators, through one execution provider."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, storage
from basalt_cert.stacks.model import Forms, Kernel, Stack, StackSpec, ops_in
from basalt_cert.stacks.numpy.stack import FedMemory
from basalt_cert.stacks.onnxruntime import calls, sessions

VERSION = sessions.VERSION


def onnx_runner(spec: StackSpec, device: Device) -> Kernel:
    return partial(sessions.run_model, device.framework_name("onnxruntime"), spec.mode)


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    where = device.framework_name("onnxruntime")
    ops = {name: sessions.in_mode(op, spec.mode, where) for name, op in ops_in(calls, forms).items()}
    versions = {
        "onnxruntime": sessions.VERSION,
        "provider": sessions.providers()[where.partition(":")[0]],
    }
    return Stack(FedMemory(where), ops, DTYPES + FP8_DTYPES, versions, lacks=_lacks(ops, forms))


def _lacks(ops: Mapping[str, Kernel], forms: Forms) -> frozenset[tuple[str, str]]:
    """A provider has a kernel for some types only, and says so when it is asked for one."""
    lacks = set()
    for name, op in ops.items():
        for dtype, inputs in forms[name].formats.items():
            try:
                op(*_smallest_arguments(name, inputs or "int8", dtype, len(forms[name].operands)))
            except NotImplementedError:
                lacks.add((name, dtype))
            except Exception:  # It has the kernel, so the checks will show what is wrong with it.
                continue
    return frozenset(lacks)


def _smallest_arguments(op: str, inputs: str, dtype: str, count: int) -> tuple[Any, ...]:
    row, matrix, stack, image = (np.ones((2,) * rank, storage(inputs)) for rank in (1, 2, 3, 4))
    index = np.zeros(2, np.int64)
    unlike_matrices: dict[str, tuple[Any, ...]] = {
        "attention": (stack, stack, stack, None),
        "avg_pool": (image, 2, 1, 0),
        "cast": (matrix, dtype if dtype in FP8_DTYPES else "float32"),
        "conv": (image, image, row, 1, 0, 1, 1),
        "conv2d": (image, image),
        "cross_entropy": (matrix, index, -100),
        "gather": (matrix, index),
        "groupnorm": (image, 1, row, row, 1e-5),
        "layernorm": (matrix, row, row, 1e-5),
        "max_pool": (image, 2, 1, 0),
        "rmsnorm": (matrix, row, 1e-5),
        "rope": (stack, matrix[:, :1], matrix[:, :1]),
        "scatter_add": (matrix, index, 2),
        "sdpa": (image, image, image, False, 1.0),
        "topk": (matrix, 1),
    }
    return unlike_matrices.get(op, (matrix,) * count)
