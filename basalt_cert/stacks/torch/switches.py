"""What PyTorch says that it may do. `--stack`, `--model`, `guard` and `pytest --kcert` all read it here."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from basalt_cert.devices.profiles import cited_declarations
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.stacks.torch.devices import device_of

_PRODUCTS = ("matmul", "matmul_backward", "bmm*", "linear*", "attention*", "sdpa*")
_NARROW = {"tf32": "tf32", "bf16": "bfloat16", "high": "tf32", "medium": "bfloat16"}


def switches(device_type: str) -> tuple[Declaration, ...]:
    """As they stand now in this process. They follow the cited declarations, and so take their place."""
    return tuple(_switches(device_type))


def _switches(device_type: str) -> Iterator[Declaration]:
    backend = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    matmul = getattr(backend, "matmul", None)
    asked = getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    if asked in _NARROW:
        source = f"PyTorch's precision of float32 products is set to {asked!r}"
        yield Declaration("input_precision", _NARROW[asked], source, _PRODUCTS, ("float32",))
    if device_type == "cuda":
        yield from _of_cublas(matmul)


def _of_cublas(matmul: Any) -> Iterator[Declaration]:
    for short, dtype in (("fp16", "float16"), ("bf16", "bfloat16")):
        switch = f"allow_{short}_reduced_precision_reduction"
        if not getattr(matmul, switch, True):
            yield Declaration("accumulator", "float32", f"{switch} is False", _PRODUCTS, (dtype,))
    if getattr(matmul, "allow_fp16_accumulation", False):
        source = "torch.backends.cuda.matmul.allow_fp16_accumulation is True"
        yield Declaration("accumulator", "float16", source, _PRODUCTS, ("float16",))


@cache
def _cited(device: str) -> Sequence[Declaration]:
    return cited_declarations(device_of(device), "torch", {"torch": str(torch.__version__)})


def declarations_for(tensor: Any) -> list[Declaration]:
    """All that hold for a call on its device, now."""
    return [*_cited(str(tensor.device)), *switches(tensor.device.type)]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
