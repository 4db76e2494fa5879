"""Complex numbers as pairs of real ones, as far as rotary embeddings and their gradients use them."""

from typing import Any

import torch

from basalt_cert.numerics.bounded.value import NoRule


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


def by_parts(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    match name, args:
        case "complex", (real, imaginary):
            return _joined(real, imaginary)
        case "polar", (size, angle):
            return _joined(size * angle.cos(), size * angle.sin())
        case "mul", (z, w):
            (a, b), (c, d) = _parts(z), _parts(w)
            return _joined(a * c - b * d, a * d + b * c)
        case "add" | "sub", (z, w) if not options:
            return _joined(*map(getattr(torch, name), _parts(z), _parts(w)))
        case "clone" | "neg" | "sum" | "index" | "index_select", (z, *others):
            return _joined(*(getattr(torch.ops.aten, name)(part, *others, **options) for part in _parts(z)))
    raise NoRule(f"aten.{name} of complex numbers")
