"""Whether a result depends on memory that nothing wrote.

Algebra cannot tell: such memory may hold NaN, and then even zero times it is not zero.
"""

from dataclasses import dataclass
from functools import reduce

from basalt_cert.proofs.ptx.decide import Decider
from basalt_cert.proofs.ptx.stops import Undecided
from basalt_cert.proofs.ptx.terms import (
    ARBITRARY,
    FLOATS,
    JUNK,
    Junk,
    Term,
    Value,
    both,
    either,
    junk,
    remembered,
    renamed,
    subterms,
)
from basalt_cert.proofs.ptx.values import as_kind, select
from basalt_cert.proofs.ptx.witness import Sample

_FILLINGS = (0x3C, 0x7B, 0xFB, 0xFF)  # In every float format: small, huge, hugely negative, and NaN.
_CARRIERS = ("concat", "slice", "bits", "float")


@dataclass(frozen=True)
class Dependence:
    source: Junk
    sample: Sample
    filling: int  # the byte
    with_zeros: int  # the result's bits
    with_filling: int


def dependence(term: Term, kept: Term | None, decider: Decider) -> Dependence | None:
    """A witness, or None once it is proved that there is none. A cell may keep its first value, `kept`."""
    reached = _reaches(term, kept)
    if reached == 0:
        return None
    condition = as_kind(reached, "pred")
    if not (found := decider.samples[0] if reached == 1 else decider.occurrence(condition)):
        return None
    for sample in (found, *decider.samples[1:]) if not term.flags & ARBITRARY else ():
        zeroed = sample.with_junk(0, term)
        for filled in (sample.with_junk(byte, term) for byte in _FILLINGS):
            before, after = zeroed.rounded.bits(term), filled.rounded.bits(term)
            if before != after and filled.rounded.value(condition):
                return Dependence(_source(term, kept, filled), sample, filled.junk_byte, before, after)
    # Bits, unlike floats, can really be masked off. Then other junk must give the same result.
    arithmetic = (t for t in subterms(term) if t.flags & JUNK and t.kind in FLOATS)
    if any(t.op not in ("var", "select", *_CARRIERS) and _has_raw_junk(t) for t in arithmetic):
        raise Undecided
    if decider.difference(term, renamed(term, _other_junk, kept)):
        raise Undecided
    return None


@remembered
def _has_raw_junk(term: Term) -> bool:
    """Whether junk gets here with no integer instruction on the way."""
    passes = term.kind in FLOATS or term.op in ("var", "select", *_CARRIERS)
    return bool(term.flags & JUNK) and passes and (not term.args or any(map(_has_raw_junk, term.args)))


def _other_junk(term: Term, kept: Term | None) -> Term:
    if not term.flags & JUNK or term is kept:
        return term
    return junk(term.data._replace(owner=(term.data.owner, "other")), term.kind)


@remembered
def _reaches(term: Term, kept: Term | None) -> Value:
    """The condition under which junk flows into the term."""
    if not term.flags & JUNK or term is kept:
        return 0
    if term.op == "var":
        return 1
    if term.op == "select":
        condition, yes, no = term.args
        return either(
            _reaches(condition, None), select(condition, _reaches(yes, kept), _reaches(no, kept), 1)
        )
    flows = [_reaches(arg, kept if term.op in _CARRIERS else None) for arg in term.args]
    if term.op == "both":  # A side that is surely false settles it.
        flows = [both(flows[0], either(flows[1], term.args[1])), both(flows[1], term.args[0])]
    return reduce(either, flows)


def _source(term: Term, kept: Term | None, sample: Sample) -> Junk:
    """Follow the flow back."""
    while term.args:
        args = term.args
        if term.op == "select":
            args = args[0], args[1 if sample.rounded.value(args[0]) else 2]
        kept = kept if term.op in ("select", *_CARRIERS) else None
        flowing = (arg for arg in args if sample.rounded.value(as_kind(_reaches(arg, kept), "pred")))
        term = next(flowing, next(arg for arg in term.args if arg.flags & JUNK))
    assert isinstance(term.data, Junk)
    return term.data
