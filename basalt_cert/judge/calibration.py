"""Baseline, Bad and Good: shows that a contract is sharp before it judges anyone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from basalt_cert.contract.case import Case, friendly_case, parse_case
from basalt_cert.contract.faults import DERIVED_FAULTS, FAULTS
from basalt_cert.contract.model import Contract, Level
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.judge.cases import CaseRunner, run_case
from basalt_cert.judge.results import Calibration, CalibrationKernel, Role, Verdict, worst
from basalt_cert.judge.tally import tally_cases
from basalt_cert.judge.verdict import Ending
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, wide
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.model import Op
from basalt_cert.stacks.calibration.stack import host_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.stacks.portable import BACKENDS
from basalt_cert.trials.cases import is_large
from basalt_cert.trials.limits import Standard
from basalt_cert.trials.store import Store
from basalt_cert.worker.process import InProcess, Server
from basalt_cert.worker.protocol import Call
from basalt_cert.worker.remote import CALL_SECONDS, RemoteStack
from basalt_cert.worker.serve import Kernels

SMOKE_TOLERANCE = 1e-2
Pair = tuple[Op, str]  # with a dtype


@np.errstate(all="ignore")
def smoke_test(stack: RemoteStack, op: Op, dtype: str) -> Verdict:
    """The test that kernels usually get: a loose `allclose` on one friendly shape."""
    case = friendly_case("SMOKE", op, dtype)
    args = case.inputs()
    try:
        results = [packed.array() for packed in stack.call(Call(op.name, args)).results]
    except DeviceError:
        return "error"
    expected = Standard(op, Arithmetic(case.input_format)).expect(args)
    agrees = [result.shape for result in results] == [each.value.shape for each in expected] and all(
        np.isclose(wide(result), each.given(results).value, SMOKE_TOLERANCE, SMOKE_TOLERANCE, True).all()
        for result, each in zip(results, expected, strict=True)
    )
    return "pass" if agrees else "fail"


class Calibrator:
    """`worker` runs the kernels of a device, and those that a contract brings as files."""

    def __init__(
        self,
        worker: Server,
        catalogue: Catalogue,
        choices: Choices,
        seconds: float = CALL_SECONDS,
        store: Store | None = None,
    ) -> None:
        self._store = store
        self._worker, self._catalogue, self._choices, self._seconds = worker, catalogue, choices, seconds
        self._host, self._kept = host_device(), dict[object, RemoteStack]()
        self._here = InProcess(Kernels(lambda spec, *_: host_stack(spec, catalogue)).answer)

    def calibrate(self, contract: Contract, device: Device) -> Calibration:
        if device.backend not in BACKENDS:  # We have no kernels for it.
            device = self._host
        kernels = self._trio(contract, device)
        baseline, bad, good = (worst_of(role, kernels) for role in ("baseline", "bad", "good"))
        note, judged_by = "", kernels
        if device.id != self._host.id:
            # Good on the host tells a faulty device from an unfair contract. If the device cannot run Good,
            # its failing Bad shows nothing, so those are tried on the host too.
            is_sound = good == "pass" and not any(map(_problem, kernels))
            on_host = self._trio(contract, self._host, self._catches(kernels) if is_sound else None)
            kernels = (*kernels, *on_host)
            judged_by = kernels if is_sound else on_host
            if good != "pass":
                note = "Good passes on the host but not on the device: the device is at fault."
            elif not is_sound:
                note = "A Bad kernel does not show its fault on this device, so the host's were used."
        problem = next(filter(None, map(_problem, judged_by)), "")
        return Calibration(
            baseline=baseline,
            bad=bad,
            good=good,
            calibrated=not problem,
            note=problem or note,
            kernels=kernels,
        )

    def calibrate_op(self, contract: Contract, op: Op) -> list[CalibrationKernel]:
        """For a user's op: its reference as Good, as Baseline, and with each derived fault."""
        specs = [
            StackSpec("good"),
            StackSpec("baseline"),
            *(StackSpec("bad", f) for f in contract.terms.calibration.derived),
        ]
        kernels = [
            self._measure(contract, spec.kind, self._stack(spec, self._host), [(op, op.dtypes[0])], "quick")  # type: ignore[arg-type]
            for spec in specs
        ]
        return [structs.replace(kernel, name=f"{op.name}: {kernel.name}") for kernel in kernels]

    def control(self, contract: Contract, case: Case) -> bool:
        """Whether Good on the host meets this case. If it does not, the case may accuse nobody."""
        case = replace(case, layout="dense") if case.layout == "huge" else case
        good = self._good(contract, self._host, [(case.op, case.dtype)])
        return run_case(contract, case, good, self._choices.seed).ending == Ending.HELD

    def is_fair(self, contract: Contract, case: Case) -> bool:
        """A user's reference runs on a library, whose own defect it may have. No kernel need be better."""
        return not case.op.is_users or self.control(contract, case)

    def _stack(self, spec: StackSpec, device: Device) -> RemoteStack:
        """Bad kernels may remember their calls, so each use gets a new one."""
        if (spec, device.id) in self._kept:
            return self._kept[spec, device.id]
        is_here = device.id == self._host.id and spec.kind != FILE
        stack = RemoteStack(
            self._here if is_here else self._worker, spec, device, self._catalogue, self._seconds
        )
        # The device's own query is no excuse that a stack has made for itself, so it does count.
        stack.declarations = () if stack.info.on_host or spec.kind != "good" else device.declarations
        return stack if spec.kind in ("bad", FILE) else self._kept.setdefault((spec, device.id), stack)

    def _own(self, contract: Contract, name: str, device: Device) -> RemoteStack:
        try:
            return self._stack(StackSpec(FILE, path=str((contract.path.parent / name).absolute())), device)
        except DeviceError as error:
            raise InputError(f"{contract.path}: calibration: {name} does not load: {error}") from error

    def _good(self, contract: Contract, device: Device, pairs: Sequence[Pair]) -> RemoteStack:
        if name := contract.terms.calibration.good:
            own = self._own(contract, name, device)
            if all(own.offers(op.name, dtype) for op, dtype in pairs):
                return own
        return self._stock("good", device, pairs)

    def _stock(self, role: Role, device: Device, pairs: Sequence[Pair]) -> RemoteStack:
        """An op that has no portable kernel is calibrated on the host."""
        stack = self._stack(StackSpec(role), device)
        is_offered = all(stack.offers(op.name, dtype) for op, dtype in pairs)
        return stack if is_offered else self._stack(StackSpec(role), self._host)

    def _trio(
        self, contract: Contract, device: Device, caught_on_device: Sequence[Case] | None = None
    ) -> tuple[CalibrationKernel, ...]:
        bad_stacks = [
            self._stack(StackSpec("bad", name), device)
            if name in FAULTS
            else self._own(contract, name, device)
            for name in contract.terms.calibration.bad
        ]
        aimed_at = [self._pairs(contract, stack) for stack in bad_stacks]
        pairs = list(dict.fromkeys(pair for each in aimed_at for pair in each))
        good, level = self._good(contract, device, pairs), self._choices.level
        if caught_on_device is not None:
            return (self._measure(contract, "good", good, pairs, "quick", caught_on_device),)
        baseline = self._measure(contract, "baseline", self._stock("baseline", device, pairs), pairs, level)
        bad = [
            self._measure(contract, "bad", *each, level) for each in zip(bad_stacks, aimed_at, strict=True)
        ]
        # Good must pass the very cases that caught Bad, or they show nothing.
        return baseline, *bad, self._measure(contract, "good", good, pairs, "quick", self._catches(bad))

    def _pairs(self, contract: Contract, bad: RemoteStack) -> list[Pair]:
        offered = [
            (op, dtype) for op, dtype in checks_of(contract, self._catalogue) if bad.offers(op.name, dtype)
        ]
        if not offered:
            raise InputError(
                f"{contract.path}: calibration.bad: {_name(bad)} offers no op and dtype in scope"
            )
        if bad.spec.kind == FILE:
            return offered
        return [pair for pair in offered if pair[1] == FLOAT32.name] or offered

    def _catches(self, kernels: Sequence[CalibrationKernel]) -> list[Case]:
        return [
            parse_case(kernel.case, self._catalogue)
            for kernel in kernels
            if kernel.role == "bad" and kernel.case
        ]

    def _measure(
        self,
        contract: Contract,
        role: Role,
        stack: RemoteStack,
        pairs: Sequence[Pair],
        level: Level,
        also: Sequence[Case] = (),
    ) -> CalibrationKernel:
        smoke = worst(smoke_test(stack, *pair) for pair in pairs)
        verdicts: list[Verdict] = []
        runner = CaseRunner(contract, stack, store=self._store)
        for op, dtype in pairs:
            cases = cases_of(contract, op, dtype, Choices(level, self._choices.seed))
            cases = [case for case in cases if not is_large(case) or contract.screens]
            cases += [case for case in also if (case.op, case.dtype) == (op, dtype)]
            tally = tally_cases(runner, cases, True, partial(self.is_fair, contract))
            is_vacuous = tally.verdict == "unsupported" and not tally.counts[Ending.DECLINED]
            verdicts.append("uncalibrated" if is_vacuous else tally.verdict)
            if tally.failure:
                break
        return CalibrationKernel(
            role=role,
            name=_name(stack),
            device=stack.device.id,
            smoke=smoke,
            contract=worst(verdicts),
            mechanism=_mechanism(stack),
            digest=text_digest(read_text(Path(stack.spec.path))) if stack.spec.path else "",
            case=tally.failure.case.id if tally.failure else "",
        )


def _name(stack: RemoteStack) -> str:
    return Path(stack.spec.path).name or stack.spec.mode or stack.spec.kind


def _mechanism(stack: RemoteStack) -> str:
    if fault := FAULTS.get(stack.spec.mode):
        return f"{fault.op} {fault.mechanism}"
    return "returns zeros" if stack.spec.kind == "baseline" else DERIVED_FAULTS.get(stack.spec.mode, "")


def worst_of(role: str, kernels: Sequence[CalibrationKernel]) -> Verdict:
    """The contract's verdict on the kernel of that role which did least as it should."""
    wanted: Verdict = "pass" if role == "good" else "fail"
    return next((k.contract for k in kernels if k.role == role and k.contract != wanted), wanted)


def _problem(kernel: CalibrationKernel) -> str:
    who = kernel.role.capitalize() + (f" ({kernel.name})" if kernel.name != kernel.role else "")
    wanted = {"baseline": ("fail", "fail"), "bad": ("pass", "fail"), "good": ("pass", "pass")}[kernel.role]
    if kernel.contract == "uncalibrated":
        return f"The bound lets zeros through in every case, so {who} could not be judged."
    if "error" in (kernel.smoke, kernel.contract) or kernel.contract == "unsupported":
        return f"{who} could not be run on {kernel.device}."
    if kernel.contract != wanted[1]:
        return (
            f"{who} gets through the contract."
            if wanted[1] == "fail"
            else f"{who} is rejected: {kernel.case}."
        )
    if kernel.smoke != wanted[0]:
        return f"{who} should {wanted[0]} the smoke test, and does not."
    return ""
