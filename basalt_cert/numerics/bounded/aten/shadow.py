"""Runs PyTorch code as written, and keeps an error-carrying shadow of every tensor's memory.

The real ops settle shapes, dtypes, views and aliasing. So a view needs no rule, and an in-place op needs only
the rule of its plain form.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_cert.numerics.bounded.aten import (  # noqa: F401 (the last four fill RULES)
    complex_numbers,
    composed,
    images,
    layers,
    movers,
    pointwise,
)
from basalt_cert.numerics.bounded.aten.calls import RULES, Call, dtype_name, step_by_step
from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.selection import decided
from basalt_cert.numerics.bounded.value import Bounded, IsRandom, NoRule, constant, joined, stored
from basalt_cert.numerics.formats import Array, name_of, storage

_WHOLE_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# These give a tensor that shares its argument's memory, though their schemas do not say so.
_ALIASES = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes")
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def to_tensor(array: Array) -> Any:
    return tensor_on(np.array(array))


def tensor_on(array: Array) -> Any:
    """It shares the array's memory."""
    raw = array.view(storage(dtype_name(_WHOLE_NUMBERS[array.itemsize])))
    return torch.from_numpy(raw).view(getattr(torch, name_of(array.dtype)))


def to_array(tensor: Any) -> Array:
    raw = tensor.detach().resolve_neg().view(_WHOLE_NUMBERS[tensor.element_size()]).cpu().numpy()
    return np.asarray(raw.view(storage(dtype_name(tensor.dtype))))


def _geometry(tensor: Any) -> Geometry:
    return tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset()


def _positions(geometry: Geometry) -> Array:
    shape, strides, offset = geometry
    grids = np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)))
    return np.asarray(sum(grids, offset))


@dataclass(frozen=True)
class _Shadow:
    """Of one block of memory, in the shape of the tensor that was last written to it."""

    cells: Bounded
    geometry: Geometry

    def flat(self, length: int) -> Bounded:
        if self.geometry == ((length,), (1,), 0):
            return self.cells
        source = np.zeros(length, np.int64)
        source[_positions(self.geometry).ravel()] = np.arange(self.cells.value.size)
        return self.cells.moved(lambda array: array.reshape(-1)[source])


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return dict(decomposition_table)


@cache
def is_view(op: Any) -> bool:
    return bool(op.is_view or op.overloadpacket.__name__ in _ALIASES or torch.Tag.inplace_view in op.tags)


@cache
def is_composite(op: Any) -> bool:
    """Whether it is nothing but calls of other ops. Only the steps of a decomposition arrive in that form."""
    keys = torch._C.DispatchKey
    return op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not any(
        map(op.has_kernel_for_dispatch_key, (keys.CPU, keys.CUDA))
    )


class Shadows(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._shadows: WeakKeyDictionary[Any, _Shadow] = WeakKeyDictionary()
        self._primitives: set[Any] = set()  # whose steps are being taken

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def read(self, tensor: Any) -> Bounded:
        """A tensor that no op here has made, such as a module's weight, holds exact values."""
        shadow, geometry = self._shadows.get(tensor.untyped_storage()), _geometry(tensor)
        if shadow is None or not tensor.numel():
            return stored(to_array(tensor).copy())  # An op that works in place may change the tensor.
        if shadow.cells.dtype != dtype_name(tensor.dtype):
            raise NoRule("a view of a tensor's bits as another dtype")
        if shadow.geometry == geometry:
            return shadow.cells
        positions = _positions(geometry)
        return shadow.flat(_length(tensor)).moved(lambda array: array[positions])

    def write(self, tensor: Any, cells: Bounded) -> None:
        cells = cast(cells, dtype_name(tensor.dtype))
        if not cells.is_real:  # A rule may count past the end of the dtype, or give a fraction.
            cells = replace(cells, value=stored(cells.value.astype(storage(cells.dtype)), cells.dtype).value)
        if cells.shape != tuple(tensor.shape):
            cells = cells.moved(lambda array: np.broadcast_to(array, tensor.shape))
        length, geometry = _length(tensor), _geometry(tensor)
        if tensor.numel() < length:
            positions = _positions(geometry)

            def assigned(arrays: list[Array]) -> Array:
                changed = arrays[0].copy()
                changed[positions] = arrays[1]
                return changed

            geometry = (length,), (1,), 0
            cells = joined(assigned, [self.read(tensor.as_strided(*geometry)), cells], cells.dtype)
        self._shadows[tensor.untyped_storage()] = _Shadow(cells, geometry)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options, name = options or {}, op.overloadpacket.__name__
        if name == "lift_fresh" and args[0].is_floating_point():  # torch.tensor(0.1)
            self.write(args[0], constant(to_array(args[0]), dtype_name(args[0].dtype)))
        if is_composite(op):  # Such as `to` and `reshape`, which count as views and yet may copy.
            with self:
                return op.decompose(*args, **options)
        if is_view(op):
            return op(*args, **options)
        if name == "_local_scalar_dense":
            return self._number(args[0])
        if name in complex_numbers.TRANSFORMS:
            return self._transformed(op, name, *args)
        if name in ("complex", "polar") or complex_numbers.is_complex((*args, options.get("dtype"))):
            with self:
                return complex_numbers.by_parts(name, args, options)
        if name in composed.STEPS:
            with self:
                return composed.STEPS[name](*args, **options)
        in_place = name.endswith("_") and not name.endswith("__")
        plain = name[:-1] if in_place else name
        if plain in RULES:
            return self._by_rule(op, plain, args, options)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise IsRandom(str(op.overloadpacket))
        return self._by_steps(op, args, options)

    def _number(self, tensor: Any) -> Any:
        x = self.read(tensor)
        if x.is_real and not x.stored:
            raise NoRule("Tensor.item() of a computed value, which would lose its error bound")
        return decided(x).item()

    def _transformed(self, op: Any, name: str, signal: Any, *how: Any) -> Any:
        with self:
            parts = complex_numbers.with_parts_last(signal)
        cells, result = complex_numbers.transformed(name, self.read(parts), *how), op(signal, *how)
        self.write(complex_numbers.with_parts_last(result), cells)
        return result

    def _read_all(self, arg: Any) -> Any:
        """PyTorch's `tree_map` would take longer than most rules do."""
        if isinstance(arg, tuple | list):
            return list(map(self._read_all, arg))
        return self.read(arg) if isinstance(arg, torch.Tensor) else arg

    def _by_rule(self, op: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        inputs = {key: value for key, value in options.items() if key != "out"}
        bounded_args, bounded_options = (
            self._read_all(args),
            {k: self._read_all(v) for k, v in inputs.items()},
        )
        result = op(*args, **options)
        leaves = result if isinstance(result, tuple | list) else [result]
        tensors = [leaf for leaf in leaves if leaf is not None]
        if not any(tensor.numel() for tensor in tensors):  # as for an expert that got no token
            return result
        found = RULES[name](Call(op, args, inputs, result, tensors), *bounded_args, **bounded_options)
        parts = found if isinstance(found, tuple | list) else [found]
        for tensor, cells in zip(leaves, parts, strict=True):
            if tensor is not None and tensor.numel():
                self.write(tensor, cells)
                if not tensor.is_floating_point():  # Shapes that depend on it then follow the true values.
                    tensor.numpy()[...] = self.read(tensor).value
        return result

    def _by_steps(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """An op with no rule of its own is what PyTorch decomposes it into."""
        steps = getattr(op, "impl_aten", None) or _decompositions().get(op)
        if op in self._primitives:  # PyTorch defines it by an op that decomposes into it again.
            raise NoRule(str(op.overloadpacket))
        with self:
            try:
                self._primitives |= {op} if op.namespace == "prims" else set()
                result = steps(*args, **options) if steps else op.decompose(*args, **options)
            except IsRandom:
                raise
            except NoRule as missing:
                raise NoRule(f"{op.overloadpacket}" if "prims" in str(missing) else str(missing)) from None
            finally:
                self._primitives.discard(op)
        if result is NotImplemented:
            raise NoRule(str(op.overloadpacket))
        return result


def _length(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


@contextmanager
def shadowing() -> Iterator[Shadows]:
    with step_by_step(), Shadows() as shadows:
        yield shadows
