"""Whether integer data can satisfy a condition. It ends loops, such as one between two sorted offsets."""

from contextlib import suppress

from basalt_cert.proofs.ptx.ranges import decided
from basalt_cert.proofs.ptx.stops import Undecided
from basalt_cert.proofs.ptx.terms import FLOATS, FREE, Input, Term, Value, both, negate, remembered, shape_of

_SECONDS = 2


@remembered
def _is_of_integers(term: Term) -> bool:
    if term.op in ("var", "spread"):
        return term.kind not in FLOATS and isinstance(term.data, Input)
    return term.kind not in FLOATS and all(_is_of_integers(arg) for arg in term.args if arg.flags & FREE)


@remembered
def _integer_part(guard: Value) -> Value:
    """A guard without what it says of floats or of timing."""
    if isinstance(guard, Term) and guard.op == "both":
        return both(*map(_integer_part, guard.args))
    return guard if isinstance(guard, int) or _is_of_integers(guard) else 1


@remembered
def _answers() -> dict[bytes, bool]:
    """Threads ask the same of different cells."""
    return {}


def is_impossible(condition: Value, guard: Value) -> bool:
    """False if that cannot be told quickly."""
    if isinstance(condition, int) or not _is_of_integers(condition):
        return condition == 0
    from basalt_cert.proofs.ptx.solver import Query  # Z3 is slow to load, and most proofs do without.

    if isinstance(whole := both(_integer_part(guard), condition), int):
        return not whole
    if (shape := shape_of(whole)[0]) not in _answers():
        _answers()[shape] = False
        with suppress(Undecided):
            _answers()[shape] = Query().solve(whole, _SECONDS) is None
    return _answers()[shape]


def decided_in_a_loop(condition: Term, guard: Value) -> Value:
    """The condition; or 0 or 1 if the data that come here leave no choice."""
    if isinstance(plain := decided(condition, guard), int):
        return plain
    if is_impossible(condition, guard):
        return 0
    return 1 if is_impossible(negate(condition), guard) else condition
