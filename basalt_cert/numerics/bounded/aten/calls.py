"""What a rule for an ATen op is given. Tensors reach it as `Bounded`, in the order of the op's schema."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from basalt_cert.numerics.bounded.value import Bounded, constant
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

    def operand(self, x: Any, like: Any = None) -> Bounded:
        """A number becomes a constant in the dtype of `like`, or else of the result."""
        if isinstance(x, Bounded):
            return x
        dtype = like.dtype if isinstance(like, Bounded) else self.dtype
        return constant(x, "float32" if isinstance(x, float) and dtype not in FORMATS else dtype)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
