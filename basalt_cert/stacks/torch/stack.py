"""PyTorch's own ops, on the host or on any accelerator that it reaches."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, describe
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, OPTIONAL_DTYPES, Array, storage
from basalt_cert.ops.axes import Allowed
from basalt_cert.ops.domain import Domain
from basalt_cert.ops.model import MAX_RANKS
from basalt_cert.stacks.model import (
    THREAD_SCHEDULES,
    Forms,
    Kernel,
    MalformedResult,
    Memory,
    NotDifferentiable,
    Stack,
    StackSpec,
    Window,
    gradients,
    ops_in,
    require_type,
)
from basalt_cert.stacks.torch import calls
from basalt_cert.stacks.torch.switches import switches


class TorchMemory(Memory):
    def __init__(self, device: Device) -> None:
        self.device = torch.device(device.framework_name("torch"))
        self.on_host = self.device.type == "cpu"
        if not self.on_host:
            if not torch.get_device_module(self.device).is_available():
                raise DeviceError(f"this build of PyTorch does not reach {device.id}; install one that does")
            torch.accelerator.set_device_index(self.device.index)

    def upload(self, flat: Array) -> Any:
        if not self.on_host:
            return torch.from_numpy(flat.view(np.uint8)).to(self.device)
        buffer = torch.empty(flat.nbytes, dtype=torch.uint8)
        buffer.numpy()[:] = flat.view(np.uint8)  # PyTorch's own copy would wake its threads.
        return buffer

    def overwrite(self, buffer: Any, flat: Array) -> bool:
        buffer.copy_(torch.from_numpy(flat.view(np.uint8)))
        return True

    def view(self, buffer: Any, window: Window) -> Any:
        return buffer.view(getattr(torch, window.dtype)).as_strided(
            window.shape, window.strides, window.offset
        )

    def download(self, buffer: Any) -> Array:
        return np.asarray(buffer.cpu().numpy())

    def read(self, result: Any) -> tuple[Array, bool]:
        require_type(result, torch.Tensor)
        if type(result).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise MalformedResult(f"returned a {type(result).__name__}, which need not hold its values yet")
        # The memory itself, so that a subclass can neither put off its work nor answer for it.
        with torch._C.DisableTorchFunctionSubclass():
            return self._read(result), True

    def _read(self, result: Any) -> Array:
        if result.device.type != self.device.type or (result.device.index or 0) != (self.device.index or 0):
            raise MalformedResult(f"returned a tensor on {result.device}, not on {self.device}")
        if result.layout != torch.strided:
            raise MalformedResult(f"returned a tensor of layout {result.layout}")
        # The copy waits for the current stream alone, as the caller's next kernel would.
        whole = getattr(
            torch, {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}.get(result.element_size(), "uint8")
        )
        raw = result.detach().resolve_neg().view(whole).to("cpu", copy=True).numpy()
        return np.asarray(raw.view(storage(str(result.dtype).removeprefix("torch."))))

    def snapshot(self, result: Any) -> Any:
        return result.contiguous().view(torch.uint8).clone()

    def matches(self, snapshot: Any, result: Any) -> bool:
        return bool(torch.equal(result.contiguous().view(torch.uint8), snapshot))

    def calling(self) -> AbstractContextManager[object]:
        """Past its limit of recompilations, or on an error, Dynamo would run eagerly in silence."""
        if not (dynamo := sys.modules.get("torch._dynamo")):
            return nullcontext()
        limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)
        patched: AbstractContextManager[object] = dynamo.config.patch(
            **limits, suppress_errors=False, fail_on_recompile_limit_hit=True
        )
        return patched

    def check_health(self) -> None:
        if not self.on_host:
            torch.accelerator.synchronize()

    def backward(self, op: Kernel, places: tuple[int, ...], count: int, *args: Any) -> Any:
        """Only the backward pass itself can fail. A forward pass that autograd cannot follow offers none."""
        try:
            leaves, results = calls.recorded(op, places, args[:count])
        except NotImplementedError:
            raise
        except Exception as error:
            raise NotDifferentiable(describe(error)) from error
        if len(results) != len(args) - count:
            raise NotDifferentiable("autograd does not reach its result")
        try:
            found = torch.autograd.grad(results, leaves, args[count:], allow_unused=True)
        except (RuntimeError, NotImplementedError) as error:
            if re.search(
                "derivative for .* is not implemented|must implement|no autograd formula", str(error)
            ):
                raise NotDifferentiable(describe(error)) from error
            raise
        if any(gradient is None for gradient in found):
            raise NotDifferentiable("autograd does not reach all of its inputs")
        return found


def memory_on(device: Device) -> TorchMemory:
    return TorchMemory(device)


def _with_threads(op: Callable[..., Any]) -> Callable[..., Any]:
    def scheduled(*args: Any, schedule: str | None = None) -> Any:
        if not schedule:
            return op(*args)
        usual = torch.get_num_threads()
        torch.set_num_threads(THREAD_SCHEDULES[schedule])
        try:
            return op(*args)
        finally:
            torch.set_num_threads(usual)

    return scheduled


def _ranks(memory: TorchMemory) -> int:
    if memory.on_host:
        return MAX_RANKS if torch.distributed.is_available() and torch.distributed.is_gloo_available() else 0
    cards = torch.cuda.device_count() if memory.device.type == "cuda" else 0
    return cards if cards > 1 and torch.distributed.is_nccl_available() else 0


def _lacks(memory: TorchMemory) -> frozenset[tuple[str, str]]:
    """fp8 is there or not by device and by build, and the only way to know is to ask for it."""
    lacks = set()
    for dtype in FP8_DTYPES:
        missing = {"cast", "matmul_fp8"}
        try:
            x = torch.ones(16, 16, device=memory.device).to(getattr(torch, dtype))
            missing.remove("cast")
            calls.matmul_fp8(x, x)
            missing.clear()
        except (RuntimeError, TypeError, ValueError):
            lacks |= {(op, dtype) for op in missing}
    return frozenset(lacks)


def _domains(memory: TorchMemory) -> dict[str, Domain]:
    """What the quantised products say that they need, in their own error messages."""
    if memory.on_host:
        domains = {"matmul_int4": Domain({"N": Allowed(multiple_of=16)})}
        try:
            calls.matmul_int8(torch.ones(32, 32, dtype=torch.uint8), torch.ones(32, 32, dtype=torch.int8))
        except RuntimeError:  # Older releases take no uint8.
            domains["matmul_int8"] = Domain({}, {"a": ("int8",)})
        return domains
    tiles = {"M": Allowed(min=17), "K": Allowed(multiple_of=8), "N": Allowed(multiple_of=8)}
    return {"matmul_int8": Domain(tiles, {"a": ("int8",)})}


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    memory = TorchMemory(device)
    memory.compiles_each_shape = spec.mode == "compile"
    ops = {
        name: op if name == "all_reduce" else calls.in_mode(op, spec.mode)
        for name, op in ops_in(calls, forms).items()
    }
    if spec.mode != "compile":  # Eager PyTorch has no fused op, and the steps are not one.
        del ops["linear_gelu"]
    if not (ranks := _ranks(memory)):
        del ops["all_reduce"]
    if not memory.on_host:
        del ops["matmul_int4"]
    ops |= gradients(ops, calls.backward, forms)
    versions = {"torch": str(torch.__version__)}
    if memory.on_host:
        ops = {name: _with_threads(op) for name, op in ops.items()}
        versions |= {
            "CPU capability": torch.backends.cpu.get_cpu_capability(),
            "threads": str(torch.get_num_threads()),
        }
    elif memory.device.type == "cuda":
        versions["built for"] = str(torch.version.cuda or torch.version.hip)
    schedules = dict.fromkeys(ops, tuple(THREAD_SCHEDULES)) if memory.on_host else {}
    declared, lacks = switches(memory.device.type), _lacks(memory)
    dtypes = DTYPES + FP8_DTYPES + (() if memory.device.type == "mps" else OPTIONAL_DTYPES)
    return Stack(memory, ops, dtypes, versions, declared, schedules, lacks, ranks, _domains(memory))
