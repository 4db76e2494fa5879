"""Where equality over the reals says too little, because rounding decides the result.

Mostly a small error in a float makes a small error in the output. That fails at a jump: a rounding to a whole
number, a float's bits or sign, or a comparison whose two outcomes do not meet. What goes into a jump must
therefore be computed alike on both sides, rounding included. It also fails where a long sum of 16-bit
floats loses all its digits.
"""

from collections.abc import Callable, Sequence

from basalt_cert.proofs.ptx.evaluate import Evaluator, as_computed
from basalt_cert.proofs.ptx.infinities import finite
from basalt_cert.proofs.ptx.numbers import ROUNDINGS, decode, mp
from basalt_cert.proofs.ptx.stops import RoundingDecides
from basalt_cert.proofs.ptx.terms import (
    APPROXIMATE,
    FLOATS,
    FREE,
    WIDTH,
    Term,
    both,
    constant,
    either,
    make,
    remake,
    remembered,
)
from basalt_cert.proofs.ptx.values import as_kind
from basalt_cert.proofs.ptx.witness import Sample

_COMPARISONS = ("lt", "le", "eq")
_JUMPS = {
    **dict.fromkeys(("to_int", "rounded", *ROUNDINGS.values()), "a rounding to a whole number"),
    **dict.fromkeys(_COMPARISONS, "a comparison"),
    "bits": "the bits of a float",
    "copysign": "the sign of a float, which may be that of a zero",
}
_EXACT = (
    "var",
    "const",
    "float",
    "neg",
    "abs",
    "min",
    "max",
    "select",
    "copysign",
    "rounded",
    *ROUNDINGS.values(),
)
_NONE = frozenset[Term]()
_MAX_WHOLE_EVALUATIONS = 16


def check_rounding(
    a: Term, b: Term, samples: Sequence[Sample], are_equal: Callable[[Term, Term], bool]
) -> None:
    """For terms that are equal over the reals. Raises RoundingDecides if that is not enough."""
    a, b = finite(a), finite(b)
    left, right = _concerns(a), _concerns(b)
    if left == right:
        return
    if not all(map(_is_edge, left ^ right)):
        raise RoundingDecides("a sum on the way is too long for its format, and may lose all its digits")
    jumps = frozenset(_jumps(a, samples) | _jumps(b, samples))
    if (own := jumps & (left ^ right)) and not are_equal(_pinned(a, jumps), _pinned(b, jumps)):
        what = min(_JUMPS.get(jump.op, "a directed rounding") for jump in own)
        raise RoundingDecides(
            f"it depends on {what}, and the floats that go into that are not computed alike"
        )


def _is_edge(term: Term) -> bool:
    """Whether an error in the last bit of an argument can make the result jump."""
    if term.op in ("bits", "copysign") or _is_directed(term):
        return True
    return term.op in _JUMPS and any(map(_is_computed, term.args))


def _is_directed(term: Term) -> bool:
    return term.op != "rounded" and term.data in ("rz", "rm", "rp")


@remembered
def _concerns(term: Term) -> frozenset[Term]:
    """The edges under a term, and the places at which a sum has first drifted too far."""
    found = _NONE
    for arg in term.args:
        if (more := _concerns(arg)) and more is not found:
            found = found | more if found else more
    if _is_edge(term) or (term.args and _has_drifted(term) and not any(map(_has_drifted, term.args))):
        return found | {term}
    return found


def _is_exact(term: Term) -> bool:
    """Whether the operation itself never rounds."""
    if term.op == "cvt":
        return WIDTH[term.kind] > WIDTH[term.args[0].kind]
    if term.op == "from_int":
        return WIDTH[term.args[0].kind] <= FLOATS[term.kind][1]
    if term.op in ("mul", "div"):
        factors = [arg for arg in term.args[term.op == "div" :] if arg.op == "const"]
        return any(abs(mp.frexp(decode(arg.data, arg.kind))[0]) == 0.5 for arg in factors)
    return term.op in _EXACT or (term.op == "add" and term.args[0] is term.args[1])


@remembered
def _is_computed(term: Term) -> bool:
    return term.kind in FLOATS and (not _is_exact(term) or any(map(_is_computed, term.args)))


@remembered
def _error(term: Term) -> float:
    """The relative error that rounding to 16 bits or fewer can add up to, along the longest chain."""
    own = (
        2.0 ** -(FLOATS[term.kind][1] + 1)
        if term.kind in FLOATS and WIDTH[term.kind] <= 16 and not _is_exact(term)
        else 0
    )
    return own + max(map(_error, term.args), default=0) if term.kind in FLOATS else 0


@remembered
def _has_drifted(term: Term) -> bool:
    if term.flags & FREE or term.kind not in FLOATS:
        return _error(term) > 1
    exact, rounded = (_constants(is_rounded).value(term) for is_rounded in (False, True))
    is_narrow = _error(term) > 0
    return bool(abs(exact - rounded) > abs(exact) * (2**-6 if is_narrow else 2**-12))


@remembered
def _constants(rounded: bool) -> Evaluator:
    return Evaluator(lambda _: 0, rounded)


@remembered
def _is_never_negative(term: Term) -> bool:
    """Then rounding does not change whether it is zero."""
    op, args = term.op, term.args
    if op == "const":
        return bool(decode(term.data, term.kind) >= 0)
    if op in ("mul", "fma") and args[0] is args[1]:
        return all(map(_is_never_negative, args[2:]))
    if op in ("add", "mul", "fma", "div", "cvt", "sqrt", "select", "min", "max"):
        return (any if op == "max" else all)(map(_is_never_negative, args[op == "select" :]))
    return op in ("abs", "exp", "exp2", "exp10")


def _jumps(root: Term, samples: Sequence[Sample]) -> set[Term]:
    """The edges, but for those at which the result is continuous, as that of a ReLU is."""
    terms, users = [root], {root: list[Term]()}
    for term in terms:
        for arg in filter(_concerns, term.args):
            terms += [] if arg in users else [arg]
            users.setdefault(arg, []).append(term)
    edges = filter(_is_edge, terms)
    jumps, budget = set(), _MAX_WHOLE_EVALUATIONS if root.kind in FLOATS else 0
    for edge in edges:
        if edge.op in _COMPARISONS and _tests_a_size_for_zero(edge):
            continue
        if edge.op in (*_COMPARISONS, "copysign") and not _is_directed(edge):
            nearby = [edge] if edge.op == "copysign" else users[edge]
            if nearby and all(each.kind in FLOATS and _meets(edge, each, samples) for each in nearby):
                continue
            if (budget := budget - 1) >= 0 and _meets(edge, root, samples):
                continue
        jumps.add(edge)
    return jumps


def _tests_a_size_for_zero(test: Term) -> bool:
    zero = constant(0, test.args[0].kind)
    return zero in test.args and all(map(_is_never_negative, test.args))


def _meets(edge: Term, result: Term, samples: Sequence[Sample]) -> bool:
    """Whether the result is the same on both sides of the edge, at a few points on it."""
    tiny = mp.ldexp(1, -150)
    moved, other = (
        sorted(edge.args, key=lambda arg: not arg.flags & FREE) if edge.op != "copysign" else edge.args
    )
    for sample in samples[2:5]:
        level = 0 if edge.op == "copysign" else sample.exact.value(other)
        results = [Evaluator(sample.bits, given={moved: level + by}).value(result) for by in (-tiny, 0, tiny)]
        if not max(results) - min(results) <= mp.ldexp(1 + abs(results[0]), -20):
            return False
    return True


@remembered
def _pinned(term: Term, jumps: frozenset[Term]) -> Term:
    """With each float that goes into a jump made opaque, so that algebra cannot rearrange it."""
    if not _concerns(term):
        return term
    if term not in jumps:
        return remake(term, [_pinned(arg, jumps) for arg in term.args])
    if _is_directed(term):
        return _opaque(term, jumps, False)
    if term.op != "copysign":
        return remake(term, [_opaque(arg, jumps, term.op == "bits") for arg in term.args])
    given, zero = _opaque(term.args[0], jumps, False), constant(0, term.kind)
    of_zero = make("minus_zero", "pred", _opaque(term.args[0], jumps, True))
    is_negative = either(make("lt", "pred", given, zero), both(make("eq", "pred", given, zero), of_zero))
    size = make("abs", term.kind, _pinned(term.args[1], jumps))
    return make("select", term.kind, as_kind(is_negative, "pred"), make("neg", term.kind, size), size)


@remembered
def _opaque(term: Term, jumps: frozenset[Term], keeps_sign_of_zero: bool) -> Term:
    if term.kind not in FLOATS or not term.args:
        return _pinned(term, jumps)
    if not term.flags & (FREE | APPROXIMATE):
        return as_kind(as_computed(term), term.kind)
    args = [_opaque(arg, jumps, keeps_sign_of_zero) for arg in term.args]
    if _is_exact(term) and (
        not keeps_sign_of_zero or term.op in ("neg", "abs", "cvt", "min", "max", "float")
    ):
        return remake(term, args)
    return make("as_rounded", term.kind, *args, data=(term.op, term.data, term.kind))
