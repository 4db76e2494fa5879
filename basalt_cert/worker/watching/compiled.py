"""Compiled code runs compiled. Each graph of `torch.compile` is judged as one kernel, against its own ops."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace

from basalt_cert.imports import after_import
from basalt_cert.worker.watching.calls import Watcher
from basalt_cert.worker.watching.evidence import tensors_in
from basalt_cert.worker.watching.narrowing import differ, narrowed
from basalt_cert.worker.watching.twins import Twin

COMPILED, COMPILED_BACKWARD = "compiled", "compiled_backward"


def watch_compiler(watcher: Watcher, hooks: ExitStack) -> None:
    def hook(module: Any) -> None:
        compile_graph = module.OutputGraph.call_user_compiler

        def compile_watched(self: Any, graph: Any, example_inputs: Any) -> Any:
            own = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # A back end may rewrite its graph.
            with watcher.paused():
                return _Graph(watcher, own, compile_graph(self, graph, example_inputs), self.compiler_fn).run

        hooks.enter_context(patch.object(module.OutputGraph, "call_user_compiler", compile_watched))

    hooks.callback(after_import("torch._dynamo.output_graph", hook))


class _Graph:
    def __init__(self, watcher: Watcher, eager: Any, compiled: Callable[..., Any], backend: Any) -> None:
        self.watcher, self._eager, self.compiled, self._backend = watcher, eager, compiled, backend
        self._is_narrowed = False

    def run(self, *args: Any) -> Any:
        watcher = self.watcher
        if watcher.is_paused:
            return self.compiled(*args)
        watcher.check_sources(tensors_in(args))
        is_wanted = watcher.wants(self, tensors_in(args))
        with watcher.paused():
            twin = Twin(self._eager, args) if is_wanted else None
            is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
            results = _Trained.apply(self, twin, *args) if is_trained else self.compiled(*args)
            watcher.provenance.note(tensors_in([results, args]))
            if twin:
                self._report(twin, [*results, *(args[place] for place in twin.written)])
        return results

    def _report(self, twin: Twin, results: Sequence[Any]) -> None:
        found = twin.report(COMPILED, self.watcher.modules[-1], twin.outputs, results)
        if not (self._is_narrowed or found.obstacle or twin.written) and differ(twin.outputs, results):
            self._is_narrowed = True
            ops, script = narrowed(self._eager, twin.args, self._backend)
            found = replace(found, narrowed=ops, script=script)
        self.watcher.report(found)


class _Trained(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the compiled backward pass as one call too."""

    @staticmethod
    def forward(context: Any, graph: _Graph, twin: Twin | None, *args: Any) -> Any:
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
            own = twin.gradients(places, incoming) if twin else []
            outputs, inputs = [results[n] for n in incoming], [leaves[n] for n in places]
            found = torch.autograd.grad(
                outputs, inputs, list(incoming.values()), retain_graph=keeps, allow_unused=True
            )
            watcher.provenance.note(tensors_in(found))
            if twin:
                watcher.report(twin.report(COMPILED_BACKWARD, watcher.modules[-1], own, found))
        by_place = dict(zip(places, found, strict=True))
        return None, None, *(by_place.get(n) for n in range(len(leaves)))
