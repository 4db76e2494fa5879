"""A whole run: calibrate each contract on each device, then judge each stack."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from threadpoolctl import threadpool_limits

from basalt_cert.certificate.model import (
    Audit,
    Calibration,
    Check,
    ContractResult,
    Predicate,
    Run,
    Traits,
    now,
    worst,
)
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import checks_of
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.errors import DeviceError
from basalt_cert.numerics.ops import OPS
from basalt_cert.proofs.model import Proof
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.check import Checker
from basalt_cert.runner.fingerprint import fingerprint
from basalt_cert.runner.lanes import LANES, lanes_on, share_out, tune_allocator
from basalt_cert.runner.machine_code import audit_machine
from basalt_cert.runner.privacy import scrub, scrubbed
from basalt_cert.runner.record import record
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.settings import Progress, Settings
from basalt_cert.runner.subjects import Subject, open_stack, stack_record
from basalt_cert.runner.worker import Worker
from basalt_cert.stacks.catalogue import FILE


@dataclass(frozen=True)
class Plan:
    suite: Sequence[Contract]
    selected: Sequence[Contract]
    subjects: Sequence[Subject]
    settings: Settings
    audit: Sequence[Path] | None = None  # besides what is installed; None for no audit
    proofs: Sequence[Path] = ()


def certify(plan: Plan, worker: Worker, progress: Progress = lambda *_: None) -> Predicate:
    """`worker` does the calibration. Each subject gets another, so that no stack can disturb the next."""
    created, clock = now(), time.monotonic()
    # These first, as one may turn out to be bad input.
    proofs = tuple(_proof(path, progress) for path in plan.proofs)
    tune_allocator()
    # The oracles' products are small, and BLAS threads that spin would take the cores from the kernels.
    with threadpool_limits(1, "blas"), ExitStack() as closing:
        runs = _Session(plan, worker, progress, closing).runs()
    audits: tuple[Audit, ...] = ()
    note = "The audit was left out."
    if plan.audit is not None:
        audits, note = audit_machine(plan.audit, [run.device for run in runs], plan.settings.level, progress)
    seconds, narrowings = time.monotonic() - clock, _narrowings(plan, runs)
    return record(
        created,
        seconds,
        plan.settings,
        plan.suite,
        narrowings,
        runs=runs,
        audits=audits,
        audit_note=note,
        proofs=proofs,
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
        tested = stack_record(opened.subject.spec, opened.stacks[0] if opened.stacks else None)
        judged, traits = self._judge(opened, pending, f"{tested.name} on {device.id}")
        checks |= judged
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
            stack=tested,
            contracts=tuple(map(result, plan.suite)),
            coarse=any(map(plan.settings.coarse_for, opened.stacks)),
            fingerprint=dict(sorted(traits.items())),
        )

    def _judge(
        self, opened: _Opened, pending: Sequence[tuple[Contract, str, str]], task: str
    ) -> tuple[dict[tuple[str, str, str], Check], dict[str, Traits]]:
        """All checks of an op go to one worker, in order, so that a fault which counts calls repeats."""
        done: dict[tuple[str, str, str], Check] = {}
        traits: dict[str, Traits] = {}
        ops = (
            [op for op in OPS if any(opened.stacks[0].offers(op, dtype) for dtype in OPS[op].dtypes)]
            if opened.stacks
            else []
        )
        opened.open(min(lanes_on(opened.device), len(ops)), self._plan.settings)
        lanes = zip(opened.stacks, self._calibrators, strict=False)

        def judge(checker: Checker, op: str) -> None:
            for contract, _, dtype in (slot for slot in pending if slot[1] == op):
                self._progress(task, f"{contract.id} {op} {dtype}", len(done), len(pending))
                done[contract.id, op, dtype] = checker.check(contract, op, dtype)
            traits.update(fingerprint(checker.stack, op, [c for c in list(done.values()) if c.op == op]))

        share_out(
            ops, [Checker(stack, calibrator, self._plan.settings) for stack, calibrator in lanes], judge
        )
        self._progress(task, f"checks run: {len(pending)}", len(pending), len(pending))
        return done, traits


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


def _proof(path: Path, progress: Progress) -> Proof:
    from basalt_cert.proofs.prove import prove_file

    progress(f"proving {path.name}", "", 0, 1)
    proof = prove_file(path)
    progress(f"proving {path.name}", proof.verdict, 1, 1)
    return scrubbed(proof)


def _narrowings(plan: Plan, runs: Sequence[Run]) -> list[str]:
    reasons = []
    if len(plan.selected) < len(plan.suite):
        reasons.append(f"{len(plan.selected)} of {len(plan.suite)} contracts were selected")
    shipped = {contract.id: contract.digest for contract in shipped_contracts()}
    reasons += [
        f"{c.id} was replaced by an edited copy"
        for c in plan.suite
        if shipped.get(c.id, c.digest) != c.digest
    ]
    if any(check.verdict == "not_run" and check.diagnosis for run in runs for _, check in run.checks()):
        reasons.append("some checks were left out for time")
    if plan.audit is None and any(run.vendor == "NVIDIA" for run in runs):
        reasons.append("the audit was left out")
    return reasons
