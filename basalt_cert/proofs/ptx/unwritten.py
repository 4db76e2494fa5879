"""Whether a result depends on memory that nothing wrote.

Algebra cannot tell: such memory may hold NaN, and then even zero times it is not zero.
"""

from dataclasses import dataclass

from basalt_cert.proofs.ptx.decide import Decider
from basalt_cert.proofs.ptx.stops import Undecided
from basalt_cert.proofs.ptx.terms import (
    ARBITRARY,
    FLOATS,
    JUNK,
    Junk,
    Term,
    constant,
    junk,
    remake,
    remembered,
    renamed,
    source_of,
    subterms,
)
from basalt_cert.proofs.ptx.values import as_kind, reaches
from basalt_cert.proofs.ptx.witness import FILLINGS, Sample

_CARRIERS = ("concat", "slice", "bits", "float")


@dataclass(frozen=True)
class Dependence:
    source: Junk
    sample: Sample
    filling: int  # the byte
    with_zeros: int  # the result's bits
    with_filling: int


def dependence(term: Term, decider: Decider) -> Dependence | None:
    """A witness, or None once it is proved that there is none."""
    if (reached := reaches(term, JUNK)) == 0:
        return None
    condition = as_kind(reached, "pred")
    if not (found := decider.samples[0] if reached == 1 else decider.occurrence(condition)):
        return None
    for sample in (found, *decider.samples[1:]) if not term.flags & ARBITRARY else ():
        zeroed = sample.with_junk(0, term)
        for filled in (sample.with_junk(byte, term) for byte in FILLINGS):
            before, after = zeroed.rounded.bits(term), filled.rounded.bits(term)
            if before != after:
                return Dependence(_source(term, filled), sample, filled.junk_byte, before, after)
    # Bits, unlike floats, can really be masked off. Then other junk must give the same result.
    arithmetic = (t for t in subterms(term) if t.args and t.op not in ("select", *_CARRIERS))
    if any(t.kind in FLOATS and _has_raw_junk(t) for t in arithmetic):
        raise Undecided
    if decider.difference(term, renamed(term, _other_junk, None)):
        raise Undecided
    return None


@remembered
def left_alone(term: Term, first: Term) -> Term:
    """With zero wherever a cell only keeps its `first` value, as under a conditional store."""
    if term is first:
        return constant(0, term.kind)
    if not term.flags & JUNK or term.op not in ("select", *_CARRIERS):
        return term
    return remake(term, [arg if arg.kind == "pred" else left_alone(arg, first) for arg in term.args])


@remembered
def _has_raw_junk(term: Term) -> bool:
    """Whether junk gets here with no integer instruction on the way."""
    passes = term.kind in FLOATS or term.op in ("var", "select", *_CARRIERS)
    return bool(term.flags & JUNK) and passes and (not term.args or any(map(_has_raw_junk, term.args)))


def _other_junk(term: Term, _: None) -> Term:
    return (
        junk(term.data._replace(owner=(term.data.owner, "other")), term.kind) if term.flags & JUNK else term
    )


def _source(term: Term, sample: Sample) -> Junk:
    """Follow the flow back, as far as the sample shows it."""
    while term.args:
        args = term.args
        if term.op == "select":
            args = args[0], args[1 if sample.rounded.value(args[0]) else 2]
        flowing = [arg for arg in args if sample.rounded.value(as_kind(reaches(arg, JUNK), "pred"))]
        if not flowing:
            break
        term = flowing[0]
    return source_of(term, JUNK)
