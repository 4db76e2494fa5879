"""What instructions' builders work with. A builder runs once, and the step it returns in each thread."""

import re
from collections.abc import Callable
from typing import TypeAlias

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.layout import Frame, Layout
from basalt_cert.proofs.ptx.numbers import decode, encode
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Address, Instruction, Module, Operand, integer_literal
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Value, negate
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import integer

Builder: TypeAlias = Callable[["Op"], Step]
Reader: TypeAlias = Callable[[Registers], Value]

# By name, and by whether the instruction's last type is a float.
BUILDERS: dict[tuple[str, bool], Builder] = {}
SPECIAL_REGISTERS = {
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *(f"%lanemask_{order}" for order in ("eq", "le", "lt", "ge", "gt")),
    "%laneid",
    "%dynamic_smem_size",
}
# Every block is a cluster of its own, since kernels that ask for larger ones are refused.
_ALIASES = {
    "WARP_SZ": str(WARP),
    "%cluster_ctarank": "0",
    "%cluster_nctarank": "1",
    **{f"%cluster_ctaid.{axis}": "0" for axis in "xyz"},
    **{f"%cluster_nctaid.{axis}": "1" for axis in "xyz"},
    **{f"%{n}clusterid.{axis}": f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz"},
}
CACHE_HINTS = (
    "L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate "
    "L2::evict_normal L2::evict_first L2::evict_last L2::cache_hint L2::64B L2::128B L2::256B"
)
_UNMODELLED_REGISTER = re.compile(
    r"%(n?warpid|n?smid|gridid|clock|globaltimer|pm\d|envreg|n?cluster|is_explicit|\w*smem|current_graph)|.*\."
)
_HEX_FLOAT = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")


def instruction(names: str, on_floats: bool | None = None) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        for name in names.split():
            for is_float in (False, True) if on_floats is None else (on_floats,):
                BUILDERS[name, is_float] = builder
        return builder

    return register


def is_float(type_: str) -> bool:
    return type_.removesuffix("x2") in FLOATS


def literal(text: str, type_: str) -> int:
    """A number's bits in a type. Raises ValueError for anything else."""
    kind = type_ if type_ in FLOATS else f"f{TYPE_BITS[type_]}"
    if match := _HEX_FLOAT.fullmatch(text):
        written, bits = "f32" if match[1] else "f64", int(match[1] or match[2], 16)
        if kind not in FLOATS:
            raise ValueError(text)
        return bits if written == kind else encode(decode(bits, written), kind)
    if type_ in FLOATS:
        return encode(float(text), kind)
    number = integer_literal(text)
    return int(number != 0) if type_ == "pred" else number & (1 << TYPE_BITS[type_]) - 1


class Op:
    """One instruction, being decoded."""

    def __init__(
        self, written: Instruction, frame: Frame, module: Module, layout: Layout, position: int
    ) -> None:
        self.written, self.frame, self.module, self.layout = written, frame, module, layout
        self.name, *words = written.opcode.split(".")
        self.types = [word for word in words if word in TYPE_BITS]
        self.modifiers = [word for word in words if word not in TYPE_BITS]
        self.where, self.position = module.place(written), position
        self.reads: set[int] = set()  # the slots that it uses, once it is built
        self.writes: set[int] = set()

    def malformed(self, problem: str) -> InputError:
        return InputError(f"{self.module.name}, line {self.written.line}: {self.written.opcode}: {problem}")

    def allow(self, modifiers: str = "") -> None:
        """Any other modifier might change the meaning, so it is refused."""
        for modifier in self.modifiers:
            if modifier not in modifiers.split():
                raise Refused(f"the modifier .{modifier} is not modelled")

    def choice(self, options: str, default: str | None = None) -> str:
        """The first modifier that is one of `options`."""
        chosen = next((modifier for modifier in self.modifiers if modifier in options.split()), default)
        if chosen is None:
            raise Refused(f"it is modelled only with .{' or .'.join(options.split())}")
        return chosen

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise Refused("this mix of types is not modelled")
        return self.types[0]

    @property
    def width(self) -> int:
        return TYPE_BITS[self.type]

    def operands(self, count: int, optional: int = 0) -> tuple[Operand, ...]:
        if not count <= len(self.written.operands) <= count + optional:
            raise self.malformed(f"expected {count} operands, found {len(self.written.operands)}")
        return self.written.operands

    def vector(self, operand: Operand, count: int | None = None) -> tuple[Operand, ...]:
        items = operand if isinstance(operand, tuple) else (operand,)
        if not items or count not in (None, len(items)):
            raise self.malformed(f"expected a list of {count or 'some'} operands, found {len(items)}")
        return items

    def target(self, operand: Operand, type_: str, or_wider: bool = False) -> int:
        """The slot of a register to write."""
        slot = self._register(operand, type_, or_wider)
        self.writes.add(slot)
        return slot

    def _read(self, operand: Operand, type_: str, or_wider: bool) -> int:
        slot = self._register(operand, type_, or_wider)
        self.reads.add(slot)
        return slot

    def _register(self, operand: Operand, type_: str, or_wider: bool) -> int:
        (name,), width = self.vector(operand, 1), TYPE_BITS[type_]
        if name == "_":
            return self.layout.slot(("_", width), width, 0)
        found = self.frame.find(self.written.scope, name) if isinstance(name, str) else None
        if not isinstance(name, str) or not found or found[1].space != "reg":
            if isinstance(name, str) and _UNMODELLED_REGISTER.match(name):
                raise Refused(f"the register {name} is not modelled")
            raise self.malformed(
                f"{name if isinstance(name, str) else 'an operand'} is not a declared register"
            )
        held = TYPE_BITS.get(found[1].type, 0)
        if found[1].count != 1 and not found[1].name.endswith("<"):
            raise Refused("vector registers are not modelled")
        if held < width or (held > width and not or_wider):
            raise self.malformed(f"{name} has {held} bits, not {width}")
        return self.layout.register(found[0], name, held)

    def source(self, operand: Operand, type_: str, or_wider: bool = False) -> int:
        """The slot of anything to read. Literals and addresses get slots too, so that steps need not ask."""
        (item,), width = self.vector(operand, 1), TYPE_BITS[type_]
        item = _ALIASES.get(item, item) if isinstance(item, str) else item
        if item in SPECIAL_REGISTERS:
            if width != 32:
                raise Refused(f"reading {item} as .{type_} is not modelled")
            return self.layout.slot(item, 32, 0)
        value = self._known(item, type_)
        if value is None:
            return self._read(item, type_, or_wider)
        return self.layout.slot((value, width), width, value & (1 << width) - 1)

    def _known(self, item: Operand, type_: str) -> int | None:
        if isinstance(item, Address):
            base = self._known(item.base, type_)
            return None if base is None else base + item.offset
        if isinstance(item, tuple):
            return None
        if item.lstrip("-")[:1].isdigit():
            try:
                return literal(item, type_)
            except ValueError:
                raise self.malformed(f"{item} is not a number of type .{type_}") from None
        found = self.frame.find(self.written.scope, item)
        if not found and item in self.module.variables:
            found = item, self.module.variables[item]
        if not found and item in self.module.functions:
            raise Refused("the address of a function is not modelled")
        return self.layout.address(*found) if found and found[1].space != "reg" else None

    def immediate(self, operand: Operand) -> int:
        value = self._known(operand, "u32")
        if value is None:
            raise self.malformed("expected a number, not a register")
        return value

    def predicate(self, operand: Operand) -> Reader:
        if isinstance(operand, str) and operand.startswith("!"):
            inverse = self.source(operand[1:], "pred")
            return lambda registers: negate(registers[inverse])
        slot = self.source(operand, "pred")
        return lambda registers: registers[slot]

    def address(self, operand: Operand) -> Reader:
        if not isinstance(operand, Address):
            raise self.malformed("expected an address in brackets")
        if (known := self._known(operand, "u64")) is not None:
            return lambda _: known % (1 << 64)
        slot = self._read(operand.base, "u16", or_wider=True)
        width = self.layout.widths[slot]
        add, offset = integer("iadd", width), operand.offset % (1 << width)
        return (
            (lambda registers: add(registers[slot], offset)) if offset else lambda registers: registers[slot]
        )

    def compute(self, function: Callable[..., Value], result: str, *types: str) -> Step:
        """The usual step: the first operand becomes `function` of the others."""
        first, *others = self.operands(1 + len(types))
        target = self.target(first, result)
        slots = [self.source(operand, type_) for operand, type_ in zip(others, types, strict=True)]

        def step(_: Thread, registers: Registers) -> None:
            registers[target] = function(*[registers[slot] for slot in slots])

        a, b, c = (*slots, 0, 0)[:3]

        def binary_step(_: Thread, registers: Registers) -> None:  # The commonest, and twice as fast.
            registers[target] = function(registers[a], registers[b])

        def ternary_step(_: Thread, registers: Registers) -> None:
            registers[target] = function(registers[a], registers[b], registers[c])

        return {2: binary_step, 3: ternary_step}.get(len(slots), step)


def advance(address: Value, offset: int) -> Value:
    """An address in shared memory may have only 32 bits."""
    return integer("iadd", 64 if isinstance(address, int) else WIDTH[address.kind])(address, offset)


def unconditional(step: Step) -> Step:
    """For an instruction whose effect cannot be made to depend on a condition."""

    def checked(thread: Thread, registers: Registers) -> int | None:
        if thread.guard != 1:
            raise Refused("it is reached only for some data, and that is not modelled")
        return step(thread, registers)

    return checked


def known(value: Value, what: str) -> int:
    if not isinstance(value, int):
        raise Refused(f"its {what} depends on the data")
    return value
