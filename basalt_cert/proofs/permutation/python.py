"""Movers written in Python."""

from contextlib import suppress

import numpy as np

from basalt_cert.errors import InputError, describe
from basalt_cert.numerics.formats import Array, bits_of
from basalt_cert.proofs.functions import Function
from basalt_cert.proofs.permutation.patterns import bit_patterns, moved, poison_heap, read_map
from basalt_cert.proofs.permutation.spec import Shape
from basalt_cert.proofs.permutation.tokens import OTHER, Looked, trace
from basalt_cert.proofs.permutation.verdicts import Outcome, refuted, wrong_source, wrong_value

_USERS_ERRORS = (Exception, SystemExit)


class NotAMover(Exception):
    """The reference computes something, so there is no map to hold the candidate to."""


def _run(function: Function, values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function.call(values.copy()))


def _traced(function: Function, shape: Shape) -> tuple[Array | None, str]:
    """The map if tokens show it, or else why they do not."""
    try:
        return trace(function.call, shape), ""
    except MemoryError:
        raise
    except _USERS_ERRORS as error:
        reason = str(error) if isinstance(error, Looked) else describe(error)
        return None, f"{function.place(error)} does not run on opaque tokens: {reason}"


def _mismatch(wanted: Array, got: Array) -> Array:
    """By bits. A wider result is fine if it holds the very same numbers."""
    if got.dtype == wanted.dtype:
        return np.asarray(bits_of(wanted) != bits_of(np.ascontiguousarray(got)).reshape(got.shape))
    with np.errstate(all="ignore"):
        narrowed = got.astype(wanted.dtype)
        return np.asarray(_mismatch(wanted, narrowed) | (narrowed != got) & (got == got))


def reference_map(
    function: Function, shape: Shape, dtype: str, random: np.random.Generator
) -> tuple[Array, str]:
    """The map, and why it is only tested if that is so."""
    sources, doubt = _traced(function, shape)
    try:
        if sources is None or (sources == OTHER).any():
            sources = read_map(lambda labels: _run(function, labels), shape, dtype)
            doubt = doubt or f"{function.path.name} does not run on opaque tokens"
        outcome = _try_patterns(function, sources, shape, dtype, random)
    except MemoryError:
        raise
    except _USERS_ERRORS as error:
        place = function.path.parent / function.place(error)
        raise InputError(
            f"{place}: the reference fails for shape {list(shape)}: {describe(error)}"
        ) from error
    if outcome or (sources == OTHER).any() or not (sources >= 0).any():
        raise NotAMover(
            f"For shape {list(shape)} the reference does more than move values and pad with zeros"
        )
    return sources, doubt


def judge(
    function: Function, expected: Array, shape: Shape, dtype: str, random: np.random.Generator
) -> Outcome:
    found, doubt = _traced(function, shape)
    try:
        # Even after a clean trace, since code can tell tokens from numbers by their dtype.
        outcome = _try_patterns(function, expected, shape, dtype, random)
    except MemoryError:
        raise
    except _USERS_ERRORS as error:
        message = f"For shape {list(shape)} the candidate raises {describe(error)}"
        return refuted("exception", message, function.place(error), shape=list(shape))
    if outcome:
        if outcome.findings[0].kind == "value_changed":
            with suppress(*_USERS_ERRORS):  # A wrong source is the better explanation, if there is one.
                actual = read_map(lambda labels: _run(function, labels), shape, dtype)
                if (actual != expected).any():
                    return wrong_source(expected, actual, shape)
        return outcome
    if found is not None and np.array_equal(found, expected):
        return Outcome("proved")
    return Outcome(
        "tested", why_not_proved=doubt or "it moves opaque tokens in another way than it moves numbers"
    )


def _try_patterns(
    function: Function, expected: Array, shape: Shape, dtype: str, random: np.random.Generator
) -> Outcome | None:
    for values in bit_patterns(shape, dtype, random):
        wanted = moved(values, expected)
        poison_heap(wanted)
        got = _run(function, values)
        if got.shape != expected.shape or got.dtype.kind in "OSUc":
            message = (
                f"For shape {list(shape)} the candidate returns {got.dtype} of shape {list(got.shape)}, "
                f"not {dtype} of shape {list(expected.shape)}."
            )
            return refuted("wrong_shape", message, shape=list(shape))
        if (wrong := _mismatch(wanted, got)).any():
            return wrong_value(expected, wanted, got, wrong, shape)
    return None
