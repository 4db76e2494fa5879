"""A PTX module as the parser leaves it."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# The path of nested braces around a statement. Inline assembly reuses names in scopes of its own.
Scope: TypeAlias = tuple[int, ...]

TYPE_BITS = {
    **{f"{family}{bits}": bits for family in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": 1, "b128": 128, "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64},
    **{"f16x2": 32, "bf16x2": 32, "f32x2": 64},
    **{"e4m3": 8, "e5m2": 8, "e4m3x2": 16, "e5m2x2": 16},
}


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or the same without brackets."""

    base: str
    offset: int = 0


# A name or a literal; an address; or a list, written `{a, b}`, `(a, b)` or `a|b`.
Operand: TypeAlias = "str | Address | tuple[Operand, ...]"


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    predicate: str  # as written: "", "%p1" or "!%p1"
    scope: Scope
    line: int
    source: tuple[int, int] | None  # file number and line, from `.loc`


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    count: int | None  # elements, or None for `name[]`
    initial: tuple[str, ...] | None = None
    alignment: int = 0  # if it is stated

    @property
    def size(self) -> int:
        return (self.count or 0) * TYPE_BITS.get(self.type, 64) // 8


@dataclass
class Function:
    name: str
    is_entry: bool
    line: int
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)  # such as `reqntid`
    body: list[Instruction] = field(default_factory=list)
    labels: dict[tuple[Scope, str], int] = field(default_factory=dict)
    # `%r<9>` is kept as the register `%r<` with a count of 9.
    declared: dict[tuple[Scope, str], Variable] = field(default_factory=dict)


@dataclass
class Module:
    name: str
    target: str = ""  # such as `sm_90a`
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    # Otherwise the compiler may have made one store of two, of which one stood ahead of a `return`.
    keeps_returns_apart: bool = False

    @property
    def entries(self) -> dict[str, Function]:
        return {name: function for name, function in self.functions.items() if function.is_entry}

    def place(self, instruction: Instruction) -> str:
        """The line of source if the PTX records it, or else the line of PTX."""
        file, line = instruction.source or (0, 0)
        return (
            f"{self.files[file]}:{line}" if line and file in self.files else f"{self.name}:{instruction.line}"
        )


def integer_literal(text: str) -> int:
    digits = text.removesuffix("U")
    is_octal = digits.lstrip("-").startswith("0") and digits.lstrip("-").isdigit()
    return int(digits, 8 if is_octal else 0)
