"""The one judge. A result is inside its limits, or it is not, and only a miss takes the slow way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Generic, Protocol, TypeVar

import numpy as np

from basalt_cert.errors import DeviceError
from basalt_cert.judge.claims import Assessment, Assessor
from basalt_cert.judge.findings import CompletedCall, Fault, Finding
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.trials.limits import NoExpectation, Standard
from basalt_cert.trials.trial import Trial


class Origin(Protocol):
    """What a trial was made from: a contract's case, or a call that a program made."""

    @property
    def id(self) -> str: ...

    @property
    def seed(self) -> int | None:
        """None if its inputs are the same in every run."""

    @property
    def is_everyday(self) -> bool: ...


Source = TypeVar("Source", bound=Origin)


class Ending(StrEnum):
    HELD = auto()
    FAILED = auto()
    RAISED = auto()
    CRASHED = auto()  # or hung, or would not build; no later case is run
    DECLINED = auto()
    ABSENT = auto()  # the backward pass cannot be derived
    VACUOUS = auto()  # zeros would pass it
    VACUOUS_AS_DECLARED = auto()  # zeros would pass it, but only through the stack's declarations
    WITHHELD = auto()  # it could stray on a GPU, or needs what this machine lacks


@dataclass(frozen=True)
class Judgement(Generic[Source]):
    case: Source
    ending: Ending
    assessment: Assessment = field(default_factory=Assessment)
    calls: tuple[CompletedCall, ...] = ()
    trial: Trial = field(default_factory=Trial)
    relied_on: tuple[str, ...] = ()
    calls_before: int = 0
    reason: str = ""  # for declining or withholding
    error: DeviceError | None = None

    @property
    def finding(self) -> Finding:
        assert self.assessment.finding
        return self.assessment.finding

    @property
    def is_sharp(self) -> bool:
        """Zeros would have failed it. Otherwise it tested only bits or side effects."""
        return self.trial.is_sharp and self.assessment.is_sharp


@np.errstate(all="ignore")
def judge(
    case: Source,
    trial: Trial,
    calls: Sequence[CompletedCall],
    standard_under: Callable[[Behaviour], Standard],
    behaviour: Behaviour,
    seed: int = 0,
    measure: bool = False,
) -> Judgement[Source]:
    """`trial` was made under the default behaviour. With `measure`, a pass also finds its resolution."""

    def assess(under: Behaviour, is_second_look: bool = False) -> Assessment:
        standard = replace(standard_under(under), is_second_look=is_second_look)
        is_as_made = not (is_second_look or under.weaker)
        held_to = trial if is_as_made else trial.under(standard)
        found = Assessor(held_to, standard, under, f"{case.id}/{seed}", measure).assess(calls)
        return assess(under, True) if not is_second_look and _may_be_chance(found, standard) else found

    relied_on: tuple[str, ...] = ()
    try:
        assessment = assess(behaviour.strict)
        if assessment.finding and behaviour.weaker and not (assessment := assess(behaviour)).finding:
            relied_on = _needed(behaviour, lambda under: bool(assess(under).finding))
            # A flushed zero is the right answer, but no other declaration makes zeros so.
            [first, *_] = trial.under(standard_under(replace(behaviour, subnormals="preserve"))).expected
            if trial.is_sharp and first and first.limits and first.lets_zeros_through():
                return Judgement(case, Ending.VACUOUS_AS_DECLARED, relied_on=relied_on)
    except NoExpectation as reason:  # Of a large call that is known only now.
        return Judgement(case, Ending.VACUOUS, reason=str(reason))
    ending = Ending.HELD
    if assessment.finding:
        ending = Ending.RAISED if assessment.finding.fault == Fault.RAISED else Ending.FAILED
    return Judgement(case, ending, assessment, tuple(calls), trial, relied_on)


def _may_be_chance(found: Assessment, standard: Standard) -> bool:
    """Whether more replays, or a causal mask, might clear it."""
    miss = found.finding and found.finding.miss
    if not miss:
        return False
    leaks = np.isnan(miss.observed[miss.is_wrong].astype(np.float32)).all()
    return bool(miss.is_spread or standard.op.by_replays or found.unruled or leaks)


def _needed(behaviour: Behaviour, fails_under: Callable[[Behaviour], bool]) -> tuple[str, ...]:
    """The weaker declarations without which the calls fail; all of them if any one would do."""
    strict, weaker = behaviour.strict, behaviour.weaker
    tried = weaker if len(weaker) > 1 else []
    needed = [key for key in tried if fails_under(replace(behaviour, **{key: getattr(strict, key)}))]
    return tuple(f"{key} = {getattr(behaviour, key)}" for key in needed or weaker)
