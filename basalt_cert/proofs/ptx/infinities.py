"""Removes infinite and NaN constants, such as the -inf that a maximum starts from or a mask puts in.

Afterwards one can only be a term's whole value, or an arm of the selections at its root. All else is finite.
"""

from basalt_cert.proofs.ptx.evaluate import as_computed
from basalt_cert.proofs.ptx.numbers import decode, encode, mp
from basalt_cert.proofs.ptx.stops import Undecided
from basalt_cert.proofs.ptx.terms import FREE, NON_FINITE, Term, constant, make, remake, remembered
from basalt_cert.proofs.ptx.values import as_kind, select


@remembered
def finite(term: Term) -> Term:
    if not term.flags & NON_FINITE or not term.args:
        return term
    if term.op == "select":
        condition = finite(term.args[0])
        if condition.op == "const":
            return finite(term.args[1 if condition.data else 2])
        return _choose(condition, finite(term.args[1]), finite(term.args[2]))
    return _apply(remake(term, [finite(arg) for arg in term.args]))


def _choose(condition: Term, yes: Term, no: Term) -> Term:
    if yes.kind == "pred":
        return as_kind(select(condition, yes, no, 1), "pred")
    return yes if yes is no else make("select", yes.kind, condition, yes, no)


@remembered
def _apply(term: Term) -> Term:
    """For a term whose arguments are already done."""
    if not term.flags & FREE:
        return as_kind(as_computed(term), term.kind)
    if not term.flags & NON_FINITE:
        return term
    for index, arg in enumerate(term.args):
        if arg.flags & NON_FINITE and arg.op == "select":
            yes, no = (
                remake(term, (*term.args[:index], arm, *term.args[index + 1 :])) for arm in arg.args[1:]
            )
            return _choose(arg.args[0], _apply(yes), _apply(no))
    if term.op == "fma":
        return _apply(make("add", term.kind, _apply(make("mul", term.kind, *term.args[:2])), term.args[2]))
    if len(term.args) != 2:
        raise Undecided
    is_first = bool(term.args[0].flags & NON_FINITE)
    special, other = term.args[:: 1 if is_first else -1]
    return _with_finite(term, special, other, is_first)


def _with_finite(term: Term, special: Term, other: Term, is_first: bool) -> Term:
    op, kind, value = term.op, term.kind, decode(special.data, special.kind)
    if op in ("lt", "le", "eq"):
        return constant(int(op != "eq" and (value < 0 if is_first else value > 0)), "pred")
    if op in ("min", "max"):
        return special if (value > 0 if op == "max" else value < 0) else other
    if op == "add" or (op in ("mul", "div") and mp.isnan(value)):
        return special
    zero = constant(0, kind)
    if op == "div" and not is_first:
        return zero
    if op in ("mul", "div"):
        opposite, nan = constant(encode(-value, kind), kind), constant(encode(mp.nan, kind), kind)
        otherwise = _choose(make("lt", "pred", other, zero), opposite, nan)
        return _choose(make("lt", "pred", zero, other), special, otherwise)
    raise Undecided
