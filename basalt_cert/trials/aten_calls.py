"""The references of PyTorch's calls: their own ATen steps, or a function of the user's."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import outputs_of
from basalt_cert.numerics.bounded.aten.complex_numbers import as_pairs
from basalt_cert.numerics.bounded.aten.shadow import to_tensor
from basalt_cert.numerics.formats import Array
from basalt_cert.ops.references import several
from basalt_cert.trials.fused_calls import STEPS
from basalt_cert.trials.limits import NoExpectation
from basalt_cert.trials.recorded import Recorded, Step

# How many results are the answer. The others are kept for the backward pass, in no set form.
_BAGS = ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
_ANSWERS = {"_linalg_slogdet": 2} | dict.fromkeys(
    ("_linalg_det", "_ctc_loss", "_weight_norm_interface", *_BAGS), 1
)
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default")
_FACTORISATIONS = ("_linalg_svd", "_linalg_eigh", "linalg_qr", "geqrf")


def aten_op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _restored(arg: Any, values: Sequence[Any]) -> Any:
    if isinstance(arg, dict) and "complex" in arg:
        return complex(*arg["complex"])
    if isinstance(arg, dict):
        return values[arg["value"]] if "value" in arg else getattr(torch, arg["torch"])
    return [_restored(each, values) for each in arg] if isinstance(arg, list) else arg


def _run_step(step: Step, values: list[Any]) -> list[Any]:
    # An earlier step, such as attention, may lay its result out otherwise than the kernel did.
    op = torch.ops.aten.reshape.default if step.op in _RESHAPES else aten_op(step.op)
    args = _restored(step.args, values)
    options = {name: _restored(each, values) for name, each in step.options.items()}
    if steps := STEPS.get(op.overloadpacket.__name__):
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        made = tree_leaves(steps(**named, **options))
    else:
        made = outputs_of(op, args, options, op(*args, **options))
    made = [torch.tensor(each) if isinstance(each, bool | int | float | complex) else each for each in made]
    return [*made, *[None] * step.results][: step.results]


def run_steps(call: Recorded, tensors: Sequence[Any]) -> list[Any]:
    """Every tensor of the call, by its number."""
    values = _with_complex_numbers(call, tensors)
    for place, strides in enumerate(call.strides):
        if strides and (x := values[place]).ndim == len(strides) and x.shape == call.arrays[place].shape:
            values[place] = x.new_empty_strided(x.shape, strides).copy_(x)
    for step in call.steps:
        values += _run_step(step, values)
    return values


def _with_complex_numbers(call: Recorded, tensors: Sequence[Any]) -> list[Any]:
    return [
        torch.view_as_complex(x.contiguous()) if place in call.complex_inputs else x
        for place, x in enumerate(tensors)
    ]


def _is_fraction(arg: Any) -> bool:
    return isinstance(arg, float) and not arg.is_integer()


def _require_one_answer(call: Recorded) -> None:
    name = call.op.removeprefix("aten.")
    if name in _FACTORISATIONS and len(call.results) > 1 and len(call.steps) == 1:
        raise NoExpectation("the signs of its vectors are free")
    if name in ("linalg_eig", "linalg_eigvals", "_linalg_eigvals"):
        raise NoExpectation("the order of its eigenvalues is free")
    if "upsample" in name and "nearest" not in name and call.dtype == "uint8":
        raise NoExpectation("libraries interpolate bytes in fixed point, each in its own way")
    if name == "linspace" and "int" in call.dtype and any(map(_is_fraction, call.steps[0].args)):
        raise NoExpectation("its ends may be cut to whole numbers before the steps or after")
    if name.startswith("as_strided"):
        raise NoExpectation("its result depends on how its argument lies in memory")
    if name.startswith(("grid_sampler", "fractional_max_pool")) and call.dtype in ("float16", "bfloat16"):
        raise NoExpectation("in 16 bits, its coordinates may round to another pixel")
    if name in ("_pdist_backward", "_cdist_backward") and math.inf in call.steps[0].args:
        raise NoExpectation("it finds the furthest coordinate by the very bits of a rounded distance")


def reference_of(call: Recorded, outputs: Sequence[int]) -> Callable[..., list[Any]]:
    _require_one_answer(call)

    def reference(*tensors: Any) -> list[Any]:
        values = run_steps(call, tensors)
        return [as_pairs(values[number]) for number in outputs]

    return reference


def own_reference(call: Recorded, function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """A custom op's takes its arguments. A Triton kernel's takes those that it names, and writes in place."""
    [step] = call.steps

    @wraps(function)
    def reference(*tensors: Any) -> list[Any]:
        values = _with_complex_numbers(call, [x.clone() if torch.is_tensor(x) else x.copy() for x in tensors])
        args, options = (
            _restored(step.args, values),
            {k: _restored(v, values) for k, v in step.options.items()},
        )
        if step.op.startswith("triton."):
            wanted = inspect.signature(function).parameters
            function(**{name: each for name, each in options.items() if name in wanted})
            made = [values[each["value"]] for each in step.options.values() if _is_tensor(each)]
        else:
            made = several(function(*args, **options))
            made += [values[number] for number in call.written]
        return [as_pairs(made[number - len(tensors)]) for number in call.outputs]

    return reference


def _is_tensor(arg: Any) -> bool:
    return isinstance(arg, dict) and "value" in arg


def has_form_of_host(call: Recorded, args: Sequence[Array]) -> list[bool]:
    """By result, whether the host gives it too, in the same dtype and shape."""
    try:
        with torch.no_grad():
            values = run_steps(call, list(map(to_tensor, args)))
    except Exception as error:  # Such as an op that only this device has.
        raise NoExpectation(f"it cannot be followed on the host ({describe(error)[:120]})") from None
    return [
        (x := as_pairs(values[number])) is not None
        and (f"{x.dtype}", x.shape) == (f"torch.{y.dtype}", y.shape)
        for number, y in zip(call.outputs, call.results, strict=True)
    ]


def places_to_judge(call: Recorded, args: Sequence[Array]) -> list[int]:
    """Of one op's results."""
    answers = has_form_of_host(call, args)[: _ANSWERS.get(call.op.removeprefix("aten."))]
    return [place for place, is_alike in enumerate(answers) if place == 0 or is_alike]
