"""What a trial claims of the calls that were made, and whether each claim holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from basalt_cert.judge.findings import CompletedCall, Fault, Finding, at_worst
from basalt_cert.judge.values import compare, compare_large, malformed, within_limits
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import FLOAT32, FORMATS, Array, is_real, wide
from basalt_cert.trials.limits import Expectation, Limits, Standard
from basalt_cert.trials.trial import ALWAYS, Agreement, Trial
from basalt_cert.worker.protocol import Outcome, Status


@dataclass
class Assessment:
    finding: Finding | None = None
    worst_ratio: float = 0.0
    resolutions: tuple[float, ...] = ()  # of the first call's results, if they were asked for
    is_sharp: bool = True
    unruled: str = ""
    answers: dict[str, frozenset[str]] = field(default_factory=dict)  # to judged questions: those that fit
    answered: CompletedCall | None = None
    recorded: dict[str, str] = field(default_factory=dict)


@dataclass
class Assessor:
    """Judges the calls of one trial under one behaviour. It never learns whose kernel ran."""

    trial: Trial
    standard: Standard  # by which the trial's expectations were worked out
    behaviour: Behaviour
    seed: str = ""  # of the sample of a large call
    measure: bool = False
    found: Assessment = field(default_factory=Assessment)

    def assess(self, calls: Sequence[CompletedCall]) -> Assessment:
        expected = dict(
            zip((id(each.args) for each in self.trial.attempts), self.trial.expected, strict=True)
        )
        findings = []
        for call in calls:
            if (expectation := expected[id(call.attempt.args)]) and (
                finding := self._test(call, expectation, calls[0])
            ):
                findings.append(replace(finding, call=call, when=finding.when or call.attempt.when))
        # A violation says more than an exception does.
        self.found.finding = min(findings, key=lambda finding: finding.fault == Fault.RAISED, default=None)
        return self.found

    def _test(self, call: CompletedCall, expected: Expectation, first: CompletedCall) -> Finding | None:
        attempt = call.attempt
        if call is not first and attempt.args is first.attempt.args and call.outcome == first.outcome:
            if attempt.agreement and attempt.agreement.topic:
                self.found.recorded.setdefault(attempt.agreement.topic, "same bits")
            return None  # The first call has been judged for both.
        if finding := self._side_effect(call.outcome) or self._results(call, expected, call is first):
            return finding
        if call.by_steps is not None and expected.limits:
            return self._near_steps(call, call.by_steps, expected.limits[0])
        if call is first and self.trial.ranks_agree and call.outcome.results:
            ranks = call.outcome.results[0].array()
            finding = self._same_bits(np.broadcast_to(wide(ranks[0]), ranks.shape), ranks, Agreement(ALWAYS))
            return finding and replace(finding, when="between rank 0 and another", first=call)
        return self._agreement(call, expected, first, attempt.agreement) if attempt.agreement else None

    def _side_effect(self, outcome: Outcome) -> Finding | None:
        if outcome.broken_guard and "guard_bands" in self.trial.untouched:
            return Finding(Fault.GUARD_BANDS, f"Memory outside {outcome.broken_guard} was written to.")
        for name in outcome.changed_inputs if "inputs" in self.trial.untouched else ():
            if name not in self.behaviour.overwrites.split(","):
                return Finding(Fault.INPUTS, f"The input {name} was written to.")
        if outcome.changed_earlier:
            return Finding(Fault.EARLIER_RESULT, "A result changed after it had been returned.")
        return None

    def _results(self, call: CompletedCall, expected: Expectation, is_first: bool) -> Finding | None:
        args, outcome, measure = call.attempt.args, call.outcome, self.measure and is_first
        if outcome.status == Status.MALFORMED:
            return Finding(Fault.MALFORMED, f"The kernel {outcome.text}.")
        results = [packed.array() for packed in outcome.results]
        if expected.limits and expected.limits[0].answers:
            problem = outcome.status == Status.RETURNED and _malformed(results, expected)
            return Finding(Fault.MALFORMED, problem) if problem else self._answer(call, expected.limits[0])
        if outcome.status != Status.RETURNED:
            specials = (*args, *(each.value for each in expected.limits))
            excused = self.behaviour.nan == "raise" and any(map(_has_special, specials))
            return None if excused else Finding(Fault.RAISED, outcome.text)
        if expected.limits:
            compared = compare(self.standard, args, expected, results, measure)
        else:
            compared = compare_large(self.standard, args, results, self.seed, measure)
        self.found.worst_ratio = max(self.found.worst_ratio, compared.worst_ratio)
        if is_first:
            self.found.resolutions, self.found.unruled = compared.resolutions, compared.unruled
            self.found.is_sharp = compared.is_sharp
        return compared.finding

    def _answer(self, call: CompletedCall, plain: Limits) -> Finding | None:
        result, options = call.outcome.results[0].array() if call.outcome.results else None, plain.answers
        fitting = [name for name, option in options.items() if _fits(option, result)]
        if plain.is_only_recorded:
            self.found.recorded[plain.topic] = fitting[0] if fitting else "other"
            return None
        key = plain.topic.partition(".")[0]
        declared = getattr(self.behaviour, key)
        if key == "fp8_overflow" and declared in ("nan", "inf"):
            declared = next(iter(options))  # Each format has one way to not saturate.
        if declared in fitting or (fitting and not declared):
            self.found.answers[plain.topic] = frozenset([declared] if declared else fitting)
            self.found.answered = call
            return None
        if result is None and None not in options.values():
            return Finding(Fault.RAISED, call.outcome.text)
        if not fitting and result is not None and (nearest := options[declared] if declared else plain):
            ratio, finding = within_limits(result, nearest)
            self.found.worst_ratio = max(self.found.worst_ratio, ratio)
            return finding
        seen = f"is {fitting[0]!r}" if fitting else "is none of the known ones"
        self.found.recorded[plain.topic] = fitting[0] if fitting else "other"
        return Finding(Fault.POLICY, f"The policy for {key} {seen}; {declared!r} is declared.")

    def _near_steps(self, call: CompletedCall, by_steps: Array, limits: Limits) -> Finding | None:
        """Two results for the same inputs are no further apart than two honest ones can be."""
        fused, bound = call.outcome.results[0].array(), 2 * limits.bound
        apart = np.abs(wide(fused) - by_steps)
        beyond = np.where(np.isfinite(apart) & ~np.asarray(limits.unjudged), apart - bound, 0)
        if beyond.max() <= 0:
            return None
        steps = self.standard.op.steps
        assert steps
        finding = at_worst(Fault.VALUE, beyond, fused, by_steps, bound)
        return replace(finding, when=f"against its own {' and '.join(steps.ops)}")

    def _agreement(
        self, call: CompletedCall, expected: Expectation, first: CompletedCall, agreement: Agreement
    ) -> Finding | None:
        earlier, befores = self.trial.expected[0], [packed.array() for packed in first.outcome.results]
        if not earlier or (earlier.limits and _malformed(befores, earlier)):
            return None
        for place, (before, now) in enumerate(zip(befores, call.outcome.results, strict=False)):
            values = wide(before)[tuple(map(slice, now.shape))]
            cells: Array | bool = True
            if agreement.gain != 1:
                # Only where the truth scales too, which it may not where a reference has a constant in it.
                scales = earlier.limits[place].value * agreement.gain == expected.limits[place].value
                tiny = FORMATS.get(now.dtype, FLOAT32).tiny
                cells = scales & (np.abs(values) * min(agreement.gain, 1) > tiny)
            if finding := self._same_bits(values * agreement.gain, now.array(), agreement, cells):
                return replace(finding, result=place, first=first)
        return None

    def _same_bits(
        self, first: Array, result: Array, agreement: Agreement, cells: Array | bool = True
    ) -> Finding | None:
        second, topic = wide(result), agreement.topic
        # The sign of zero and NaN payloads are not judged.
        differs = np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)) & cells)
        if topic and self.found.recorded.get(topic) != "different bits":
            self.found.recorded[topic] = "different bits" if differs.any() else "same bits"
        if not differs.any() or self.behaviour.determinism not in agreement.under:
            return None
        self.found.worst_ratio = np.inf
        return at_worst(Fault.BITS, differs, result, first, np.zeros(first.shape))


def _malformed(results: Sequence[Array], expected: Expectation) -> str:
    return malformed(results, [each.value.shape for each in expected.limits], expected.limits)


def _has_special(arg: Array) -> bool:
    return is_real(arg) and not np.isfinite(wide(arg)).all()


def _fits(option: Limits | None, result: Array | None) -> bool:
    if option is None or result is None:
        return option is None and result is None
    return bool(option.ratios(result).max() <= 1)
