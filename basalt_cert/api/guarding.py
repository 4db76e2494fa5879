"""`guard`: checks a share of a running PyTorch program's matrix products."""

import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from basalt_cert.numerics.declarations import behaviour_of
from basalt_cert.numerics.formats import DTYPES
from basalt_cert.numerics.freivalds.check import DECLARABLE, MatmulCheck, check_matmul, declared

_LOG = logging.getLogger("basalt_cert")


@dataclass(frozen=True)
class Fault:
    op: str  # such as aten.addmm.default
    shapes: tuple[tuple[int, ...], ...]  # of a and b
    dtype: str
    device: str
    check: MatmulCheck

    def __str__(self) -> str:
        left, right = self.shapes
        return f"{self.op} of {left} and {right} in {self.dtype} on {self.device}: {self.check}"


@dataclass
class GuardCounts:
    """Kept up to date while the guard is on."""

    seen: int = 0
    checked: int = 0
    faults: int = 0
    seconds: float = 0.0  # spent in checks


@contextmanager
def guard(
    on_fault: Callable[[Fault], object] | None = None,
    *,
    budget: float = 0.02,
    share: float = 1.0,
    declares: Mapping[str, str] | None = None,
) -> Iterator[GuardCounts]:
    """Check matmuls and linear layers, forward and backward, that PyTorch runs inside the `with` block.

    Each is picked with probability `share`, and is checked unless checks have so far taken more than `budget`
    times the program's own time. A wrong one goes to `on_fault`, or else to the `basalt_cert` log.
    """
    if not (budget > 0 and 0 < share <= 1):
        raise ValueError(f"budget must be above 0, and share above 0 and at most 1; not {budget} and {share}")
    declared(declares)
    from torch.utils._python_dispatch import TorchDispatchMode

    from basalt_cert.stacks.torch.switches import declarations_for, is_in_backward

    counts, started, dice = GuardCounts(), time.monotonic(), random.Random()
    report = on_fault or (lambda fault: _LOG.error("%s", fault))

    def observe(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not (factors := _factors(op, args, kwargs, result)):
            return
        counts.seen += 1
        programs_own = time.monotonic() - started - counts.seconds
        if dice.random() >= share or counts.seconds > budget * programs_own:
            return
        _wait_for(result)  # The work that is queued already is the program's, not ours.
        before = time.monotonic()
        a, b, bias = factors
        name = "matmul_backward" if is_in_backward() else "matmul"
        behaviour = behaviour_of(declarations_for(result), name, _dtype(result))
        asked = {key: getattr(behaviour, key) for key in DECLARABLE}
        check = check_matmul(a, b, result, bias=bias, declares={**asked, **(declares or {})})
        counts.seconds += time.monotonic() - before
        counts.checked += 1
        if check.cells:
            counts.faults += 1
            report(
                Fault(str(op), (tuple(a.shape), tuple(b.shape)), _dtype(result), str(result.device), check)
            )

    # Below autograd and autocast, so it sees the products that really run, those of backward passes too.
    class Watching(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True  # torch.cond and flex_attention pass through unchecked

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Otherwise torch.compile skips each function that it meets here, for good.

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            observe(op, args, kwargs or {}, result)
            return result

    with Watching():
        yield counts


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _factors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], c: Any) -> tuple[Any, Any, Any] | None:
    """a, b and the bias, if this is a product that can be checked."""
    match op.__name__:
        case "mm.default" | "bmm.default" | "matmul.default":
            a, b, bias = *args, None
        case "addmm.default" | "baddbmm.default" if all(factor == 1 for factor in kwargs.values()):
            bias, a, b = args
        case "linear.default":  # Under inference_mode it arrives whole.
            a, b, bias = args[0], args[1].t(), (*args[2:], kwargs.get("bias"))[0]
        case _:
            return None
    import torch

    ordinary = all(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_nested)
        and (x.dtype, x.device) == (c.dtype, c.device)
        for x in (a, b, c, bias)
        if x is not None
    )
    return (a, b, bias) if ordinary and _dtype(c) in DTYPES and min(a.ndim, b.ndim) >= 2 else None


def _wait_for(tensor: Any) -> None:
    import torch

    if tensor.device.type != "cpu":
        torch.accelerator.synchronize(tensor.device)
