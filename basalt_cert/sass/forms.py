"""What each form of instruction reads, writes and does to the flow of control."""

import re
import threading
from dataclasses import dataclass
from functools import cache

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.operands import Instruction, Operand, matrix_shape, operands, parse
from basalt_cert.sass.tables import FILES, Table, unit_bits, units

_EVERY_UNIT = -1
_FLOWS = {
    "BRA": layout.BRANCH,
    "BRX": layout.INDIRECT,
    "BRXU": layout.INDIRECT,
    "RET": layout.RETURN,
    "EXIT": layout.STOP,
    "KILL": layout.STOP,
}

Slot = tuple[int, int, int, int, int, bool]  # As `layout.SLOT`.


@dataclass(frozen=True, slots=True)
class Form:
    """Beside `name`, `modifiers` and `slots`, the fields are those of `layout.FORM`."""

    name: str
    modifiers: tuple[str, ...] = ()
    known: bool = False
    slots: tuple[Slot, ...] = ()
    unit: int = _EVERY_UNIT
    results_precede: int = 0
    reads_precede: int = 0
    guard_base: int = 0
    flow: int = layout.NEXT
    conditional: bool = False
    uniform_branch: bool = False
    scoreboarded: bool = False
    chains: bool = False
    blocks: bool = False
    early_predicate: bool = False
    closes_group: bool = False
    waits: int = 0
    counter: int = layout.NONE
    allowed: int = 0


class Decoder:
    """Decodes each form of one architecture once, and remembers nvdisasm's answers between runs."""

    def __init__(self, table: Table, cache: Cache) -> None:
        self.table = table
        self._cache = cache
        self._texts = cache.forms(table.arch)
        self._forms: dict[int, Form] = {}
        self._lock = threading.Lock()

    def forms(self, keys: list[int]) -> list[Form]:
        arch = self.table.arch
        with self._lock:
            probes = {key: encoding.probe_word(key, arch) for key in keys if key not in self._texts}
            if probes:
                listing = texts_of(list(probes.values()), arch)
                texts = {key: listing[word] for key, word in probes.items() if word in listing}
                self._cache.keep_forms(arch, texts)
                self._texts |= dict.fromkeys(probes, "") | texts
            for key in keys:
                if key not in self._forms:
                    self._forms[key] = decode(key, self._texts[key], self.table)
            return [self._forms[key] for key in keys]


def decode(key: int, text: str, table: Table) -> Form:
    """`text` is that of the form's probe word."""
    instruction = parse(text)
    name = instruction.name if instruction else f"opcode {key & 0xFFF:#05x}"
    # Where an unknown branch leads is unknown too, so no path is followed through it.
    unknown = Form(name, flow=layout.STOP if encoding.is_control_transfer(key) else layout.NEXT)
    if not instruction or "INVALID" in text or "???" in text or not (unit := _unit_of(instruction)):
        return unknown
    scoreboarded = unit in table.scoreboarded
    guard_file = "UP" if (instruction.guard or "").startswith("U") else "P"
    slots = [_guard_slot(guard_file, unit, table)] if instruction.guard else []
    for operand in operands(instruction):
        for part, pipe in _parts(key, instruction, unit, operand):
            if operand.writes and not scoreboarded and not table.times(operand.file, pipe):
                return Form(pipe if "." in pipe else name)
            slots.append(_slot(key, operand, part, pipe if pipe in table.pipes else "mma", table))
    waits, counter, allowed = _explicit_waits(instruction)
    flow = _flow(instruction)
    return Form(
        name,
        instruction.modifiers,
        known=True,
        slots=tuple(slots),
        unit=unit_bits((unit,)),
        results_precede=unit_bits(units()[unit].results_precede),
        reads_precede=unit_bits(units()[unit].reads_precede),
        guard_base=_base(guard_file),
        flow=flow,
        conditional=flow != layout.NEXT and _has_condition(instruction),
        uniform_branch=flow == layout.BRANCH and "U" in instruction.modifiers,
        scoreboarded=scoreboarded,
        chains=unit == "warpgroup",
        blocks=table.barriers_wait and unit == "barrier" and "ARV" not in instruction.modifiers,
        early_predicate=name == "ATOM",  # It tells only which memory the address lies in.
        closes_group=unit == "warpgroup" and "gsb0" in instruction.fields,
        waits=waits,
        counter=counter,
        allowed=allowed,
    )


@cache
def _units_by_instruction() -> dict[str, str]:
    return {listed: name for name, unit in units().items() for listed in unit.instructions.split()}


def _unit_of(instruction: Instruction) -> str | None:
    names = [*(f"{instruction.name}.{modifier}" for modifier in instruction.modifiers), instruction.name]
    return next(filter(None, map(_units_by_instruction().get, names)), None)


def _base(file: str) -> int:
    return FILES.index(file) << layout.FILE_SHIFT


def _guard_slot(file: str, unit: str, table: Table) -> Slot:
    # A uniform predicate is needed at a time that depends on the instruction that it guards.
    pipe = "guard" if file == "P" or unit in ("uniform", "umov", "ufloat") else units()[unit].pipe or unit
    return _base(file), 1, encoding.GUARD_SHIFT, 7, table.pipes.index(pipe), False


def _parts(key: int, instruction: Instruction, unit: str, operand: Operand) -> list[tuple[range, str]]:
    """The operand's registers, split where they are ready or needed at different times."""
    whole, pipe = range(operand.count), units()[unit].pipe or unit
    if operand.file.endswith("P") and operand.count > 1:
        return [(range(bit, bit + 1), pipe) for bit in encoding.moved_predicates(key)]
    if unit == "wide" and operand.position == 0:
        halves = [(range(1), "wide_low"), (range(1, 2), "wide_high")]
        return halves if operand.count == 2 else [(whole, "wide_high")]
    if unit == "wide" and operand.position == 3 and operand.file == "R":
        return [(range(1), "fma"), (range(1, 2), "wide_addend_high")]
    if pipe == "mma" and operand.position == 0:
        return [(whole, _matrix_pipe(instruction))]
    if pipe == "mma" and operand.position == 3:
        return [(whole, "mma_sum")]
    return [(whole, pipe)]


def _matrix_pipe(instruction: Instruction) -> str:
    """A product's latency depends on its shape and types, as in `HMMA.16x8x16.F32`."""
    shape = "x".join(map(str, matrix_shape(instruction) or ()))
    kinds = [kind for kind in ("SP", "SF", "TF32", "F32", "S4", "U4") if kind in instruction.modifiers]
    return ".".join([instruction.name, shape, *kinds]).replace("TF32.F32", "TF32").replace("U4", "S4")


def _slot(key: int, operand: Operand, part: range, pipe: str, table: Table) -> Slot:
    found = encoding.slot_of(key, operand.file, operand.number)
    shift, offset = found or (0, operand.number)
    mask = encoding.zero_register(operand.file, table.arch) if found else 0
    base = _base(operand.file) + offset + part.start
    return base, len(part), shift, mask, table.pipes.index(pipe), operand.writes


def _flow(instruction: Instruction) -> int:
    name, modifiers = instruction.name, instruction.modifiers
    if name == "CALL":
        is_direct = "REL" in modifiers and not any(op.file.endswith("R") for op in operands(instruction))
        return layout.CALL if is_direct else layout.CALL_OUT
    if name == "BPT" and "TRAP" in modifiers:
        return layout.STOP
    return _FLOWS.get(name, layout.NEXT)


def _has_condition(instruction: Instruction) -> bool:
    on_divergence = not {"DIV", "CONV"}.isdisjoint(instruction.modifiers)
    return on_divergence or any(re.match(r"!?U?P\d|!U?PT", field) for field in instruction.fields)


def _explicit_waits(instruction: Instruction) -> tuple[int, int, int]:
    """As in `DEPBAR.LE SB0, 0x2, {3,1}`: the mask in braces, the counter, and the signals left pending."""
    if "DEPBAR" not in (instruction.name, *instruction.modifiers):
        return 0, layout.NONE, 0
    counted, _, listed = ",".join(instruction.fields).partition("{")
    waits = sum(1 << int(number) for number in re.findall(r"\d", listed))
    if not (match := re.match(r"(?:SB([0-5])|gsb0),(0x[0-9a-f]+)", counted)):
        return waits, layout.NONE, 0
    return waits, int(match[1]) if match[1] else layout.GROUP_COUNTER, min(int(match[2], 16), 63)
