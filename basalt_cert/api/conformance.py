"""`assert_conforms`: the contracts, for one function, inside a user's own test."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

from basalt_cert.contract.model import LEVELS
from basalt_cert.contract.plan import Choices
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import HOST
from basalt_cert.diagnose.defects import defects_in
from basalt_cert.errors import InputError, unknown
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.results import Calibration, Check, resolutions
from basalt_cert.ops.catalogue import Catalogue, shipped_ops
from basalt_cert.ops.examples.definition import require_same_draws
from basalt_cert.ops.model import Op
from basalt_cert.ops.users import REFERENCE_ARRAYS, Definition, blaming, definition_of, ops_of
from basalt_cert.render import words
from basalt_cert.runs.checks import CUT_GRADIENT, Checker
from basalt_cert.runs.conclusions import inconclusive
from basalt_cert.runs.discover import inventory_for
from basalt_cert.runs.settings import Selection, Settings, seed_or_fresh
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.runs.suite import Suite, open_suite
from basalt_cert.stacks.files.settings import own_stack
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.trials.store import shared_store
from basalt_cert.worker.process import InProcess, Worker
from basalt_cert.worker.serve import Kernels

_MOST_SHOWN = 5
Checks: TypeAlias = list[tuple[str, Check]]


@dataclass(frozen=True)
class Conformance:
    """What a kernel that conforms was shown to do."""

    checks: tuple[tuple[str, Check], ...]  # each with its contract
    not_applied: tuple[str, ...]  # the contracts that the op, or its example, gave no case
    seed: int

    @property
    def resolution(self) -> float | None:
        """The smallest relative error that would have been caught in every dtype and result. 0.01 is 1%."""
        return max(resolutions(check for _, check in self.checks).values(), default=None)

    def __repr__(self) -> str:
        checks = [check for _, check in self.checks]
        passed = words.plural(sum(check.verdict == "pass" for check in checks), "check")
        lines = [f"Passed {passed}. {words.sharpness(checks)}".strip(), *words.judging_notes(checks)]
        if untested := dict.fromkeys(each for check in checks for each in check.untested):
            lines.append(f"Not tried: {', '.join(untested)}.")
        if self.not_applied:
            lines.append(f"Did not apply: {', '.join(self.not_applied)}.")
        return "\n".join(lines)


def assert_conforms(
    fn: Callable[..., Any],
    op: str | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    args: Sequence[Any] | Callable[[Any], Sequence[Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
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
    """Hold `fn` to every contract that applies to its op, and return what was judged, and how sharply.

    The op is a shipped one, named by `op`, or is defined by a `reference`, as for `@op`: with an example of
    its `args` and `kwargs`, or with a signature of `inputs` and `sizes`. `arrays`, `dtypes`, `declares` and
    `domain` are as in a stack file. `fn` runs in this process, so closures and debuggers work, and there is
    no time limit.

    Raises AssertionError, with witnesses, if `fn` breaks a contract, or if its values could not be judged.
    Raises ValueError for bad arguments.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    try:
        if level not in LEVELS:
            raise InputError(unknown("level", level, LEVELS))
        # The reference takes PyTorch's or JAX's arrays if the kernel does, and NumPy's for any other kind.
        kind = arrays if arrays in REFERENCE_ARRAYS else "numpy"
        tested, catalogue = _op_under_test(op, Definition(reference, inputs, kind, sizes, args, kwargs))  # type: ignore[arg-type]
        name, settings = tested.name, Settings(level, seed_or_fresh(seed))
        names = {name: fn, "OFFERS": [name], "ARRAYS": arrays or tested.arrays, "DTYPES": dtypes}
        names |= {"DECLARES": dict(declares or {}), "DOMAIN": {} if domain is None else {name: domain}}
        if example := tested.example:
            with blaming(name, example.reference):
                require_same_draws(example, fn)
            names |= {name: example.flat(fn), "ARRAYS": example.call().kind}
            device = example.call().device if device is None else device
        selection = Selection(contracts=(contracts,) if isinstance(contracts, str) else tuple(contracts))
        suite = open_suite(selection, catalogue)
        checks = _checks(names, suite, settings, device)
    except InputError as error:
        raise ValueError(str(error) + _hint(str(error), arrays)) from None

    _require_passes(tested, checks, settings, arrays)
    if strict and (objections := words.strict_objections([check for _, check in checks])):
        raise AssertionError(f"{name} does not conform strictly. {' '.join(objections)}")
    for remark in _remarks(tested, checks):
        warnings.warn(remark, stacklevel=2)
    applied = {contract for contract, check in checks if check.verdict == "pass"}
    left = [f"{c} ({suite.contracts[c].terms.title})" for c in suite.selected if c not in applied]
    return Conformance(tuple(checks), tuple(left), settings.seed)


def _require_passes(op: Op, checks: Checks, settings: Settings, arrays: str | None) -> None:
    __tracebackhide__ = True
    if wrong := [pair for pair in checks if pair[1].verdict not in ("pass", "unsupported")]:
        heading = f"{op.name} does not conform: {len(wrong)} of {len(checks)} checks (seed={settings.seed})"
        reports = [_report(*defect.checks[0], defect.contracts, settings) for defect in defects_in(wrong)]
        raise AssertionError("\n\n".join([heading, *reports[:_MOST_SHOWN]]) + _hint(reports[0], arrays))
    why = " ".join(_unfinished(checks)[:1])
    if not any(check.verdict == "pass" for _, check in checks):
        raise AssertionError(f"nothing of {op.name} was judged. {why}")
    for kernel, reason in inconclusive((check for _, check in checks), is_users=True).items():
        raise AssertionError(f"no conclusion on {kernel}: {reason}. {why}".strip())
    # An example says which gradients its callers need. A signature does not.
    for said in _cut_gradients(checks) if op.example else ():
        raise AssertionError(f"{op.name} does not conform. {said}")


def _unfinished(checks: Checks) -> list[str]:
    return [f"{contract} {c.dtype}: {c.diagnosis}" for contract, c in checks if c.declined or c.excused]


def _cut_gradients(checks: Checks) -> list[str]:
    return [check.diagnosis for _, check in checks if check.diagnosis.startswith(CUT_GRADIENT)][:1]


def _remarks(op: Op, checks: Checks) -> Iterator[str]:
    yield from filter(None, [op.remark, *_cut_gradients(checks)])
    if unfinished := _unfinished(checks):
        yield f"{len(unfinished)} checks of {op.name} were not finished. {unfinished[0]}"


def _hint(problem: str, arrays: str | None) -> str:
    is_forgotten = not arrays and "numpy.ndarray" in problem
    return '\nIt was given NumPy arrays. For tensors, pass arrays="torch".' if is_forgotten else ""


def _op_under_test(op: str | None, given: Definition) -> tuple[Op, Catalogue]:
    if given.reference is None:
        if op is None or given.is_described:
            raise InputError(
                "give either op=, the name of a shipped op, or reference= with its args= or inputs="
            )
        if op not in shipped_ops():
            raise InputError(unknown("op", op, shipped_ops()))
        return shipped_ops()[op], shipped_ops()
    definition = given if given.is_described else definition_of(given.reference) or given
    name = op or ("kernel" if getattr(given.reference, "__name__", "") == "<lambda>" else definition.name)
    ops = ops_of(definition, f"my_{name}" if name in shipped_ops() else name)
    return ops[0], {**shipped_ops(), **{each.name: each for each in ops}}


def _checks(names: Mapping[str, Any], suite: Suite, settings: Settings, device: str | int | None) -> Checks:
    catalogue, library = suite.catalogue, libraries().get(str(names["ARRAYS"]).lower())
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
