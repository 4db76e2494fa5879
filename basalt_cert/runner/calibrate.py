"""Baseline, Bad and Good: shows that a contract is sharp before it judges anyone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from basalt_cert.certificate.model import Calibration, CalibrationKernel, Role, Verdict, worst
from basalt_cert.contract.case import Case, parse_case
from basalt_cert.contract.model import Contract, Level
from basalt_cert.contract.plan import cases_of, checks_of
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.kernels.faults import FAULTS
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import FLOAT32, wide
from basalt_cert.numerics.ops import OPS
from basalt_cert.runner.remote import RemoteStack, Server
from basalt_cert.runner.settings import Settings
from basalt_cert.runner.tally import run_cases
from basalt_cert.stacks.catalogue import FILE
from basalt_cert.stacks.model import StackSpec
from basalt_cert.stacks.portable import BACKENDS

SMOKE_TOLERANCE = 1e-2

Pair = tuple[str, str]  # op and dtype


def smoke_test(stack: RemoteStack, op_name: str, dtype: str) -> Verdict:
    """The test that kernels usually get: a loose `allclose` on one friendly shape."""
    op = OPS[op_name]
    case = Case("SMOKE", op, dtype, op.friendly, op.variants(dtype)[0], "dense", "normal")
    args = case.inputs()
    try:
        result = stack.call(op_name, args, case.result_format.name).result
    except DeviceError:
        return "error"
    expected = op.oracle(Arithmetic(case.input_format, Behaviour()), *args).value
    if not result or result.shape != expected.shape:
        return "fail"
    return "pass" if np.allclose(wide(result.array()), expected, SMOKE_TOLERANCE, SMOKE_TOLERANCE) else "fail"


class Calibrator:
    def __init__(self, worker: Server, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._host = host_device()

    def calibrate(self, contract: Contract, device: Device) -> Calibration:
        if device.backend not in BACKENDS:  # We have no kernels for it.
            device = self._host
        kernels = self._trio(contract, device)
        baseline, bad, good = (worst_of(role, kernels) for role in ("baseline", "bad", "good"))
        note, judged_by = "", kernels
        if device.id != self._host.id:
            # Good on the host tells a faulty device from an unfair contract. If the device cannot run Good,
            # its failing Bad shows nothing, so those are tried on the host too.
            device_sound = good == "pass" and all("error" not in (k.smoke, k.contract) for k in kernels)
            on_host = self._trio(contract, self._host, _catches(kernels) if device_sound else None)
            kernels = (*kernels, *on_host)
            judged_by = kernels if device_sound else on_host
            note = (
                ""
                if device_sound
                else "Good passes on the host but not on the device: the device is at fault."
            )
        problem = next(filter(None, map(_problem, judged_by)), "")
        return Calibration(
            baseline=baseline,
            bad=bad,
            good=good,
            calibrated=not problem,
            note=problem or note,
            kernels=kernels,
        )

    def control(self, contract: Contract, case: Case) -> bool:
        """Whether Good on the host meets this case. If it does not, the case may accuse nobody."""
        case = replace(case, layout="dense") if case.layout == "huge" else case
        good = self._good(contract, self._host, [(case.op.name, case.dtype)])
        return run_cases(contract, [case], good).counts["held"] == 1

    def _stack(self, spec: StackSpec, device: Device) -> RemoteStack:
        stack = RemoteStack(self._worker, spec, device, self._settings.call_seconds)
        if stack.info.on_host:
            stack.device = self._host
        return stack

    def _own(self, contract: Contract, name: str, device: Device) -> RemoteStack:
        try:
            return self._stack(StackSpec(FILE, path=str((contract.path.parent / name).absolute())), device)
        except DeviceError as error:
            raise InputError(f"{contract.path}: calibration: {name} does not load: {error}") from error

    def _good(self, contract: Contract, device: Device, pairs: Sequence[Pair]) -> RemoteStack:
        if name := contract.terms.calibration.good:
            own = self._own(contract, name, device)
            if all(own.offers(*pair) for pair in pairs):
                return own
        return self._stock("good", device, pairs)

    def _stock(self, role: Role, device: Device, pairs: Sequence[Pair]) -> RemoteStack:
        """Backward passes and fp8 products have no portable kernel, so they are calibrated on the host."""
        stack = self._stack(StackSpec(role), device)
        return (
            stack if all(stack.offers(*pair) for pair in pairs) else self._stack(StackSpec(role), self._host)
        )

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
        good = self._good(contract, device, pairs)
        level = self._settings.level
        if caught_on_device is not None:
            return (self._measure(contract, "good", good, pairs, "quick", caught_on_device),)
        baseline = self._measure(contract, "baseline", self._stock("baseline", device, pairs), pairs, level)
        bad = [
            self._measure(contract, "bad", *each, level) for each in zip(bad_stacks, aimed_at, strict=True)
        ]
        # Good must meet the very cases that caught Bad. Any other case is put to it before it accuses anyone.
        return (baseline, *bad, self._measure(contract, "good", good, pairs, "quick", _catches(bad)))

    def _pairs(self, contract: Contract, bad: RemoteStack) -> list[Pair]:
        offered = [pair for pair in checks_of(contract) if bad.offers(*pair)]
        if not offered:
            raise InputError(
                f"{contract.path}: calibration.bad: {_name(bad)} offers no op and dtype in scope"
            )
        if bad.spec.kind == FILE:
            return offered
        return [pair for pair in offered if pair[1] == FLOAT32.name] or offered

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
        for pair in pairs:
            cases = cases_of(contract, *pair, level, self._settings.seed)
            cases += [case for case in also if (case.op.name, case.dtype) == pair]
            tally = run_cases(contract, cases, stack, stop_early=True)
            verdicts.append(tally.verdict)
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


def _catches(kernels: Sequence[CalibrationKernel]) -> list[Case]:
    return [parse_case(kernel.case) for kernel in kernels if kernel.role == "bad" and kernel.case]


def _name(stack: RemoteStack) -> str:
    return Path(stack.spec.path).name or stack.spec.mode or stack.spec.kind


def _mechanism(stack: RemoteStack) -> str:
    if fault := FAULTS.get(stack.spec.mode):
        return f"{fault.op} {fault.mechanism}"
    return "returns zeros" if stack.spec.kind == "baseline" else ""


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
