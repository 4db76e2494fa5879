"""Lets a program that was written for a GPU run without one: tensors live on the CPU, and say `cuda`."""

import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

UNWRITTEN_BYTE = 0x7B
CAPABILITY = divmod(int(os.environ["KCERT_ARCH"].removeprefix("sm_").rstrip("af")), 10)
SHARED_BYTES = {(8, 0): 163 << 10, (8, 7): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}.get(
    CAPABILITY, 99 << 10
)
PROCESSORS = 132 if CAPABILITY >= (9, 0) else 108

from_empty: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
# The dtype of each storage whose address the program has taken, as it does for a table of pointers.
pointed_to: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


def bytes_of(storage: Any) -> Any:
    return torch.tensor([], dtype=torch.uint8, device="cpu").set_(storage)


def _on_cpu(arg: Any) -> Any:
    is_cuda = (isinstance(arg, torch.device) and arg.type == "cuda") or (
        isinstance(arg, str) and arg.partition(":")[0] == "cuda"
    )
    return "cpu" if is_cuda else arg


class _AsIfOnGpu(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), dict(options or {})
        attribute = getattr(function.__self__, "__name__", "") if name == "__get__" else ""
        if attribute in ("is_cuda", "device") and not args[0].is_meta:
            return attribute == "is_cuda" or torch.device("cuda", 0)
        if name == "get_device":
            return 0
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to":
            args = tuple(map(_on_cpu, args))
        if "device" in options and function is not torch.device:
            options["device"] = "cpu" if isinstance(options["device"], int) else _on_cpu(options["device"])
        options.pop("pin_memory", None)
        result = function(*args, **options)
        if name in _EMPTY and result.is_cpu and result.layout == torch.strided and result.numel():
            storage = result.untyped_storage()
            bytes_of(storage).fill_(UNWRITTEN_BYTE)  # So that a launch can tell that nothing has filled it.
            from_empty.add(storage)
        elif name == "data_ptr":
            pointed_to[args[0].untyped_storage()] = args[0].dtype
        return result


def _as_if_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        with _AsIfOnGpu():
            return function(*args, **options)

    return call


class _Inert(nullcontext[None]):
    """A stream, an event, or a choice of device."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Callable[..., float]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: 1.0


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_on_cpu(device))


def _answering(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def install() -> None:
    card = SimpleNamespace(
        name="NVIDIA stand-in",
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        multi_processor_count=PROCESSORS,
        total_memory=80 << 30,
        warp_size=32,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=SHARED_BYTES,
    )
    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("synchronize", "set_device", "empty_cache", "init", "_lazy_init")),
        **dict.fromkeys(("current_stream", "default_stream"), _Inert()),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": CAPABILITY,
        "get_device_properties": card,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    for name in ("device", "device_of", "stream", "Stream", "Event"):
        setattr(torch.cuda, name, type(name, (_Inert,), {}))
    torch.Generator = _Generator
    set_default_device = torch.set_default_device
    torch.set_default_device = lambda device: set_default_device(_on_cpu(device))
    # Autograd calls a backward pass from inside the mode, where it is switched off.
    node = torch.autograd.function.BackwardCFunction
    for name in vars(node).keys() & {"apply", "apply_boxed"}:
        setattr(node, name, _as_if_on_gpu(getattr(node, name)))
    _AsIfOnGpu().__enter__()
