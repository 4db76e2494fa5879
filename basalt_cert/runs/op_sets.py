"""Judges a library's own ops, by their own names."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
from msgspec.structs import replace

from basalt_cert.diagnose.program_calls import explained, severity_of_call, witness_of_call
from basalt_cert.errors import DeviceError, InputError, unknown
from basalt_cert.judge.program_calls import judge_call
from basalt_cert.judge.results import Check, Witness
from basalt_cert.judge.tally import Tally
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.ops.aten_names import declared_as
from basalt_cert.ops.signature import WHOLE_DTYPES
from basalt_cert.privacy import scrub
from basalt_cert.runs.searching import op_set_of
from basalt_cert.runs.settings import Selection, Settings
from basalt_cert.runs.subjects import Subject
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import ListOwnOps, ModelEnd, Names, RunOwnOp
from basalt_cert.worker.remote import LOAD_SECONDS, PATIENCE

_VALUES, _HOSTILE = "C-PRC-01", ("C-PRC-02", "C-EXC-01")
_QUICK_DTYPES = {
    "aten": ("float32", "bfloat16", "int64"),
    "onnx": ("float32", "float16", "int64", "int32", "uint8", "bool"),
}
_MORE_DTYPES = {"aten": ("float16", "int8", "uint8", "bool", "complex64"), "onnx": ("int8", "uint64")}
_WIDEST = ("float64", *WHOLE_DTYPES)


def chosen_ops(subject: Subject, selection: Selection, level: str, worker: Worker) -> list[str]:
    op_set = op_set_of(subject)
    patterns = [each for each in selection.ops if each.lower().startswith(f"{op_set}.")]
    if not (patterns or (op_set and level == "thorough" and not selection.ops)):
        return []
    names = worker.ask(ListOwnOps(op_set), Names, PATIENCE * LOAD_SECONDS).names
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name.lower(), pattern.lower())}):
            raise InputError(unknown("op", pattern, names))
        chosen |= matches
    return sorted(chosen)


def checks_of_op(
    subject: Subject,
    op: str,
    dtypes: Sequence[str],
    declarations: Sequence[Declaration],
    settings: Settings,
    worker: Worker,
) -> Iterator[tuple[str, Check]]:
    """Each with its contract. Of the usual dtypes, those that the op does not take are left out."""
    usual: tuple[str, ...] = _QUICK_DTYPES[op_set_of(subject)]
    if settings.level != "quick":
        usual += _MORE_DTYPES[op_set_of(subject)]
    is_judged = False
    for dtype in dtypes or usual:
        order = RunOwnOp(subject.spec, subject.device, op, dtype, settings.level, settings.seed)
        try:
            checks = _checks(_calls(order, worker, settings), order, declarations)
        except DeviceError as error:
            checks = [(_VALUES, _lost(order, error))]
        is_judged |= bool(checks)
        yield from checks or ([(_VALUES, _unsupported(op, dtype))] if dtypes else [])
    if not (is_judged or dtypes):
        yield _VALUES, _unsupported(op, usual[0])


def _calls(order: RunOwnOp, worker: Worker, settings: Settings) -> Iterator[Recorded]:
    worker.send(order)
    seconds = settings.call_seconds * PATIENCE
    while isinstance(recorded := worker.receive(Recorded | ModelEnd, seconds), Recorded):  # type: ignore[arg-type]
        if not recorded.is_draw:
            yield recorded


def _checks(
    calls: Iterable[Recorded], order: RunOwnOp, declarations: Sequence[Declaration]
) -> list[tuple[str, Check]]:
    """A call that could not be judged is counted as withheld."""
    tallies, reasons = defaultdict[tuple[str, str], Tally[ProgramCall]](Tally), dict[tuple[str, str], str]()
    is_trusted = True  # The reference has met the result that was published for this sample, if there is one.
    for recorded in calls:
        if recorded.module and not is_trusted:
            continue
        key = recorded.module, f"{order.op}_backward" if recorded.is_backward else order.op
        number = tallies[key].counts.total() + 1 if recorded.module else 0
        call = ProgramCall(f"{key[0]}/{key[1]}/{order.dtype}/{number}", recorded)
        call = dataclasses.replace(call, is_hostile=key[0] in _HOSTILE and not call.is_whole)
        result = judge_call(call, _behaviour(recorded, declarations), order.seed, number == 1)
        if not recorded.module:
            is_trusted = result.ending == Ending.HELD
        elif not call.is_hostile or _knows_hostile_values(result):
            if _is_its_own_reference(result, order):
                result = Judgement(call, Ending.WITHHELD, reason="its only reference is the same kernel")
            tallies[key].add(result)
            reasons[key] = result.reason or reasons.get(key, "")
    return [
        (contract, _check(name, order.dtype, tally, reasons[contract, name], declarations))
        for (contract, name), tally in tallies.items()
        if tally.counts
    ]


def _is_its_own_reference(result: Judgement[ProgramCall], order: RunOwnOp) -> bool:
    """With no rule, an ATen op is held to its widest form on the host, and a call may be just that."""
    is_plain = result.case.recorded.device == "cpu" and order.spec.mode != "compile"
    is_widest = order.dtype in _WIDEST and all(y.dtype in _WIDEST for y in result.case.recorded.results)
    return bool(result.assessment.unruled) and is_plain and is_widest and result.ending == Ending.HELD


def _lost(order: RunOwnOp, error: DeviceError) -> Check:
    case = f"{_VALUES}/{order.op}/{order.dtype}/0"
    witness = Witness(case=case, fault="error", detail="No result came back to be judged.")
    return Check(
        op=order.op, dtype=order.dtype, verdict="error", diagnosis=scrub(f"{error}."), witness=witness
    )


def _unsupported(op: str, dtype: str) -> Check:
    why = "Not judged: the library ran no call of it in this dtype that has a trusted reference."
    return Check(op=op, dtype=dtype, verdict="unsupported", diagnosis=why)


def _knows_hostile_values(result: Judgement[ProgramCall]) -> bool:
    """An op's assumed accuracy says nothing of them, and ONNX's evaluator may lose a NaN itself."""
    if result.case.library != "onnx":
        return not result.assessment.unruled
    expectations = filter(None, result.trial.expected)
    return any(np.isnan(each.value).any() for expected in expectations for each in expected.limits)


def _behaviour(call: Recorded, declarations: Sequence[Declaration]) -> Behaviour:
    declared = [each for each in declarations if not each.sizes]
    return behaviour_of([*declared, *call.switches], declared_as(call.op, call.is_backward), call.dtype)


def _check(
    op: str, dtype: str, tally: Tally[ProgramCall], reason: str, declarations: Sequence[Declaration]
) -> Check:
    # Its cases follow the seed, so no other run has them.
    check = replace(tally.check(op, dtype), fixed_inputs_digest="", fixed_outputs_digest="", failed_cases=())
    if not tally.failure:
        diagnosis = scrub(f"Not judged: {reason or 'no case is sharp'}.")
        return check if check.verdict == "pass" else replace(check, diagnosis=diagnosis)
    failure = tally.gravest.get(True) or tally.failure
    recorded = failure.case.recorded
    behaviour, number = _behaviour(recorded, declarations), int(failure.case.id.rpartition("/")[2])
    cause = explained(failure, behaviour)
    witness = witness_of_call(
        failure.case.id, number, replace(recorded, module=recorded.op), failure.finding, True
    )
    severity = "fragile" if failure.case.is_hostile else severity_of_call(failure, behaviour)
    return replace(check, diagnosis=cause.says, cause=str(cause.key), witness=witness, severity=severity)
