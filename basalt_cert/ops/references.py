"""The ways to run an op's reference: plainly, on values that carry their error, and rounded at random."""

import faulthandler
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.namespaces import keeping_replayed_arrays, tracking_new_arrays
from basalt_cert.numerics.bounded.tracked import Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, Trace, stored, tracing
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, finite, is_real, name_of, wide
from basalt_cert.numerics.spread.arrays import Replayed, opaque, replayed, rounding_as
from basalt_cert.numerics.spread.rounding import Inputs, Rounding, repeats_in
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.parameters import with_a_parameter_off

REFERENCE_SECONDS = ContextVar("seconds", default=0.0)  # that a user's reference may take; 0 for no limit
_CELLS_A_LIMIT, _HEAVY = 1 << 18, 20  # Large calls and heavy references get more time.


class ReferenceHung(BaseException):
    """No `except Exception` of the reference's own may swallow it."""


@contextmanager
def _time_limit(op: Op, args: Args) -> Iterator[None]:
    seconds = REFERENCE_SECONDS.get()
    if not (seconds and op.is_users and hasattr(signal, "setitimer")):
        yield
        return
    seconds *= 1 + max(map(np.size, args), default=0) // _CELLS_A_LIMIT + _HEAVY * op.is_heavy

    def give_up(*_: object) -> None:
        raise ReferenceHung(
            f"the reference of {op.name} gave no answer within the time limit of {seconds:g} s"
        )

    assert threading.current_thread() is threading.main_thread()
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(2 * seconds, exit=True)  # Compiled code does not see the signal.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


def several(result: Any) -> list[Any]:
    if result is None:  # It only writes into its arguments.
        return []
    return list(result) if isinstance(result, tuple | list) else [result]


def _arrays(result: Any) -> list[Any]:
    for part in (parts := several(result)):
        if not isinstance(part, Tracked | np.ndarray | np.generic):
            raise InputError(f"returns a {type(part).__name__}, not an array or a tuple of arrays")
    return parts


@np.errstate(all="ignore")
def run_plain(op: Op, args: Args, real: str = FLOAT32.name) -> list[Array]:
    """The reference as written, with its real inputs widened to that dtype."""
    widened = tuple(
        arg.astype(real) if is_real(arg) else np.array(arg) if isinstance(arg, np.ndarray) else arg
        for arg in args
    )
    if op.arrays == "torch":
        from basalt_cert.ops import torch_references

        with _time_limit(op, args):
            return torch_references.run_plain(op, widened)
    with _time_limit(op, args):
        return [np.asarray(part) for part in _arrays(op.reference(*widened))]


def traced(op: Op, how: Arithmetic, args: Args, turn: int = 0) -> tuple[list[Bounded], Trace]:
    """The reference on error-carrying values. Raises `NoRule` where the error of a primitive is not known."""
    with tracing(how) as trace:
        trace.turn = turn
        if op.arrays == "torch":
            from basalt_cert.ops import torch_references

            with _time_limit(op, args):
                return torch_references.run_bounded(op, args), trace
        given = [Tracked(stored(arg)) if isinstance(arg, np.ndarray) else arg for arg in args]
        with _time_limit(op, args), tracking_new_arrays(op.reference) if op.is_users else nullcontext():
            return [as_bounded(part) for part in _arrays(op.reference(*given))], trace


@dataclass(frozen=True)
class Replays:
    truth: list[Array]  # by result
    dtypes: list[str]
    rounded: list[list[Array]]  # by result, and then by turn
    steps: list[tuple[int, int]]  # of one turn: the cells and the terms of each rounding


def replays(op: Op, how: Arithmetic, args: Args, count: int, inputs: Inputs = Inputs.ORDINARY) -> Replays:
    """The reference in float64: once as it is, and `count` times rounded at random."""
    first = Rounding(how, 0, inputs, is_backward=bool(op.forward))
    repeats = repeats_in(args) if count else 1.0
    turns = [
        Rounding(how, 1 + turn, inputs, first.is_backward, first.compared, repeats) for turn in range(count)
    ]
    run = _replay_on_arrays
    if op.arrays == "torch":
        from basalt_cert.ops.torch_references import replay as run
    with np.errstate(all="ignore"):
        runs = []
        for rounding in (first, *turns):
            with _time_limit(op, args):
                runs.append(run(op, args, rounding))
        (truth, dtypes), *others = runs
        for nudged in with_a_parameter_off(op, how, args, 2) if count else ():
            with _time_limit(op, args):
                moved, _ = run(op, nudged, Rounding(how, 0, inputs, first.is_backward))
            _share_out(truth, moved, [results for results, _ in others])
    # A choice that goes another way may change a result's shape. Nothing can then be said of it.
    rounded = [
        [
            each[place] if each[place].shape == true.shape else np.full(true.shape, np.nan)
            for each, _ in others
        ]
        for place, true in enumerate(truth)
    ]
    return Replays(truth, dtypes, rounded, turns[0].steps if turns else [])


def _share_out(truth: list[Array], moved: list[Array], turns: list[list[Array]]) -> None:
    """Adds to each turn what half a rounding of a parameter does, one way and then the other."""
    for place, (true, other) in enumerate(zip(truth, moved, strict=True)):
        for turn, results in enumerate(turns):
            if is_real(true) and true.shape == other.shape == results[place].shape:
                results[place] = np.asarray(results[place] + (-1) ** turn * finite(other - true) / 4)


def _replay_on_arrays(op: Op, args: Args, rounding: Rounding) -> tuple[list[Array], list[str]]:
    def given() -> list[Any]:
        copies = (np.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
        return [
            replayed(rounding.input(wide(arg)), name_of(arg.dtype)) if is_real(arg) else arg for arg in copies
        ]

    with rounding_as(rounding), keeping_replayed_arrays(op.reference) if op.is_users else nullcontext():
        parts = _arrays(op.reference(*given()))
        if op.is_users and any(is_real(part) and not isinstance(part, Replayed) for part in parts):
            # It has left NumPy's dispatch on the way, so its steps cannot be seen.
            parts = list(opaque(lambda *plain: tuple(_arrays(op.reference(*plain))), *given()))
    tested = rounding.how.inputs.name
    dtypes = [getattr(part, "held", tested if is_real(part) else name_of(part.dtype)) for part in parts]
    return [np.asarray(part) for part in parts], dtypes
