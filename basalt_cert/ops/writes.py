"""What a reference writes into its arguments is a result, which follows those that it returns."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

from basalt_cert.errors import InputError
from basalt_cert.ops.examples.trees import on_host
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.references import run_plain, several


def with_writes(op: Op, samples: Iterable[Args]) -> Op:
    places: set[int] = set()
    returned = 0

    @wraps(op.reference)
    def watched(*args: Any) -> list[Any]:
        nonlocal returned
        arrays = {place: arg for place, arg in enumerate(args) if hasattr(arg, "ndim")}
        before = {place: _state(arg) for place, arg in arrays.items()}
        result = op.reference(*args)
        places.update(place for place, arg in arrays.items() if _state(arg) != before[place])
        returned = len(several(result))
        return []

    for args in samples:
        run_plain(replace(op, reference=watched), args)
    if not (places or returned):
        raise InputError("returns no array, and writes into none")
    if not places:
        return op
    writes = tuple(sorted(places))
    names = op.result_names or tuple(op.result_name(place, returned) for place in range(returned))
    return replace(
        op,
        reference=_returning(op.reference, writes),
        writes=writes,
        result_names=(*names, *(op.operands[place].name for place in writes)),
    )


def _state(array: Any) -> object:
    """A write may leave the values as they were, and one through `.data` leaves the version."""
    return on_host(array).tobytes(), getattr(array, "_version", 0)


def _returning(reference: Callable[..., Any], writes: tuple[int, ...]) -> Callable[..., Any]:
    @wraps(reference)
    def with_copies(*args: Any) -> list[Any]:
        given = list(args)
        for place in writes:
            given[place] = given[place].clone() if hasattr(given[place], "is_leaf") else given[place].copy()
        result = reference(*given)
        return [*several(result), *(given[place] for place in writes)]

    return with_copies
