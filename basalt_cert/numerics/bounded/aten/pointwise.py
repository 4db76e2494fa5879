"""ATen's elementwise ops, and those that make a tensor. Most that are not here decompose into these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import arithmetic, functions, selection, stable
from basalt_cert.numerics.bounded.aten.calls import RULES, Call, rule
from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.tracked import Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, NoRule, constant, stored, working

_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
_LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")
_ON_INTEGERS = {
    name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
}
_ON_INTEGERS |= {"floor_divide": np.floor_divide, "remainder": np.remainder, "fmod": np.fmod}
_ON_INTEGERS |= dict.fromkeys(("__lshift__", "bitwise_left_shift"), np.left_shift)
_ON_INTEGERS |= dict.fromkeys(("__rshift__", "bitwise_right_shift"), np.right_shift)
_ROUNDINGS = {"round": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


def _function(name: str, call: Call, x: Bounded) -> Bounded:
    return functions.apply(name, x, call.dtype)


def _binary(function: Callable[..., Bounded], call: Call, a: Any, b: Any) -> Bounded:
    return function(call.operand(a), call.operand(b), call.dtype)


def _compare(relation: Any, call: Call, a: Bounded, b: Any) -> Bounded:
    if type(b) is int and not a.is_real:  # PyTorch wraps it round to an integer's dtype, but not to a bool's.
        b = stored(b if a.dtype == "bool" else arithmetic.wrapped(np.asarray(b), a.dtype), "int64")
    return selection.compare(relation, a, call.operand(b, a))


def _logic(name: str, call: Call, *operands: Bounded) -> Bounded:
    return arithmetic.whole(name, getattr(np, name), "bool", *(cast(x, "bool") for x in operands))


def _on_integers(name: str, call: Call, *operands: Any) -> Bounded:
    if any(call.operand(x).is_real for x in operands):
        if name in functions.DIVISIONS:
            return _binary(functions.DIVISIONS[name], call, *operands)
        raise NoRule(f"aten.{name} of real numbers")
    return arithmetic.whole(name, _ON_INTEGERS[name], call.dtype, *map(call.operand, operands))


def _rounded(function: Any, call: Call, x: Bounded, decimals: int = 0) -> Bounded:
    if not decimals:
        return functions.to_whole_number(function, x, call.dtype)
    whole = functions.to_whole_number(function, _scaled(call, x, 10.0**decimals), call.dtype)
    return _binary(arithmetic.divide, call, whole, 10.0**decimals)


RULES |= {name.replace("arc", "a"): partial(_function, name) for name in functions.FUNCTIONS}
RULES |= {name: partial(_compare, relation) for name, relation in _COMPARISONS.items()}
RULES |= {name: partial(_logic, name) for name in _LOGIC}
RULES |= {name: partial(_on_integers, name) for name in _ON_INTEGERS}
RULES |= {name: partial(_rounded, function) for name, function in _ROUNDINGS.items()}
RULES |= {
    "mul": partial(_binary, arithmetic.multiply),
    "pow": partial(_binary, functions.power),
    "tan": lambda call, x: functions.tangent(x, call.dtype),
    "atan2": partial(_binary, functions.angle),
    "logaddexp": partial(_binary, stable.logaddexp),
    **dict.fromkeys(("maximum", "clamp_min"), partial(_binary, partial(selection.extreme, True))),
    **dict.fromkeys(("minimum", "clamp_max"), partial(_binary, partial(selection.extreme, False))),
    "fmax": partial(_binary, partial(selection.extreme, True, drops_nan=True)),
    "fmin": partial(_binary, partial(selection.extreme, False, drops_nan=True)),
    "hypot": lambda call, a, b: as_bounded(
        np.hypot(Tracked(cast(a, working().name)), Tracked(cast(b, working().name)))
    ),
    "signbit": lambda call, x: selection.sign_bit(x),
    "relu": lambda call, x: selection.extreme(True, x, stored(0, x.dtype), call.dtype),
    "reciprocal": lambda call, x: arithmetic.reciprocal(x, call.dtype),
    "neg": lambda call, x: arithmetic.negative(x),
    "abs": lambda call, x: selection.absolute(x),
    **dict.fromkeys(("sign", "sgn"), lambda call, x: selection.sign(x)),
    "isnan": lambda call, x: selection.classify(np.isnan, x),
    "isinf": lambda call, x: selection.classify(np.isinf, x),
    "where": lambda call, test, a, b: selection.where(test, call.operand(a), call.operand(b), call.dtype),
    "masked_fill": lambda call, x, mask, fill: selection.where(mask, call.operand(fill), x, call.dtype),
    **dict.fromkeys(("_to_copy", "clone"), lambda call, x, **_: x),  # Writing it casts it.
    "copy": lambda call, target, source, *_: source,
    "fill": lambda call, target, value: call.operand(value),
}


def _scaled(call: Call, x: Any, factor: float) -> Bounded:
    return call.operand(x) if factor == 1 else _binary(arithmetic.multiply, call, x, factor)


@rule("add")
def _add(call: Call, a: Any, b: Any, alpha: float = 1) -> Bounded:
    return arithmetic.add(call.operand(a), _scaled(call, b, alpha), call.dtype)


@rule("sub")
def _sub(call: Call, a: Any, b: Any, alpha: float = 1) -> Bounded:
    return arithmetic.subtract(call.operand(a), _scaled(call, b, alpha), call.dtype)


@rule("rsub")
def _rsub(call: Call, a: Any, b: Any, alpha: float = 1) -> Bounded:
    return arithmetic.subtract(call.operand(b), _scaled(call, a, alpha), call.dtype)


@rule("div")
def _div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Bounded:
    a, b = call.operand(a), call.operand(b)
    if not rounding_mode:
        return arithmetic.divide(a, b, call.dtype)
    if rounding_mode == "floor":
        return _on_integers("floor_divide", call, a, b)
    if a.is_real or b.is_real:
        return functions.whole_quotient(np.trunc, a, b, call.dtype)
    return arithmetic.whole("div", lambda x, y: (x - np.fmod(x, y)) // y, call.dtype, a, b)


@rule("clamp", "hardtanh")
def _clamp(call: Call, x: Bounded, min: Any = None, max: Any = None) -> Bounded:
    if "hardtanh" in call.op.__name__:
        min, max = -1 if min is None else min, 1 if max is None else max
    for larger, limit in ((True, min), (False, max)):
        x = x if limit is None else selection.extreme(larger, x, call.operand(limit), call.dtype)
    return x


@rule("threshold_backward")
def _relu_gradient(call: Call, dy: Bounded, x: Bounded, threshold: float) -> Bounded:
    below = selection.compare(np.less_equal, x, call.operand(threshold), at_rest=True)
    return selection.where(below, stored(0, call.dtype), dy, call.dtype)


@rule("silu")
def _silu(call: Call, x: Bounded) -> Bounded:
    return arithmetic.multiply(x, functions.apply("sigmoid", x, call.dtype), call.dtype)


@rule("gelu")
def _gelu(call: Call, x: Bounded, approximate: str = "none") -> Bounded:
    return stable.gelu(x) if approximate == "none" else stable.gelu_tanh(x)


@rule("softplus")
def _softplus(call: Call, x: Bounded, beta: float = 1, threshold: float = 20) -> Any:
    scaled = Tracked(_scaled(call, x, beta))
    smooth = Tracked(stable.logaddexp(scaled.bounded, stored(0, x.dtype), x.dtype))
    return selection.where((scaled > threshold).bounded, x, (smooth / beta).bounded, call.dtype)


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(call: Call, *_: Any, **__: Any) -> Bounded:
    return stored(np.zeros(call.shape), call.dtype)


@rule("ones", "ones_like", "new_ones", "eye")
def _zeros_and_ones(call: Call, *_: Any, **__: Any) -> Bounded:
    return stored(call.result.double().numpy().copy(), call.dtype)


@rule("full", "full_like", "new_full", "scalar_tensor")
def _full(call: Call, *args: Any, **_: Any) -> Bounded:
    return constant(args[-1], call.dtype)


@rule("arange")
def _arange(call: Call, *limits: Any, **_: Any) -> Bounded:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    return constant(call.number(start) + call.number(step) * np.arange(call.shape[0]), call.dtype)
