"""One ATen op in a replay: it runs in float64, and is rounded at random as its kind says."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from basalt_cert.numerics.bounded.aten.calls import outputs_of, written_by
from basalt_cert.numerics.bounded.aten.collisions import MAY_COLLIDE, gaps_of_call
from basalt_cert.numerics.formats import FORMATS, FP8_DTYPES, Array, finite
from basalt_cert.numerics.spread.rounding import Inputs, Rounding, is_mask

Tensor: TypeAlias = Any


class Kind(Enum):
    EXACT = auto()
    CAST = auto()
    ADD = auto()
    ARITHMETIC = auto()
    FUNCTION = auto()
    SUM = auto()
    ORDERING = auto()
    EQUALITY = auto()
    STEPPED = auto()
    KINKED = auto()  # a gradient that jumps where its second argument crosses a level
    RANKING = auto()
    RELU = auto()
    COMPOUND = auto()  # any other elementwise op
    FUSED = auto()  # any other op


_NAMES = {
    Kind.EXACT: """clone lift_fresh neg abs where masked_fill fill zero maximum minimum fmax fmin clamp
        clamp_min clamp_max hardtanh amax amin cat stack flip roll repeat tril triu diag_embed constant_pad_nd
        im2col reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d pixel_shuffle pixel_unshuffle slice_scatter select_scatter slice_backward
        select_backward index _unsafe_index index_select gather embedding take masked_select masked_scatter
        scatter index_copy index_fill upsample_nearest1d upsample_nearest2d upsample_nearest3d _unsafe_view
        unsafe_split unsafe_chunk unsafe_split_with_sizes threshold_backward max_pool2d_with_indices_backward
        copysign isnan isinf nan_to_num complex repeat_interleave nonzero _local_scalar_dense zeros ones empty
        eye full empty_strided scalar_tensor""",
    Kind.CAST: "_to_copy copy",
    Kind.ADD: "add sub rsub",
    Kind.ARITHMETIC: "mul div reciprocal arange linspace leaky_relu",
    Kind.FUNCTION: """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow sigmoid tanh sinh cosh sin cos tan
        asin acos atan asinh acosh atanh erf erfc""",
    Kind.SUM: """mm bmm mv dot addmm baddbmm addmv addbmm convolution convolution_backward sum mean cumsum
        index_add scatter_add index_put _index_put_impl embedding_dense_backward avg_pool2d avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward unfold_backward col2im _trilinear""",
    Kind.ORDERING: "lt le gt ge",
    Kind.EQUALITY: "eq ne",
    Kind.STEPPED: """round floor ceil trunc frac sign sgn signbit floor_divide remainder fmod frexp bucketize
        threshold hardshrink heaviside histc""",
    Kind.KINKED: """hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward
        hardshrink_backward softshrink_backward""",
    Kind.RANKING: """argmax argmin max min topk sort kthvalue median cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""",
    Kind.RELU: "relu",
}
_LOGS_OF_SUMS = ("log_softmax", "_log_softmax", "logsumexp", "logcumsumexp", "_logcumsumexp")
_RUNNING_SUMS = ("linalg_vector_norm", "norm", "dist", "nansum")
_RESAMPLERS, _NORMS = ("upsample", "grid_sampler"), ("native_layer_norm", "native_group_norm")
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


@cache
def plain_name(op: Any) -> str:
    """Less its overload, and the underscore of an in-place form."""
    return str(op.overloadpacket.__name__).removesuffix("_") if op.namespace == "aten" else str(op)


@cache
def kind_of(op: Any) -> Kind:
    name = plain_name(op)
    if op is torch.ops.aten.view.dtype:
        return Kind.CAST
    if op.is_view or torch.Tag.inplace_view in op.tags or name.endswith("_like") or name.startswith("new_"):
        return Kind.EXACT
    if op._overloadname.endswith("_mode") and name == "div":
        return Kind.STEPPED
    is_elementwise = torch.Tag.pointwise in op.tags or name.startswith(
        ("gelu", "softplus", "log_sigmoid", "elu")
    )
    return _KINDS.get(name, Kind.COMPOUND if is_elementwise else Kind.FUSED)


def is_real(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.dtype.is_floating_point or x.dtype.is_complex)


def widened(x: Any) -> Any:
    """A tensor or a dtype, in double precision if it is real or complex."""
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else torch.complex128 if x.is_complex else x
    return x.to(widened(x.dtype)) if is_real(x) else x


def values_of(x: Any) -> Any:
    """A tensor's memory as a NumPy array, on which small steps are quicker. A number stays one."""
    return x.resolve_conj().resolve_neg().numpy() if isinstance(x, torch.Tensor) else x


def _with_reals(args: Any, change: Callable[[Array], Array]) -> list[Any]:
    def changed(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return list(map(changed, arg))
        if not is_real(arg) or (found := change(values := values_of(arg))) is values:
            return arg
        return torch.from_numpy(np.asarray(found, values.dtype))

    return list(map(changed, args))


def _rounded(result: Any, held: list[str], change: Callable[[Array, str], Array]) -> Any:
    """In place, so that views of a result that was written in place stay true."""
    for part, dtype in zip(result if isinstance(result, tuple | list) else [result], held, strict=False):
        if is_real(part) and part.numel():
            values = values_of(part)
            values[...] = change(values, dtype)
    return result


def run_step(op: Any, args: list[Any], options: dict[str, Any], held: list[str], rounding: Rounding) -> Any:
    """`held` has the dtype in which the reference holds each result, and then that of the last operand."""
    result = _rounded_step(op, args, options, held, rounding)
    may_collide = plain_name(op) in MAY_COLLIDE and "reduce" not in options
    if rounding.turn and may_collide and result.is_floating_point():
        _keep_another_write(plain_name(op), args, values_of(result), rounding.turn)
    return result


def _keep_another_write(name: str, args: list[Any], values: Array, turn: int) -> None:
    if (gaps := gaps_of_call(name, args, values)) is not None:
        np.add(values, gaps * (-1) ** turn, out=values, where=gaps > 0)
        values[np.isinf(gaps)] = np.nan if turn % 2 else 0  # The turns then agree on nothing.


def _rounded_step(
    op: Any, args: list[Any], options: dict[str, Any], held: list[str], rounding: Rounding
) -> Any:
    kind = kind_of(op)

    def call(*given: Any) -> Any:
        """A moved copy of an argument that the op writes to goes back into that argument first."""
        if not op._schema.is_mutable:
            result = op(*given, **options)
            return list(map(widened, result)) if isinstance(result, tuple | list) else widened(result)
        for target, moved in zip(written_by(op, args, options), written_by(op, given, options), strict=True):
            if moved is not target:
                target.copy_(moved)
        is_written = (each.alias_info and each.alias_info.is_write for each in op._schema.arguments)
        mixed = [
            own if writes else other for own, other, writes in zip(args, given, is_written, strict=False)
        ]
        parts = outputs_of(op, args, options, op(*mixed, **options))
        return parts[0] if len(parts) == 1 else parts

    if kind is Kind.CAST:
        return _cast(op, args, options, held, rounding)
    if kind in (Kind.ORDERING, Kind.EQUALITY, Kind.STEPPED, Kind.KINKED, Kind.RANKING, Kind.RELU):
        return _chosen(op, call, args, options, rounding)
    if kind is Kind.EXACT or not rounding.turn or not any(dtype in FORMATS for dtype in held[:-1]):
        return call(*args)
    if kind in (Kind.ADD, Kind.ARITHMETIC):
        given = [rounding.constant(each, held[0]) if type(each) is float else each for each in args]
        if kind is Kind.ARITHMETIC:
            divides = plain_name(op) in ("div", "reciprocal")
            return _rounded(call(*given), held, rounding.quotient if divides else rounding.step)
        term = np.array(values_of(args[0]))
        return _rounded(call(*given), held, lambda y, dtype: rounding.added(y, term, dtype))
    if kind is Kind.FUNCTION:
        x = np.array(values_of(args[0]))
        return _rounded(call(*args), held, lambda y, dtype: rounding.function(y, x, dtype, plain_name(op)))
    if kind is Kind.SUM:
        return _summed(op, call, args, options, held, rounding)
    moved = _with_reals(args, lambda x: rounding.moved(x, rounding.unit(held[0])))
    if kind is Kind.COMPOUND:
        first = np.array(values_of(args[0]))
        return _rounded(call(*moved), held, lambda y, dtype: rounding.compound(y, first, dtype))
    result = call(*moved)
    terms = _terms_in(args, result)
    if plain_name(op) in _LOGS_OF_SUMS:
        _rounded(result, held, rounding.log_of_sum)
    if plain_name(op).lstrip("_").startswith(_RESAMPLERS):
        # A weight is what is left of a coordinate, which rounds at the size of its axis.
        longest = max(n for each in filter(is_real, tree_leaves([args, result])) for n in each.shape)
        _rounded(result, held, lambda y, _: rounding.cancelled(y, longest * np.abs(finite(y)).max()))
    if rounding.inputs is not Inputs.ORDINARY and _is_linear_in_a_gradient(op, args):
        _add_errors_of_sums(call, args, result, rounding)
    if plain_name(op) in _RUNNING_SUMS and rounding.inputs is not Inputs.ORDINARY:
        terms = max(terms, terms**2 // 16)  # Equal terms round alike, so their errors add up.
    if plain_name(op) in _NORMS and result[2].numel() == args[0].numel():
        # With one cell to a row, moved inputs show nothing of what is left of `x * r - mean * r`.
        size = float(np.abs(values_of(args[0])).max(initial=0) * values_of(result[2]).max(initial=0))
        weights = [each for each in args[1:] if is_real(each)][:1]
        size *= max((float(each.abs().max()) for each in weights), default=1)
        _rounded(result[0], held, lambda y, _: rounding.cancelled(y, size))
    return _rounded(result, held, lambda y, dtype: rounding.fused(y, terms, dtype))


def _is_linear_in_a_gradient(op: Any, args: list[Any]) -> bool:
    is_backward = plain_name(op).endswith("_backward") and op._schema.arguments[0].name.startswith("grad")
    return bool(is_backward and is_real(args[0]) and not op._schema.is_mutable)


def _add_errors_of_sums(call: Callable[..., Any], args: list[Any], result: Any, rounding: Rounding) -> None:
    """A result with fewer cells than the gradient sums over it. In a program, all those sums may cancel."""
    parts, gradient = tree_leaves(result), values_of(args[0])
    counts = [gradient.size // y.numel() if is_real(y) and y.numel() else 0 for y in parts]
    if max(counts) < 2:
        return
    noise = torch.from_numpy(np.asarray(rounding.moved(gradient, 1.0) - gradient))
    for y, error, terms in zip(parts, tree_leaves(call(noise, *args[1:])), counts, strict=True):
        if terms > 1:  # To the size that `Rounding.summed` gives.
            y += error * (2 * terms**0.75 * rounding.how.accumulator.u)


def _terms_in(args: list[Any], result: Any) -> int:
    """A guess: an input's longest axis, or its cells for each cell of the smallest result."""
    inputs = list(filter(is_real, tree_leaves(args)))
    results = [
        each.numel() for each in (result if isinstance(result, tuple | list) else [result]) if is_real(each)
    ]
    largest = max((each.numel() for each in inputs), default=1)
    return max(
        1, largest // min(filter(None, results), default=1), *(n for each in inputs for n in each.shape)
    )


def _sizes(x: Array) -> Array:
    return np.asarray(np.abs(x), x.dtype)


def _summed(
    op: Any,
    call: Callable[..., Any],
    args: list[Any],
    options: dict[str, Any],
    held: list[str],
    rounding: Rounding,
) -> Any:
    name = plain_name(op)
    if "index_put" in name and not any(args[3:4]):
        return call(*args)
    plain = {key: each for key, each in options.items() if key != "out"}
    sizes = (getattr(torch.ops.aten, name) if "out" in options else op)(*_with_reals(args, _sizes), **plain)
    sizes = iter(
        [each for each in (sizes if isinstance(sizes, tuple) else [sizes]) if is_real(each) and each.numel()]
    )
    result = call(*_with_reals(args, rounding.factor))
    if name.endswith(("mm", "mv", "dot")):
        terms = [each for each in args if is_real(each)][-2].shape[-1]
    elif name == "convolution":
        terms = args[1].numel() // len(args[1])
    else:
        terms = _terms_in(args, result)

    def rounded(y: Array, dtype: str) -> Array:
        return rounding.summed(y, np.abs(values_of(next(sizes))), terms, dtype, name in ("sum", "mean"))

    return _rounded(result, held, rounded)


def _cast(op: Any, args: list[Any], options: dict[str, Any], held: list[str], rounding: Rounding) -> Any:
    target, source = held[0], held[-1]
    place = 1 if plain_name(op) == "copy" else 0
    x = args[place]
    is_bits = op is torch.ops.aten.view.dtype
    if is_real(x) and not x.is_complex() and (is_bits or target not in FORMATS or target in FP8_DTYPES):
        values = values_of(x)
        if target != "bool":
            values = values + rounding.margin(values)
        x = torch.from_numpy(
            np.asarray(FORMATS[target].round(values) if target in FP8_DTYPES and not is_bits else values)
        )
    if is_bits:
        return widened(x.to(getattr(torch, source)).view(getattr(torch, target)))
    result = op(*args[:place], x, *args[place + 1 :], **options)
    is_narrower = (
        target in FORMATS
        and target not in FP8_DTYPES
        and (source not in FORMATS or FORMATS[target].bits < FORMATS[source].bits)
    )
    is_rounded = is_narrower and rounding.turn and not (is_real(result) and is_mask(values_of(result)))
    return _rounded(result, held, rounding.narrowed) if is_rounded else result


def _chosen(
    op: Any, call: Callable[..., Any], args: list[Any], options: dict[str, Any], rounding: Rounding
) -> Any:
    """An op whose result jumps. Its operand moves so far that a near tie goes both ways in the replays."""
    kind, place = kind_of(op), int(kind_of(op) is Kind.KINKED)
    if (
        not is_real(args[place])
        or not args[place].numel()
        or (kind is Kind.RELU and not rounding.is_backward)
    ):
        return call(*args)
    x = values_of(args[place])

    def with_operand(moved: Array) -> Any:
        if not rounding.turn:
            return call(*args)
        return call(*args[:place], torch.from_numpy(np.asarray(moved)), *args[place + 1 :])

    match kind:
        case Kind.ORDERING:
            return with_operand(rounding.compared_with(x, values_of(args[1])))
        case Kind.EQUALITY:
            apart = np.asarray(x - (other := values_of(args[1])))
            return with_operand(np.where(np.abs(apart) < rounding.margin(apart), other, x))
        case (
            Kind.RELU
        ):  # Its gradient sees only the result, so it is here that a value near zero changes sides.
            margin = rounding.margin(x)
            return with_operand(np.where(np.abs(x) < np.abs(margin), np.copysign(x, margin), x))
        case Kind.RANKING:
            return _ranked(op, call(*args), with_operand, args, options, rounding)
    return with_operand(x + rounding.margin(x))


def _ranked(
    op: Any,
    result: Any,
    with_operand: Callable[[Array], Any],
    args: list[Any],
    options: dict[str, Any],
    rounding: Rounding,
) -> Any:
    """The values are those of the operand as it is, and the indices those of the moved one."""
    x, is_pool = values_of(args[0]), "pool" in plain_name(op)
    if is_real(result) or not x.ndim or (is_pool and not rounding.is_backward):
        return result
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options
    axis = given.get("dim", None if plain_name(op).startswith("arg") else -1)
    other = with_operand(rounding.jostled(x) if is_pool else rounding.ranked(x, axis))
    if isinstance(result, torch.Tensor):
        return other
    # They must belong together, as a router's weights and its experts do.
    return (result[0], other[1]) if is_pool else (_taken(args[0], axis, other[1]), other[1])


def _taken(x: Tensor, axis: Any, index: Tensor) -> Tensor:
    return (
        x.gather(axis, index) if index.ndim == x.ndim else x.gather(axis, index.unsqueeze(axis)).squeeze(axis)
    )
