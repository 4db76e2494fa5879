"""Writes ATen calls down, with copies of their inputs, in a form that the judge can make again."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from basalt_cert.numerics.bounded.aten.calls import dtype_name
from basalt_cert.numerics.bounded.aten.complex_numbers import as_pairs
from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.numerics.formats import FORMATS
from basalt_cert.privacy import printable_everywhere
from basalt_cert.stacks.torch.switches import is_in_backward, switches
from basalt_cert.trials.recorded import Packed, Recorded, Step

MAX_BYTES = (1 << 32) - 1  # of one tensor, which is MessagePack's limit
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_RANDOM_LAYERS = ("attention", "dropout", "rnn", "lstm", "rrelu")  # They draw, and also compute.
_WHOLE = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")


def tensors_in(tree: Any) -> list[Any]:
    return list(filter(torch.is_tensor, tree_leaves(tree)))


@cache
def is_draw(op: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_random and not any(word in str(op) for word in _RANDOM_LAYERS)


def why_not_aten(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten":
        return ""
    return "it is not one of ATen's ops"


def obstacle_in(tensors: Sequence[Any]) -> str:
    for x in tensors:
        is_plain = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and x.layout == torch.strided
        if not is_plain or x.is_meta or x.is_nested or x.is_quantized:
            return "it works on tensors that are not dense arrays of numbers"
        if (name := dtype_name(x.dtype)) not in (*FORMATS, *_WHOLE, "complex64", "complex128"):
            return f"kcert does not know the dtype {name}"
        if x.numel() * x.element_size() > MAX_BYTES:
            return "it has a tensor that is larger than the limit of 4 GiB"
    return ""


def plainly_spelled(arg: Any) -> Any:
    """An argument that is no tensor, as a `Step` holds it."""
    if isinstance(arg, _NAMED):
        return {"torch": dtype_name(arg)}
    if isinstance(arg, complex):
        return {"complex": [arg.real, arg.imag]}
    return "cpu" if isinstance(arg, torch.device) else arg if isinstance(arg, int | float | str) else None


def _packed(value: Any) -> Packed:
    """Through NumPy, so that no op under test has a hand in the evidence."""
    if isinstance(value, complex):
        return Packed.of(np.array([value.real, value.imag], np.float32))
    if torch.is_tensor(value):
        return Packed.of(to_array(as_pairs(value)))
    return Packed.of(np.asarray(value, np.float32 if isinstance(value, float) else None))


class Evidence:
    """Of one call, or of a graph of them."""

    def __init__(self) -> None:
        self.obstacle = ""
        self._steps: list[Step] = []
        self._inputs: list[Any] = []
        self._arrays: list[Packed] = []
        # These are numbered after the inputs, once all of those are known.
        self._made: list[dict[str, int]] = []
        self._names = WeakIdKeyDictionary()

    def name_of(self, x: Any) -> dict[str, int]:
        """A tensor that no step has made is an input, and is copied as it is now."""
        if x not in self._names:
            self.obstacle = self.obstacle or obstacle_in([x])
            self._names[x] = {"value": len(self._inputs)}
            self._inputs.append(x)
            self._arrays += [] if self.obstacle else [_packed(x)]
        name: dict[str, int] = self._names[x]
        return name

    def _spelled(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return list(map(self._spelled, arg))
        if torch.is_tensor(arg):
            return self.name_of(arg)
        if isinstance(arg, torch.ScriptObject):
            self.obstacle = self.obstacle or f"it takes a {type(arg).__name__}"
        return plainly_spelled(arg)

    def before(self, op: object, args: Sequence[Any], options: dict[str, Any]) -> None:
        named = {name: self._spelled(each) for name, each in options.items() if name != "pin_memory"}
        self._steps.append(Step(str(op), self._spelled(args), named))

    def after(self, outputs: Sequence[Any]) -> list[dict[str, int]]:
        names = [{"value": len(self._made) + place} for place in range(len(outputs))]
        self._made += names
        self._names.update((x, name) for x, name in zip(outputs, names, strict=True) if torch.is_tensor(x))
        last = self._steps[-1]
        self._steps[-1] = Step(last.op, last.args, last.options, len(outputs))
        return names

    def report(
        self, op: str, module: str, outputs: Sequence[dict[str, int]], results: Sequence[Any]
    ) -> Recorded:
        """Each of `results` should be the output of that name."""
        tensors = [*self._inputs, *tensors_in(results)]
        names = [dtype_name(each.dtype) for each in tensors] or ["bool"]
        dtype = min(
            (name for name in names if name in FORMATS), key=lambda n: FORMATS[n].bits, default=names[0]
        )
        shapes = tuple(() if x.is_nested else tuple(x.shape) for x in self._inputs)
        if obstacle := self.obstacle or obstacle_in(tensors):
            return Recorded(op, printable_everywhere(module), dtype, shapes, obstacle=obstacle)
        made = {id(name) for name in self._made}
        is_judged = [y is not None and (not torch.is_tensor(y) or y.numel() > 0) for y in results]
        steps, offset = self._steps, len(self._inputs)

        def numbered(arg: Any) -> Any:
            if isinstance(arg, list):
                return list(map(numbered, arg))
            return {"value": arg["value"] + offset} if id(arg) in made else arg

        return Recorded(
            op,
            printable_everywhere(module),
            dtype,
            shapes,
            tuple(
                Step(s.op, numbered(s.args), {k: numbered(v) for k, v in s.options.items()}, s.results)
                for s in steps
            ),
            tuple(self._arrays),
            tuple(_strides_to_keep(x) for x in self._inputs) if len(steps) > 1 else (),
            tuple(numbered(name)["value"] for name, kept in zip(outputs, is_judged, strict=True) if kept),
            tuple(_packed(y) for y, kept in zip(results, is_judged, strict=True) if kept),
            switches(tensors[0].device.type) if tensors else (),
            is_in_backward(),
            complex_inputs=tuple(place for place, x in enumerate(self._inputs) if x.is_complex()),
            device=next((str(x.device) for x in tensors if x.device.type != "cpu"), "cpu"),
        )


def _strides_to_keep(x: Any) -> tuple[int, ...]:
    """Those of a dense tensor with its axes in another order, on which a later view may count."""
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return tuple(x.stride()) if not x.is_contiguous() and x.permute(order).is_contiguous() else ()
