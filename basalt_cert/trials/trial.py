"""A trial: inputs, the calls to make, and what is expected of them. It is plain data, and names no stack."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from basalt_cert.contract.model import SideEffect
from basalt_cert.ops.model import Args
from basalt_cert.trials.limits import Expectation, NoExpectation, Standard

REPEATABLE = ("run_to_run", "bitwise")
BITWISE = ("bitwise",)
ALWAYS = (*REPEATABLE, "none")


@dataclass(frozen=True)
class Agreement:
    """The same bits as the trial's first call gave, if the stack's determinism is among `under`."""

    under: tuple[str, ...]
    topic: str = ""  # under which the answer is recorded, demanded or not
    gain: float = 1.0  # by which the first call's result is scaled


@dataclass(frozen=True)
class Attempt:
    """One call. Whatever else is asked of it, its results must be as expected."""

    args: Args
    when: str = ""
    agreement: Agreement | None = None
    schedule: str | None = None
    watch: bool = False
    in_place: bool = False


@dataclass(frozen=True)
class Trial:
    attempts: tuple[Attempt, ...] = ()  # none if no result could fail it
    expected: tuple[Expectation | None, ...] = ()  # of each attempt; None where the reference has no answer
    is_sharp: bool = False  # zeros would fail it; otherwise it tests only bits or side effects
    untouched: tuple[SideEffect, ...] = ()
    ranks_agree: bool = False  # all slices of a result along its first axis must have the same bits
    digest: bytes = field(default=b"", repr=False)  # of the first call's inputs

    @property
    def is_large(self) -> bool:
        """Its results are screened whole, and then judged on a sample."""
        return bool(self.expected and self.expected[0] and not self.expected[0].limits)

    def under(self, standard: Standard) -> "Trial":
        """The same calls, held to another standard."""
        return self if self.is_large else replace(self, expected=expectations(self.attempts, standard))


def expectations(
    attempts: tuple[Attempt, ...], standard: Standard, first: Expectation | None = None
) -> tuple[Expectation | None, ...]:
    """Attempts that share their arguments share their expectation. `first` is the first's, if it is known."""
    known: dict[int, Expectation | None] = {id(attempts[0].args): first} if first else {}
    for attempt in attempts:
        if id(attempt.args) not in known:
            try:
                known[id(attempt.args)] = standard.expectation(attempt.args)
            except NoExpectation:
                known[id(attempt.args)] = None
    return tuple(known[id(attempt.args)] for attempt in attempts)


def digest_of(args: Args) -> bytes:
    digest = hashlib.sha256()
    for arg in args:
        digest.update(arg.tobytes() if isinstance(arg, np.ndarray) else repr(arg).encode())
    return digest.digest()
