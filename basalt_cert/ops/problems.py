"""A KernelBench problem as an op. Its `Model` is the reference, and its inputs give the signature."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.aten.calls import dtype_name
from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.ops.axes import Allowed, Sizes
from basalt_cert.ops.drafts import Draft, Probe, Values
from basalt_cert.ops.inference import inferred_at
from basalt_cert.ops.model import Op
from basalt_cert.ops.model_files import (
    WEIGHTS,
    built,
    has_dropout,
    inputs_of,
    require_convention,
    vary_weights,
)
from basalt_cert.ops.users import Definition, blaming, from_signature
from basalt_cert.user_files import UserFile

MOST_ELEMENTS = 1 << 20  # in one input; a larger problem gets most cases at smaller sizes
_SMALLER = 1 << 14  # The shapes are then not the problem's own anyway, so they may as well be quick.


def op_of(file: UserFile, name: str) -> Op:
    require_convention(file)

    @cache
    def model(weights: str) -> Any:
        made = built(file).requires_grad_(False)
        if weights == "varied":
            vary_weights(made)
        return made.eval() if has_dropout(made) else made

    def reference(*args: Any) -> Any:
        return model(args[-1])(*args[:-1])

    for weights in WEIGHTS:  # Now, so that the ops which make the weights are not taken for the model's.
        model(weights)
    reference.__wrapped__ = type(model("varied")).forward  # type: ignore[attr-defined]
    given = _examples(file)
    with blaming(name, reference):
        sizes = _sizes(given, model("varied"))
        inputs = {f"x{place or ''}": _described(each, sizes) for place, each in enumerate(given)}
        op = from_signature(Definition(lambda *args: None, {**inputs, "weights": WEIGHTS}, "torch"), name)
        op = replace(op, reference=reference, own_variants=lambda dtype: {"": {"weights": "varied"}})
        own = _by_axis({size: size for size in sizes})
        shapes = tuple(each.shape(own) for each in op.operands if each.is_tensor)
        op = replace(
            op, problem=str(file.path), given_shapes=shapes, probes={"given": _as_given(file, list(inputs))}
        )
        op = inferred_at(op, _by_axis(sizes))
    if own == op.friendly:
        return op
    return replace(op, given_sizes=own, allowed={axis: Allowed(max=2 * size) for axis, size in own.items()})


def _as_given(file: UserFile, names: Sequence[str]) -> Probe:
    def fill(draft: Draft) -> Values:
        return {
            name: to_array(x) for name, x in zip(names, inputs_of(file), strict=True) if torch.is_tensor(x)
        }

    return Probe(fill, ordinary=True)


def _examples(file: UserFile) -> list[Any]:
    """Shapes alone where they say all, since a benchmark's inputs may take gigabytes."""
    with suppress(InputError), torch.device("meta"):
        given = inputs_of(file)
        if all(each.is_floating_point() for each in given if torch.is_tensor(each)):
            return given
    return inputs_of(file)


def _axis(size: int) -> str:
    return f"N{size}"


def _by_axis(sizes: dict[int, int]) -> Sizes:
    return {_axis(given): size for given, size in sizes.items()}


def _described(example: Any, sizes: dict[int, int]) -> object:
    if not torch.is_tensor(example):
        return [example]
    dims = ", ".join(_axis(size) if size in sizes else str(size) for size in example.shape)
    text = f"{dtype_name(example.dtype)}[{dims}]"
    if example.is_floating_point() or example.dtype == torch.bool:
        return text
    low, high = int(example.min()), int(example.max())
    # Indices that nearly fill an axis are taken to point along it.
    along = next((size for size in sorted(sizes) if size // 2 <= high < size and low >= 0), 0)
    return f"{text} in {f'0..{_axis(along)}-1' if along else f'{low}..{high}'}"


def _sizes(given: Sequence[Any], model: Any) -> dict[int, int]:
    """Each size that the model lets change, with the one to judge at. Equal sizes change together."""
    tensors = [each for each in given if torch.is_tensor(each)]
    is_large = max((each.numel() for each in tensors), default=0) > MOST_ELEMENTS
    takes = _shape_test(given, model, is_large)
    listed = dict.fromkeys(size for each in tensors for size in each.shape if size > 1)
    sizes = {size: size for size in listed if takes({size: size // 2}) or takes({size: size * 2})}
    while is_large and max(math.prod(sizes.get(n, n) for n in each.shape) for each in tensors) > _SMALLER:
        longest_first = sorted(
            (size for size in sizes if sizes[size] > 2), key=sizes.__getitem__, reverse=True
        )
        halved = (sizes | {size: sizes[size] // 2} for size in longest_first)
        if not (smaller := next(filter(takes, halved), None)):
            break
        sizes = smaller
    return sizes


def _shape_test(given: Sequence[Any], model: Any, is_large: bool) -> Callable[[dict[int, int]], bool]:
    device = "meta" if is_large else "cpu"
    state = {name: each.to(device, copy=True) for name, each in model.state_dict().items()}

    def resized(example: Any, sizes: dict[int, int]) -> Any:
        if not torch.is_tensor(example):
            return example
        return torch.zeros([sizes.get(n, n) for n in example.shape], dtype=example.dtype, device=device)

    def takes(sizes: dict[int, int]) -> bool:
        with suppress(Exception), torch.no_grad():
            torch.func.functional_call(model, state, tuple(resized(each, sizes) for each in given))
            return True
        return False

    return takes
