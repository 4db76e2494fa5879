"""Sees each launch of a Triton kernel, compiled or interpreted."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, TypeAlias
from unittest.mock import patch

from basalt_cert.imports import after_import

# It is given the kernel's name, its arguments by name, and the launch itself, whose result it returns.
Launcher: TypeAlias = Callable[[str, dict[str, Any], Callable[[], Any]], Any]
_KERNELS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


def on_each_launch(launcher: Launcher, hooks: ExitStack) -> None:
    """Until `hooks` is closed, whether or not Triton has been imported yet."""

    def hook(name: str, module: Any) -> None:
        run = getattr(module, name).run

        @wraps(run)
        def launch(kernel: Any, *args: Any, **options: Any) -> Any:
            if options.get("warmup"):
                return run(kernel, *args, **options)
            given = dict(zip(kernel.arg_names, args, strict=False))
            given |= {key: each for key, each in options.items() if key in kernel.arg_names}
            return launcher(kernel.fn.__name__, given, partial(run, kernel, *args, **options))

        hooks.enter_context(patch.object(getattr(module, name), "run", launch))

    for module, name in _KERNELS.items():
        hooks.callback(after_import(module, partial(hook, name)))
