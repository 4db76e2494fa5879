"""The two cores of a logical NeuronCore, which wait for each other at `sendrecv` and `core_barrier`.

The first core runs until it needs the second, which then starts in a thread. The thread only serves to keep
a second call stack: the two take turns, and never run at once.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from basalt_cert.proofs.nki.machine import current
from basalt_cert.proofs.nki.stops import Stop, Undecided, Unmodelled, Violation


class _Offer(NamedTuple):
    meeting: str
    parcel: Any


class _Abandoned(BaseException):
    """Ends the second core's thread, once the first core has stopped."""


class _Pair:
    def __init__(self, second: Callable[[], Any]) -> None:
        self._second = second
        self._thread: threading.Thread | None = None
        self._turns = (threading.Semaphore(0), threading.Semaphore(0))
        self._offers: tuple[list[_Offer], list[_Offer]] = ([], [])
        self._has_ended = [False, False]
        self._is_abandoned = False
        self._result: Any = None
        self._error: BaseException | None = None

    def meet(self, rank: int, offer: _Offer) -> Any:
        mine, theirs = self._offers[rank], self._offers[1 - rank]
        mine.append(offer)
        if len(theirs) < len(mine) and not self._has_ended[1 - rank]:
            self._hand_over(rank)
        if len(theirs) < len(mine):
            raise Violation(
                "deadlock", f"Core {rank} waits at this {offer.meeting}, but the other core has ended."
            )
        answer = theirs[len(mine) - 1]
        if answer.meeting != offer.meeting:
            # Each engine has its own queue of instructions, so this need not be a deadlock.
            raise Unmodelled(
                f"one core at {offer.meeting} while the other is at {answer.meeting} is not modelled"
            )
        return answer.parcel

    def finish(self) -> Any:
        """The first core has ended. Returns the result of the second."""
        self._has_ended[0] = True
        if self._thread is None:
            return self._second()
        if not self._has_ended[1]:
            self._hand_over(0)
        return self._result

    def close(self) -> None:
        if self._thread:
            self._is_abandoned = True
            self._turns[1].release()
            self._thread.join()

    def _hand_over(self, rank: int) -> None:
        machine = current()
        own = machine.core, machine.place
        if self._thread is None:
            self._thread = threading.Thread(
                target=contextvars.copy_context().run, args=(self._run_second,), daemon=True
            )
            self._thread.start()
        else:
            self._turns[1 - rank].release()
        self._turns[rank].acquire()
        if self._is_abandoned:
            raise _Abandoned
        if self._error:
            raise self._error
        machine.core, machine.place = own

    def _run_second(self) -> None:
        try:
            self._result = self._second()
        except BaseException as error:  # raised again in the first core's thread
            if isinstance(error, Stop):
                error.place = error.place or current().place
            self._error = error
        self._has_ended[1] = True
        self._turns[0].release()


_pair: contextvars.ContextVar[_Pair | None] = contextvars.ContextVar("pair", default=None)


def run_both(first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    pair = _Pair(second)
    token = _pair.set(pair)
    try:
        first()
        return pair.finish()
    finally:
        pair.close()
        _pair.reset(token)


def own_rank(what: str) -> int:
    machine = current()
    if not machine.is_exact:
        raise Undecided(f"{what} is followed only on fixed sizes")
    if _pair.get() is None:
        raise Unmodelled(f"{what} is modelled only on two cores, so give `grid = [2]`")
    return int(machine.core.program[0][0])


def meet(meeting: str, parcel: Any) -> Any:
    """Wait for the other core to get as far, and swap parcels with it."""
    rank, pair = own_rank(meeting), _pair.get()
    assert pair is not None
    return pair.meet(rank, _Offer(meeting, parcel))
