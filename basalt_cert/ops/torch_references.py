"""References that are written in PyTorch, and their gradients. Imported only when there is one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.aten.shadow import shadowing, tensor_on, to_array, to_tensor
from basalt_cert.numerics.bounded.value import Bounded, trace
from basalt_cert.numerics.formats import Array, is_real
from basalt_cert.numerics.spread.rounding import Rounding
from basalt_cert.numerics.spread.tapes import Tape, record
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.references import several

_WORTH_THREADS = 1 << 20  # cells


@contextmanager
def _threads_for(args: Args) -> Iterator[None]:
    """On a busy machine, waking a second thread takes a thousand times as long as a small op does."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1 if max(map(np.size, args), default=0) < _WORTH_THREADS else usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _tensors(args: Args) -> list[Any]:
    return [to_tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args]


def _several(result: Any) -> list[Any]:
    for part in (parts := several(result)):
        if not torch.is_tensor(part):
            raise InputError(f"returns a {type(part).__name__}, not a tensor or a tuple of tensors")
    return parts


def _call(op: Op, given: list[Any], before_backward: Callable[[], None] = lambda: None) -> list[Any]:
    if not op.forward:
        with torch.no_grad():
            return _several(op.reference(*given))
    count = len(op.forward.operands)
    named = dict(zip((operand.name for operand in op.forward.operands), given, strict=False))
    leaves = [named[name].requires_grad_() for name in op.differentiated]
    with torch.enable_grad():
        results = [y for y in _several(op.reference(*given[:count])) if y.requires_grad]
        before_backward()
        return list(torch.autograd.grad(results, leaves, given[count:], materialize_grads=True))


def run_plain(op: Op, copies: Args) -> list[Array]:
    """The reference may write to the arrays."""
    given = [tensor_on(arg) if isinstance(arg, np.ndarray) else arg for arg in copies]
    with _threads_for(copies):
        return [to_array(part) for part in _call(op, given)]


def run_bounded(op: Op, args: Args) -> list[Bounded]:
    def open_ties() -> None:
        trace().ties_are_open = True

    given = _tensors(args)
    with _threads_for(args), shadowing() as shadows:
        results = _call(op, given, open_ties)
    return [shadows.read(part) for part in results]


@lru_cache(8)
def _tapes(op: Op, form: tuple[object, ...]) -> list[Tape]:
    """Holds the tape for arguments of that form, if there is one."""
    return []


def replay(op: Op, args: Args, rounding: Rounding) -> tuple[list[Array], list[str]]:
    """One run in float64, and the dtypes of the results. A reference is recorded once for each shape."""
    # Its steps may depend on whole numbers, such as offsets, and on any value that is no tensor.
    form = tuple(
        (arg.dtype, arg.shape, is_real(arg) or arg.tobytes()) if isinstance(arg, np.ndarray) else repr(arg)
        for arg in args
    )
    kept, given = _tapes(op, form), _tensors(args)
    inputs = list(filter(torch.is_tensor, given))
    with _threads_for(args):
        if kept:
            return kept[0].replay(inputs, rounding), kept[0].dtypes
        tape, results = record(lambda: _call(op, given), inputs, rounding)
    if not tape.is_steered:
        kept.append(tape)
    return results, tape.dtypes


def gradient_flow(op: Op, args: Args) -> tuple[list[str], list[tuple[tuple[int, ...], str]]]:
    """The operands that a gradient reaches, and the shape and dtype of each result that takes one."""
    given = _tensors(args)
    wanted = [operand.name for operand in op.reals]
    if call := op.example and op.example.call():
        wanted = [name for name, tensor in zip(call.names, call.given, strict=True) if tensor.requires_grad]
    reals = {
        operand.name: tensor.requires_grad_()
        for operand, tensor in zip(op.operands, given, strict=True)
        if operand.name in wanted and tensor.element_size() > 1
    }
    with torch.enable_grad():
        results = [y for y in _several(op.reference(*given)) if y.requires_grad]
        if not (results and reals):
            return [], []
        gradients = torch.autograd.grad(
            [y.float().sum() for y in results], list(reals.values()), allow_unused=True
        )
    reached = [name for name, gradient in zip(reals, gradients, strict=True) if gradient is not None]
    return reached, [(tuple(y.shape), str(y.dtype).removeprefix("torch.")) for y in results]
