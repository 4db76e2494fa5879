"""Honest and faulty kernels, made from any reference. None of them knows which op it is given."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from basalt_cert.numerics.bounded.aten.shadow import to_array, to_tensor
from basalt_cert.numerics.formats import DTYPES, is_real
from basalt_cert.ops.model import Trait


def _in_blocks(x, axis, keep, combine):
    """A sum as a kernel does it: partial sums of eight terms, which `combine` then adds up."""
    blocks = [block.sum(axis, keepdims=keep) for block in np.split(x, range(8, x.shape[axis], 8), axis)]
    return combine(np.stack(blocks))


def _backwards(partial_sums):
    return partial_sums[::-1].cumsum(0)[-1]


def _in_half(partial_sums):
    return partial_sums.astype(np.float16).cumsum(0)[-1].astype(partial_sums.dtype)


class Summing(np.ndarray):
    """An array whose sums go through `combine`."""

    combine = None

    def __array_function__(self, *args):
        return super().__array_function__(*args).view(type(self))

    def sum(self, axis, keepdims=False):
        return _in_blocks(np.asarray(self), axis, keepdims, type(self).combine)

    def mean(self, axis, keepdims=False):
        return self.sum(axis, keepdims) / self.shape[axis]


class TorchSumming(TorchFunctionMode):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine

    def __torch_function__(self, function, types, args=(), options=None):
        options, name = options or {}, function.__name__
        if name == "matmul" and args[0].ndim == args[1].ndim == 2:
            return self.total(args[0][:, :, None] * args[1], 1)
        if name in ("sum", "mean") and len(args) == 2:
            return self.total(*args, **options) / (args[0].shape[args[1]] if name == "mean" else 1)
        return function(*args, **options)

    def total(self, x, axis, keepdim=False):
        return torch.as_tensor(np.array(_in_blocks(x.numpy(), axis, keepdim, self.combine)))


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _plainly(op, args):
    """The reference, on NumPy arrays whichever kind it takes."""
    if op.arrays == "numpy":
        return _listed(op.reference(*args))
    tensors = [to_tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    return [to_array(result) for result in _listed(op.reference(*tensors))]


def fused(op, combine=None):
    """It computes in float32, with its own order of summation, and rounds each result once."""

    def kernel(*args):
        wide = [arg.astype(np.float32) if is_real(arg) else arg for arg in args]
        if combine is None:
            results = _plainly(op, wide)
        elif op.arrays == "torch":
            with TorchSumming(combine):
                results = _plainly(op, wide)
        else:
            kind = type("Reordered", (Summing,), {"combine": staticmethod(combine)})
            results = _plainly(op, [arg.view(kind) if is_real(arg) else arg for arg in wide])
        dtypes = [result.dtype for result in _plainly(op, args)]
        return [np.array(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

    return kernel


def as_written(op):
    """The reference as its own kernel, as the names of a stack file.

    The libraries' own defects are real ones, and are kept out of it. NumPy adds 16-bit numbers in 16 bits.
    So does PyTorch in the gradients of an embedding and a layer norm, and its bfloat16 products flush.
    """
    is_wide = op.arrays == "torch" and not ("embedding" in op.name or "layer_norm" in op.name)
    declares = {f"{op.name}.bfloat16": {"subnormals": "flush"}} if op.has(Trait.MULTIPLIES) else {}
    dtypes = DTYPES if is_wide else DTYPES[:1]
    return {op.name: op.reference, "ARRAYS": op.arrays, "DTYPES": dtypes, "DECLARES": declares}


def reordered(op):
    return fused(op, _backwards)


def _on_inputs(change):
    return lambda op: lambda *args: fused(op)(*(change(arg) if is_real(arg) else arg for arg in args))


def _without_tail(x):
    return np.where(np.arange(x.shape[-1]) < max(x.shape[-1] // 4 * 4, 4), x, 0)


def _narrow_accumulator(op):
    """Only the sums that the reference spells out can be swapped."""
    spelled = {"sum", "mean"} & set(op.reference.__code__.co_names) or op.name in ("lora", "alibi_attention")
    return fused(op, _in_half) if spelled and op.has(Trait.SUMS) else None


def _ignored_parameter(op):
    firsts = {place: operand.values[0] for place, operand in enumerate(op.operands) if operand.values}

    def kernel(*args):
        return fused(op)(*(firsts.get(place, arg) for place, arg in enumerate(args)))

    return kernel if firsts else None


# Each gives None where the op has no place for that fault.
FAULTS = {
    "narrow accumulator": _narrow_accumulator,
    "rounded inputs": _on_inputs(lambda x: np.where(abs(x) < 6e4, x.astype(np.float16), x)),
    "dropped tail": _on_inputs(_without_tail),
    "dropped NaN": _on_inputs(lambda x: np.where(np.isnan(x), 0, x)),
    "ignored parameter": _ignored_parameter,
}
