"""Complex numbers as pairs of real ones, as far as rotary embeddings and Fourier transforms use them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from basalt_cert.numerics.bounded import fourier
from basalt_cert.numerics.bounded.value import Bounded, NoRule

TRANSFORMS = ("_fft_r2c", "_fft_c2r", "_fft_c2c")
_PRODUCTS = ("mul", "mm", "bmm")
# These act on each part by itself.
_LINEAR = {"clone", "neg", "sum", "mean", "index", "index_select", "flip", "roll", "repeat"}
_LINEAR |= {"slice_backward", "select_backward"}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "_efficientzerotensor"}
_ZEROS |= {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}


def is_complex(arg: Any) -> bool:
    if isinstance(arg, list | tuple):
        return any(map(is_complex, arg))
    return arg.is_complex if isinstance(arg, torch.dtype) else isinstance(arg, complex) or _has_parts(arg)


def _has_parts(arg: Any) -> bool:
    return bool(isinstance(arg, torch.Tensor) and arg.is_complex())


def _parts(z: Any) -> tuple[Any, Any]:
    if not torch.is_tensor(z):
        return complex(z).real, complex(z).imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    if z.is_conj():
        real, imaginary = _parts(z.conj())
        return real, -imaginary
    real, imaginary = torch.view_as_real(z).unbind(-1)
    return real, imaginary


def _joined(real: Any, imaginary: Any) -> Any:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1).contiguous())


def with_parts_last(z: Any) -> Any:
    """A view, unless `z` is a conjugate that has not been worked out. A real tensor has one part."""
    return torch.view_as_real(_joined(*_parts(z)) if z.is_conj() else z) if z.is_complex() else z[..., None]


def as_pairs(z: Any) -> Any:
    """A complex tensor as a real one with a last axis of 2. Anything else stays as it is."""
    return with_parts_last(z) if _has_parts(z) else z


def by_parts(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if name.endswith("_"):
        result = args[1] if name == "copy_" else by_parts(name[:-1], args, options)
        for part, values in zip(_parts(args[0])[: 1 + args[0].is_complex()], _parts(result), strict=False):
            part.copy_(values)
        return args[0]
    if "out" in options:
        result = by_parts(name, args, {key: each for key, each in options.items() if key != "out"})
        return by_parts("copy_", (options["out"].resize_(result.shape), result), {})
    op, dtype = getattr(torch.ops.aten, name), options.get("dtype")
    options = options | {"dtype": dtype.to_real()} if dtype else options
    match name, args:
        case "complex", (real, imaginary):
            return _joined(real, imaginary)
        case "polar", (size, angle):
            return _joined(size * angle.cos(), size * angle.sin())
        case "exp", (z,):
            return torch.polar(_parts(z)[0].exp(), _parts(z)[1])
        case "abs", (z,):
            return torch.hypot(*_parts(z))
        case "sgn", (z,):
            return _joined(*(torch.where(z.abs() == 0, 0, part / z.abs()) for part in _parts(z)))
        case "_conj_physical", (z,):
            return _joined(*_parts(z.conj()))
        case "mul" | "div", (z, real) if not (is_complex(real) or options):
            return _joined(*(op(part, real) for part in _parts(z)))
        case _, (z, w) if name in _PRODUCTS:
            (a, b), (c, d) = _parts(z), _parts(w)
            return _joined(op(a, c) - op(b, d), op(a, d) + op(b, c))
        case "add" | "sub", (z, w) if not options:
            return _joined(*map(getattr(torch, name), _parts(z), _parts(w)))
        case "cat" | "stack", (pieces, *others):
            return _joined(*(op(parts, *others) for parts in zip(*map(_parts, pieces), strict=True)))
        case "constant_pad_nd", (z, widths, *fill) if not any(fill):
            return _joined(*(op(part, widths) for part in _parts(z)))
        case "_to_copy", (z,):
            real, imaginary = (op(part, **options) for part in _parts(z))
            return _joined(real, imaginary) if (dtype or z.dtype).is_complex else real
        case _, (first, *others) if name in _ZEROS:
            zeros = torch.zeros_like(op(_parts(first)[0] if _has_parts(first) else first, *others, **options))
            return _joined(zeros, zeros) if (dtype or first.dtype).is_complex else zeros
        case _, (z, *others) if name in _LINEAR:
            return _joined(*(op(part, *others, **options) for part in _parts(z)))
    raise NoRule(f"aten.{name} of complex numbers")


def transformed(name: str, x: Bounded, axes: Sequence[int], normalization: int, how: Any) -> Bounded:
    """`how` says whether the result is one-sided, how long its last axis is, or whether it goes forward."""
    lengths = [x.shape[axis] for axis in axes]
    transform: Any
    if name == "_fft_c2r":
        lengths[-1], transform = how, partial(np.fft.irfftn, norm="forward")
    elif name == "_fft_r2c" and how:
        transform = lambda z, **where: np.fft.rfftn(z.real, **where)  # noqa: E731
    else:
        transform = np.fft.fftn if how or name == "_fft_r2c" else partial(np.fft.ifftn, norm="forward")
    length = math.prod(lengths)
    scale = length ** (-normalization / 2)  # ATen's codes: none, by the root, and by the length
    gain = scale * (2 if name == "_fft_c2r" else 1)  # A cell stands for its mirror image too.
    return fourier.transformed(lambda z: transform(z, s=lengths, axes=axes) * scale, x, axes, length, gain)
