"""A whole run: calibrate each contract on each device, then judge each stack."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
from basalt_cert.runner.deputy import Deputy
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
        runs = _Certifier(plan, worker, progress, closing).runs()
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
    """A subject, loaded in its worker, or the error that it met in loading."""

    subject: Subject
    worker: Worker
    stack: RemoteStack | None = None
    error: DeviceError | None = None

    def open(self, settings: Settings) -> None:
        try:
            self.stack = self.stack or open_stack(self.worker, self.subject, settings.call_seconds)
        except DeviceError as error:
            self.error = error

    @property
    def device(self) -> Device:
        return self.stack.device if self.stack else self.subject.device


class _Certifier:
    def __init__(self, plan: Plan, worker: Worker, progress: Progress, closing: ExitStack) -> None:
        self._plan, self._progress, self._closing = plan, progress, closing
        self._calibration_workers = [worker, *(closing.enter_context(Worker()) for _ in range(LANES - 1))]
        self._calibrators = [Calibrator(worker, plan.settings) for worker in self._calibration_workers]
        self._calibrations: dict[str, dict[str, Calibration]] = {}

    def runs(self) -> tuple[Run, ...]:
        distinct: dict[object, _Opened] = {}
        for subject in self._plan.subjects:
            opened = _Opened(subject, self._closing.enter_context(Worker()))
            if subject.spec.kind == FILE:  # A mistake in one is reported before any work is done.
                self._vacate(subject.device, self._calibration_workers)
                opened.open(self._plan.settings)
                self._vacate(opened.device, [opened.worker])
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
        slots = [(contract, *pair) for contract in plan.suite for pair in checks_of(contract)]
        with opened.worker, ExitStack() as closing:
            # A file with one op has work for one lane. The others start first, so that all imports overlap.
            lanes = min(lanes_on(device), len(_ops_of(opened.stack)) if opened.stack else LANES)
            deputies = [
                closing.enter_context(Deputy(opened.subject, plan.settings)) for _ in range(lanes - 1)
            ]
            opened.open(plan.settings)
            checks = {
                (c.id, op, dtype): _settled(calibrations.get(c.id), opened, op, dtype)
                for c, op, dtype in slots
            }
            pending = [(c, op, dtype) for c, op, dtype in slots if not checks[c.id, op, dtype]]
            tested = stack_record(opened.subject.spec, opened.stack)
            traits: dict[str, Traits] = {}
            if opened.stack:
                judged, traits = self._judge(opened.stack, deputies, pending, f"{tested.name} on {device.id}")
                checks |= judged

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
            coarse=bool(opened.stack and plan.settings.coarse_for(opened.stack)),
            fingerprint=dict(sorted(traits.items())),
        )

    def _judge(
        self,
        stack: RemoteStack,
        deputies: Sequence[Deputy],
        pending: Sequence[tuple[Contract, str, str]],
        task: str,
    ) -> tuple[dict[tuple[str, str, str], Check], dict[str, Traits]]:
        """All checks of an op go to one worker, in order, so that a fault which counts calls repeats."""
        done: dict[tuple[str, str, str], Check] = {}
        traits: dict[str, Traits] = {}

        def judge(checker: Checker | Deputy, op: str) -> None:
            for contract, _, dtype in (slot for slot in pending if slot[1] == op):
                self._progress(task, f"{contract.id} {op} {dtype}", len(done), len(pending))
                done[contract.id, op, dtype] = checker.check(contract, op, dtype)
            traits.update(checker.fingerprint(op, [c for c in list(done.values()) if c.op == op]))

        own = Checker(stack, self._calibrators[0], self._plan.settings)
        lanes: list[Checker | Deputy] = [own, *filter(Deputy.has_loaded, deputies)]
        share_out(_ops_of(stack), lanes, judge)
        self._progress(task, f"checks run: {len(pending)}", len(pending), len(pending))
        return done, traits


def _ops_of(stack: RemoteStack) -> list[str]:
    """Collectives first: they take longest, and one lane should not be left alone with them at the end."""
    offered = [name for name, op in OPS.items() if any(stack.offers(name, dtype) for dtype in op.dtypes)]
    return sorted(offered, key=lambda name: "P" not in OPS[name].result)


def _settled(calibration: Calibration | None, opened: _Opened, op: str, dtype: str) -> Check | None:
    """The check, if its verdict is known without running it."""
    if calibration is None:
        return Check(op=op, dtype=dtype, verdict="not_run", diagnosis="")
    if not opened.stack:
        return Check(
            op=op,
            dtype=dtype,
            verdict="error",
            diagnosis=f"The stack did not load: {scrub(str(opened.error))}",
        )
    if not opened.stack.offers(op, dtype):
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
