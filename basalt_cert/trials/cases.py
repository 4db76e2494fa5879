"""The first source of trials: the cases of a contract."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.model import Args, Op
from basalt_cert.trials.limits import Expectation, NoExpectation, Standard
from basalt_cert.trials.relations import COMPARE_BITS, RELATIONS, Offer, Start
from basalt_cert.trials.trial import Attempt, Trial, digest_of, expectations

SAMPLED_FROM = 1 << 24  # elements in a case's largest array
_TALL = 1 << 19  # independent slices, of which a sample is as good as all
VACUOUS = Trial()


def is_large(case: Case) -> bool:
    op, is_tall = case.op, case.sizes.get(case.op.batch, 0) > _TALL and case.filler.ordinary
    return is_tall or op.elements(case.sizes) >= SAMPLED_FROM or case.sizes == op.given_sizes != {}


@lru_cache(4)
def _heavy(op: Op) -> Op:
    return replace(op, by_replays=True, is_heavy=True)


def usual_standard(case: Case, behaviour: Behaviour) -> Standard:
    op = _heavy(case.op) if case.op.problem and is_large(case) else case.op
    inputs = (
        Inputs.REAL if case.probe == "given" else Inputs.ORDINARY if case.filler.ordinary else Inputs.HOSTILE
    )
    return Standard(op, Arithmetic(case.input_format, behaviour), inputs=inputs)


def standard_of(contract: Contract, case: Case, behaviour: Behaviour) -> Standard:
    standard = usual_standard(case, behaviour)
    how = standard.how
    if contract.may_sum_in_dtype(case.op) and how.inputs.bits < how.accumulator.bits:
        how = Arithmetic(how.inputs, replace(behaviour, accumulator=how.inputs.name))
    # A contract with a bound of its own is held to that alone.
    inputs = standard.inputs if contract.has_usual_bound else Inputs.HOSTILE
    return Standard(standard.op, how, contract.bound, inputs, by_freivalds=contract.screens)


@np.errstate(all="ignore")
def trial_of(contract: Contract, case: Case, offer: Offer) -> Trial:
    """Whether a case is worth running never depends on the stack, so that all stacks get the same ones."""
    if case.is_empty:
        return _empty_trial(contract, case)
    post, standard = contract.terms.postcondition, standard_of(contract, case, Behaviour())
    is_sampled = contract.screens or (is_large(case) and post.relation != "scaled")
    try:
        args = _inputs(case)
        first = Expectation(()) if is_sampled else standard.expectation(args)
    except NoExpectation:
        return VACUOUS
    if contract.terms.oracle.kind == "exact" and not all(each.is_exact for each in first.limits):
        return VACUOUS
    is_sharp = is_sampled or not first.lets_zeros_through()
    if not (is_sharp or post.untouched or post.relation in COMPARE_BITS):
        return VACUOUS
    attempts = tuple(RELATIONS[post.relation](Start(contract, case, args, first.limits, offer)))
    expected = (first,) * len(attempts) if is_sampled else expectations(attempts, standard, first)
    return Trial(
        attempts, expected, is_sharp, post.untouched, post.relation == "ranks_agree", digest_of(args)
    )


def _empty_trial(contract: Contract, case: Case) -> Trial:
    """Zeros are right here, so it is never sharp. It finds a result that was left as it was allocated."""
    try:
        args = _inputs(case)
        expected = standard_of(contract, case, Behaviour()).expectation(args)
    except NoExpectation:
        return VACUOUS
    if not any(np.isfinite(each.value).any() for each in expected.limits):
        return VACUOUS
    return Trial((Attempt(args),), (expected,), False, contract.terms.postcondition.untouched)


def _inputs(case: Case) -> Args:
    try:
        return case.inputs()
    except Exception as error:
        # The shapes of the gradients come from a run of the user's reference.
        if case.op.is_users and case.op.forward:
            raise NoExpectation from error
        raise
