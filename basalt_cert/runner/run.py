"""A whole run: calibrate each contract on each device, then judge each stack."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime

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
from basalt_cert.runner import ledger
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.check import Checker
from basalt_cert.runner.environment import environment, profile_digests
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
    session = _Session(plan, Calibrator(worker, plan.settings), progress)
    runs = session.runs()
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
    """A subject with its own worker. Its stack is the error that it met, if it would not load."""

    subject: Subject
    worker: Worker
    stack: RemoteStack | DeviceError | None = None

    def open(self, settings: Settings) -> RemoteStack | DeviceError:
        if self.stack is None:
            try:
                self.stack = open_stack(self.worker, self.subject, settings.call_seconds)
            except DeviceError as error:
                self.stack = error
        return self.stack

    @property
    def device(self) -> Device:
        return self.stack.device if isinstance(self.stack, RemoteStack) else self.subject.device


class _Session:
    def __init__(self, plan: Plan, calibrator: Calibrator, progress: Progress) -> None:
        self._plan, self._calibrator, self._progress = plan, calibrator, progress
        self._calibrations: dict[str, dict[str, Calibration]] = {}

    def runs(self) -> tuple[Run, ...]:
        with ExitStack() as workers:
            distinct: dict[object, _Opened] = {}
            for subject in self._plan.subjects:
                opened = _Opened(subject, workers.enter_context(Worker()))
                if subject.spec.kind == FILE:  # A mistake in one is reported before any work is done.
                    opened.open(self._plan.settings)
                distinct.setdefault((subject.spec, opened.device.id), opened)
            return tuple(map(self._run, distinct.values()))

    def _calibrated_on(self, device: Device) -> dict[str, Calibration]:
        if device.id not in self._calibrations:
            done = self._calibrations[device.id] = {}
            task, total = f"calibrating on {device.id}", len(self._plan.selected)
            for contract in self._plan.selected:
                self._progress(task, contract.id, len(done), total)
                done[contract.id] = self._calibrator.calibrate(contract, device)
            self._progress(
                task, f"{sum(c.calibrated for c in done.values())} of {total} calibrated", total, total
            )
        return self._calibrations[device.id]

    def _run(self, opened: _Opened) -> Run:
        opened.worker.start()  # It gets its imports done meanwhile.
        spec, device = opened.subject.spec, opened.device
        calibrations = self._calibrated_on(device)
        stack = opened.open(self._plan.settings)
        slots = [(contract, *pair) for contract in self._plan.suite for pair in checks_of(contract)]
        checks = {
            (c.id, op, dtype): _settled(calibrations.get(c.id), stack, op, dtype) for c, op, dtype in slots
        }
        pending = [(c, op, dtype) for c, op, dtype in slots if not checks[c.id, op, dtype]]
        record = stack_record(spec, stack if isinstance(stack, RemoteStack) else None)
        if isinstance(stack, RemoteStack):
            checker, task = (
                Checker(stack, self._calibrator, self._plan.settings),
                f"{record.name} on {device.id}",
            )
            for done, (contract, op, dtype) in enumerate(pending):
                self._progress(task, f"{contract.id} {op} {dtype}", done, len(pending))
                checks[contract.id, op, dtype] = checker.check(contract, op, dtype)
            self._progress(task, f"{len(pending)} checks run", len(pending), len(pending))
        opened.worker.close()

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
            contracts=tuple(map(result, self._plan.suite)),
        )


def _settled(
    calibration: Calibration | None, stack: RemoteStack | DeviceError, op: str, dtype: str
) -> Check | None:
    """The check, if its verdict is known without running it."""
    if calibration is None:
        return Check(op=op, dtype=dtype, verdict="not_run", diagnosis="")
    if isinstance(stack, DeviceError):
        return Check(
            op=op, dtype=dtype, verdict="error", diagnosis=f"The stack did not load: {scrub(str(stack))}"
        )
    if not stack.offers(op, dtype):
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
