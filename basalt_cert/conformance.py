"""`assert_conforms`: the contracts, for one function, inside a user's own test."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from basalt_cert.contract.loader import load_suite, select
from basalt_cert.contract.plan import checks_of
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import HOST
from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.ops import OPS
from basalt_cert.render.words import problem_lines
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.check import Checker
from basalt_cert.runner.discover import inventory_for
from basalt_cert.runner.local import LocalWorker
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.settings import Settings
from basalt_cert.runner.worker import Worker
from basalt_cert.stacks.catalogue import FILE
from basalt_cert.stacks.model import StackSpec
from basalt_cert.stacks.own import own_stack

_MOST_SHOWN = 5


def assert_conforms(
    fn: Callable[..., Any],
    op: str,
    *,
    arrays: str = "numpy",
    dtypes: Sequence[object] | str = ("float32",),
    declares: Mapping[str, object] | None = None,
    contracts: Sequence[str] | str = (),
    level: Literal["quick", "standard", "thorough"] = "standard",
    device: str | int | None = None,
    seed: int | None = None,
) -> None:
    """Raise AssertionError, with witnesses, unless `fn` meets every contract that covers `op`.

    `arrays`, `dtypes` and `declares` are as ARRAYS, DTYPES and DECLARES in a stack file. `fn` runs in this
    process, so closures and debuggers work, and there is no time limit. Bad arguments raise ValueError.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    try:
        if op not in OPS:
            raise InputError(unknown("op", op, OPS))
        if level not in ("quick", "standard", "thorough"):
            raise InputError(unknown("level", level, ("quick", "standard", "thorough")))
        suite = select(load_suite(), [contracts] if isinstance(contracts, str) else contracts)
        wanted = str(device if device is not None else HOST if arrays in ("numpy", "torch", "jax") else 0)
        with Worker() as finder:
            chosen = inventory_for(wanted, finder).pick(wanted)
        names = {op: fn, "ARRAYS": arrays, "DTYPES": dtypes, "DECLARES": dict(declares or {})}
        worker = LocalWorker(own_stack(names, chosen, "the argument `declares`"))
    except InputError as error:
        raise ValueError(str(error)) from None

    settings = Settings(level) if seed is None else Settings(level, seed)
    stack = RemoteStack(worker, StackSpec(FILE), host_device() if worker.on_host else chosen)
    stack.declarations = stack.info.declarations
    calibrator = Calibrator(worker, settings)
    checker, checks = Checker(stack, calibrator, settings), []
    for contract in suite:
        if pairs := [pair for pair in checks_of(contract) if stack.offers(*pair)]:
            calibration = calibrator.calibrate(contract, host_device())
            if not calibration.calibrated:
                raise AssertionError(f"{contract.id} is uncalibrated here: {calibration.note}")
            checks += [(contract.id, checker.check(contract, *pair)) for pair in pairs]

    wrong = [(name, check) for name, check in checks if check.verdict not in ("pass", "unsupported")]
    if wrong:
        reports = ["\n".join(problem_lines(name, check)) for name, check in wrong[:_MOST_SHOWN]]
        heading = f"{op} does not conform: {len(wrong)} of {len(checks)} checks (seed={settings.seed})"
        raise AssertionError("\n\n".join([heading, *reports]))
    untested = [
        f"{name} {c.dtype}: {c.diagnosis}" for name, c in checks if c.verdict != "pass" and c.op == op
    ]
    if not any(check.verdict == "pass" for _, check in checks):
        raise AssertionError(f"nothing of {op} was judged. {' '.join(untested[:1])}")
    if untested:
        warnings.warn(f"{len(untested)} checks of {op} were not finished. {untested[0]}", stacklevel=2)
