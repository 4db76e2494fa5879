"""Everything that must be in place to see all that a program computes."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes

from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.trials.recorded import Weights
from basalt_cert.worker.watching.calls import Watcher, Watching
from basalt_cert.worker.watching.compiled import watch_compiler
from basalt_cert.worker.watching.evidence import Evidence, obstacle_in, tensors_in
from basalt_cert.worker.watching.launches import on_each_launch

_WAYS_OUT = ("numpy", "tolist", "__dlpack__")


def install(watcher: Watcher, hooks: ExitStack) -> None:
    """They last until `hooks` is closed. The caller enters `Watching` itself, as new threads do."""
    watch_compiler(watcher, hooks)
    _follow_modules(watcher, hooks)
    on_each_launch(partial(_launch, watcher), hooks)
    for name in _WAYS_OUT:
        hooks.enter_context(patch.object(torch.Tensor, name, _lending(watcher, getattr(torch.Tensor, name))))
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_watched(thread: threading.Thread) -> None:
        watcher.set_thread_aside()
        with Watching(watcher):
            start(thread)

    hooks.enter_context(patch.object(threading.Thread, "_bootstrap_inner", start_watched))


def name_modules(watcher: Watcher, model: Any) -> None:
    watcher.names.update((each, name) for name, each in model.named_modules())
    digest = hashlib.sha256()
    with _disable_current_modes():
        weights = [x for x in (*model.parameters(), *model.buffers()) if not (is_lazy(x) or obstacle_in([x]))]
        for weight in weights:
            digest.update(to_array(weight).tobytes())
    if weights and not watcher.is_aside:
        watcher.send(Weights(digest.hexdigest()))


def _launch(watcher: Watcher, name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
    """A Triton kernel. Whatever it may have written to is a result."""
    tensors = tensors_in(given)
    if watcher.is_paused:
        return run()
    with _disable_current_modes():
        watcher.check_sources(tensors)
        evidence = Evidence() if watcher.wants(name, tensors) else None
        if evidence:
            evidence.before(f"triton.{name}", [], given)
        with watcher.paused():
            result = run()
        watcher.provenance.note(tensors)
        if evidence:
            watcher.report(
                evidence.report(f"triton.{name}", watcher.modules[-1], evidence.after(tensors), tensors)
            )
    return result


def _is_being_recorded() -> bool:
    """By a compiler or a tracer, which would take our own calls for the program's."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def _follow_modules(watcher: Watcher, hooks: ExitStack) -> None:
    def enter(module: Any, _: Any) -> None:
        if _is_being_recorded():
            return
        if len(watcher.modules) == 1 and module not in watcher.names:
            name_modules(watcher, module)
        watcher.modules.append(watcher.names.get(module, watcher.modules[-1]))

    def leave(module: Any, _: Any, result: Any) -> None:
        if _is_being_recorded():
            return
        if len(watcher.modules) == 2 and not watcher.is_paused:
            watcher.check_sources(tensors_in(result))
            watcher.provenance.has_lent = False
        del watcher.modules[max(len(watcher.modules) - 1, 1) :]

    hooks.enter_context(register_module_forward_pre_hook(enter))
    hooks.enter_context(register_module_forward_hook(leave, always_call=True))


def _lending(watcher: Watcher, method: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a module, real values that leave PyTorch may come back changed. Outside, they are logged."""

    @wraps(method)
    def lend(tensor: Any, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and tensor.is_floating_point() and len(watcher.modules) > 1:
            watcher.provenance.has_lent |= not watcher.is_paused
        return method(tensor, *args, **options)

    return lend
