"""Runs a model's file in a worker, and then tries the contracts at the model's shapes."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.certificate.model import CheckAtShapes, ModelRun, StackRecord
from basalt_cert.contract.fitting import within_budget
from basalt_cert.contract.model import Level
from basalt_cert.devices.host import host_device
from basalt_cert.devices.profiles import cited_declarations
from basalt_cert.diagnose.fingerprint import fingerprint
from basalt_cert.errors import DeviceError
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.results import Traits
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.users import definitions_in
from basalt_cert.privacy import scrubbed
from basalt_cert.runs.checks import Checker
from basalt_cert.runs.models import ModelJudge
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import Subject, file_record, open_stack
from basalt_cert.runs.suite import Suite
from basalt_cert.stacks.model import StackSpec
from basalt_cert.trials.recorded import Recorded, Share, Weights
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import ModelEnd, RunModel
from basalt_cert.worker.remote import PATIENCE, RemoteStack

# A larger shape is cut down to so many elements for the contracts, along its shorter axes.
_SHAPE_BUDGETS: dict[Level, int] = {"quick": 1 << 12, "standard": 1 << 15, "thorough": 1 << 22}


def judge_file(
    subject: Subject,
    worker: Worker,
    settings: Settings,
    ops_files: Sequence[str] = (),
    only: int | None = None,
) -> tuple[ModelRun, ModelJudge]:
    """The subject's `kind` is the library that runs it, and its `path` the file."""
    path, device, library = Path(subject.spec.path), subject.device, replace(subject.spec, path="")
    if runtime := library if library.kind != "torch" else None:
        declarations = open_stack(
            worker, Subject(library, device), shipped_ops(), settings.call_seconds
        ).declarations
    else:
        declarations = tuple(cited_declarations(device, "torch", {"torch": version("torch")}))
    judge = ModelJudge(path.name, device, settings.seed, declarations, definitions_in(ops_files), only)
    worker.stop()  # What the model's file does to PyTorch must reach nothing else, and nothing reach it.
    worker.send(RunModel(str(path), device, runtime, settings.seed))
    try:
        replies = Recorded | Share | Weights | ModelEnd
        while not isinstance(end := worker.receive(replies, settings.call_seconds * PATIENCE), ModelEnd):  # type: ignore[arg-type, var-annotated]
            judge.take(end)
    except DeviceError as error:
        hint = "; it may have run out of memory" if "SIGKILL" in str(error) else ""
        end = ModelEnd(problem=f"{error}{hint}")
    finally:
        worker.stop()
    record = file_record(scrubbed(StackRecord(name=path.name, origin="user")), path, end.dependencies)
    return replace(judge.result(record, end), runtime=runtime.name if runtime else ""), judge


def with_checks_at_shapes(
    model: ModelRun,
    judge: ModelJudge,
    worker: Worker,
    suite: Suite,
    calibrator: Calibrator,
    settings: Settings,
) -> ModelRun:
    """PyTorch's own ops, as they come, with none of what the model's file may have done to them."""
    if not judge.shapes:
        return model
    stack = open_stack(
        worker, Subject(StackSpec("torch"), model.device), suite.catalogue, settings.call_seconds
    )
    found = tuple(_checks_at_shapes(judge, stack, suite, calibrator, settings))
    traits: dict[str, Traits] = {}
    for op in dict.fromkeys(each.check.op for each in found):
        traits |= fingerprint(stack, op, [each.check for each in found if each.check.op == op], False)
    return replace(model, at_shapes=found, fingerprint=traits)


def _checks_at_shapes(
    judge: ModelJudge, stack: RemoteStack, suite: Suite, calibrator: Calibrator, settings: Settings
) -> Iterator[CheckAtShapes]:
    calibrated: dict[str, bool] = {}
    for slot in (slot for slot in suite.slots if slot.selected and stack.offers(slot.op, slot.dtype)):
        op, contract = suite.catalogue[slot.op], suite.contracts[slot.contract]
        budget, given = _SHAPE_BUDGETS[settings.level], judge.shapes.get((slot.op, slot.dtype), ())
        cut = (within_budget(op, op.fit({**op.friendly, **sizes}), budget) for sizes in given)
        shapes = {",".join(f"{axis}={size}" for axis, size in sizes.items()): sizes for sizes in cut}
        names = list(shapes)
        if names and contract.id not in calibrated:
            calibrated[contract.id] = calibrator.calibrate(contract, host_device()).calibrated
        if names and calibrated[contract.id]:
            checker = Checker(stack, calibrator, settings, {op.name: tuple(shapes[n] for n in names)}, True)
            if (check := checker.check(contract, op, slot.dtype)).cases or check.witness:
                yield CheckAtShapes(
                    contract=contract.id, shapes=tuple(f"{op.name}:{name}" for name in names), check=check
                )
