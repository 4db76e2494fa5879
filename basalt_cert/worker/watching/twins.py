"""The steps that a kernel stands for, run eagerly on copies only to write them down."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import outputs_of
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.watching.evidence import Evidence, is_draw, tensors_in, why_not_aten


class _Steps(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self._evidence = evidence

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options, evidence = options or {}, self._evidence
        if why := why_not_aten(op) or ("it is random" if is_draw(op) or "dropout" in str(op) else ""):
            evidence.obstacle = evidence.obstacle or f"it has {op}, and {why}"
            return op(*args, **options)
        evidence.before(op, args, options)
        result = op(*args, **options)
        evidence.after(outputs_of(op, args, options, result))
        return result


class Twin:
    def __init__(self, eager: Callable[..., Any], args: Sequence[Any]) -> None:
        self.evidence, self.outputs, self.written = Evidence(), list[Any](), list[int]()
        with _disable_current_modes(), torch.random.fork_rng(devices=_accelerators(args)):
            self.args = [
                x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args
            ]
            try:
                with _Steps(self.evidence):
                    # A leaf cannot be written in place, and the caller's tensor may be none.
                    given = [
                        x.clone() if torch.is_tensor(x) and not own.is_leaf else x
                        for x, own in zip(self.args, args, strict=True)
                    ]
                    versions = [_version(x) for x in given]
                    self.outputs = list(eager(*given))
            except Exception as error:
                self.evidence.obstacle = f"its own ops do not run eagerly ({describe(error)[:120]})"
                return
        self.written = [place for place, x in enumerate(given) if _version(x) != versions[place]]
        self.outputs += [given[place] for place in self.written]

    def report(self, op: str, module: str, outputs: Sequence[Any], results: Sequence[Any]) -> Recorded:
        pairs = [] if self.evidence.obstacle else list(zip(outputs, results, strict=True))
        judged = [
            (self.evidence.name_of(own), result)
            for own, result in pairs
            if torch.is_tensor(own) and torch.is_tensor(result)
        ]
        return self.evidence.report(op, module, [a for a, _ in judged], [b for _, b in judged])

    def gradients(self, places: Sequence[int], incoming: dict[int, Any]) -> Sequence[Any]:
        if self.evidence.obstacle:
            return []
        with _disable_current_modes(), _Steps(self.evidence):
            outputs, leaves = [self.outputs[n] for n in incoming], [self.args[n] for n in places]
            gradients: Sequence[Any] = torch.autograd.grad(
                outputs, leaves, list(incoming.values()), retain_graph=True, allow_unused=True
            )
        return gradients


def _version(x: Any) -> int:
    return int(x._version) if torch.is_tensor(x) and not x.is_inference() else 0


def _accelerators(args: Sequence[Any]) -> list[int]:
    return sorted({x.device.index or 0 for x in tensors_in(args) if x.device.type != "cpu"})
