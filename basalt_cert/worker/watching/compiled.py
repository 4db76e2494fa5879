"""Compiled code runs compiled. Each graph of `torch.compile` is judged as one kernel, against its own ops."""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import outputs_of
from basalt_cert.worker.watching.calls import Watcher, is_draw, why_not_aten
from basalt_cert.worker.watching.evidence import Evidence, tensors_in

COMPILED, COMPILED_BACKWARD = "compiled", "compiled_backward"


def watch_compiler(watcher: Watcher, hooks: ExitStack) -> None:
    """From the first call of `torch.compile` on, since its compiler takes seconds to import."""
    is_hooked = False

    def hook() -> None:
        nonlocal is_hooked
        if is_hooked:
            return
        from torch._dynamo.output_graph import OutputGraph

        is_hooked, compile_graph = True, OutputGraph.call_user_compiler

        def compile_watched(self: Any, module: Any, example_inputs: Any) -> Any:
            own = torch.fx.GraphModule(
                module, copy.deepcopy(module.graph)
            )  # A back end may rewrite its graph.
            with watcher.paused():
                return _Graph(watcher, own, compile_graph(self, module, example_inputs)).run

        hooks.enter_context(patch.object(OutputGraph, "call_user_compiler", compile_watched))

    @wraps(original := torch.compile)
    def compile_with_hook(*args: Any, **options: Any) -> Any:
        hook()
        return original(*args, **options)

    hooks.enter_context(patch.object(torch, "compile", compile_with_hook))
    if "torch._dynamo" in sys.modules:
        hook()


class _Steps(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self._evidence = evidence

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options, evidence = options or {}, self._evidence
        if why := why_not_aten(op) or ("it is random" if is_draw(op) or "dropout" in str(op) else ""):
            evidence.obstacle = evidence.obstacle or f"it has {op}, and {why}"
            return op(*args, **options)
        evidence.before(op, args, options)
        result = op(*args, **options)
        evidence.after(outputs_of(op, args, options, result))
        return result


class _Graph:
    def __init__(self, watcher: Watcher, eager: Callable[..., Any], compiled: Callable[..., Any]) -> None:
        self.watcher, self._eager, self.compiled = watcher, eager, compiled

    def run(self, *args: Any) -> Any:
        if self.watcher.is_paused:
            return self.compiled(*args)
        self.watcher.check_sources(tensors_in(args))
        with self.watcher.paused():
            twin = _Twin(self._eager, args)
            is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
            results = _Trained.apply(self, twin, *args) if is_trained else self.compiled(*args)
            written = [args[place] for place in twin.written]
            self.watcher.provenance.note(tensors_in([results, args]))
            twin.report(self.watcher, COMPILED, twin.outputs, [*results, *written])
        return results


class _Twin:
    """The graph's own ops, run eagerly on copies only to write them down."""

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

    def report(self, watcher: Watcher, op: str, outputs: Sequence[Any], results: Sequence[Any]) -> None:
        pairs = [] if self.evidence.obstacle else list(zip(outputs, results, strict=True))
        judged = [(self.evidence.name_of(own), result) for own, result in pairs if torch.is_tensor(own)]
        watcher.report(
            self.evidence.report(op, watcher.modules[-1], [a for a, _ in judged], [b for _, b in judged])
        )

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


class _Trained(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the compiled backward pass as one call too."""

    @staticmethod
    def forward(context: Any, graph: _Graph, twin: _Twin, *args: Any) -> Any:
        with torch.enable_grad():
            leaves = [
                x.detach().requires_grad_() if torch.is_tensor(x) and x.requires_grad else x for x in args
            ]
            results = graph.compiled(*leaves)
        context.kept = graph.watcher, twin, leaves, results
        context.set_materialize_grads(False)
        cut = [y.detach() if torch.is_tensor(y) else y for y in results]
        constant = [
            y for y, own in zip(cut, results, strict=True) if torch.is_tensor(y) and not own.requires_grad
        ]
        context.mark_non_differentiable(*constant)
        return tuple(cut)

    @staticmethod
    def backward(context: Any, *given: Any) -> Any:
        watcher, twin, leaves, results = context.kept
        incoming = {n: dy for n, dy in enumerate(given) if dy is not None and results[n].requires_grad}
        places = [n for n, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        with watcher.paused():
            own = twin.gradients(places, incoming)
            outputs, inputs = [results[n] for n in incoming], [leaves[n] for n in places]
            found = torch.autograd.grad(
                outputs, inputs, list(incoming.values()), retain_graph=keeps, allow_unused=True
            )
            watcher.provenance.note(tensors_in(found))
            twin.report(watcher, COMPILED_BACKWARD, own, found)
        by_place = dict(zip(places, found, strict=True))
        return None, None, *(by_place.get(n) for n in range(len(leaves)))
