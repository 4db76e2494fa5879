"""Judges every op call that a user's model or program makes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from basalt_cert.certificate.model import ModelRun, StackRecord
from basalt_cert.certificate.trace import FAILED, HELD, UNJUDGED, Tracer
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.diagnose.program_calls import explained, severity_of_call, witness_of_call
from basalt_cert.files import text_digest
from basalt_cert.judge.program_calls import judge_call
from basalt_cert.judge.results import COARSEST_RESOLUTION, GRAVEST_FIRST, Check, Severity, Witness
from basalt_cert.judge.tally import Tally
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.ops.aten_names import as_shipped, declared_as
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.users import Definition
from basalt_cert.privacy import scrub, scrubbed
from basalt_cert.trials.collectives import as_one_call
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded, Share, Weights
from basalt_cert.worker.protocol import ModelEnd

_MOST_FAILED_CALLS = 64  # of an op, that a later run is compared with
MOST_SHAPES = 16  # of one op, that the contracts try
_MEASURED_CALLS = 2  # of an op, in which faults are planted; and more while it has not been found sharp


@dataclass
class _Calls:
    """Those of one op in one dtype."""

    tally: Tally[ProgramCall] = field(default_factory=Tally)
    unjudged: Counter[str] = field(default_factory=Counter)  # by reason
    first_wrong: float = math.inf
    module: str = ""  # of the first call that was not judged
    diagnosis: str = ""
    cause: str = ""
    witness: Witness | None = None
    severity: Severity = "imprecise"

    @property
    def is_blunt(self) -> bool:
        return (self.tally.resolution or 0) > COARSEST_RESOLUTION and not self.witness

    def reasons(self) -> Counter[str]:
        blunt = {"an error of 10% in them would not have been caught": self.tally.judged}
        return self.unjudged + Counter(blunt if self.is_blunt else {})

    def check(self, op: str, dtype: str) -> Check:
        check = replace(self.tally.check(op, dtype), withheld=self.unjudged.total())
        check = replace(check, inputs_digest="", outputs_digest="", cases_digest=f"{check.cases} calls")
        if self.witness:
            return replace(
                check,
                diagnosis=self.diagnosis,
                cause=self.cause,
                witness=self.witness,
                severity=self.severity,
            )
        if reasons := self.reasons():
            return replace(check, verdict="not_run", diagnosis=f"Not judged: {'; '.join(reasons)}.")
        return check


class ModelJudge:
    """Takes the reports of one program. With `only`, just the calls of that number are judged."""

    def __init__(
        self,
        name: str,
        device: Device,
        seed: int,
        declarations: Sequence[Declaration],
        definitions: Mapping[str, Definition] | None = None,
        only: int | None = None,
    ) -> None:
        self.name, self.device, self._seed, self._only = scrub(name), device, seed, only
        self.declarations, self._definitions = declarations, definitions or {}
        self._by_op: dict[tuple[str, str], _Calls] = {}
        self._shares: dict[str, list[Share]] = {}  # of collectives that some ranks have yet to report
        self._number = self._calls = self._draws = 0
        self._tracer, self._weights = Tracer(), ""
        self.shapes: dict[tuple[str, str], list[Sizes]] = {}  # by shipped op and dtype

    @property
    def progress(self) -> str:
        judged = sum(calls.tally.judged for calls in self._by_op.values())
        faults = sum(bool(calls.witness) for calls in self._by_op.values())
        return f"calls judged: {judged:,} of {self._calls:,}; wrong ops: {faults}"

    def take(self, report: Recorded | Share | Weights) -> None:
        if isinstance(report, Weights):
            self._weights = text_digest(self._weights + report.digest)
        elif isinstance(report, Recorded):
            self._add(report)
        else:
            self._shares.setdefault(report.key, []).append(report)
            if len(self._shares[report.key]) == report.ranks:
                self._add(as_one_call(self._shares.pop(report.key)))

    def result(self, record: StackRecord, end: ModelEnd) -> ModelRun:
        for [share, *_] in self._shares.values():
            self._add(
                Recorded(share.op, share.module, share.sent.dtype, (), obstacle="not every rank was seen")
            )
        by_op = dict(sorted(self._by_op.items(), key=lambda item: (item[1].first_wrong, item[0])))
        unjudged = Counter[str]()
        for (op, _), calls in by_op.items():
            unjudged.update({f"{op}: {why}": count for why, count in calls.reasons().items()})
        return ModelRun(
            name=self.name,
            vendor=vendor_of(self.device),
            device=self.device,
            stack=replace(record, declarations=tuple(self.declarations)),
            calls=self._calls,
            judged=sum(calls.tally.judged for calls in by_op.values() if not calls.is_blunt),
            checks=tuple(calls.check(*key) for key, calls in by_op.items()),
            unjudged=dict(unjudged),
            draws=self._draws,
            problem=scrub(end.problem),
            past_limit=end.past_limit,
            weights=self._weights,
            trace=scrubbed(self._tracer.trace()),
        )

    def _add(self, recorded: Recorded) -> None:
        self._number += recorded.is_numbered
        is_empty = not (recorded.results or recorded.obstacle)
        if is_empty or self._only not in (None, self._number):
            return
        self._calls += 1
        if recorded.is_draw:
            self._draws += 1
            return
        calls, name = (
            self._by_op.setdefault((recorded.op, recorded.dtype), _Calls()),
            recorded.op.rpartition(".")[2],
        )
        shipped, sizes = as_shipped(name, recorded.shapes)
        known = self.shapes.setdefault((shipped, recorded.dtype), []) if sizes else []
        if sizes not in known and len(known) < MOST_SHAPES:
            known.append(sizes)
        case = f"model/{recorded.op}/{recorded.dtype}/{self.name}/{self._number}"
        call = ProgramCall(case, recorded, self._definitions.get(name))
        behaviour, tally = self._behaviour(recorded, sizes), calls.tally
        measure = tally.judged < _MEASURED_CALLS or calls.is_blunt or tally.resolution is None
        result = judge_call(call, behaviour, self._seed, measure)
        self._tracer.add(
            recorded, UNJUDGED if result.reason else FAILED if result.ending == Ending.FAILED else HELD
        )
        if result.reason:
            calls.module = calls.module or (recorded.module if recorded.steps else "")
            calls.unjudged[
                scrub(f"{result.reason} (first in {calls.module})" if calls.module else result.reason)
            ] += 1
            return
        tally.add(result)
        if result.ending == Ending.FAILED and not calls.witness:
            self._accuse(calls, result, behaviour)
        if any(result is each for each in tally.gravest.values()) and calls.severity != "wrong":
            calls.severity = min(calls.severity, severity_of_call(result, behaviour), key=GRAVEST_FIRST.index)
        # The tally would keep the tensors of its first calls, and a line for each wrong one.
        tally.firsts = {
            ending: Judgement(ProgramCall("", Recorded("", "", "", ())), ending) for ending in tally.firsts
        }
        tally.failures.clear()
        del tally.failed_cases[_MOST_FAILED_CALLS:]

    def _accuse(self, calls: _Calls, result: Judgement[ProgramCall], behaviour: Behaviour) -> None:
        call, finding = result.case, result.finding
        cause, module = explained(result, behaviour), call.recorded.module or "the model itself"
        calls.first_wrong, calls.cause = self._number, str(cause.key)
        calls.diagnosis = scrub(f"{cause.says} It is first wrong in {module}.".strip())
        calls.witness = scrubbed(witness_of_call(call.id, self._number, call.recorded, finding))

    def _behaviour(self, call: Recorded, sizes: Sizes) -> Behaviour:
        """The library's own declarations for the like shipped op, and the program's switches."""
        declared = [each for each in self.declarations if each.sizes.items() <= sizes.items()]
        return behaviour_of([*declared, *call.switches], declared_as(call.op, call.is_backward), call.dtype)
