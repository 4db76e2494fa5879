"""What a relation claims of the calls that it made, and whether each claim holds."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.numerics.ops import Args
from basalt_cert.runner import large
from basalt_cert.runner.judge import Expectation, arithmetic, bounded, expect
from basalt_cert.runner.messages import Outcome

Fault: TypeAlias = Literal[
    "value",
    "bits",
    "malformed",
    "policy",
    "inconsistent",
    "inputs",
    "guard_bands",
    "earlier_result",
    "raised",
]


@dataclass(frozen=True)
class Matches:
    """This call's result is within the bound of the oracle's."""

    args: Args
    outcome: Outcome
    when: str = ""
    schedule: str | None = None


@dataclass(frozen=True)
class Agrees:
    """Two results have the same bits, if the stack's determinism is among `under`."""

    first: Array
    second: Array
    when: str
    under: tuple[str, ...]
    calls: tuple[Matches, Matches]
    topic: str = ""  # under which the answer is recorded, demanded or not
    cells: Array | bool = True
    gain: float = 1.0  # by which `first` is the first call's result


@dataclass(frozen=True)
class Near:
    """Two results for the same inputs are no further apart than two honest ones can be."""

    call: Matches
    first: Array
    second: Array
    when: str


Claim: TypeAlias = Matches | Agrees | Near


@dataclass(frozen=True)
class Finding:
    fault: Fault
    when: str = ""
    text: str = ""
    cell: tuple[int, ...] = ()
    observed: Array | None = None  # one value, in the result's dtype
    expected: float = np.nan
    bound: float = np.nan
    claim: Claim | None = None


@dataclass
class Assessment:
    finding: Finding | None = None
    worst_ratio: float = 0.0
    answers: dict[str, frozenset[str]] = field(default_factory=dict)  # to judged questions: those that fit
    answered: Matches | None = None
    recorded: dict[str, str] = field(default_factory=dict)


class Assessor:
    """Judges the claims of one case under one behaviour. It never learns whose kernel ran."""

    def __init__(self, contract: Contract, case: Case, behaviour: Behaviour) -> None:
        self._contract, self._case, self._behaviour = contract, case, behaviour
        self._expectations: dict[int, tuple[Args, Expectation]] = {}
        self._so_far = Assessment()

    def expectation(self, args: Args) -> Expectation:
        """Under the `freivalds` oracle, of one corner only."""
        if id(args) not in self._expectations:
            judged = large.corner(args) if self._contract.screens else args
            self._expectations[id(args)] = args, expect(self._contract, self._case, judged, self._behaviour)
        return self._expectations[id(args)][1]

    def assess(self, claims: list[Claim]) -> Assessment:
        findings = [replace(finding, claim=claim) for claim in claims if (finding := self._test(claim))]
        # A violation says more than an exception does.
        self._so_far.finding = min(findings, key=lambda finding: finding.fault == "raised", default=None)
        return self._so_far

    def _test(self, claim: Claim) -> Finding | None:
        match claim:
            case Matches():
                return self._side_effect(claim) or self._result(claim)
            case Agrees():
                return self._agreement(claim)
            case Near():
                bound = 2 * self.expectation(claim.call.args).bound
                apart = np.abs(wide(claim.first) - wide(claim.second))
                beyond = np.where(np.isfinite(apart), apart - bound, 0)
                if beyond.max() <= 0:
                    return None
                return _at_worst("value", beyond, claim.first, wide(claim.second), bound, claim.when)

    def _side_effect(self, claim: Matches) -> Finding | None:
        outcome, untouched = claim.outcome, self._contract.terms.postcondition.untouched
        if outcome.broken_guard and "guard_bands" in untouched:
            return Finding(
                "guard_bands", claim.when, f"Memory outside {outcome.broken_guard} was written to."
            )
        if outcome.changed_input and "inputs" in untouched:
            return Finding("inputs", claim.when, f"The input {outcome.changed_input} was written to.")
        if outcome.changed_earlier:
            return Finding("earlier_result", claim.when, "A result changed after it had been returned.")
        return None

    def _result(self, claim: Matches) -> Finding | None:
        outcome, expectation = claim.outcome, self.expectation(claim.args)
        shape = self._case.op.result_shape(self._case.op.sizes_of(claim.args))
        if outcome.status == "malformed":
            return Finding("malformed", claim.when, f"The kernel {outcome.text}.")
        if outcome.result and outcome.result.shape != shape:
            return Finding(
                "malformed", claim.when, f"The result has shape {outcome.result.shape}, not {shape}."
            )
        if expectation.reference.question:
            return self._answer(claim, expectation)
        if outcome.result and self._contract.screens:
            return self._screened(claim, outcome.result.array())
        if outcome.result:
            return self._values(outcome.result.array(), expectation, claim.when)
        if self._behaviour.nan == "raise" and not np.isfinite(expectation.reference.value).all():
            return None
        if self._behaviour.nan == "raise" and any(_has_special(arg) for arg in claim.args):
            return None
        return Finding("raised", claim.when, outcome.text)

    def _screened(self, claim: Matches, result: Array) -> Finding | None:
        a, b = claim.args
        how = arithmetic(self._contract, self._case, self._behaviour)
        for rows, columns in large.blocks_to_judge(how, a, b, result):
            expectation = expect(self._contract, self._case, (a[rows], b[:, columns]), self._behaviour)
            if finding := self._values(result[rows, columns], expectation, claim.when):
                return replace(finding, cell=(int(rows[finding.cell[0]]), columns.start + finding.cell[1]))
        return None

    def _values(self, result: Array, expectation: Expectation, when: str) -> Finding | None:
        ratios = expectation.ratios(result)
        worst = float(ratios.max())
        self._so_far.worst_ratio = max(self._so_far.worst_ratio, worst)
        if worst <= 1:
            return None
        return _at_worst("value", ratios, result, expectation.reference.value, expectation.bound, when)

    def _answer(self, claim: Matches, plain: Expectation) -> Finding | None:
        question = plain.reference.question
        assert question
        result = claim.outcome.result.array() if claim.outcome.result else None
        options = {
            name: bounded(self._contract, self._case, answer, self._behaviour) if answer else None
            for name, answer in question.answers.items()
        }
        fitting = [name for name, option in options.items() if _fits(option, result)]
        if not question.judged:
            self._so_far.recorded[question.topic] = fitting[0] if fitting else "other"
            return None
        key = question.topic.partition(".")[0]
        declared = getattr(self._behaviour, key)
        if key == "fp8_overflow" and declared in ("nan", "inf"):
            declared = next(iter(options))  # Each format has one way to not saturate.
        if declared in fitting or (fitting and not declared):
            self._so_far.answers[question.topic] = frozenset([declared] if declared else fitting)
            self._so_far.answered = claim
            return None
        if result is None and None not in options.values():
            return Finding("raised", claim.when, claim.outcome.text)
        if not fitting and result is not None and (nearest := options[declared] if declared else plain):
            return self._values(result, nearest, claim.when)
        seen = f"is {fitting[0]!r}" if fitting else "is none of the known ones"
        self._so_far.recorded[question.topic] = fitting[0] if fitting else "other"
        return Finding("policy", claim.when, f"The policy for {key} {seen}; {declared!r} is declared.")

    def _agreement(self, claim: Agrees) -> Finding | None:
        first, second = wide(claim.first), wide(claim.second)
        # The sign of zero and NaN payloads are not judged.
        differs = (first != second) & ~(np.isnan(first) & np.isnan(second)) & claim.cells
        if claim.topic and self._so_far.recorded.get(claim.topic) != "different bits":
            self._so_far.recorded[claim.topic] = "different bits" if differs.any() else "same bits"
        if not differs.any() or self._behaviour.determinism not in claim.under:
            return None
        self._so_far.worst_ratio = np.inf
        return _at_worst("bits", differs, claim.second, first, np.zeros(first.shape), claim.when)


def _has_special(arg: object) -> bool:
    return isinstance(arg, np.ndarray) and not np.isfinite(wide(arg)).all()


def _fits(option: Expectation | None, result: Array | None) -> bool:
    if option is None or result is None:
        return option is None and result is None
    return bool(option.ratios(result).max() <= 1)


def _at_worst(
    fault: Fault, badness: Array, result: Array, expected: Array, bound: Array, when: str
) -> Finding:
    cell = tuple(int(i) for i in np.unravel_index(np.argmax(badness), badness.shape))
    return Finding(fault, when, "", cell, np.asarray(result[cell]), float(expected[cell]), float(bound[cell]))
