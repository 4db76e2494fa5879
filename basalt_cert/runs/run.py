"""A whole run: calibrate each contract on each device, then judge each stack."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from basalt_cert.certificate.model import Audit, ContractResult, ModelRun, Predicate, Run, now
from basalt_cert.devices.host import host_device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.diagnose.defects import defects_in
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.judge.results import WRONG, Calibration, CalibrationKernel, Check, Traits, worst
from basalt_cert.privacy import scrubbed
from basalt_cert.proofs.model import Proof
from basalt_cert.runs import job
from basalt_cert.runs.conclusions import inconclusive, without_empty_pass
from basalt_cert.runs.machine_code import audit_machine
from basalt_cert.runs.record import Evidence, record
from basalt_cert.runs.searching import FUSION, compiles_graphs, op_set_of
from basalt_cert.runs.settings import Progress, Selection, Settings
from basalt_cert.runs.subjects import Subject, merged_records
from basalt_cert.runs.suite import Slot
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.worker.pool import Pool
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import Names
from basalt_cert.worker.remote import LOAD_SECONDS

R = TypeVar("R")
_ON_THE_HOST = Subject(StackSpec("numpy"), host_device())
_NO_LIMIT = float("inf")  # A judge holds its own workers to theirs.


@dataclass(frozen=True)
class Plan:
    selection: Selection
    subjects: Sequence[Subject]
    settings: Settings
    audit: Sequence[Path] | None = None  # besides what is installed; None for no audit
    proofs: Sequence[Path] = ()
    models: Sequence[Subject] = ()
    generated: int = 0  # how many programs
    program: Callable[[Progress], ModelRun] | None = None


def open_pool(jobs: int) -> Pool:
    pool = Pool(jobs, job.__name__, job.Reply)
    pool.workers[0].start()  # It gets ready while the devices are found.
    return pool


def certify(plan: Plan, pool: Pool, progress: Progress, hint: Callable[[str], None]) -> Predicate:
    """Ctrl-C ends it early, and what was done is returned."""
    created, clock = now(), time.monotonic()
    certifier = _Certifier(plan, pool, progress)
    for remark in certifier.outline.remarks:
        hint(remark)
    stack_runs = certifier.stack_runs(hint)
    proofs = tuple(_proof(path, progress) for path in plan.proofs)  # Early, as one may be bad input.
    audits: tuple[Audit, ...] = ()
    note, reasons = "The audit was left out.", []
    models: list[ModelRun] = []
    try:
        if plan.program:
            models.append(plan.program(progress))
            if models[0].problem == "it was interrupted":
                raise KeyboardInterrupt
        for subject in plan.models:  # Early too, since a mistake in one shows only as it runs.
            models.append(certifier.model(subject))
        for stack_run in stack_runs:
            certifier.judge(stack_run)
            certifier.search(stack_run)
        pool.close()
        if plan.audit is not None and (plan.subjects or plan.models or plan.audit):
            devices = [subject.device for subject in (*plan.subjects, *plan.models)]
            audits, note = audit_machine(plan.audit, devices, plan.settings.level, progress)
    except KeyboardInterrupt:
        pool.close()
        if not (stack_runs or models):
            raise
        reasons.append("it was interrupted")
    runs = tuple(map(certifier.result, stack_runs))
    evidence = Evidence(
        runs=runs,
        audits=audits,
        audit_note=note,
        proofs=proofs,
        ops_files=plan.selection.ops_files,
        models=tuple(models),
    )
    reasons += _narrowings(plan, certifier.outline, runs)
    reasons += [f"{model.name} did not run to its end" for model in models if model.problem]
    reasons += [f"some calls of {model.name} were not judged" for model in models if model.unjudged]
    return record(
        created, time.monotonic() - clock, plan.settings, certifier.outline.contracts, reasons, evidence
    )


@dataclass
class _StackRun:
    """One subject, and what has been found of it so far."""

    subject: Subject
    opened: job.Opened | None = None
    checks: dict[Slot, Check] = field(default_factory=dict)
    kernels: dict[Slot, tuple[CalibrationKernel, ...]] = field(default_factory=dict)
    more: list[tuple[str, Check]] = field(default_factory=list)  # of the library's own ops, and of programs
    finished: dict[str, job.Finished] = field(default_factory=dict)


class _Certifier:
    def __init__(self, plan: Plan, pool: Pool, progress: Progress) -> None:
        self._plan, self._pool, self._progress = plan, pool, progress
        self._calibrations: dict[tuple[str, str], Calibration] = {}  # by device and contract
        order = job.Outline(plan.selection, plan.settings, [*plan.subjects, *plan.models, _ON_THE_HOST][0])
        try:
            self.outline = pool.workers[0].ask(order, job.Outlined, LOAD_SECONDS)
        except DeviceError as error:
            if not plan.selection.ops_files:
                raise
            raise InputError(f"{', '.join(plan.selection.ops_files)}: does not load: {error}") from error

    def _ask(
        self,
        worker: Worker,
        expected: type[R],
        order: Callable[..., job.Order],
        subject: Subject,
        *more: object,
    ) -> R:
        return worker.ask(
            order(self._plan.selection, self._plan.settings, subject, *more), expected, _NO_LIMIT
        )

    def stack_runs(self, hint: Callable[[str], None]) -> list[_StackRun]:
        """Stack files are opened now, so that a mistake in one is reported before any work is done."""
        distinct: dict[object, _StackRun] = {}
        for subject in self._plan.subjects:
            stack_run = _StackRun(subject)
            if subject.spec.kind == FILE:
                stack_run.opened = self._ask(self._pool.workers[0], job.Opened, job.Open, subject)
            device = stack_run.opened.device if stack_run.opened else subject.device
            if distinct.setdefault((subject.spec, device.id), stack_run) is stack_run and stack_run.opened:
                for line in stack_run.opened.hints:
                    hint(line)
        return list(distinct.values())

    def model(self, subject: Subject) -> ModelRun:
        task = f"model {subject.spec.name} on {subject.device.id}"
        self._progress(task, "", 0, 1)
        model = self._ask(self._pool.workers[0], job.ModelJudged, job.JudgeModel, subject).model
        self._progress(task, f"calls judged: {model.judged:,} of {model.calls:,}", 1, 1)
        return model

    def judge(self, stack_run: _StackRun) -> None:
        subject, first = stack_run.subject, self._pool.workers[0]
        offered = {op for op, _ in stack_run.opened.offers} if stack_run.opened else self._pool.workers
        most = 1 if subject.device.is_exclusive else len(offered)
        self._calibrate(
            replace(subject, device=stack_run.opened.device) if stack_run.opened else subject, most
        )
        if not stack_run.opened:
            for worker in self._pool.workers[1:most]:
                worker.start()
        loading = [w for w in self._pool.workers[:most] if not stack_run.opened or w is not first]
        for worker in loading:  # All at once, so that their imports overlap.
            worker.send(job.Open(self._plan.selection, self._plan.settings, subject))
        replies = {worker: _opened_by(worker, is_first=worker is first) for worker in loading}
        opened = stack_run.opened = stack_run.opened or replies[first]
        assert opened

        pending: dict[str, list[Slot]] = {}
        # The slow ops go first, so that no job is left alone with one at the end.
        for slot in sorted(self._slots(stack_run), key=lambda slot: not slot.is_slow):
            if not self._settled(stack_run, slot):
                pending.setdefault(slot.op, []).append(slot)
        task, total = f"{opened.record.name} on {opened.device.id}", sum(map(len, pending.values()))

        def judge_op(worker: Worker, slots: list[Slot]) -> None:
            """All checks of an op go to one job, in order, so that a fault which counts calls repeats."""
            for slot in slots:
                wrong = [("", check) for check in list(stack_run.checks.values()) if check.verdict in WRONG]
                step = f"left, {len(defects_in(wrong))} defects so far; {slot.op} {slot.dtype}"
                self._progress(task, step, len(stack_run.checks), total)
                checked = self._checked(worker, subject, slot)
                stack_run.checks[slot], stack_run.kernels[slot] = checked.check, checked.kernels
            with suppress(DeviceError):
                done = tuple(stack_run.checks[slot] for slot in slots)
                stack_run.finished[slots[0].op] = self._ask(
                    worker, job.Finished, job.Finish, subject, slots[0].op, done
                )

        # A stack may load once and not twice, as when a card is short of memory.
        joins = {worker for worker, reply in replies.items() if reply and not reply.problem}
        self._pool.share_out(list(pending.values()), judge_op, most, joins.__contains__)
        self._progress(task, f"checks run: {total}", total, total)

    def search(self, stack_run: _StackRun) -> None:
        """The library's own ops, and generated programs."""
        subject, first, opened = stack_run.subject, self._pool.workers[0], stack_run.opened
        if not opened or opened.problem or subject.spec.kind == FILE:
            return
        calibrated = {
            name
            for (device, name), c in self._calibrations.items()
            if device == opened.device.id and c.calibrated
        }
        ops = self._ask(first, Names, job.ListOps, subject).names if op_set_of(subject) else ()
        task, done = f"{opened.record.name}'s own ops on {opened.device.id}", list[str]()

        def judge_op(worker: Worker, op: str) -> None:
            self._progress(task, f"left; {op}", len(done), len(ops))
            try:
                found = self._ask(worker, job.MoreChecks, job.JudgeOwnOp, subject, op).checks
            except DeviceError as error:
                found = ((self.outline.selected[0], _lost(op, "float32", error)),)
            stack_run.more += [pair for pair in found if pair[0] in calibrated]
            done.append(op)

        self._pool.share_out(ops, judge_op, 1 if subject.device.is_exclusive else len(ops))
        if ops:
            self._progress(task, f"ops tried: {len(ops)}", len(ops), len(ops))
        if self._plan.generated and compiles_graphs(subject.spec) and FUSION in calibrated:
            task = f"programs for {opened.record.name} on {opened.device.id}"
            self._progress(task, "", 0, 1)
            stack_run.more += self._ask(
                first, job.MoreChecks, job.JudgeGenerated, subject, self._plan.generated
            ).checks
            self._progress(task, f"programs tried: {self._plan.generated}", 1, 1)

    def _checked(self, worker: Worker, subject: Subject, slot: Slot) -> job.Checked:
        try:
            return self._ask(worker, job.Checked, job.RunCheck, subject, slot)
        except DeviceError as error:
            return job.Checked(_lost(slot.op, slot.dtype, error))

    def _calibrate(self, subject: Subject, most: int) -> None:
        device = subject.device.id
        contracts = [name for name in self.outline.selected if (device, name) not in self._calibrations]
        task, done = f"calibrating on {device}", list[bool]()

        def calibrate(worker: Worker, name: str) -> None:
            self._progress(task, name, len(done), len(contracts))
            try:
                calibration = self._ask(worker, job.Calibrated, job.Calibrate, subject, name).calibration
            except DeviceError as error:
                calibration = scrubbed(Calibration(note=f"It could not be calibrated: {error}."))
            self._calibrations[device, name] = calibration
            done.append(calibration.calibrated)

        self._pool.share_out(contracts, calibrate, most)
        if contracts:
            self._progress(task, f"{sum(done)} of {len(done)} calibrated", len(done), len(done))

    def _slots(self, stack_run: _StackRun) -> list[Slot]:
        """Only a stack file can offer a user's op. An optional dtype takes --dtype, or a file that has it."""
        if stack_run.subject.spec.kind != FILE:
            own = stack_run.subject.device.own_dtypes
            slots = (slot for slot in self.outline.slots if not slot.is_users)
            return [slot for slot in slots if not slot.is_optional or slot.dtype in own]
        offered = {dtype for _, dtype in stack_run.opened.offers} if stack_run.opened else set()
        return [slot for slot in self.outline.slots if not slot.is_optional or slot.dtype in offered]

    def _settled(self, stack_run: _StackRun, slot: Slot) -> Check | None:
        """The check, if its verdict is known without running it."""
        opened, check = stack_run.opened, Check(op=slot.op, dtype=slot.dtype, verdict="not_run", diagnosis="")
        if not opened or opened.problem:
            return check
        if (slot.op, slot.dtype) not in opened.offers:
            return replace(check, verdict="unsupported")
        calibration = self._calibrations.get((opened.device.id, slot.contract))
        if not (slot.selected and calibration):
            return check
        return (
            None
            if calibration.calibrated
            else replace(check, verdict="uncalibrated", diagnosis=calibration.note)
        )

    def result(self, stack_run: _StackRun) -> Run:
        opened = stack_run.opened or job.Opened(
            merged_records(stack_run.subject.spec, []), stack_run.subject.device
        )
        done, kernels = dict(stack_run.checks), dict(stack_run.kernels)  # A job's thread may still be ending.
        reasons = inconclusive(done.values(), is_users=stack_run.subject.spec.kind == FILE)
        done = {slot: without_empty_pass(check, reasons) for slot, check in done.items()}

        def of_contract(name: str) -> ContractResult:
            slots = [slot for slot in self._slots(stack_run) if slot.contract == name]
            undone = {
                slot: Check(op=slot.op, dtype=slot.dtype, verdict="not_run", diagnosis="") for slot in slots
            }
            checks = tuple(done.get(slot) or self._settled(stack_run, slot) or undone[slot] for slot in slots)
            more = (check for contract, check in stack_run.more if contract == name)
            checks += tuple(sorted(more, key=lambda check: (check.op, check.dtype)))
            calibration = self._calibrations.get((opened.device.id, name), Calibration())
            derived = [kernel for slot in slots for kernel in kernels.get(slot, ())]
            calibration = replace(calibration, kernels=(*calibration.kernels, *derived))
            return ContractResult(
                id=name, verdict=worst(c.verdict for c in checks), calibration=calibration, checks=checks
            )

        finished = list(stack_run.finished.values())
        traits: dict[str, Traits] = {
            kernel: found for each in finished for kernel, found in each.traits.items()
        }
        return Run(
            vendor=vendor_of(opened.device),
            device=opened.device,
            stack=merged_records(
                stack_run.subject.spec, [opened.record, *(each.record for each in finished if each.record)]
            ),
            contracts=tuple(of_contract(contract.id) for contract in self.outline.contracts),
            coarse=opened.coarse,
            fingerprint=dict(sorted(traits.items())),
            problem=opened.problem,
            inconclusive=dict(sorted(reasons.items())),
        )


def _lost(op: str, dtype: str, error: DeviceError) -> Check:
    reason = f"Not run, through no fault of the kernel: kcert's judge was lost ({error})."
    return scrubbed(Check(op=op, dtype=dtype, verdict="not_run", diagnosis=reason))


def _opened_by(worker: Worker, is_first: bool) -> job.Opened | None:
    try:
        return worker.receive(job.Opened, _NO_LIMIT)
    except (DeviceError, InputError):
        if is_first:
            raise
        return None


def _proof(path: Path, progress: Progress) -> Proof:
    from basalt_cert.proofs.prove import prove_file

    progress(f"proving {path.name}", "", 0, 1)
    proof = prove_file(path)
    progress(f"proving {path.name}", proof.verdict, 1, 1)
    return scrubbed(proof)


def _narrowings(plan: Plan, outline: job.Outlined, runs: Sequence[Run]) -> list[str]:
    selection, reasons = plan.selection, []
    if len(outline.selected) < len(outline.contracts):
        reasons.append(f"{len(outline.selected)} of {len(outline.contracts)} contracts were selected")
    reasons += [
        f"only {', '.join(chosen)} was selected" for chosen in (selection.ops, selection.dtypes) if chosen
    ]
    reasons += [f"{c.id} was replaced by an edited copy" for c in outline.contracts if c.replaces_shipped]
    reasons += [f"{run.stack.name} did not load" for run in runs if run.problem]
    if any(run.inconclusive for run in runs):
        reasons.append("the values of some ops were not judged")
    elif any(check.verdict == "not_run" and check.diagnosis for run in runs for _, check in run.checks()):
        reasons.append("some checks could not be run")
    if plan.audit is None and any(run.vendor == "NVIDIA" for run in runs):
        reasons.append("the audit was left out")
    return reasons
