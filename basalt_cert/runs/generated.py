"""Judges generated programs on a stack that compiles or optimises graphs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from basalt_cert.diagnose.rivals import Seen
from basalt_cert.diagnose.severity import is_narrow_rounding
from basalt_cert.diagnose.shape import shape_of
from basalt_cert.errors import DeviceError
from basalt_cert.judge.findings import CompletedCall
from basalt_cert.judge.results import Check, Witness
from basalt_cert.judge.tally import Tally
from basalt_cert.judge.verdict import Ending, Judgement, judge
from basalt_cert.numerics.declarations import Behaviour, Declaration, behaviour_of
from basalt_cert.privacy import scrub
from basalt_cert.runs.searching import FUSION
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import Subject
from basalt_cert.trials.generated.programs import Program, drawn_program
from basalt_cert.trials.recorded import Packed
from basalt_cert.trials.shrinking import fewest
from basalt_cert.worker.process import Worker
from basalt_cert.worker.protocol import Outcome, RunGenerated, Status
from basalt_cert.worker.remote import PATIENCE

PROGRAMS = "programs"
_MOST_TRIES = 30  # to shrink one program


class Generated:
    def __init__(
        self, subject: Subject, declarations: Sequence[Declaration], settings: Settings, worker: Worker
    ) -> None:
        self._library, self._settings, self._worker = subject.spec.kind, settings, worker
        self._device = subject.device.framework_name(self._library)
        # OpenVINO is asked for full accuracy here, so what it declares of its usual precision does not hold.
        declared = () if self._library == "openvino" else declarations
        self._behaviour: Behaviour = behaviour_of([d for d in declared if not d.sizes], "conv", "float32")

    def checks(self, count: int) -> Iterator[Check]:
        """One for the programs that hold, and one for each set of ops that a failure shrinks to."""
        held, by_ops = Tally[Program](), dict[tuple[str, ...], list[Judgement[Program]]]()
        for number in range(count):
            case = f"{FUSION}/{PROGRAMS}/float32/{self._settings.seed}/{number}"
            result = self._judged(drawn_program(case, self._settings.seed), measure=not held.resolutions)
            if result.ending == Ending.FAILED:
                small = self._shrunk(result)
                by_ops.setdefault(tuple(name for name, _ in small.case.steps), []).append(small)
            else:
                held.add(result)
        check, refusal = held.check(PROGRAMS, "float32"), held.firsts.get(Ending.WITHHELD)
        why = f"No program was judged{f': {refusal.reason}' if refusal else ''}."
        yield check if check.verdict == "pass" else replace(check, verdict="not_run", diagnosis=scrub(why))
        yield from (self._accusation(ops, failures) for ops, failures in by_ops.items())

    def _judged(self, program: Program, measure: bool = False) -> Judgement[Program]:
        """A compiler that refuses a program, or dies of it, has not given a wrong result."""
        request = RunGenerated(
            program.source(self._library, self._device), tuple(map(Packed.of, program.args))
        )
        try:
            outcome = self._worker.ask(request, Outcome, self._settings.call_seconds * PATIENCE)
        except DeviceError as error:
            return Judgement(program, Ending.WITHHELD, reason=str(error))
        if outcome.status != Status.RETURNED:
            return Judgement(program, Ending.WITHHELD, reason=outcome.text)
        trial = program.trial()
        calls = [CompletedCall(trial.attempts[0], outcome)]
        return judge(program, trial, calls, program.standard, self._behaviour, measure=measure)

    def _shrunk(self, failure: Judgement[Program]) -> Judgement[Program]:
        failures = [failure]

        def fails(steps: list[tuple[str, int]]) -> bool:
            program = failure.case.with_steps(steps)
            if program.is_valid and (result := self._judged(program)).ending == Ending.FAILED:
                failures.append(result)
            return failures[-1].case is program

        fewest(list(failure.case.steps), fails, _MOST_TRIES)
        # The first steps may only make the values on which the later ones go wrong.
        shortest = failures[-1].case
        tails = (self._judged(shortest.from_step(n)) for n in range(len(shortest.steps) - 1, 0, -1))
        return next((each for each in tails if each.ending == Ending.FAILED), failures[-1])

    def _accusation(self, ops: tuple[str, ...], failures: Sequence[Judgement[Program]]) -> Check:
        program, finding = failures[0].case, failures[0].finding
        shape, detail = shape_of(finding.miss) if finding.miss else None, finding.text
        if finding.observed is not None:
            detail = (
                f"y{list(finding.cell)} is {float(finding.observed):.9g}, expected {finding.expected:.9g}."
            )
        results = [each.array() for each in failures[0].calls[0].outcome.results]
        seen = Seen(program.standard(self._behaviour), program.args, results)
        script = program.script(self._library, self._device, finding.cell, finding.bound)
        return Check(
            op=f"program.{'+'.join(ops)}",
            dtype="float32",
            verdict="fail",
            diagnosis=f"A program of {', then '.join(ops)} gives a wrong result.",
            cases=len(failures),
            failed=len(failures),
            severity="imprecise" if finding.miss and is_narrow_rounding(seen, finding) else "wrong",
            witness=Witness(
                case=f"{FUSION}/program.{'+'.join(ops)}/float32/{program.id.partition('/float32/')[2]}",
                fault=str(finding.fault),
                detail=detail,
                cell=finding.cell,
                shape=shape,
                ops=ops,
                script=script,
            ),
        )
