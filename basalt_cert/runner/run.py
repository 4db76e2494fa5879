"""A whole run: calibrate each contract on each device, then judge each stack."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime

from threadpoolctl import threadpool_limits

from basalt_cert.certificate.model import (
    Calibration,
    Check,
    ContractRecord,
    ContractResult,
    Predicate,
    Run,
    worst,
)
from basalt_cert.certificate.score import vendor_scores
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import checks_of
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.errors import DeviceError
from basalt_cert.numerics.ops import OPS
from basalt_cert.runner import ledger
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.check import Checker
from basalt_cert.runner.environment import environment, profile_digests
from basalt_cert.runner.lanes import LANES, lanes_on, share_out, tune_allocator
from basalt_cert.runner.privacy import scrub
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.settings import Settings
from basalt_cert.runner.subjects import Subject, open_stack, stack_record
from basalt_cert.runner.worker import Worker
from basalt_cert.stacks.catalogue import FILE
from basalt_cert.version import __version__

# Told what is being done, how many steps of it are finished and how many there are.
Progress = Callable[[str, str, int, int], None]


@dataclass(frozen=True)
class Plan:
    suite: Sequence[Contract]
    selected: Sequence[Contract]
    subjects: Sequence[Subject]
    settings: Settings


def certify(plan: Plan, worker: Worker, progress: Progress = lambda *_: None) -> Predicate:
    """`worker` does the calibration. Each subject gets another, so that no stack can disturb the next."""
    started, clock = datetime.now(UTC), time.monotonic()
    tune_allocator()
    # The oracles' products are small, and BLAS threads that spin would take the cores from the kernels.
    with threadpool_limits(1, "blas"), ExitStack() as closing:
        runs = _Session(plan, worker, progress, closing).runs()
    contracts = _contract_records(plan.suite)
    partial_because = _narrowings(plan, contracts, runs)
    return Predicate(
        kcert=__version__,
        created=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
        seconds=round(time.monotonic() - clock, 1),
        level=plan.settings.level,
        seed=plan.settings.seed,
        complete=not partial_because,
        partial_because=partial_because,
        vendors=vendor_scores(runs),
        environment=environment(),
        contracts=contracts,
        profiles=profile_digests(runs),
        runs=runs,
    )


@dataclass
class _Opened:
    """A subject, loaded once in each of its workers, or the error that it met in loading."""

    subject: Subject
    workers: list[Worker]
    stacks: list[RemoteStack] = field(default_factory=list)
    error: DeviceError | None = None

    def open(self, count: int, settings: Settings) -> None:
        try:
            for worker in self.workers[len(self.stacks) : count]:
                self.stacks.append(open_stack(worker, self.subject, settings.call_seconds))
        except DeviceError as error:
            self.error = error

    @property
    def device(self) -> Device:
        return self.stacks[0].device if self.stacks else self.subject.device


class _Session:
    def __init__(self, plan: Plan, worker: Worker, progress: Progress, closing: ExitStack) -> None:
        self._plan, self._progress, self._closing = plan, progress, closing
        self._calibration_workers = [worker, *self._workers(LANES - 1)]
        self._calibrators = [Calibrator(worker, plan.settings) for worker in self._calibration_workers]
        self._calibrations: dict[str, dict[str, Calibration]] = {}

    def _workers(self, count: int) -> list[Worker]:
        return [self._closing.enter_context(Worker()) for _ in range(count)]

    def runs(self) -> tuple[Run, ...]:
        distinct: dict[object, _Opened] = {}
        for subject in self._plan.subjects:
            opened = _Opened(subject, self._workers(LANES))
            if subject.spec.kind == FILE:  # A mistake in one is reported before any work is done.
                self._vacate(subject.device, self._calibration_workers)
                opened.open(1, self._plan.settings)
                self._vacate(opened.device, opened.workers)
            distinct.setdefault((subject.spec, opened.device.id), opened)
        return tuple(map(self._run, distinct.values()))

    def _vacate(self, device: Device, workers: Sequence[Worker]) -> None:
        """A GPU in exclusive mode takes one process at a time. A stopped worker starts again when asked."""
        for worker in workers if device.kind != "cpu" else ():
            worker.stop()

    def _calibrated_on(self, device: Device) -> dict[str, Calibration]:
        if device.id not in self._calibrations:
            done = self._calibrations[device.id] = {}
            task, total = f"calibrating on {device.id}", len(self._plan.selected)

            def calibrate(calibrator: Calibrator, contract: Contract) -> None:
                self._progress(task, contract.id, len(done), total)
                done[contract.id] = calibrator.calibrate(contract, device)

            share_out(self._plan.selected, self._calibrators[: lanes_on(device)], calibrate)
            self._progress(
                task, f"{sum(c.calibrated for c in done.values())} of {total} calibrated", total, total
            )
            self._vacate(device, self._calibration_workers)
        return self._calibrations[device.id]

    def _run(self, opened: _Opened) -> Run:
        plan, device = self._plan, opened.device
        calibrations = self._calibrated_on(device)
        for worker in opened.workers[: 1 if opened.stacks else lanes_on(device)]:
            worker.start()  # All at once, so that their imports overlap.
        opened.open(1, plan.settings)
        slots = [(contract, *pair) for contract in plan.suite for pair in checks_of(contract)]
        checks = {
            (c.id, op, dtype): _settled(calibrations.get(c.id), opened, op, dtype) for c, op, dtype in slots
        }
        pending = [(c, op, dtype) for c, op, dtype in slots if not checks[c.id, op, dtype]]
        record = stack_record(opened.subject.spec, opened.stacks[0] if opened.stacks else None)
        checks |= self._judge(opened, pending, f"{record.name} on {device.id}")
        for worker in opened.workers:
            worker.close()

        def result(contract: Contract) -> ContractResult:
            own = tuple(check for (owner, _, _), check in checks.items() if owner == contract.id and check)
            calibration = calibrations.get(contract.id, Calibration())
            return ContractResult(
                id=contract.id, verdict=worst(c.verdict for c in own), calibration=calibration, checks=own
            )

        return Run(
            vendor=vendor_of(device),
            device=device,
            stack=record,
            contracts=tuple(map(result, plan.suite)),
            coarse=any(map(plan.settings.coarse_for, opened.stacks)),
        )

    def _judge(
        self, opened: _Opened, pending: Sequence[tuple[Contract, str, str]], task: str
    ) -> dict[tuple[str, str, str], Check]:
        """All checks of an op go to one worker, in order, so that a fault which counts calls repeats."""
        done: dict[tuple[str, str, str], Check] = {}
        ops = [op for op in OPS if any(op == slot[1] for slot in pending)]
        opened.open(min(lanes_on(opened.device), len(ops)), self._plan.settings)
        lanes = zip(opened.stacks, self._calibrators, strict=False)

        def judge(checker: Checker, op: str) -> None:
            for contract, _, dtype in (slot for slot in pending if slot[1] == op):
                self._progress(task, f"{contract.id} {op} {dtype}", len(done), len(pending))
                done[contract.id, op, dtype] = checker.check(contract, op, dtype)

        share_out(
            ops, [Checker(stack, calibrator, self._plan.settings) for stack, calibrator in lanes], judge
        )
        self._progress(task, f"{len(pending)} checks run", len(pending), len(pending))
        return done


def _settled(calibration: Calibration | None, opened: _Opened, op: str, dtype: str) -> Check | None:
    """The check, if its verdict is known without running it."""
    if calibration is None:
        return Check(op=op, dtype=dtype, verdict="not_run", diagnosis="")
    if not opened.stacks:
        return Check(
            op=op,
            dtype=dtype,
            verdict="error",
            diagnosis=f"The stack did not load: {scrub(str(opened.error))}",
        )
    if not opened.stacks[0].offers(op, dtype):
        return Check(op=op, dtype=dtype, verdict="unsupported", diagnosis="")
    if not calibration.calibrated:
        return Check(op=op, dtype=dtype, verdict="uncalibrated", diagnosis=calibration.note)
    return None


def _contract_records(suite: Sequence[Contract]) -> tuple[ContractRecord, ...]:
    shipped = {contract.digest for contract in shipped_contracts()}
    for contract in suite:
        if contract.digest not in shipped:
            ledger.remember(contract.digest, contract.path)
    return tuple(
        ContractRecord(
            id=contract.id,
            version=contract.terms.version,
            title=contract.terms.title,
            promise=contract.terms.postcondition.promise,
            bound=contract.terms.tolerance.bound,
            digest=contract.digest,
            shipped=contract.digest in shipped,
        )
        for contract in suite
    )


def _narrowings(plan: Plan, contracts: Sequence[ContractRecord], runs: Sequence[Run]) -> tuple[str, ...]:
    reasons = []
    if len(plan.selected) < len(plan.suite):
        reasons.append(f"{len(plan.selected)} of {len(plan.suite)} contracts were selected")
    standard = {contract.id for contract in shipped_contracts()}
    reasons += [
        f"{c.id} was replaced by an edited copy" for c in contracts if c.id in standard and not c.shipped
    ]
    if any(check.verdict == "not_run" and check.diagnosis for run in runs for _, check in run.checks()):
        reasons.append("some checks were left out for time")
    return tuple(reasons)
