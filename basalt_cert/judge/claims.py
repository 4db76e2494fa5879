"""What a case claims of the calls that it made, and whether each claim holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.judge import large
from basalt_cert.judge.bounds import Expectation, NoExpectation, standard_of
from basalt_cert.judge.relations import ALWAYS, Agreement, Attempt
from basalt_cert.judge.sampling import sample_of
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import Array, is_real, wide
from basalt_cert.ops.model import Args
from basalt_cert.worker.protocol import Outcome, Status


class Fault(StrEnum):
    VALUE = auto()
    BITS = auto()
    MALFORMED = auto()
    POLICY = auto()
    INCONSISTENT = auto()
    INPUTS = auto()
    GUARD_BANDS = auto()
    EARLIER_RESULT = auto()
    RAISED = auto()


@dataclass(frozen=True)
class Made:
    """A call, and what came of it."""

    attempt: Attempt
    outcome: Outcome
    by_steps: Array | None = None  # what the stack's own unfused ops gave for the same inputs


@dataclass(frozen=True)
class Finding:
    fault: Fault
    text: str = ""
    cell: tuple[int, ...] = ()
    observed: Array | None = None  # one value, in the result's dtype
    expected: float = np.nan
    bound: float = np.nan
    result: int = 0  # its place among the op's results
    when: str = ""
    made: Made | None = None
    first: Made | None = None  # the call whose bits it should have had


@dataclass
class Assessment:
    finding: Finding | None = None
    worst_ratio: float = 0.0
    answers: dict[str, frozenset[str]] = field(default_factory=dict)  # to judged questions: those that fit
    answered: Made | None = None
    recorded: dict[str, str] = field(default_factory=dict)


class Assessor:
    """Judges the calls of one case under one behaviour. It never learns whose kernel ran."""

    def __init__(self, contract: Contract, case: Case, behaviour: Behaviour) -> None:
        self._contract, self._behaviour = contract, behaviour
        self._standard = standard_of(contract, case, behaviour)
        self._expectations: dict[int, tuple[Args, list[Expectation]]] = {}
        self._so_far = Assessment()
        is_plain = contract.terms.postcondition.relation == "close" and not contract.screens
        self._sample = sample_of(case) if is_plain else None

    def expectations(self, args: Args) -> list[Expectation]:
        """Of a large case, on a sample of its rows; under the `freivalds` oracle, on one corner."""
        if id(args) not in self._expectations:
            part = self._sample.of_inputs(args) if self._sample else args
            results = self._standard.expect(large.corner(args) if self._contract.screens else part)
            self._expectations[id(args)] = args, [self._standard.of(each) for each in results]
        return self._expectations[id(args)][1]

    def lets_zeros_through(self, args: Args) -> bool:
        return all(each.lets_zeros_through() for each in self.expectations(args))

    def assess(self, calls: Sequence[Made]) -> Assessment:
        self._so_far, findings = Assessment(), []
        for made in calls:
            try:
                finding = self._test(made, calls[0])
            except NoExpectation:
                continue
            if finding:
                findings.append(replace(finding, made=made, when=finding.when or made.attempt.when))
        # A violation says more than an exception does.
        self._so_far.finding = min(findings, key=lambda finding: finding.fault == Fault.RAISED, default=None)
        return self._so_far

    def _test(self, made: Made, first: Made) -> Finding | None:
        attempt = made.attempt
        if made is not first and attempt.args is first.attempt.args and made.outcome == first.outcome:
            if attempt.agreement and attempt.agreement.topic:
                self._so_far.recorded.setdefault(attempt.agreement.topic, "same bits")
            return None  # The first call has been judged for both.
        if finding := self._side_effect(made.outcome) or self._results(made):
            return finding
        if made.by_steps is not None:
            return self._near_steps(made, made.by_steps)
        if (
            made is first
            and self._contract.terms.postcondition.relation == "ranks_agree"
            and made.outcome.results
        ):
            ranks = made.outcome.results[0].array()
            finding = self._same_bits(np.broadcast_to(wide(ranks[0]), ranks.shape), ranks, Agreement(ALWAYS))
            return finding and replace(finding, when="between rank 0 and another", first=made)
        return self._agreement(made, first, attempt.agreement) if attempt.agreement else None

    def _side_effect(self, outcome: Outcome) -> Finding | None:
        untouched = self._contract.terms.postcondition.untouched
        if outcome.broken_guard and "guard_bands" in untouched:
            return Finding(Fault.GUARD_BANDS, f"Memory outside {outcome.broken_guard} was written to.")
        for name in outcome.changed_inputs if "inputs" in untouched else ():
            if name not in self._behaviour.overwrites.split(","):
                return Finding(Fault.INPUTS, f"The input {name} was written to.")
        if outcome.changed_earlier:
            return Finding(Fault.EARLIER_RESULT, "A result changed after it had been returned.")
        return None

    def _malformed(self, made: Made, expectations: list[Expectation]) -> str:
        if made.outcome.status == Status.MALFORMED:
            return f"The kernel {made.outcome.text}."
        if made.outcome.status != Status.RETURNED:
            return ""
        if len(made.outcome.results) != len(expectations):
            return f"The kernel returned {len(made.outcome.results)} results, not {len(expectations)}."
        for packed, each in zip(made.outcome.results, expectations, strict=True):
            shape = large.shape(made.attempt.args) if self._contract.screens else each.expected.value.shape
            shape = self._sample.whole_shape(shape) if self._sample else shape
            if packed.dtype not in each.expected.dtypes:
                return f"The kernel returned {packed.dtype}, not {each.expected.dtypes[0]}."
            if packed.shape != shape:
                return f"The result has shape {packed.shape}, not {shape}."
        return ""

    def _results(self, made: Made) -> Finding | None:
        args, results = made.attempt.args, made.outcome.results
        expectations = self.expectations(args)
        if problem := self._malformed(made, expectations):
            return Finding(Fault.MALFORMED, problem)
        if expectations[0].expected.question:
            return self._answer(made, expectations[0])
        if not results:
            specials = (*args, *(each.expected.value for each in expectations))
            excused = self._behaviour.nan == "raise" and any(map(_has_special, specials))
            return None if excused else Finding(Fault.RAISED, made.outcome.text)
        if self._contract.screens:
            return self._screened(args, results[0].array())
        arrays, shapes = [each.array() for each in results], [e.expected.value.shape for e in expectations]
        if self._sample:
            arrays = list(map(self._sample.of_result, arrays, shapes))
        for place, (packed, each) in enumerate(zip(results, expectations, strict=True)):
            if packed.dtype != each.dtype or each.expected.nearest:
                each = self._standard.of(each.expected.given(arrays), packed.dtype)
            if finding := self._values(arrays[place], each):
                cell = self._sample.whole_cell(finding.cell, shapes[place]) if self._sample else finding.cell
                return replace(finding, result=place, cell=cell)
        return None

    def _screened(self, args: Args, result: Array) -> Finding | None:
        a, b = args
        for rows, columns in large.blocks_to_judge(self._standard, a, b, result):
            [expected] = self._standard.expect((a[rows], b[:, columns]))
            if finding := self._values(result[rows, columns], self._standard.of(expected)):
                return replace(finding, cell=(int(rows[finding.cell[0]]), columns.start + finding.cell[1]))
        return None

    def _values(self, result: Array, expectation: Expectation) -> Finding | None:
        ratios = expectation.ratios(result)
        worst = float(ratios.max(initial=0))
        self._so_far.worst_ratio = max(self._so_far.worst_ratio, worst)
        if worst <= 1:
            return None
        return at_worst(Fault.VALUE, ratios, result, expectation.expected.value, expectation.bound)

    def _answer(self, made: Made, plain: Expectation) -> Finding | None:
        question = plain.expected.question
        assert question
        result = made.outcome.results[0].array() if made.outcome.results else None
        options = {name: self._standard.of(each) if each else None for name, each in question.answers.items()}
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
            self._so_far.answered = made
            return None
        if result is None and None not in options.values():
            return Finding(Fault.RAISED, made.outcome.text)
        if not fitting and result is not None and (nearest := options[declared] if declared else plain):
            return self._values(result, nearest)
        seen = f"is {fitting[0]!r}" if fitting else "is none of the known ones"
        self._so_far.recorded[question.topic] = fitting[0] if fitting else "other"
        return Finding(Fault.POLICY, f"The policy for {key} {seen}; {declared!r} is declared.")

    def _near_steps(self, made: Made, by_steps: Array) -> Finding | None:
        """Two results for the same inputs are no further apart than two honest ones can be."""
        fused, bound = made.outcome.results[0].array(), 2 * self.expectations(made.attempt.args)[0].bound
        apart = np.abs(wide(fused) - by_steps)
        beyond = np.where(np.isfinite(apart), apart - bound, 0)
        if beyond.max() <= 0:
            return None
        steps = self._standard.op.steps
        assert steps
        finding = at_worst(Fault.VALUE, beyond, fused, by_steps, bound)
        return replace(finding, when=f"against its own {' and '.join(steps.ops)}")

    def _agreement(self, made: Made, first: Made, agreement: Agreement) -> Finding | None:
        earlier = self.expectations(first.attempt.args)
        if self._malformed(first, earlier):
            return None
        pairs = zip(
            first.outcome.results, made.outcome.results, self.expectations(made.attempt.args), strict=False
        )
        for place, (before, now, expectation) in enumerate(pairs):
            values = wide(before.array())[tuple(map(slice, now.shape))]
            cells: Array | bool = True
            if agreement.gain != 1:
                # Only where the truth scales too, which it may not where a reference has a constant in it.
                scales = earlier[place].expected.value * agreement.gain == expectation.expected.value
                cells = scales & (np.abs(values) * min(agreement.gain, 1) > expectation.format.tiny)
            if finding := self._same_bits(values * agreement.gain, now.array(), agreement, cells):
                return replace(finding, result=place, first=first)
        return None

    def _same_bits(
        self, first: Array, result: Array, agreement: Agreement, cells: Array | bool = True
    ) -> Finding | None:
        second, topic = wide(result), agreement.topic
        # The sign of zero and NaN payloads are not judged.
        differs = np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)) & cells)
        if topic and self._so_far.recorded.get(topic) != "different bits":
            self._so_far.recorded[topic] = "different bits" if differs.any() else "same bits"
        if not differs.any() or self._behaviour.determinism not in agreement.under:
            return None
        self._so_far.worst_ratio = np.inf
        return at_worst(Fault.BITS, differs, result, first, np.zeros(first.shape))


def _has_special(arg: Array) -> bool:
    return is_real(arg) and not np.isfinite(wide(arg)).all()


def _fits(option: Expectation | None, result: Array | None) -> bool:
    if option is None or result is None:
        return option is None and result is None
    return bool(option.ratios(result).max() <= 1)


def at_worst(fault: Fault, badness: Array, result: Array, expected: Array, bound: Array) -> Finding:
    cell = tuple(int(i) for i in np.unravel_index(np.argmax(badness), badness.shape))
    return Finding(fault, "", cell, np.asarray(result[cell]), float(expected[cell]), float(bound[cell]))
