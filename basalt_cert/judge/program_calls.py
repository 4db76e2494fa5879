"""Puts a call that a program has made already to the judge."""

import numpy as np

from basalt_cert.errors import describe
from basalt_cert.judge.findings import CompletedCall, Fault
from basalt_cert.judge.values import compare
from basalt_cert.judge.verdict import Ending, Judgement, judge
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import FORMATS, name_of
from basalt_cert.trials.limits import NoExpectation
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.sampling import true_results
from basalt_cert.worker.protocol import Outcome, Status


def judge_call(
    call: ProgramCall, behaviour: Behaviour, seed: int = 0, measure: bool = False
) -> Judgement[ProgramCall]:
    """The judgement has a `reason` if the call could not be judged."""
    try:
        trial = call.trial()
        outcome = Outcome(Status.RETURNED, tuple(call.recorded.results[place] for place in call.places))
        result = judge(
            call, trial, [CompletedCall(trial.attempts[0], outcome)], call.standard, behaviour, seed, measure
        )
        # Whole numbers have no wider form, so the host's run of them would be the very kernel under test.
        if result.ending == Ending.FAILED and not call.is_whole:
            _require_sound_rule(call, result, behaviour)
    except NoExpectation as reason:
        return Judgement(call, Ending.WITHHELD, reason=str(reason))
    except (
        Exception
    ) as error:  # Programs make any call at all, and one must not cost the verdict on the rest.
        return Judgement(call, Ending.WITHHELD, reason=f"kcert could not follow it ({describe(error)[:120]})")
    if result.ending != Ending.FAILED and not result.is_sharp:
        return Judgement(call, Ending.VACUOUS, reason=result.reason or "its bound is as large as its result")
    return result


@np.errstate(all="ignore")
def _require_sound_rule(call: ProgramCall, result: Judgement[ProgramCall], behaviour: Behaviour) -> None:
    """Nobody is accused unless a plain run in float64 agrees with the rule, as Good must for a contract."""
    if result.finding.fault == Fault.MALFORMED and call.has_form_of_host:
        raise NoExpectation("kcert's rule for it gives another shape or dtype than PyTorch does")
    if not (miss := result.finding.miss):
        return
    standard, args = call.standard(behaviour), miss.args or call.args
    expected = standard.expectation(args)
    good = [
        FORMATS[limits.dtype].store(true) if name_of(true.dtype) in FORMATS else true.astype(limits.dtype)
        for true, limits in zip(true_results(standard, args), expected.limits, strict=True)
    ]
    if compare(standard, args, expected, good).finding:
        raise NoExpectation("kcert's rule for it disagrees with a run in float64")
