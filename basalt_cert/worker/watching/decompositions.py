"""Calls that are no plain ATen op on dense tensors, as steps that are: quantised ones, custom ones, QR."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from basalt_cert.worker.watching.evidence import tensors_in, why_not_aten

_WHOLE = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


@dataclass(frozen=True)
class PlainForm:
    steps: Callable[..., Sequence[Any]]
    args: Sequence[Any]
    results: Callable[[Any], Sequence[Any]] = tensors_in  # of the real call, as the steps give them


def _parts(quantised: Any) -> list[Any]:
    """Its whole numbers, scales and zero points, which broadcast together."""
    if quantised.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [quantised.int_repr(), quantised.q_scale(), quantised.q_zero_point()]
    axis = quantised.q_per_channel_axis()
    scales, zeros = quantised.q_per_channel_scales().float(), quantised.q_per_channel_zero_points()
    return [quantised.int_repr(), *(_along(each, axis, quantised.ndim) for each in (scales, zeros))]


def _along(vector: Any, axis: int, rank: int) -> Any:
    return vector.reshape([-1 if place == axis % rank else 1 for place in range(rank)])


def _dequantised(whole: Any, scale: Any, zero: Any) -> list[Any]:
    return [(whole.float() - zero) * scale]


def _quantised(x: Any, scale: Any, zero: Any, dtype: Any) -> list[Any]:
    limits = torch.iinfo(dtype)
    return [((x / scale).round() + zero).clamp(limits.min, limits.max).to(dtype)]


def _dynamic_linear(x: Any, whole: Any, scale: Any, zero: Any, bias: Any, levels: int) -> list[Any]:
    """The input is quantised afresh in each call, over its own range and zero."""
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    step = ((high - low) / levels).clamp(min=6.1e-5)
    start = (-low / step).round()
    y = (
        ((x / step).round() + start).clamp(0, levels).sub(start)
        @ _dequantised(whole, scale, zero)[0].T
        * step
    )
    return [y if bias is None else y + bias]


def _whole_numbers(result: Any) -> list[Any]:
    return [result.int_repr()]


def _with_positive_diagonal(factors: Sequence[Any]) -> list[Any]:
    """That settles the signs of a QR factorisation, which are up to the kernel."""
    q, r = factors
    signs = r.diagonal(0, -2, -1).sign()
    return [q * signs[..., None, :], r * signs[..., None]]


def plain_form(op: Any, args: Sequence[Any], options: dict[str, Any]) -> PlainForm | None:
    match str(op):
        case "aten.quantize_per_tensor.default" | "aten.quantize_per_tensor.tensor_qparams":
            return PlainForm(_quantised, [*args[:3], _WHOLE[args[3]]], _whole_numbers)
        case "aten.quantize_per_channel.default":
            x, scales, zeros, axis, dtype = args
            scaling = [_along(each, axis, x.ndim) for each in (scales.float(), zeros)]
            return PlainForm(_quantised, [x, *scaling, _WHOLE[dtype]], _whole_numbers)
        case "aten.dequantize.self" if args[0].is_quantized:
            return PlainForm(_dequantised, _parts(args[0]))
        case "aten.linalg_qr.default" if len(args) == 1 and args[0].is_floating_point():
            return PlainForm(lambda x: _with_positive_diagonal(op(x)), args, _with_positive_diagonal)
        case "quantized.linear_dynamic.default":
            weight, bias = torch.ops.quantized.linear_unpack(args[1])
            return PlainForm(_dynamic_linear, [args[0], *_parts(weight), bias, 127 if any(args[2:]) else 255])
    if why_not_aten(op) and (steps := torch._decomp.decomposition_table.get(op)):
        return PlainForm(lambda *given: tensors_in(steps(*given, **options)), args)
    return None
