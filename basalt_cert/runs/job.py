"""A job: a judge in a process of its own, with workers of its own for the kernels.

Each request carries all that it needs, so a judge that was lost can be replaced in the middle of a run.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from threadpoolctl import threadpool_limits

from basalt_cert.certificate.model import ContractRecord, ModelRun, StackRecord
from basalt_cert.contract.plan import Choices
from basalt_cert.devices.model import Device
from basalt_cert.diagnose.fingerprint import fingerprint
from basalt_cert.errors import DeviceError
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.results import Calibration, CalibrationKernel, Check, Traits
from basalt_cert.ops.references import REFERENCE_SECONDS, ReferenceHung
from basalt_cert.privacy import scrub
from basalt_cert.processes import importing, leaving_no_process, live_as_child
from basalt_cert.runs.checks import Checker, is_coarse
from basalt_cert.runs.generated import Generated
from basalt_cert.runs.op_sets import checks_of_op, chosen_ops
from basalt_cert.runs.record import contract_records
from basalt_cert.runs.searching import FUSION
from basalt_cert.runs.settings import Selection, Settings
from basalt_cert.runs.subjects import Subject, is_portable, open_stack, stack_record
from basalt_cert.runs.suite import Slot, Suite, open_suite
from basalt_cert.stacks.model import FILE
from basalt_cert.trials.store import shared_store
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import Message, Names, Preload, Trouble
from basalt_cert.worker.serve import serve_forever

_LEAST_REFERENCE_SECONDS = 10.0  # Its first call may import much of PyTorch.


class Order(Message, frozen=True):
    selection: Selection
    settings: Settings
    subject: Subject


class Outline(Order, frozen=True):
    pass


class Open(Order, frozen=True):
    pass


class Calibrate(Order, frozen=True):
    contract: str


class RunCheck(Order, frozen=True):
    slot: Slot


class Finish(Order, frozen=True):
    """All checks of an op are done."""

    op: str
    checks: tuple[Check, ...]


class JudgeModel(Order, frozen=True):
    """The subject's `path` is the model's file."""


class ListOps(Order, frozen=True):
    """Of the library's own, those that are selected."""


class JudgeOwnOp(Order, frozen=True):
    op: str


class JudgeGenerated(Order, frozen=True):
    count: int


class MoreChecks(Message, frozen=True):
    checks: tuple[tuple[str, Check], ...]  # with their contracts


class Outlined(Message, frozen=True):
    contracts: tuple[ContractRecord, ...]
    selected: tuple[str, ...]
    slots: tuple[Slot, ...]
    remarks: tuple[str, ...]


class Opened(Message, frozen=True):
    record: StackRecord
    device: Device
    offers: frozenset[tuple[str, str]] = frozenset()
    coarse: bool = False
    hints: tuple[str, ...] = ()
    problem: str = ""


class Calibrated(Message, frozen=True):
    calibration: Calibration


class Checked(Message, frozen=True):
    check: Check
    kernels: tuple[CalibrationKernel, ...] = ()  # made from a user's reference, with the op's first dtype


class Finished(Message, frozen=True):
    traits: dict[str, Traits]
    record: StackRecord | None = None


class ModelJudged(Message, frozen=True):
    model: ModelRun


Request: TypeAlias = (
    Outline | Open | Calibrate | RunCheck | Finish | JudgeModel | ListOps | JudgeOwnOp | JudgeGenerated
)
Reply: TypeAlias = (
    Outlined | Opened | Calibrated | Checked | Finished | ModelJudged | Names | MoreChecks | Trouble
)


class Judge:
    def __init__(self) -> None:
        self._suite_of = cache(importing()(open_suite))
        self._own_kernels, self._tested = Worker(), Worker()  # No stack can then disturb calibration.
        self._calibrator: Calibrator | None = None
        self._subject: Subject | None = None
        self._checker: Checker | None = None

    def answer(self, order: Request) -> Iterator[Reply]:
        subject = order.subject
        if subject != self._subject and subject.spec.kind == FILE and not isinstance(order, Calibrate):
            self._turn_to(subject)
            self._tested.send(Preload(subject.spec.path))  # Its imports then overlap those of the ops files.
        REFERENCE_SECONDS.set(max(order.settings.call_seconds, _LEAST_REFERENCE_SECONDS))
        suite = self._suite_of(order.selection)
        if not self._calibrator:
            choices = Choices(order.settings.level, order.settings.seed)
            self._calibrator = Calibrator(
                self._own_kernels, suite.catalogue, choices, order.settings.call_seconds, shared_store()
            )
        match order:
            case Outline():
                remarks = tuple(op.remark for op in suite.catalogue.values() if op.remark)
                records = contract_records(list(suite.contracts.values()))
                yield Outlined(records, suite.selected, suite.slots, remarks)
            case Open():
                yield self._opened(order, suite)
            case Calibrate(contract=name):
                if subject.device.is_exclusive:
                    self._tested.stop()
                yield Calibrated(self._calibrator.calibrate(suite.contracts[name], subject.device))
            case RunCheck(slot=slot):
                yield self._checked(self._checker_of(order, suite), self._calibrator, suite, slot)
            case ListOps():
                self._checker_of(order, suite)
                yield Names(tuple(chosen_ops(subject, order.selection, order.settings.level, self._tested)))
            case JudgeOwnOp(op=op):
                declared, dtypes = self._checker_of(order, suite).stack.declarations, suite.dtypes
                yield MoreChecks(
                    tuple(checks_of_op(subject, op, dtypes, declared, order.settings, self._tested))
                )
            case JudgeGenerated(count=count):
                declared = self._checker_of(order, suite).stack.declarations
                found = Generated(subject, declared, order.settings, self._tested).checks(count)
                yield MoreChecks(tuple((FUSION, check) for check in found))
            case JudgeModel():
                yield ModelJudged(self._model(order, suite, self._calibrator))
            case Finish(op=op, checks=checks):
                stack, record = self._checker_of(order, suite).stack, None
                traits = fingerprint(stack, op, checks, order.settings.level == "thorough")
                with suppress(DeviceError):
                    record = stack_record(subject.spec, stack)
                yield Finished(traits, record)

    def _model(self, order: JudgeModel, suite: Suite, calibrator: Calibrator) -> ModelRun:
        with importing():
            from basalt_cert.runs.model_files import judge_file, with_checks_at_shapes

        self._turn_to(order.subject)
        model, judge = judge_file(order.subject, self._tested, order.settings, order.selection.ops_files)
        with suppress(DeviceError):  # The model's own verdict must not be lost with them.
            model = with_checks_at_shapes(model, judge, self._tested, suite, calibrator, order.settings)
        return model

    def _turn_to(self, subject: Subject) -> None:
        self._subject, self._checker = subject, None
        self._tested.stop()

    def _checker_of(self, order: Order, suite: Suite) -> Checker:
        assert self._calibrator
        subject = order.subject
        if subject != self._subject:
            self._turn_to(subject)
        if not is_portable(subject.spec) and not self._checker:
            self._own_kernels.stop()  # It holds memory, and on some cards the only context.
        if not self._checker:
            worker = self._own_kernels if is_portable(subject.spec) else self._tested
            stack = open_stack(worker, subject, suite.catalogue, order.settings.call_seconds)
            self._checker = Checker(stack, self._calibrator, order.settings, suite.shapes)
        return self._checker

    def _opened(self, order: Open, suite: Suite) -> Opened:
        spec = order.subject.spec
        try:
            stack = self._checker_of(order, suite).stack
        except DeviceError as error:
            return Opened(stack_record(spec, None), order.subject.device, problem=scrub(str(error)))
        coarse = is_coarse(stack, order.settings)
        return Opened(stack_record(spec, stack), stack.device, stack.info.checks, coarse, stack.info.hints)

    def _checked(self, checker: Checker, calibrator: Calibrator, suite: Suite, slot: Slot) -> Checked:
        contract, op = suite.contracts[slot.contract], suite.catalogue[slot.op]
        check = checker.check(contract, op, slot.dtype)
        if op.is_users and check.cases and (contract.id, op.name) not in checker.calibrated_ops:
            checker.calibrated_ops.add((contract.id, op.name))
            with suppress(ReferenceHung):
                return Checked(check, tuple(calibrator.calibrate_op(contract, op)))
        return Checked(check)


def serve() -> None:
    live_as_child(has_workers=True)
    # The references' products are small, and BLAS threads that spin would take the cores from the kernels.
    with leaving_no_process(), threadpool_limits(1, "blas"):
        serve_forever(Judge().answer, Request)
    os._exit(0)
