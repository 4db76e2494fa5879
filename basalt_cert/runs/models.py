"""Judges every op call that a user's model makes, and tries the contracts at the model's shapes."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from basalt_cert.certificate.model import CheckAtShapes, ModelRun, StackRecord
from basalt_cert.contract.fitting import within_budget
from basalt_cert.contract.model import Level
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import cited_declarations, vendor_of
from basalt_cert.diagnose.model_calls import cause_of, hidden_narrowing, witness_of_call
from basalt_cert.errors import DeviceError
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.model_calls import NotJudged, arithmetic_of, judge_call
from basalt_cert.judge.results import Check
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.ops.aten_names import as_shipped
from basalt_cert.ops.axes import Sizes
from basalt_cert.privacy import scrub, scrubbed
from basalt_cert.runs.checks import Checker, rounded_ratio
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import Subject, file_record, open_stack
from basalt_cert.runs.suite import Suite
from basalt_cert.stacks.model import StackSpec
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import ModelEnd, OpCall, RunModel
from basalt_cert.worker.remote import PATIENCE

MAX_CALLS = 200_000
MOST_SHAPES = 16  # of one op, that the contracts try
# A larger shape is cut down to so many elements for the contracts, along its shorter axes.
_SHAPE_BUDGETS: dict[Level, int] = {"quick": 1 << 12, "standard": 1 << 15, "thorough": 1 << 22}
_PRODUCTS = ("matmul", "linear", "bmm", "sdpa")


@dataclass
class _Tally:
    """Of the calls of one op in one dtype."""

    check: Check
    unjudged: Counter[str] = field(default_factory=Counter)
    first_wrong: float = math.inf
    worst_ratio: float = 0.0
    inputs: Any = field(default_factory=hashlib.sha256)
    outputs: Any = field(default_factory=hashlib.sha256)

    def result(self) -> Check:
        check = replace(self.check, withheld=self.unjudged.total())
        if not check.cases:
            return replace(check, diagnosis=f"Not judged: {'; '.join(self.unjudged)}.")
        digests = {
            "fixed_inputs_digest": self.inputs.hexdigest(),
            "fixed_outputs_digest": self.outputs.hexdigest(),
        }
        verdict = "fail" if check.failed else "pass"
        return replace(check, verdict=verdict, worst_ratio=rounded_ratio(self.worst_ratio), **digests)


class ModelJudge:
    """With `only`, just the call of that number is judged."""

    def __init__(self, path: Path, device: Device, only: int = 0) -> None:
        self._path, self._device, self._only = path, device, only
        self._declarations = cited_declarations(device, "torch", {"torch": str(torch.__version__)})
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self.shapes: dict[tuple[str, str], list[Sizes]] = {}  # by shipped op and dtype

    def run(self, worker: Worker, seconds: float) -> ModelRun:
        calls, end = 0, ModelEnd(problem=f"it makes more calls than the limit of {MAX_CALLS:,}")
        worker.stop()  # What the model's file does to PyTorch must reach nothing else, and nothing reach it.
        worker.send(RunModel(str(self._path), self._device))
        try:
            while calls < MAX_CALLS:
                reply: OpCall | ModelEnd = worker.receive(OpCall | ModelEnd, seconds * PATIENCE)  # type: ignore[arg-type]
                if isinstance(reply, ModelEnd):
                    end = reply
                    break
                calls += 1
                if self._only in (0, calls):
                    self._add(calls, reply)
        except DeviceError as error:
            end = ModelEnd(problem=f"{error}{'; it may have run out of memory' * ('SIGKILL' in str(error))}")
        finally:
            worker.stop()
        return self._result(calls, end)

    def _result(self, calls: int, end: ModelEnd) -> ModelRun:
        tallies = sorted(self._tallies.values(), key=lambda tally: (tally.first_wrong, tally.check.op))
        record = StackRecord(name=self._path.name, origin="user", declarations=tuple(self._declarations))
        unjudged = Counter[str]()
        for tally in tallies:
            unjudged.update({f"{tally.check.op}: {why}": count for why, count in tally.unjudged.items()})
        return ModelRun(
            name=scrub(self._path.name),
            vendor=vendor_of(self._device),
            device=self._device,
            stack=file_record(scrubbed(record), self._path, end.dependencies),
            calls=calls,
            judged=sum(tally.check.cases for tally in tallies),
            checks=tuple(tally.result() for tally in tallies),
            unjudged=dict(unjudged),
            problem=scrub(end.problem),
        )

    def _add(self, number: int, call: OpCall) -> None:
        name = ".".join(call.op.split(".")[:2])
        blank = Check(op=name, dtype=call.dtype, verdict="unsupported", diagnosis="")
        tally = self._tallies.setdefault((name, call.dtype), _Tally(blank))
        shipped, sizes = as_shipped(name.rpartition(".")[2], call.shapes)
        if sizes and sizes not in (known := self.shapes.setdefault((shipped, call.dtype), [])):
            known.append(sizes)
        behaviour = self._behaviour(call, shipped, sizes)
        try:
            judged, relied_on = judge_call(call, behaviour.strict()), set(tally.check.relied_on)
            if judged.finding and behaviour.weaker():
                judged = judge_call(call, behaviour)
                relied_on |= {f"{key} = {getattr(behaviour, key)}" for key in behaviour.weaker()}
        except NotJudged as reason:
            tally.unjudged[scrub(str(reason))] += 1
            return
        how = arithmetic_of(call, behaviour)
        judged, known_cause = hidden_narrowing(call, judged, how) or (judged, None)
        tally.worst_ratio = max(tally.worst_ratio, judged.worst_ratio)
        for digest, arrays in ((tally.inputs, call.arrays), (tally.outputs, call.results[:1])):
            digest.update(b"".join(packed.data for packed in arrays if packed))
        counts = {"cases": tally.check.cases + 1, "failed": tally.check.failed + bool(judged.finding)}
        tally.check = replace(tally.check, relied_on=tuple(sorted(relied_on)), **counts)
        if judged.finding and not tally.check.witness:
            cause = known_cause or cause_of(call, judged, how)
            found = witness_of_call(
                f"model/{name}/{call.dtype}/{scrub(self._path.name)}/{number}", number, call, judged
            )
            says = f"{cause.says} It is first wrong in {call.module or 'the model itself'}."
            tally.first_wrong = number
            tally.check = replace(
                tally.check, diagnosis=scrub(says), cause=str(cause.key), witness=scrubbed(found)
            )

    def _behaviour(self, call: OpCall, shipped: str, sizes: Sizes) -> Behaviour:
        """PyTorch's own declarations for the like shipped op, and what the program has asked for."""
        declared = [each for each in self._declarations if each.sizes.items() <= sizes.items()]
        multiplies = shipped in _PRODUCTS or "attention" in call.op or "encoder" in call.op
        if multiplies and call.input_precision not in ("", "float32"):
            declared.append(Declaration("input_precision", call.input_precision, "", ("*",), ("float32",)))
        return behaviour_of(declared, shipped or "matmul" * multiplies, call.dtype)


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
