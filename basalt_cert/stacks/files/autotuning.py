"""Triton's autotuner picks a configuration by timing, so any of them may run. Each is tried as a schedule."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _name(tuner: Any, config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return f"{tuner.base_fn.__name__}({', '.join(f'{key}={value}' for key, value in settings.items())})"


@contextmanager
def autotuned_as(schedule: str | None) -> Iterator[dict[str, None]]:
    """Gives the names of the configurations that the launches inside could have had."""
    seen: dict[str, None] = {}
    if not (module := sys.modules.get("triton.runtime.autotuner")):
        yield seen
        return
    run = module.Autotuner.run

    def run_one(tuner: Any, *args: Any, **options: Any) -> Any:
        tuner.nargs, every = dict(zip(tuner.arg_names, args, strict=False)), tuner.configs
        allowed = {_name(tuner, config): config for config in tuner.prune_configs(options)}
        seen.update(dict.fromkeys(allowed if len(allowed) > 1 else ()))
        # The interpreter cannot time anything, and so takes the first.
        usual = [*allowed.values()][:1] if module.knobs.runtime.interpret else every
        try:
            tuner.configs = [allowed[schedule]] if schedule in allowed else usual
            return run(tuner, *args, **options)
        except module.OutOfResources:  # The autotuner would never pick it on this device.
            tuner.configs = usual
            return run(tuner, *args, **options)
        finally:
            tuner.configs = every

    module.Autotuner.run = run_one
    try:
        yield seen
    finally:
        module.Autotuner.run = run
