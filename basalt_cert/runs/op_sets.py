"""Judges a library's own ops, by their own names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from basalt_cert.privacy import scrub
from basalt_cert.runs.searching import op_set_of
from basalt_cert.runs.settings import Selection, Settings
from basalt_cert.runs.subjects import Subject
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import ListOwnOps, ModelEnd, Names, RunOwnOp
from basalt_cert.worker.remote import LOAD_SECONDS, PATIENCE

_HOSTILE = ("C-PRC-02", "C-EXC-01")
_DTYPES = {"aten": ("float32", "bfloat16"), "onnx": ("float32", "float16")}


def chosen_ops(subject: Subject, selection: Selection, level: str, worker: Worker) -> list[str]:
    op_set = op_set_of(subject)
    patterns = [each.lower() for each in selection.ops if each.lower().startswith(f"{op_set}.")]
    if not (patterns or (op_set and level == "thorough" and not selection.ops)):
        return []
    names = worker.ask(ListOwnOps(op_set), Names, PATIENCE * LOAD_SECONDS).names
    for pattern in (each for each in patterns if not any(fnmatchcase(name.lower(), each) for name in names)):
        raise InputError(unknown("op", pattern, names))
    return [name for name in names if any(fnmatchcase(name.lower(), each) for each in patterns or ["*"])]


def checks_of_op(
    subject: Subject,
    op: str,
    dtypes: Sequence[str],
    declarations: Sequence[Declaration],
    settings: Settings,
    worker: Worker,
) -> Iterator[tuple[str, Check]]:
    """Each with its contract. A call that could not be judged is counted as withheld."""
    for dtype in dtypes or _DTYPES[op_set_of(subject)]:
        tallies, reasons = (
            defaultdict[tuple[str, str], Tally[ProgramCall]](Tally),
            dict[tuple[str, str], str](),
        )
        worker.send(RunOwnOp(subject.spec, subject.device, op, dtype, settings.level, settings.seed))
        is_trusted, seconds = True, settings.call_seconds * PATIENCE
        try:
            while isinstance(recorded := worker.receive(Recorded | ModelEnd, seconds), Recorded):  # type: ignore[arg-type]
                key = recorded.module, f"{op}_backward" if recorded.is_backward else op
                number = tallies[key].counts.total() + 1 if recorded.module else 0
                call = ProgramCall(
                    f"{key[0]}/{key[1]}/{dtype}/{number}", recorded, is_hostile=key[0] in _HOSTILE
                )
                if recorded.is_draw or (recorded.module and not is_trusted):
                    continue
                result = judge_call(call, _behaviour(recorded, declarations), settings.seed, number == 1)
                if not recorded.module:
                    is_trusted = result.ending == Ending.HELD
                    continue
                if call.is_hostile and not _knows_hostile_values(result):
                    continue
                tallies[key].add(result)
                reasons[key] = result.reason or reasons.get(key, "")
        except DeviceError as error:
            witness = Witness(
                case=f"C-PRC-01/{op}/{dtype}/0", fault="error", detail="No result came back to be judged."
            )
            yield (
                "C-PRC-01",
                Check(op=op, dtype=dtype, verdict="error", diagnosis=scrub(f"{error}."), witness=witness),
            )
            continue
        if not any(tally.counts for tally in tallies.values()):
            why = "Not judged: the library ran no call of it in this dtype that has a trusted reference."
            yield "C-PRC-01", Check(op=op, dtype=dtype, verdict="unsupported", diagnosis=why)
        for (contract, name), tally in tallies.items():
            if tally.counts:
                yield contract, _check(name, dtype, tally, reasons.get((contract, name), ""), declarations)


def _knows_hostile_values(result: Judgement[ProgramCall]) -> bool:
    """An op's assumed accuracy says nothing of them, and ONNX's evaluator may lose a NaN itself."""
    if result.case.library != "onnx":
        return not result.assessment.unruled
    return any(np.isnan(each.value).any() for expected in result.trial.expected for each in expected.limits)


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
