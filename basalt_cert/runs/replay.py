"""Runs one case of a certificate again."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.certificate.model import ContractResult, ModelRun, Predicate, Run, Soak, StackRecord
from basalt_cert.certificate.parts import MODEL, parts_of
from basalt_cert.certificate.score import checks_in
from basalt_cert.contract.case import Case, parse_case
from basalt_cert.contract.loader import load_contract, load_suite
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import require_within_limit
from basalt_cert.diagnose.explain import diagnose, witness
from basalt_cert.diagnose.reproducer import reproducer
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import write_over
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.results import Calibration, Check, Verdict, Witness
from basalt_cert.judge.tally import Tally, tally_cases
from basalt_cert.ops.catalogue import Catalogue, load_catalogue
from basalt_cert.privacy import scrub
from basalt_cert.runs import known_files
from basalt_cert.runs.checks import error_text
from basalt_cert.runs.discover import inventory_for
from basalt_cert.runs.record import environment
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import Subject, model_subjects, open_stack, stack_record
from basalt_cert.stacks.libraries import parse_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.worker.process import Worker
from basalt_cert.worker.remote import CALL_SECONDS, RemoteStack

MAX_WARM_UP_CALLS = 20_000


@dataclass(frozen=True)
class Replayed:
    case: str
    stack: str
    device: str
    verdict: Verdict
    diagnosis: str
    witness: Witness | None
    recorded: Witness | None
    notes: tuple[str, ...]  # what differs from the certificate's run
    script: Path | None  # where the reproducer was written


@dataclass(frozen=True)
class Target:
    """A case, with all that is needed to run it again."""

    case: Case
    contract: Contract
    run: Run | Soak
    recorded: Witness | None
    spec: StackSpec
    catalogue: Catalogue


def find_target(
    predicate: Predicate,
    case_id: str,
    stack: str | None,
    device: str | None,
    contracts: Path | None,
    ops: Sequence[Path] = (),
) -> Target:
    run, recorded = _find(predicate, case_id, stack, device)
    if recorded and (op := recorded.case.split("/")[1]).startswith(("aten.", "onnx.", "program.")):
        again = f"--stack {run.stack.name} --op {op.removesuffix('_backward')} --level {predicate.level}"
        advice = "give --script" if recorded.script else f"run kcert with {again} --seed {predicate.seed}"
        raise InputError(f"to see {op} fail again, {advice}")
    catalogue = load_catalogue(ops or [_own_ops(*each) for each in predicate.own_ops.items()])
    case = parse_case(recorded.case if recorded else case_id, catalogue)
    spec = parse_stack(stack) if stack and stack != run.stack.name else _recorded_stack(run, stack)
    contract = _contract(predicate, case.contract, contracts, catalogue)
    require_within_limit(contract, case.op, case.sizes)
    return Target(case, contract, run, recorded, spec, catalogue)


def _own_ops(digest: str, name: str) -> Path:
    if path := known_files.recall(digest):
        return path
    raise InputError(f"{name} has not been run on this machine; give the file with --ops")


def _find(
    predicate: Predicate, case_id: str, stack: str | None, device: str | None
) -> tuple[Run | Soak, Witness | None]:
    """A witness may be named by a start of its ID, such as C-PRC-01/cumsum/float16."""
    every: list[Run | Soak] = [*predicate.runs, *predicate.soaks, *map(_at_shapes, predicate.models)]
    runs = [run for run in every if stack and run.stack.name == Path(stack).name] or every
    runs = [run for run in runs if run.device.id == device] or runs
    if not runs:
        raise InputError("the certificate holds no run")
    start = case_id.strip().rstrip("/….").lower() + "/"
    found = [
        (run, each) for run in runs for each in _witnesses(run) if f"{each.case.lower()}/".startswith(start)
    ]
    if len({tuple(w.case.split("/")[:3]) for _, w in found}) > 1 and start.count("/") < 3:
        raise InputError(f"{case_id!r} fits {len(found)} witnesses; add the op and the dtype")
    return found[0] if found else (runs[0], None)


def _at_shapes(model: ModelRun) -> Run:
    """The checks at a model's shapes, as the run of PyTorch that they were."""
    results = (
        ContractResult(
            id=each.contract, verdict=each.check.verdict, calibration=Calibration(), checks=(each.check,)
        )
        for each in model.at_shapes
    )
    stack = StackRecord(name="torch", origin="library")
    return Run(vendor=model.vendor, device=model.device, stack=stack, contracts=tuple(results))


def stored_script(predicate: Predicate, case: str) -> str:
    """A compiled graph's witness brings its own."""
    start = case.strip().rstrip("/").lower() + "/"
    witnesses = [check.witness for check in checks_in(parts_of(predicate)) if check.witness]
    return next((each.script for each in witnesses if f"{each.case.lower()}/".startswith(start)), "")


def wrong_call(predicate: Predicate, case: str) -> tuple[ModelRun, Witness]:
    start = case.strip().rstrip("/") + "/"
    witnesses = {
        c.witness.case: (model, c.witness) for model in predicate.models for c in model.checks if c.witness
    }
    if not (found := next((each for name, each in witnesses.items() if f"{name}/".startswith(start)), None)):
        raise InputError(
            unknown("call", case, witnesses) if witnesses else "the certificate holds no wrong call"
        )
    return found


def replay_model_call(
    predicate: Predicate, case: str, file: str | None, device: str | None, seconds: float
) -> Replayed:
    """Runs the model again, and judges that call alone."""
    from basalt_cert.runs.model_files import judge_file

    model, recorded = wrong_call(predicate, case)
    if model.command:
        raise InputError(
            f"{model.name} is a program; to judge it again, run it again, with --seed {predicate.seed}"
        )
    if not (path := Path(file).resolve() if file else known_files.recall(model.stack.digest)):
        raise InputError(f"{model.name} has not been run on this machine; give the file with --stack")
    with Worker() as worker:
        chosen = inventory_for(device or model.device.id, worker).pick(device or model.device.id)
        [subject] = model_subjects(
            [path], [chosen], True, [parse_stack(model.runtime)] if model.runtime else []
        )
        ops_files = [str(_own_ops(*each)) for each in predicate.own_ops.items()]
        number = int(recorded.case.rpartition("/")[2])
        again, _ = judge_file(
            subject, worker, Settings("standard", predicate.seed, seconds), ops_files, number
        )
    missing = Check(
        op="", dtype="", verdict="not_run", diagnosis=again.problem or "It makes no such call now."
    )
    check = next((each for each in again.checks if recorded.case.startswith(f"{MODEL}/{each.op}/")), missing)
    notes = ("The model has changed since the certificate was made.",) * (
        again.stack.digest != model.stack.digest
    )
    return Replayed(
        recorded.case,
        again.name,
        again.device.id,
        check.verdict,
        check.diagnosis,
        check.witness,
        recorded,
        notes,
        None,
    )


def _witnesses(run: Run | Soak) -> list[Witness]:
    if isinstance(run, Soak):
        return [event.witness for event in run.events]
    return [
        each for _, check in run.checks() if check.witness for each in (check.witness, *check.other_witnesses)
    ]


def _recorded_stack(run: Run | Soak, given: str | None) -> StackSpec:
    if run.stack.origin != "user":
        if run.stack.name.lower().endswith(".py"):
            raise InputError(f"the certificate calls {run.stack.name} a library; give the file with --stack")
        return parse_stack(run.stack.name)
    if given and Path(given).is_file():
        return parse_stack(given)
    if path := known_files.recall(run.stack.digest):
        return StackSpec(FILE, path=str(path))
    raise InputError(f"{run.stack.name} has not been run on this machine; give the file with --stack")


def _contract(predicate: Predicate, wanted: str, own: Path | None, catalogue: Catalogue) -> Contract:
    recorded = next((c for c in predicate.contracts if c.id == wanted), None)
    if recorded is None:
        raise InputError(unknown("contract", wanted, [c.id for c in predicate.contracts]))
    if not own and not recorded.shipped:
        if path := known_files.recall(recorded.digest):
            return load_contract(path, catalogue)
        raise InputError(f"{wanted} is not a contract that kcert ships; give its folder with --contracts")
    suite = {contract.id: contract for contract in load_suite(catalogue, own)}
    if wanted not in suite:
        raise InputError(unknown("contract", wanted, suite))
    return suite[wanted]


def replay(
    predicate: Predicate, target: Target, device: str | None, seconds: float, script: Path | None
) -> Replayed:
    case, contract, run = target.case, target.contract, target.run
    with Worker() as worker:
        wanted = device or run.device.id
        stack = open_stack(
            worker,
            Subject(target.spec, inventory_for(wanted, worker).pick(wanted)),
            target.catalogue,
            seconds,
        )
        if not stack.offers(case.op.name, case.dtype):
            raise InputError(f"{target.spec.name} offers no {case.op.name} in {case.dtype}")
        if run.stack.origin == "library" and target.spec.name == run.stack.name and target.recorded:
            stack.declarations = run.stack.declarations  # The witness was found on those terms.
        tally = _until_it_fails(target, stack, predicate.seed)
        record = stack_record(target.spec, stack)
        if tally.failure:
            diagnosis = diagnose(contract, tally.failure, stack).says
            if script:
                text = reproducer(tally.failure, stack, diagnosis, environment().variables)
                write_over(script, text.encode())
        else:
            diagnosis = error_text(tally.error) if tally.error else ""
    differences = {
        "The device is not the one in the certificate.": stack.device.name != run.device.name,
        "The stack has changed since the certificate was made.": (
            run.stack.versions and record.versions != run.stack.versions
        )
        or (record.origin == "user" and record.digest != run.stack.digest),
        "The contract has changed since.": contract.digest not in {c.digest for c in predicate.contracts},
        **{
            f"The certificate's run had {name}={value}.": scrub(os.environ.get(name, "")) != value
            for name, value in predicate.environment.variables.items()
        },
    }
    notes = tuple(note for note, applies in differences.items() if applies)
    found = witness(tally.failure) if tally.failure else None
    return Replayed(
        case.id,
        record.name,
        stack.device.id,
        tally.verdict,
        diagnosis,
        found,
        target.recorded,
        notes,
        script if found else None,
    )


def _until_it_fails(target: Target, stack: RemoteStack, seed: int) -> Tally[Case]:
    """Some faults wait for many calls, so a witness is tried until the process is as warm as it was."""
    recorded, op = target.recorded, target.case.op.name
    cases = [parse_case(recorded.after_case, target.catalogue)] if recorded and recorded.after_case else []
    warm = min(recorded.calls_before, MAX_WARM_UP_CALLS) if recorded else 0
    deadline = time.monotonic() + CALL_SECONDS
    while True:
        before = stack.calls[op]
        tally = tally_cases(CaseRunner(target.contract, stack, bool(recorded), seed), [*cases, target.case])
        if tally.failure or tally.error or not tally.judged or before >= warm or time.monotonic() > deadline:
            return tally
