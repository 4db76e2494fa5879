"""Judges every op call that a user's model makes, and tries the contracts at the model's shapes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from basalt_cert.certificate.model import CheckAtShapes, ModelRun, StackRecord
from basalt_cert.contract.fitting import within_budget
from basalt_cert.contract.model import Level
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import cited_declarations, vendor_of
from basalt_cert.diagnose.program_calls import cause_of, witness_of_call
from basalt_cert.diagnose.rivals import Seen
from basalt_cert.errors import DeviceError
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.program_calls import judge_call
from basalt_cert.judge.results import COARSEST_RESOLUTION, Check, Witness
from basalt_cert.judge.tally import Tally
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.ops.aten_names import as_shipped
from basalt_cert.ops.axes import Sizes
from basalt_cert.privacy import scrub, scrubbed
from basalt_cert.runs.checks import Checker
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import Subject, file_record, open_stack
from basalt_cert.runs.suite import Suite
from basalt_cert.stacks.model import StackSpec
from basalt_cert.trials.aten_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import ModelEnd, RunModel
from basalt_cert.worker.remote import PATIENCE

MAX_CALLS = 200_000
MOST_SHAPES = 16  # of one op, that the contracts try
# A larger shape is cut down to so many elements for the contracts, along its shorter axes.
_SHAPE_BUDGETS: dict[Level, int] = {"quick": 1 << 12, "standard": 1 << 15, "thorough": 1 << 22}
_PRODUCTS = ("matmul", "linear", "bmm", "sdpa")
_MEASURED_CALLS = 2  # of an op, in which faults are planted; and more while it has not been found sharp


@dataclass
class _Calls:
    """Those of one op in one dtype."""

    tally: Tally[ProgramCall] = field(default_factory=Tally)
    unjudged: Counter[str] = field(default_factory=Counter)  # by reason
    first_wrong: float = math.inf
    diagnosis: str = ""
    cause: str = ""
    witness: Witness | None = None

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
            return replace(check, diagnosis=self.diagnosis, cause=self.cause, witness=self.witness)
        if reasons := self.reasons():
            return replace(check, verdict="not_run", diagnosis=f"Not judged: {'; '.join(reasons)}.")
        return check


class ModelJudge:
    """With `only`, just the calls of that number are judged."""

    def __init__(self, path: Path, device: Device, seed: int, only: int | None = None) -> None:
        self._path, self._device, self._seed, self._only = path, device, seed, only
        self._declarations = cited_declarations(device, "torch", {"torch": str(torch.__version__)})
        self._by_op: dict[tuple[str, str], _Calls] = {}
        self._number = self._calls = self._draws = 0
        self.shapes: dict[tuple[str, str], list[Sizes]] = {}  # by shipped op and dtype

    def run(self, worker: Worker, seconds: float) -> ModelRun:
        end = ModelEnd(problem=f"it makes more calls than the limit of {MAX_CALLS:,}")
        worker.stop()  # What the model's file does to PyTorch must reach nothing else, and nothing reach it.
        worker.send(RunModel(str(self._path), self._device))
        try:
            while self._calls < MAX_CALLS:
                reply: Recorded | ModelEnd = worker.receive(Recorded | ModelEnd, seconds * PATIENCE)  # type: ignore[arg-type]
                if isinstance(reply, ModelEnd):
                    end = reply
                    break
                self.add(reply)
        except DeviceError as error:
            hint = "; it may have run out of memory" if "SIGKILL" in str(error) else ""
            end = ModelEnd(problem=f"{error}{hint}")
        finally:
            worker.stop()
        return self.result(end)

    def result(self, end: ModelEnd) -> ModelRun:
        by_op = dict(sorted(self._by_op.items(), key=lambda item: (item[1].first_wrong, item[0])))
        record = StackRecord(name=self._path.name, origin="user", declarations=tuple(self._declarations))
        unjudged = Counter[str]()
        for (op, _), calls in by_op.items():
            unjudged.update({f"{op}: {why}": count for why, count in calls.reasons().items()})
        return ModelRun(
            name=scrub(self._path.name),
            vendor=vendor_of(self._device),
            device=self._device,
            stack=file_record(scrubbed(record), self._path, end.dependencies),
            calls=self._calls,
            judged=sum(calls.tally.judged for calls in by_op.values() if not calls.is_blunt),
            checks=tuple(calls.check(*key) for key, calls in by_op.items()),
            unjudged=dict(unjudged),
            draws=self._draws,
            problem=scrub(end.problem),
        )

    def add(self, recorded: Recorded) -> None:
        self._number += recorded.is_numbered
        is_empty = not (recorded.results or recorded.obstacle)
        if is_empty or self._only not in (None, self._number):
            return
        self._calls += 1
        if recorded.is_draw:
            self._draws += 1
            return
        calls = self._by_op.setdefault((recorded.op, recorded.dtype), _Calls())
        shipped, sizes = as_shipped(recorded.op.rpartition(".")[2], recorded.shapes)
        if sizes and sizes not in (known := self.shapes.setdefault((shipped, recorded.dtype), [])):
            known.append(sizes)
        call = ProgramCall(
            f"model/{recorded.op}/{recorded.dtype}/{scrub(self._path.name)}/{self._number}", recorded
        )
        behaviour, tally = self._behaviour(recorded, shipped, sizes), calls.tally
        measure = tally.judged < _MEASURED_CALLS or calls.is_blunt or tally.resolution is None
        result = judge_call(call, behaviour, self._seed, measure)
        if result.reason:
            calls.unjudged[scrub(result.reason)] += 1
            return
        tally.add(result)
        if result.ending == Ending.FAILED and not calls.witness:
            self._accuse(calls, result, behaviour)
        # The tally would keep the tensors of its first calls.
        tally.firsts = {
            ending: Judgement(ProgramCall("", Recorded("", "", "", ())), ending) for ending in tally.firsts
        }
        tally.failures.clear()

    def _accuse(self, calls: _Calls, result: Judgement[ProgramCall], behaviour: Behaviour) -> None:
        call, finding = result.case, result.finding
        seen = Seen(
            call.standard(behaviour), call.args, [each.array() for each in result.calls[0].outcome.results]
        )
        if finding.miss and finding.miss.args:
            seen = Seen(seen.standard, finding.miss.args, finding.miss.results)
        cause, module = cause_of(call.recorded, seen), call.recorded.module or "the model itself"
        calls.first_wrong, calls.cause = self._number, str(cause.key)
        calls.diagnosis = scrub(f"{cause.says} It is first wrong in {module}.".strip())
        calls.witness = scrubbed(witness_of_call(call.id, self._number, call.recorded, finding))

    def _behaviour(self, call: Recorded, shipped: str, sizes: Sizes) -> Behaviour:
        """PyTorch's own declarations for the like shipped op, and what the program has asked for."""
        declared = [each for each in self._declarations if each.sizes.items() <= sizes.items()]
        multiplies = shipped in _PRODUCTS or any(
            word in call.op for word in ("attention", "encoder", "compiled")
        )
        if multiplies and call.input_precision not in ("", "float32"):
            declared.append(Declaration("input_precision", call.input_precision, "", ("*",), ("float32",)))
        return behaviour_of(declared, shipped or ("matmul" if multiplies else ""), call.dtype)


def checks_at_shapes(
    judge: ModelJudge,
    device: Device,
    worker: Worker,
    suite: Suite,
    calibrator: Calibrator,
    settings: Settings,
) -> Iterator[CheckAtShapes]:
    """PyTorch's own ops, as they come, with none of what the model's file may have done to them."""
    if not judge.shapes:
        return
    stack = open_stack(worker, Subject(StackSpec("torch"), device), suite.catalogue, settings.call_seconds)
    calibrated: dict[str, bool] = {}
    for slot in (slot for slot in suite.slots if slot.selected and stack.offers(slot.op, slot.dtype)):
        op, contract = suite.catalogue[slot.op], suite.contracts[slot.contract]
        budget, given = _SHAPE_BUDGETS[settings.level], judge.shapes.get((slot.op, slot.dtype), ())
        cut = (within_budget(op, op.fit({**op.friendly, **sizes}), budget) for sizes in given)
        shapes = {",".join(f"{axis}={size}" for axis, size in sizes.items()): sizes for sizes in cut}
        names = list(shapes)[:MOST_SHAPES]
        if names and contract.id not in calibrated:
            calibrated[contract.id] = calibrator.calibrate(contract, host_device()).calibrated
        if names and calibrated[contract.id]:
            checker = Checker(stack, calibrator, settings, {op.name: tuple(shapes[n] for n in names)}, True)
            if (check := checker.check(contract, op, slot.dtype)).cases or check.witness:
                yield CheckAtShapes(
                    contract=contract.id, shapes=tuple(f"{op.name}:{name}" for name in names), check=check
                )
