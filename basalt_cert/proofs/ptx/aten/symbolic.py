"""Runs PyTorch code as written, and keeps the terms of each tensor's memory beside it.

The real ops run on placeholders, and settle shapes, dtypes, views and aliasing. An op with no rule is what
PyTorch decomposes it into, as it is for the bounds of a contract.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from basalt_cert.proofs.ptx.aten import steps
from basalt_cert.proofs.ptx.aten.cells import Array, Cells, kind_of, known_cells, working
from basalt_cert.proofs.ptx.aten.rules import MOVERS, RULES
from basalt_cert.proofs.ptx.stops import Deadline, Refused
from basalt_cert.proofs.ptx.terms import Junk, junk

_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# These take only the shape of their argument, or share its memory though their schemas do not say so.
_BLIND = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_ALIASES = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes")
_WAYS_OUT = ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr")


def _tensors(tree: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Symbols(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, deadline: Deadline) -> None:
        super().__init__()
        self._deadline = deadline
        self._memory: WeakKeyDictionary[Any, Cells] = WeakKeyDictionary()  # by storage, flat
        self._open: list[Any] = []  # the ops whose steps are being taken

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def is_symbolic(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._memory

    def read(self, tensor: Any) -> Cells:
        return (
            Cells(self._view(tensor).copy(), tensor.dtype)
            if self.is_symbolic(tensor)
            else known_cells(tensor)
        )

    def write(self, tensor: Any, cells: Array) -> None:
        if not self.is_symbolic(tensor):
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._memory[tensor.untyped_storage()] = known_cells(tensor.as_strided([length], [1], 0))
        self._view(tensor)[...] = cells.reshape(tensor.shape) if cells.size == tensor.numel() else cells

    def _view(self, tensor: Any) -> Array:
        whole = self._memory[tensor.untyped_storage()]
        if whole.dtype != tensor.dtype:
            raise Refused("a view of a tensor's bits as another dtype is not modelled")
        strides = [stride * whole.array.itemsize for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(whole.array[tensor.storage_offset() :], tensor.shape, strides)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        self._deadline.check()
        options, name = options or {}, op.overloadpacket.__name__
        plain, given = name.removesuffix("_"), _tensors((args, options))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Refused(f"{op.overloadpacket} is random")
        if (
            op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
            and op.namespace == "aten"
        ):
            with self:  # Such as `to` and `reshape`, which count as views and yet may copy.
                return op.decompose(*args, **options)
        if op.is_view or name in (*_ALIASES, *_BLIND) or torch.Tag.inplace_view in op.tags:
            return op(*args, **options)
        if name in _EMPTY:
            return self._unwritten(op(*args, **options))
        # Floats are followed even if they are known, since the real ops would round them.
        is_known = not any(map(self.is_symbolic, given))
        if is_known and (name == "_local_scalar_dense" or not any(t.is_floating_point() for t in given)):
            return op(*args, **options)
        if op.namespace == "aten" and (plain in RULES or plain in MOVERS):
            return self._by_rule(op, plain, args, options)
        return self._by_steps(op, plain, args, options)

    def _unwritten(self, tensor: Any) -> Any:
        source = Junk("a tensor from torch.empty", None)
        self.write(tensor.zero_(), np.array(junk(source, kind_of(tensor.dtype)), object))
        return tensor

    def _by_rule(self, op: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        inputs = {key: value for key, value in options.items() if key != "out"}
        cells, named = tree_map_only(torch.Tensor, self.read, (args, inputs))
        result = op(*args, **options)
        if (first := (tensors := _tensors(result))[0]).numel():
            dtype = first.dtype if name in MOVERS else working(first.dtype)
            found = (MOVERS | RULES)[name](dtype, *cells, **named)
            values, *indices = found if isinstance(found, tuple) else (found,)
            for tensor, own in zip(tensors, (Cells(values, dtype).to(first.dtype), *indices), strict=True):
                self.write(tensor, own)
        return result

    def _by_steps(self, op: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        if name == "_local_scalar_dense":
            raise Refused("it takes a Python number or a branch from a tensor, and that is not modelled")
        own: dict[str, Callable[..., Any]] = {
            "index": partial(steps.index, self.is_symbolic),
            "index_put": partial(steps.index_put, self.is_symbolic),
        }
        function = (own | steps.STEPS).get(name) if op.namespace == "aten" else None
        is_in_place = function is not None and op.overloadpacket.__name__ != name
        function = (
            function
            or getattr(op, "impl_aten", None)
            or decomposition_table.get(op)
            or _steps_of_bounds(name)
        )
        if not function or self._open.count(op) > 1:  # It may decompose into itself once, on other arguments.
            raise Refused(f"{(self._open or [op])[0].overloadpacket} is not modelled")
        self._open.append(op)
        with self:
            result = function(*args, **options)
            result = args[0].copy_(result) if is_in_place else result
        self._open.pop()
        return result


def _steps_of_bounds(name: str) -> Callable[..., Any] | None:
    from basalt_cert.numerics.bounded.aten.composed import STEPS

    return STEPS.get(name)


class NoWayOut(TorchFunctionMode):  # type: ignore[misc]
    """Refuses what would read the placeholders without passing through `Symbols`."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self._symbols = symbols

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        copies_a_list = name in ("tensor", "as_tensor", "asarray", "new_tensor") and any(
            isinstance(arg, list | tuple) and any(map(self._symbols.is_symbolic, _tensors(arg)))
            for arg in args
        )
        if copies_a_list or (name in _WAYS_OUT and self._symbols.is_symbolic(args[0])):
            raise Refused(f"{name} takes values out of a tensor, and that is not modelled")
        return function(*args, **(options or {}))
