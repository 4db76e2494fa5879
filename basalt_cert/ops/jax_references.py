"""References that are written in JAX. Their jaxpr runs step by step on arrays that carry errors."""

import string
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from basalt_cert.numerics.bounded.value import IsRandom, NoRule
from basalt_cert.numerics.formats import Array, is_real
from basalt_cert.numerics.spread.arrays import Replayed, opaque
from basalt_cert.ops.references import several

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in [
            "add",
            "abs",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log1p",
            "sqrt",
            "square",
            "tanh",
            "sin",
            "cos",
            "floor",
            "ceil",
            "sign",
        ]
    },
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.logical_not,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    **dict.fromkeys(("stop_gradient", "copy", "copy_p"), lambda x: x),
}
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "reduce_prod": "prod"}
_MOVES = [
    "broadcast_in_dim",
    "reshape",
    "transpose",
    "squeeze",
    "expand_dims",
    "slice",
    "concatenate",
    "rev",
    "pad",
    "split",
    "stack",
    "unstack",
    "tile",
    "gather",
    "dynamic_slice",
    "dynamic_update_slice",
    "scatter",
]
_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")
_NOT_JAX = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


def on_numpy(reference: Callable[..., Any]) -> Callable[..., Any]:
    """One that JAX cannot trace is a NumPy reference, and is called as it is."""

    @cache
    def traced(form: tuple[Any, ...]) -> Any:
        def of_arrays(*arrays: Any) -> list[Any]:
            given = iter(arrays)
            return several(reference(*(next(given) if is_array else each for is_array, each in form)))

        try:
            return jax.make_jaxpr(of_arrays)(*(each for is_array, each in form if is_array))
        except _NOT_JAX:
            return None

    @wraps(reference)
    def run(*args: Any) -> Any:
        closed = traced(tuple((True, _form(arg)) if hasattr(arg, "ndim") else (False, arg) for arg in args))
        if closed is None:
            return reference(*args)
        return _run(closed, [arg for arg in args if hasattr(arg, "ndim")])

    return run


def _form(array: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(getattr(array, "held", array.dtype))
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _run(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, map(np.asarray, getattr(closed, "consts", ())), strict=True))
    values |= zip(jaxpr.invars, args, strict=True)

    def read(name: Any) -> Any:
        return np.asarray(name.val, name.aval.dtype) if isinstance(name, Literal) else values[name]

    for step in jaxpr.eqns:
        values |= zip(step.outvars, several(_step(step, list(map(read, step.invars)))), strict=True)
    return list(map(read, jaxpr.outvars))


def _step(step: Any, args: list[Any]) -> Any:
    name, options = step.primitive.name, step.params
    if name.startswith(("random_", "threefry", "rng_")):
        raise IsRandom(f"jax.{name}")
    if name == "scan":
        return _scan(options, args)
    if name in _CALLS:
        return _run(options.get("jaxpr") or options["call_jaxpr"], args)
    if not any(map(_carries_error, args)) and not any(map(is_real, args)):
        return _in_jax(step, args)
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*args)
    if name in _REDUCTIONS:
        return getattr(np, _REDUCTIONS[name])(args[0], axis=tuple(options["axes"]))
    if name in _MOVES:
        return _moved(step, args)
    match name:
        case "convert_element_type":
            return args[0].astype(options["new_dtype"])
        case "integer_pow":
            return args[0] ** options["y"]
        case "select_n" if len(args) == 3:
            return np.where(args[0], args[2], args[1])
        case "argmax" | "argmin":
            return getattr(np, name)(args[0], axis=options["axes"][0]).astype(options["index_dtype"])
        case "cumsum" if not options["reverse"]:
            return np.cumsum(args[0], axis=options["axis"])
        case "dot_general":
            return _product(step, *args)
    if any(map(_carries_error, args)) and not any(isinstance(arg, Replayed) for arg in args):
        raise NoRule(f"jax.lax.{name}")
    run = opaque if any(map(_carries_error, args)) else lambda function, *given: function(*given)
    return run(lambda *given: tuple(_in_jax(step, given)), *args)


def _carries_error(x: Any) -> bool:
    return type(x) is not np.ndarray and not isinstance(x, np.generic | int | float)


def _in_jax(step: Any, args: Sequence[Any]) -> list[Array]:
    """On the host, and in float64 where an operand is."""
    reals = [np.asarray(arg).dtype for arg in args if is_real(np.asarray(arg))]
    widest = max(reals, key=lambda dtype: dtype.itemsize, default=None)
    given = [each.astype(widest) if is_real(each) else each for each in map(np.asarray, args)]
    options = {name: None if name == "preferred_element_type" else each for name, each in step.params.items()}
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return [np.asarray(each) for each in several(step.primitive.bind(*given, **options))]


def _moved(step: Any, args: list[Any]) -> list[Any]:
    """A step that only moves cells is run on their numbers, and those then pick the values."""
    kind = step.outvars[0].aval.dtype
    data = [n for n, each in enumerate(step.invars) if each.aval.dtype == kind][
        : 1 if kind.kind in "iu" else None
    ]
    numbered, start = list(args), 0
    for place in data:
        size = int(np.prod(args[place].shape))
        numbered[place], start = (
            np.arange(start, start + size, dtype=np.float64).reshape(args[place].shape),
            start + size,
        )
    pool = np.concatenate([args[place].reshape(-1) for place in data])
    picks = _in_jax(step, [getattr(getattr(each, "bounded", None), "value", each) for each in numbered])
    return [pool[np.nan_to_num(each).astype(np.int64)] for each in picks]


def _product(step: Any, a: Any, b: Any) -> Any:
    (summed_a, summed_b), (batch_a, batch_b) = step.params["dimension_numbers"]
    letters_a, letters_b = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for place, other in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True):
        letters_b[other] = letters_a[place]
    kept = [letters_a[n] for n in batch_a] + [each for each in letters_a if each not in letters_b]
    kept += [each for each in letters_b if each.isupper()]
    dtype = step.outvars[0].aval.dtype
    if dtype != step.invars[0].aval.dtype:
        a, b = a.astype(dtype), b.astype(dtype)
    return np.einsum(f"{letters_a},{''.join(letters_b)}->{''.join(kept)}", a, b)


def _scan(options: dict[str, Any], args: list[Any]) -> list[Any]:
    fixed, carried = options["num_consts"], options["num_carry"]
    constants, carry, inputs = args[:fixed], args[fixed : fixed + carried], args[fixed + carried :]
    direction, rows = -1 if options["reverse"] else 1, []
    for turn in range(options["length"])[::direction]:
        results = _run(options["jaxpr"], [*constants, *carry, *(each[turn] for each in inputs)])
        carry = results[:carried]
        rows.append(results[carried:])
    return [*carry, *(np.stack(column[::direction]) for column in zip(*rows, strict=True))]
