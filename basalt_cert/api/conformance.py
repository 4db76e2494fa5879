"""`assert_conforms`: the contracts, for one function, inside a user's own test."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from basalt_cert.contract.model import LEVELS
from basalt_cert.contract.plan import Choices
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import HOST
from basalt_cert.diagnose.defects import defects_in
from basalt_cert.errors import InputError, unknown
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.results import Calibration, Check, resolutions
from basalt_cert.ops.catalogue import Catalogue, shipped_ops
from basalt_cert.ops.users import Definition, definition_of, ops_of
from basalt_cert.render import words
from basalt_cert.runs.checks import Checker
from basalt_cert.runs.conclusions import inconclusive
from basalt_cert.runs.discover import inventory_for
from basalt_cert.runs.settings import Selection, Settings, seed_or_fresh
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.runs.suite import open_suite
from basalt_cert.stacks.files.settings import own_stack
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.trials.store import shared_store
from basalt_cert.worker.process import InProcess, Worker
from basalt_cert.worker.serve import Kernels

_MOST_SHOWN = 5


@dataclass(frozen=True)
class Conformance:
    """What a kernel that conforms was shown to do."""

    checks: tuple[tuple[str, Check], ...]  # each with its contract
    seed: int

    @property
    def resolution(self) -> float | None:
        """The smallest relative error that would have been caught in every dtype and result. 0.01 is 1%."""
        return max(resolutions(check for _, check in self.checks).values(), default=None)

    def __repr__(self) -> str:
        checks = [check for _, check in self.checks]
        passed = words.plural(sum(check.verdict == "pass" for check in checks), "check")
        return " ".join([f"Passed {passed}.", words.sharpness(checks), *words.judging_notes(checks)]).strip()


def assert_conforms(
    fn: Callable[..., Any],
    op: str | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    inputs: Mapping[str, object] | None = None,
    sizes: Mapping[str, object] | None = None,
    arrays: str | None = None,
    dtypes: Sequence[object] | str = ("float32",),
    declares: Mapping[str, object] | None = None,
    domain: Mapping[str, object] | None = None,
    contracts: Sequence[str] | str = (),
    level: Literal["quick", "standard", "thorough"] = "standard",
    device: str | int | None = None,
    seed: int | None = None,
    strict: bool = False,
) -> Conformance:
    """Raise AssertionError, with witnesses, unless `fn` meets every contract that applies to its op.

    The op is a shipped one, named by `op`, or is defined by a `reference` with its `inputs` and `sizes`, as
    for `@op`. `arrays`, `dtypes`, `declares` and `domain` are as in a stack file. `fn` runs in this process,
    so closures and debuggers work, and there is no time limit. Bad arguments raise ValueError.

    Returns what was judged, and how sharply. If the values could not be judged, that is an AssertionError too.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    try:
        if level not in LEVELS:
            raise InputError(unknown("level", level, LEVELS))
        name, catalogue = _op_under_test(op, reference, inputs, sizes, arrays)
        settings, kind = Settings(level, seed_or_fresh(seed)), arrays or catalogue[name].arrays
        names = {
            name: fn,
            "OFFERS": [name],
            "ARRAYS": kind,
            "DTYPES": dtypes,
            "DECLARES": dict(declares or {}),
        }
        names["DOMAIN"] = {} if domain is None else {name: domain}
        selection = Selection(contracts=(contracts,) if isinstance(contracts, str) else tuple(contracts))
        checks = _checks(names, catalogue, selection, settings, device)
    except InputError as error:
        raise ValueError(str(error) + _hint(str(error), arrays)) from None

    if wrong := [
        (contract, check) for contract, check in checks if check.verdict not in ("pass", "unsupported")
    ]:
        heading = f"{name} does not conform: {len(wrong)} of {len(checks)} checks (seed={settings.seed})"
        reports = [_report(*defect.checks[0], defect.contracts, settings) for defect in defects_in(wrong)]
        raise AssertionError("\n\n".join([heading, *reports[:_MOST_SHOWN]]) + _hint(reports[0], arrays))
    untested = [f"{contract} {c.dtype}: {c.diagnosis}" for contract, c in checks if c.declined or c.excused]
    if not any(check.verdict == "pass" for _, check in checks):
        raise AssertionError(f"nothing of {name} was judged. {' '.join(untested[:1])}")
    for kernel, why in inconclusive((check for _, check in checks), is_users=True).items():
        raise AssertionError(f"no conclusion on {kernel}: {why}. {' '.join(untested[:1])}".strip())
    if strict and (objections := words.strict_objections([check for _, check in checks])):
        raise AssertionError(f"{name} does not conform strictly. {' '.join(objections)}")
    if remark := catalogue[name].remark:
        warnings.warn(remark, stacklevel=2)
    if untested:
        warnings.warn(f"{len(untested)} checks of {name} were not finished. {untested[0]}", stacklevel=2)
    return Conformance(tuple(checks), settings.seed)


def _hint(problem: str, arrays: str | None) -> str:
    is_forgotten = not arrays and "numpy.ndarray" in problem
    return '\nIt was given NumPy arrays. For tensors, pass arrays="torch".' if is_forgotten else ""


def _op_under_test(
    op: str | None, reference: Callable[..., Any] | None, inputs: object, sizes: object, arrays: str | None
) -> tuple[str, Catalogue]:
    if reference is None:
        if op is None or inputs is not None or sizes is not None:
            raise InputError("give either op=, the name of a shipped op, or reference= with its inputs=")
        if op not in shipped_ops():
            raise InputError(unknown("op", op, shipped_ops()))
        return op, shipped_ops()
    definition = definition_of(reference) if inputs is None else None
    # The reference takes PyTorch's arrays if the kernel does, and NumPy's for any other kind.
    definition = definition or Definition(reference, inputs, "torch" if arrays == "torch" else "numpy", sizes)
    name = op or ("kernel" if getattr(reference, "__name__", "") == "<lambda>" else definition.name)
    name = f"my_{name}" if name in shipped_ops() else name
    return name, {**shipped_ops(), **{each.name: each for each in ops_of(definition, name)}}


def _checks(
    names: Mapping[str, Any],
    catalogue: Catalogue,
    selection: Selection,
    settings: Settings,
    device: str | int | None,
) -> list[tuple[str, Check]]:
    suite, library = open_suite(selection, catalogue), libraries().get(str(names["ARRAYS"]).lower())
    wanted = str(device if device is not None else HOST if not library or library.runs_on_host else 0)
    with Worker() as finder:
        chosen = inventory_for(wanted, finder).pick(wanted)
    worker = InProcess(
        Kernels(lambda _, on, forms: own_stack(names, on, forms, "the argument `declares`")).answer
    )
    stack = open_stack(worker, Subject(StackSpec(FILE), chosen), catalogue, settings.call_seconds)
    calibrator = Calibrator(worker, catalogue, Choices(settings.level, settings.seed), store=shared_store())
    checker, checks = Checker(stack, calibrator, settings, {}), []
    for contract in suite.contracts.values():
        if slots := [
            s for s in suite.slots if s.contract == contract.id and s.selected and stack.offers(s.op, s.dtype)
        ]:
            calibration = _calibration(contract.id)
            if not calibration.calibrated:
                raise AssertionError(f"{contract.id} is uncalibrated here: {calibration.note}")
            checks += [
                (contract.id, checker.check(contract, catalogue[slot.op], slot.dtype)) for slot in slots
            ]
    return checks


@cache
def _calibration(contract: str) -> Calibration:
    """It is about the contract and the host alone, so once in a process is enough."""
    suite = open_suite(Selection(), shipped_ops())
    calibrator = Calibrator(
        InProcess(Kernels().answer), shipped_ops(), Choices("standard", 0), store=shared_store()
    )
    return calibrator.calibrate(suite.contracts[contract], host_device())


def _report(contract: str, check: Check, contracts: list[str], settings: Settings) -> str:
    lines = words.problem_lines(contract, check)
    if len(contracts) > 1:
        lines.append(f"      also fails {', '.join(contracts[1:])}")
    again = f"contracts={contract!r}, dtypes={check.dtype!r}, level={settings.level!r}, seed={settings.seed}"
    return "\n".join([*lines, f"      to replay it alone, call assert_conforms with {again}"])
