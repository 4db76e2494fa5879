"""What several instructions have in common."""

import inspect
from collections.abc import Callable, Collection
from enum import Enum
from functools import wraps
from typing import Any, TypeAlias, TypeVar

from basalt_cert.proofs.nki import engines, tiles
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.machine import Tensor, current
from basalt_cert.proofs.nki.shapes import size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.tiles import as_dtype, emit, like, placed

Instruction: TypeAlias = Callable[..., Any]
Choice = TypeVar("Choice", bound=Enum)

BITWISE = frozenset(["bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"])
COMPARISONS = frozenset(["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"])
_LOGICAL = frozenset(["logical_and", "logical_or", "logical_xor"])
_ALU = frozenset(["add", "subtract", "multiply", "maximum", "minimum"])
ARITHMETIC = _ALU | _LOGICAL | COMPARISONS | {"power", "abs_max", "abs_min"}
UNARY = frozenset(["abs", "square", "relu", "rsqrt", "reciprocal"])
REDUCING = _ALU | _LOGICAL | {"bitwise_and", "bitwise_or", "bitwise_xor"}
_SYNONYMS = {"max": "maximum", "amax": "maximum", "min": "minimum", "amin": "minimum", "sum": "add"}


def runs_on(*able: Engine, since: int = 2) -> Callable[[Instruction], Instruction]:
    """Holds an instruction's tiles, and its `engine=` if it has one, to what these engines can do."""

    def decorate(function: Instruction) -> Instruction:
        names, what = list(inspect.signature(function).parameters), f"`{function.__name__}`"

        @wraps(function)
        def checked(*args: Any, **named: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | named
            operands = [value for value in given.values() if isinstance(value, Tensor)]
            if isinstance(dst := given.get("dst"), Tensor):
                note_other_dtype(dst, given.get("dtype"))
            engines.require_generation(since, what)
            engines.require_engine(what, given.get("engine", Engine.unknown), able, operands)
            result = function(*args, **named)
            engines.require_reachable(operands, given.get("mask"))
            engines.require_streamable(operands)
            # The result is left out, since it could take the place of an input that is not needed again.
            engines.require_room_together([value for name, value in given.items() if name != "dst"])
            return result

        return checked

    return decorate


def note_other_dtype(dst: Tensor, dtype: Any) -> None:
    if as_dtype(dtype, dst.dtype) != dst.dtype:
        # AWS's own matmul tutorial does this, so the compiler takes it.
        current().remarks.add(
            "Where `dtype=` differs from the dtype of `dst`, that of `dst` is taken to hold."
        )


def choice(value: Any, among: type[Choice]) -> Choice:
    """A member of one of NKI's enums, which kernels also give by its value."""
    try:
        return among(value)
    except ValueError:
        names = ", ".join(member.name for member in among)
        raise Unmodelled(f"`{value}` is not modelled here, where the choices are {names}") from None


def operator(op: Any, documented: Collection[str], *operands: Any) -> str:
    """The name of an `op=` argument. NKI's tables may lag behind its compiler, so others are only refused."""
    name = getattr(op, "__name__", type(op).__name__)
    name = _SYNONYMS.get(name, name)
    # The older compiler turned further operators, such as `divide`, into several instructions.
    if name not in documented and not (current().is_older_style and callable(op)):
        raise Unmodelled(f"`{name}` as the operator of this instruction is not modelled")
    if name in BITWISE:
        tiles.require_integers(operands)
    return name


def require_dtype(tile: Any, role: str, *names: str) -> None:
    if isinstance(tile, Tensor) and tile.dtype.name not in names:
        raise Violation("dtype", f"{role} must be {' or '.join(names)}, not {tile.dtype.name}.")


def require_free_size(tile: Tensor, role: str, least: int, most: int) -> None:
    count = size(tile.shape[1:])
    wanted = f"{least} to {most}" if least < most else str(least)
    for holds in (count >= least, count <= most):
        current().require(holds, "shape", lambda: f"{role} has {count} elements a partition, not {wanted}.")


def pair(a: Any, b: Any, roles: tuple[str, str]) -> list[Tensor]:
    """Two operands of one shape. PSUM has one port for reading, so it can hold only one of them."""
    first, second = placed(a, roles[0]), placed(b, roles[1])
    if first.storage.memory == second.storage.memory == "PSUM":
        raise Violation("placement", f"{roles[0]} and {roles[1]} cannot both be in PSUM.")
    return [first, like(second, first.shape, roles[1])]


def like_first(dst: Any, sources: list[Tensor], dtype: Any = None, mask: Any = None) -> Tensor:
    return emit(dst, sources[0].shape, sources, as_dtype(dtype, sources[0].dtype), mask)
