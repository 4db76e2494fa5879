"""The wording that the terminal and the page share."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from basalt_cert.certificate.model import (
    STAND_IN,
    USER_KERNELS,
    Audit,
    Event,
    ModelRun,
    Predicate,
    Run,
    Score,
    Soak,
    VendorScore,
)
from basalt_cert.certificate.score import release_of
from basalt_cert.diagnose.defects import Defect, defects_in
from basalt_cert.judge.results import JUDGED, WRONG, Check, Shape, Traits, Verdict, Witness, resolutions
from basalt_cert.stacks.files.interpreters import TRITON_INTERPRETER

LABELS: dict[Verdict, str] = {
    "pass": "pass",
    "fail": "FAIL",
    "error": "ERROR",
    "uncalibrated": "UNCALIBRATED",
    "unsupported": "unsupported",
    "not_run": "not run",
}
PORTABLE_ONLY = "kcert's portable kernels through this device's compiler and runtime; no vendor library ran."
STATIC = "Static evidence: the source was analysed, and nothing ran on the hardware."
AUDITED = "An audit of machine code; no kernel ran on this vendor's hardware."
COARSE = (
    "This stack compiles once for each shape, so it was given fewer shapes; --level thorough gives it all."
)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}%"


def counts(score: Score) -> str:
    order: tuple[Verdict, ...] = ("pass", "fail", "error", "uncalibrated", "unsupported", "not_run")
    return ", ".join(f"{score.counts[v]} {LABELS[v].lower()}" for v in order if score.counts.get(v))


def shares(score: Score) -> list[str]:
    return [percent(share) for share in (score.pass_percent, score.strict_percent, score.coverage_percent)]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def marks(score: Score) -> str:
    """What must be read with the percentage, since each may hide a failure."""
    counted = {
        "declined": score.declined,
        "vacuous as declared": score.excused,
        "narrowed or not run": score.narrowed,
    }
    return ", ".join(f"{count:,} {what}" for what, count in counted.items() if count)


def what_ran(vendor: VendorScore) -> str:
    """Whose code the score is about."""
    if vendor.name == STAND_IN:
        return "The driver launches nothing, so these results are about nobody's code."
    if vendor.portable_only:
        return PORTABLE_ONLY
    if "tested" not in vendor.evidence:
        return " ".join(AUDITED if kind == "audited" else STATIC for kind in vendor.evidence)
    if not vendor.code or vendor.name == USER_KERNELS:
        return "; ".join(vendor.code)
    return f"The score is about this code, run on that silicon: {'; '.join(vendor.code)}."


def run_defects(run: Run) -> list[Defect]:
    """The checks that failed, erred or accuse their own contract. An uncalibrated one is reported apart."""
    return defects_in(
        (contract.id, check)
        for contract in run.contracts
        for check in contract.checks
        if check.verdict in WRONG or (check.verdict == "uncalibrated" and contract.calibration.calibrated)
    )


def defects_heading(run: Run, defects: Sequence[Defect]) -> str:
    judged = sum(check.verdict in JUDGED for _, check in run.checks())
    where = f"{release_of(run.stack)} on {run.device.id}"
    if not defects:
        return (
            f"No defect in {where} ({plural(judged, 'check')})"
            if judged
            else f"Nothing was judged of {where}"
        )
    wrong = sum(len(defect.checks) for defect in defects)
    return f"{plural(len(defects), 'defect')} in {where} ({wrong} of {judged} checks)"


def whose_fault(run: Run) -> str:
    if run.device.is_stand_in:
        return "This ran over a stand-in driver, which launches nothing, so wrong values mean nothing."
    if run.stack.origin == "portable":
        return "These kernels are right on the host, so look to this device's compiler, driver or silicon."
    maker = "your own" if run.stack.origin == "user" else f"by {run.stack.maker or 'the library'}"
    return f"The code is {maker}. Its defects are no verdict on the {run.device.name} that ran it."


def defect_title(defect: Defect) -> str:
    first = defect.first
    unsure = " No cause is confirmed." * (
        first.verdict == "fail" and not first.cause and bool(first.cases_digest)
    )
    others = f" Also in {', '.join(defect.ops[1:])}." * (len(defect.ops) > 1)
    return f"{first.op}, {', '.join(defect.dtypes)}: {first.diagnosis}{unsure}{others}"


def run_notes(run: Run) -> list[str]:
    """What was not judged, or was judged on easier terms."""
    checks = list(run.checks())
    notes = [f"{run.stack.name} did not load, which counts against nobody: {run.problem}"] * bool(run.problem)
    notes += [f"No conclusion on {kernel}: {why}." for kernel, why in run.inconclusive.items()]
    notes += [f"{c.id}: {c.calibration.note}" for c in run.contracts if c.calibration.note]
    if left := [
        (c, check)
        for c, check in checks
        if check.verdict in ("unsupported", "not_run")
        and check.diagnosis
        and f"{check.op}.{check.dtype}" not in run.inconclusive
    ]:
        contract, check = max(left, key=lambda pair: bool(pair[1].declined))
        example = f"{contract} {check.op} {check.dtype}: {check.diagnosis}"
        notes += [f"{plural(len(left), 'check')} gave no verdict. {example}"]
    domains = {
        f"{check.op}: {reason}": None
        for _, check in checks
        for reason in check.relied_on
        if reason.startswith("domain")
    }
    notes += [f"Judged only inside a domain. {'; '.join(domains)}.".replace(": domain:", ":")] * bool(domains)
    if untested := dict.fromkeys(each for _, check in checks for each in check.untested):
        notes += [f"Not tested, since this stack cannot be given them: {', '.join(untested)}."]
    if TRITON_INTERPRETER in run.stack.versions:
        notes += ["Triton's interpreter ran these kernels. That tests their logic, not their GPU code."]
    return notes + [COARSE] * run.coarse


def share(fraction: float) -> str:
    return f"{np.format_float_positional(100 * fraction, precision=2, fractional=False, trim='-')}%"


def sharpness(checks: Iterable[Check]) -> str:
    """For each dtype, the fault that would have been caught in every op that passed, and in most of them."""
    by_dtype: defaultdict[str, list[float]] = defaultdict(list)
    for (_, dtype), resolution in resolutions(checks).items():
        by_dtype[dtype].append(resolution)
    parts = []
    for dtype, found in by_dtype.items():
        typical = share(statistics.median_high(found))
        more = "" if typical == share(max(found)) else f" ({typical} in half of the ops)"
        parts.append(f"{share(max(found))} in {dtype}{more}")
    if len(parts) == 1 and "(" not in parts[0]:
        size, _, dtype = parts[0].partition(" in ")
        return f"A fault of {size} would have been caught, in {dtype}."
    return f"A fault of this size would have been caught: {', '.join(parts)}." if parts else ""


def judging_notes(checks: Sequence[Check]) -> list[str]:
    """How the checks were judged, where that was not in full or by rule."""
    notes = []
    if sampled := sum(check.sampled for check in checks):
        notes.append(
            f"{plural(sampled, 'large call')} had every cell screened, and a sample judged in full. "
            "The sample changes with the seed."
        )
    if assumed := dict.fromkeys(each for check in checks for each in check.assumed):
        notes.append(
            f"Assumed to be accurate to a few roundings of its inputs and its result: {', '.join(assumed)}."
        )
    return notes


def partial(predicate: Predicate) -> str:
    return f"Partial run: {'; '.join(predicate.partial_because)}."


def trait(name: str) -> str:
    return name.replace("_", " ").replace("ulp", "ULP").replace("fma", "FMA")


def traits(measured: Traits) -> str:
    return "; ".join(f"{trait(name)}: {value}" for name, value in measured.items() if name != "order_tree")


def audit_calibration(audit: Audit) -> str:
    if not audit.calibration:
        return "Not calibrated: no kernel here could be used to try the audit."
    if not audit.calibrated:
        return f"NOT calibrated: the audit misjudged {audit.calibration.kernel} or a spoilt copy of it."
    return f"Calibrated: the audit passed {audit.calibration.kernel} as shipped, and caught each spoilt copy."


def soak_summary(soak: Soak) -> str:
    products = ", ".join(f"{calls:,} in {dtype}" for dtype, calls in soak.calls.items())
    return (
        f"Products checked in {soak.seconds:g} s: {products}, which is {soak.operations:.3g} operations. "
        f"{plural(len(soak.events), 'event')}."
    )


def model_failures(model: ModelRun) -> list[Check]:
    return [check for check in model.checks if check.verdict in WRONG]


def model_heading(model: ModelRun) -> str:
    wrong = len(model_failures(model))
    found = plural(wrong, "wrong op") if wrong else "No wrong call" if model.judged else "Nothing was judged"
    draws = f", {model.draws:,} only drew random numbers" if model.draws else ""
    return f"{found} in {model.title} ({model.judged:,} of {plural(model.calls, 'call')} judged{draws})"


def model_notes(model: ModelRun) -> list[str]:
    notes = [f"It did not run to its end, which counts against nobody: {model.problem}."] * bool(
        model.problem
    )
    if model.past_limit:
        notes.append(f"Past the limit, {plural(model.past_limit, 'more call')} of known shapes ran unjudged.")
    return notes + [f"Not judged, {plural(count, 'call')} of {why}." for why, count in model.unjudged.items()]


def model_hazards(model: ModelRun) -> list[Defect]:
    return defects_in((each.contract, each.check) for each in model.at_shapes if each.check.verdict in WRONG)


def at_shapes_summary(model: ModelRun) -> str:
    wrong = sum(each.check.verdict in WRONG for each in model.at_shapes)
    summary = (
        f"On other inputs of its shapes, PyTorch fails {wrong} of {plural(len(model.at_shapes), 'check')}."
    )
    return summary + " That is a warning, and a violation only under --strict." * bool(wrong)


def event_heading(event: Event) -> str:
    return f"{event.kind} at {event.seconds:g} s, matmul {event.dtype}"


def replay_words(certificate: str, case: str, *options: str) -> str:
    return shlex.join(["kcert", "replay", certificate, case, *options])


def model_replay_command(certificate: str, model: ModelRun, witness: Witness) -> str:
    """A program cannot be run again without its arguments, which a certificate does not hold."""
    if witness.script:
        return replay_words(certificate, witness.case, "--script", "bug.py")
    return "" if model.command else replay_words(certificate, witness.case)


def replay_command(certificate: str, predicate: Predicate, run: Run, case: str) -> str:
    which = ["--stack", run.stack.name, "--device", run.device.id] if len(predicate.runs) > 1 else []
    op = case.split("/")[1] if "/" in case else ""
    if op.startswith(("aten.", "onnx.")):
        options = [
            f"--device={run.device.id}",
            f"--stack={run.stack.name}",
            f"--op={op.removesuffix('_backward')}",
        ]
        return shlex.join(
            ["kcert", "run", *options, f"--level={predicate.level}", f"--seed={predicate.seed}"]
        )
    return replay_words(certificate, case, *(["--script", "bug.py"] if op.startswith("program.") else which))


def explanation(diagnosis: str, witness: Witness | None) -> list[str]:
    if not witness:
        return [diagnosis] if diagnosis else []
    lines = [diagnosis, shape_words(witness.shape, diagnosis), f"{witness.detail} {witness.boundary}".strip()]
    return list(filter(None, lines))


def shape_words(shape: Shape | None, said: str = "") -> str:
    """Less what has been said already."""
    if not shape:
        return ""
    return " ".join(
        each for each in (shape.size, shape.where) if each[1:].replace(" of a sample", "") not in said
    )


def problem_lines(contract: str, check: Check) -> list[str]:
    lines = explanation(check.diagnosis, check.witness)
    if check.witness:
        lines += filter(None, [check.witness.inputs, *check.witness.traceback.splitlines()])
        lines += [f"case {check.witness.case}"]
    return [
        f"{LABELS[check.verdict]}  {contract}  {check.op}  {check.dtype}",
        *(f"      {line}" for line in lines),
    ]


def strict_objections(checks: Sequence[Check]) -> list[str]:
    reasons = dict.fromkeys(
        reason for check in checks if check.verdict == "pass" for reason in check.relied_on
    )
    counted = {
        f"passed only through {'; '.join(reasons)}": sum(
            c.verdict == "pass" and bool(c.relied_on) for c in checks
        ),
        "had cases declined": sum(bool(check.declined) for check in checks),
        "had cases that zeros would pass, as declared": sum(bool(check.excused) for check in checks),
    }
    return [f"{plural(count, 'check')} {what}." for what, count in counted.items() if count]
