"""`nki.jit` and the launch of a kernel over a grid of programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from basalt_cert.proofs.nki.cores import run_both
from basalt_cert.proofs.nki.machine import Core, Shape, Tensor, current
from basalt_cert.proofs.nki.objects import KernelObject, fields
from basalt_cert.proofs.nki.scalars import on_device
from basalt_cert.proofs.nki.shapes import show
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Int, every
from basalt_cert.proofs.nki.tiles import as_shape

# These choose how the compiler is run, and where it puts its files.
_COMPILER_OPTIONS = """mode debug_kernel show_compiler_tb experimental_flags additional_compile_opt
    artifacts_dir working_directory save_neff_name save_trace_name profile_nth overwrite warmup iters"""
_GENERATIONS = {"inf2": 2, "trn1": 2, "trn1n": 2, "gen2": 2, "trn2": 3, "gen3": 3}


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Callable[..., Any]
    grid: Shape = ()

    def get(self, grid: Any) -> "Kernel":
        """`kernel[grid]`."""
        return replace(self, grid=as_shape(grid))

    def __get__(self, instance: Any, _owner: Any = None) -> "Kernel":
        return self if instance is None else replace(self, function=partial(self.function, instance))

    def __call__(self, *args: Any, **named: Any) -> Any:
        machine = current()
        if machine.is_importing:
            raise Unmodelled("the result of a kernel that runs on import is not modelled")
        if not self.grid:
            return self.function(*args, **named)
        if machine.core.program:
            raise Unmodelled("a launch inside a launch is not modelled")
        machine.require(
            every(*(count > 0 for count in self.grid)),
            "unwritten_output",
            lambda: f"The launch grid {show(self.grid)} is empty, so no output is written.",
        )
        machine.shared.clear()
        host = machine.core
        try:
            return self._programs((), lambda: self.function(*args, **named))
        finally:
            machine.core = host

    def _programs(self, ids: tuple[Int, ...], body: Callable[[], Any]) -> Any:
        machine = current()
        if len(ids) == len(self.grid):
            machine.core = Core(tuple(zip(map(on_device, ids), self.grid, strict=True)))
            return _common_to_all(body())
        if machine.is_exact and self.grid == (2,):
            return run_both(lambda: self._programs((0,), body), lambda: self._programs((1,), body))
        result, site, count = None, ("grid", len(ids)), self.grid[len(ids)]
        if (one_by_one := machine.iterations(site, count)) is None:
            with machine.any_iteration(site, count) as i:
                result = self._programs((*ids, i), body)
        for i in one_by_one or ():
            result = self._programs((*ids, i), body)
        return result


def _common_to_all(result: Any) -> Any:
    for tensor in tensors_in(result):
        if tensor.storage.memory == "HBM" and not (tensor.is_whole and tensor.storage.is_shared):
            raise Unmodelled(
                "a grid of programs that returns anything but whole shared tensors is not modelled"
            )
    return result


def tensors_in(value: Any, around: tuple[int, ...] = ()) -> list[Tensor]:
    if id(value) in around:
        return []
    parts = fields(value) if isinstance(value, KernelObject) else value
    if isinstance(parts, dict):
        parts = tuple(parts.values())
    if isinstance(parts, Sequence) and not isinstance(parts, str):
        return [tensor for part in parts for tensor in tensors_in(part, (*around, id(value)))]
    return [value] if isinstance(value, Tensor) else []


def jit(function: Any = None, platform_target: str | None = None, **options: Any) -> Any:
    """Also stands for the other decorators, which run or time a kernel."""
    if others := sorted(options.keys() - _COMPILER_OPTIONS.split()):
        raise Unmodelled(f"the option `{others[0]}` of a kernel's decorator is not modelled")
    if platform_target is not None and _GENERATIONS.get(platform_target) != current().limits.generation:
        raise Unmodelled(f"the kernel is built for {platform_target}, which is not the proof file's `target`")
    return jit if function is None else function if isinstance(function, Kernel) else Kernel(function)
