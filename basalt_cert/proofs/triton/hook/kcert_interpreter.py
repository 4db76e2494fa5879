# mypy: disable-error-code="import-untyped, import-not-found"
"""Gives a launch its results by Triton's interpreter, so that the program can go on with them.

It runs in a copy of the process, since a kernel with a stray store would corrupt this one.
"""

import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from types import FunctionType
from typing import Any

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


def interpret(function: Any, grid: tuple[int, ...], args: Sequence[Any], storages: Sequence[Any]) -> bool:
    """Whether it could be done in time. If not, nothing has changed."""
    *starts, size = accumulate((storage.nbytes() for storage in storages), initial=0)
    with mmap.mmap(-1, size + 1) as shared:
        address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of threads, which the copy does not use
            child = os.fork()
        if not child:
            try:
                _run(function, grid, args)
                for start, storage in zip(starts, storages, strict=True):
                    ctypes.memmove(address + start, storage.data_ptr(), storage.nbytes())
                shared[size] = 1
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        for start, storage in zip(starts, storages, strict=True) if shared[size] else ():
            ctypes.memmove(storage.data_ptr(), address + start, storage.nbytes())
        if not shared[size]:
            print(
                f"kcert: Triton's interpreter could not run {function.__name__}, so its results are missing.",
                file=sys.stderr,
            )
        return bool(shared[size])


def _run(function: Any, grid: tuple[int, ...], args: Sequence[Any]) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, float(os.environ["KCERT_SECONDS"]))
    faulthandler.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda own, *args, **options: interpreted(own.fn)(*args, **options)
    convert, as_tensor = interpreter._implicit_cvt, interpreter.interpreter_semantic.to_tensor
    # It would leave a float as Python's, which has none of a tensor's methods.
    interpreter._implicit_cvt = lambda arg: as_tensor(arg) if isinstance(arg, float) else convert(arg)
    _widen_bfloat16(interpreter.InterpreterBuilder)
    _define_libdevice(function.fn.__globals__)
    named = dict(zip(function.arg_names, args, strict=True))
    interpreted(function.fn).run(grid=grid, warmup=False, **named)


def _widen_bfloat16(builder: Any) -> None:
    """The interpreter keeps bfloat16 as bits, and would add and multiply those."""

    def widened(method: Callable[..., Any], keeps_dtype: bool) -> Callable[..., Any]:
        def call(own: Any, *args: Any) -> Any:
            narrow = [getattr(arg, "dtype", None) == tl.bfloat16 for arg in args]
            result = method(
                own, *(own.cast_impl(a, tl.float32) if n else a for a, n in zip(args, narrow, strict=True))
            )
            is_narrowed = keeps_dtype and any(narrow) and result.data.dtype.kind == "f"
            return own.cast_impl(result, tl.bfloat16) if is_narrowed else result

        return call

    for name in ("binary_op", "unary_op", "create_dot"):
        setattr(builder, name, widened(getattr(builder, name), keeps_dtype=name != "create_dot"))


def _define_libdevice(kernel_globals: dict[str, Any]) -> None:
    """The interpreter has none of its functions, and PyTorch has most by the same name."""

    def by_torch(name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
            like = max(tensors, key=lambda tensor: tensor.handle.data.size)
            result = getattr(torch, name)(*(torch.tensor(tensor.handle.data) for tensor in tensors))
            return tl.tensor(
                interpreter.TensorHandle(result.numpy().astype(like.handle.data.dtype), like.dtype), like.type
            )

        return call

    for names in (vars(libdevice), kernel_globals):  # A kernel's file may have imported them by name.
        for key, value in names.items():
            is_of_libdevice = isinstance(value, FunctionType) and value.__module__ == libdevice.__name__
            if is_of_libdevice and hasattr(torch, value.__name__) and not value.__name__.startswith("is"):
                names[key] = by_torch(value.__name__)
