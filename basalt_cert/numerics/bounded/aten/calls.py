"""What a rule for an ATen op is given. Tensors reach it as `Bounded`, in the order of the op's schema."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.value import Bounded, constant, working
from basalt_cert.numerics.formats import FORMATS

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by the op's name, less its overload and the underscore of an in-place form


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Call:
    """The real call, which has been made already."""

    op: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any
    tensors: list[Any]  # those of the result

    @property
    def dtype(self) -> str:
        return dtype_name(self.tensors[0].dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensors[0].shape)

    def number(self, x: float) -> float:
        """An op on integers cuts off the fraction of a factor or a step."""
        return x if self.dtype in FORMATS else int(x)

    def operand(self, x: Any, like: Any = None) -> Bounded:
        """A number becomes a constant in the dtype of `like`, or else of the result."""
        if isinstance(x, Bounded):
            may_round = self.dtype in FORMATS and not x.is_real and x.dtype != "bool"
            is_large = may_round and x.size.max(initial=0) > 2 ** FORMATS[self.dtype].bits
            return cast(x, self.dtype) if is_large else x
        dtype = like.dtype if isinstance(like, Bounded) else self.dtype
        return constant(x, working().name if isinstance(x, float) and dtype not in FORMATS else dtype)


@contextmanager
def step_by_step() -> Iterator[None]:
    """Attention and recurrent layers take no fused kernel, so that the rules see their steps."""
    was_on = torch.backends.mkldnn.enabled
    torch._C._set_mkldnn_enabled(False)  # PyTorch's own test classes lock the public switch.
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(was_on)


def written_by(op: Any, args: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """The tensors among its arguments that an op writes to."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options
    names = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
    return list(filter(torch.is_tensor, tree_leaves([given.get(name) for name in names])))


def outputs_of(op: Any, args: Sequence[Any], options: dict[str, Any], result: Any) -> list[Any]:
    """What an op returns, and then what else it has written to."""
    returned = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
    return returned + [x for x in written_by(op, args, options) if not any(x is y for y in returned)]


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
