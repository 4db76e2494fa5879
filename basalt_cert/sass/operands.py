"""Which registers an instruction reads and writes, from its text."""

import re
from dataclasses import dataclass

from basalt_cert.sass.textures import SURFACES, TEXTURES, coordinates, texture_width

_INSTRUCTION = re.compile(r"(?:@!?(U?P\w) +)?([A-Z][\w.]*) *(.*)")
_REGISTER = re.compile(r"(?<![\w.])(?:(\w+)\[)?(U?[RP])(\d+|Z|T|R)\b((?:\.\w+)*)")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_PLAIN_REGISTER = re.compile(r"U?R(\d+|Z)(\.\w+)*")
_SHAPE = re.compile(r"(16|8)x?(8)x?(\d+)")

# How many leading operands are results, where the usual layout does not say.
_RESULT_COUNTS = {
    0: "BAR BRA BREAK BRX BRXU CALL EXIT JMP JMX JMXU KILL NANOSLEEP RET WARPSYNC BSSY BSYNC YIELD",
    1: "FCHK R2P UR2UP",
    2: "DSETP ELECT FSETP HSETP2 ISETP PLOP3 UFSETP UISETP UPLOP3",
}
_RESULTS = {name: count for count, names in _RESULT_COUNTS.items() for name in names.split()}
_ALWAYS_PAIRS = {"DADD", "DFMA", "DMUL", "DSETP", "DMNMX", "LEPC", "ULEPC", "RET", "CALL", "BRX", "BRXU"}
_GLOBAL_MEMORY = {"ATOM", "ATOMG", "CCTL", "LD", "LDG", "LDGMC", "LDGSTS", "QSPC", "RED", "REDG", "ST", "STG"}
_WIDE_TYPES = {"64": 2, "U64": 2, "S64": 2, "F64": 2, "128": 4}
_VECTOR_TYPE = re.compile(r"(?:B?F(16|32)|E\dM\d)x(\d+)")
# How many registers come before the coordinates: an address in shared memory, and a load's barrier.
_TENSOR_COPIES = {"UTMALDG": 2, "UTMAL2CCTL": 0, "UTMAPF": 0, "UTMAREDG": 1, "UTMASTG": 1}
_BULK_COPIES = {"UBLKCP", "UBLKRED"}
_TENSOR_MEMORY_MMA = {"UTCHMMA", "UTCIMMA", "UTCOMMA", "UTCQMMA"}
_ELEMENT_BITS = {"HMMA": 16, "IMMA": 8, "QMMA": 8, "OMMA": 4, "DMMA": 64, "BMMA": 1}
WARPGROUP_MMA = {"HGMMA", "IGMMA", "QGMMA", "BGMMA"}


@dataclass(frozen=True, slots=True)
class Operand:
    file: str  # R, UR, P or UP.
    number: int
    count: int
    writes: bool
    position: int  # Among the operands that are not predicates, result included; -1 in an address.


@dataclass(frozen=True, slots=True)
class Instruction:
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    fields: tuple[str, ...]


def parse(text: str) -> Instruction | None:
    if not (match := _INSTRUCTION.fullmatch(text.replace(".reuse", ""))):
        return None
    name, *modifiers = match[2].split(".")
    fields = tuple(field.strip() for field in match[3].split(",") if field.strip())
    return Instruction(match[1], name, tuple(modifiers), fields)


def operands(instruction: Instruction) -> list[Operand]:
    """Without the guard, the zero registers and the true predicates. `PR` counts as all seven."""
    results = _result_count(instruction)
    found = []
    for index, field in enumerate(instruction.fields):
        for prefix, file, number, suffix in _REGISTER.findall(field):
            position = -1
            if file.endswith("P"):
                count = 7 if number == "R" else 1
            elif "[" in field:
                count = _address_width(instruction, index, prefix, file, suffix)
            else:
                position = sum(not _PREDICATE.fullmatch(earlier) for earlier in instruction.fields[:index])
                count = 2 if ".F32x2" in suffix else _data_width(instruction, position)
            if count and number not in "ZT":
                first = 0 if number == "R" else int(number)
                found.append(Operand(file, first, count, index < results, position))
    return found


def _result_count(instruction: Instruction) -> int:
    name, fields = instruction.name, instruction.fields
    if name in _RESULTS:
        return _RESULTS[name]
    if name in ("VOTE", "VOTEU"):
        return len(fields) - 1
    # The usual layout: predicates, one register (two for a 256-bit load or a texture), then carry predicates.
    kinds = "".join(
        "P" if _PREDICATE.fullmatch(field) else "R" if _PLAIN_REGISTER.fullmatch(field) else "-"
        for field in fields
    )
    layout = re.match("P*(RR)?" if "256" in instruction.modifiers or name in TEXTURES else "P*(RP*)?", kinds)
    return layout.end() if layout else 0


def _address_width(instruction: Instruction, index: int, prefix: str, file: str, suffix: str) -> int:
    name = instruction.name
    if name in SURFACES:
        return coordinates(instruction.modifiers)
    if prefix == "gdesc":
        return 4 if name in WARPGROUP_MMA else 2
    if prefix in ("desc", "cx") or ".64" in suffix:
        return 2
    if name in _TENSOR_COPIES and index == 0:
        return _TENSOR_COPIES[name] + _tensor_coordinates(instruction.modifiers)
    if name in _BULK_COPIES:  # Only a source in shared memory has neither a barrier nor an upper half.
        return 1 if index == 1 and instruction.modifiers[1:2] == ("S",) else 2
    if name in (*_TENSOR_COPIES, "UTMACCTL", "UBLKL2CCTL", "UBLKPF") or (
        name in _TENSOR_MEMORY_MMA and index == 5
    ):
        return 2
    if name not in _GLOBAL_MEMORY or "E" not in instruction.modifiers or (name == "LDGSTS" and index == 0):
        return 1
    return 1 if file == "R" and ".U32" in suffix else 2


def _tensor_coordinates(modifiers: tuple[str, ...]) -> int:
    """A gather or scatter of four rows gives a column and each row."""
    if {"GATHER4", "SCATTER4"} & set(modifiers):
        return 5
    return next((int(modifier[0]) for modifier in modifiers if re.fullmatch(r"\dD", modifier)), 1)


def _data_width(instruction: Instruction, position: int) -> int:
    name, modifiers = instruction.name, instruction.modifiers
    if name in _ALWAYS_PAIRS:
        return 2
    if name in ("IMAD", "UIMAD"):
        wide = "WIDE" in modifiers
        return 2 if (position == 0 and wide) or (position == 3 and (wide or "HI" in modifiers)) else 1
    if name in ("F2F", "F2I", "I2F", "UF2F", "UF2I", "UI2F"):
        return _conversion_width(name.removeprefix("U"), modifiers, position)
    if name in TEXTURES:
        data = tuple(field for field in instruction.fields if not _PREDICATE.fullmatch(field))
        return texture_width(name, modifiers, data, position)
    if name in SURFACES and position > 1:
        return 1
    if name in _ELEMENT_BITS:
        return _matrix_width(instruction, position)
    if name in WARPGROUP_MMA:
        return _warpgroup_width(instruction, position)
    if name in ("LDSM", "STSM"):
        matrices = int(modifiers[-1]) if modifiers[-1:] in (("2",), ("4",)) else 1
        return matrices * (2 if "MT1616" in modifiers else 1)
    if name == "MOVM":
        return 2 if position == 0 and "U4TO8" in modifiers else 1
    if name in _TENSOR_MEMORY_MMA:  # A mask of columns, or else one of lanes for each block.
        return 2 if "WS" in modifiers else 8 if "2CTA" in modifiers else 4
    if name in ("LDTM", "STTM"):
        return _tensor_memory_width(modifiers)
    if name in ("CS2R", "CS2UR"):
        return 1 if "32" in modifiers else 2
    if name in ("FADD2", "FMUL2", "FFMA2"):
        return 2 if position == 0 else 1
    if name in ("SYNCS", "USYNCS") and "ARRIVE" in modifiers:
        return 2 if position == 0 else 1
    if "256" in modifiers:
        return _masked_width(instruction, position)
    if name in ("SHF", "USHF") or (name == "MATCH" and position == 0):
        return 1
    return max(map(_type_width, modifiers), default=1)


def _masked_width(instruction: Instruction, position: int) -> int:
    """Of one half of a 256-bit load or store. The words that its mask selects lie packed together."""
    mask = next((int(field, 16) for field in instruction.fields if field.startswith("0x")), 0xFF)
    # A load names the upper half first. A store names its address, and then the lower half.
    return max(1, (mask >> 4 if position in (0, 2) else mask & 0xF).bit_count())


def _type_width(modifier: str) -> int:
    if vector := _VECTOR_TYPE.fullmatch(modifier):
        return max(1, int(vector[1] or 8) * int(vector[2]) // 32)
    return _WIDE_TYPES.get(modifier, 1)


def _conversion_width(name: str, modifiers: tuple[str, ...], position: int) -> int:
    if name == "F2F":
        types = [modifier for modifier in modifiers if re.fullmatch(r"B?F\d\d", modifier)]
        return 2 if types[position : position + 1] == ["F64"] else 1
    is_float = (name == "I2F") == (position == 0)
    return 2 if ({"F64"} if is_float else {"S64", "U64"}) & set(modifiers) else 1


def matrix_shape(instruction: Instruction) -> tuple[int, int, int] | None:
    match = next(filter(None, map(_SHAPE.fullmatch, instruction.modifiers)), None)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def _matrix_width(instruction: Instruction, position: int) -> int:
    """The operands are D, A, B and C, each spread over 32 threads' 32-bit registers."""
    name, modifiers = instruction.name, instruction.modifiers
    shape = matrix_shape(instruction)
    if shape is None or position > 3:  # A sparse, scaled product keeps its metadata beside A's scales.
        return 2 if position == 4 and {"SP", "SF"} <= set(modifiers) else 1
    m, n, k = shape
    if name == "HMMA" and shape == (8, 8, 4):  # Volta's shape, issued in steps of two registers.
        return 2
    bits = 32 if "TF32" in modifiers else 4 if {"S4", "U4"} & set(modifiers) else _ELEMENT_BITS[name]
    sum_bits = 64 if name == "DMMA" else 16 if "F16" in modifiers and "F32" not in modifiers else 32
    a_bits = m * k * bits // (2 if "SP" in modifiers else 1)
    return max(1, (m * n * sum_bits, a_bits, n * k * bits, m * n * sum_bits)[position] // 1024)


def _warpgroup_width(instruction: Instruction, position: int) -> int:
    """The operands are D, A if it is in registers, the descriptors, C, and a sparse product's metadata."""
    descriptors = next((at for at, field in enumerate(instruction.fields) if field.startswith("gdesc")), 0)
    if position not in (0, descriptors + 1):
        return 4 if position < descriptors else 1
    shape = re.search(r"64x(\d+)x", ".".join(instruction.modifiers))
    half = "F16" in instruction.modifiers and "F32" not in instruction.modifiers
    return int(shape[1]) // (4 if half else 2) if shape else 1


def _tensor_memory_width(modifiers: tuple[str, ...]) -> int:
    repeats = next((int(modifier[1:]) for modifier in modifiers if re.fullmatch(r"x\d+", modifier)), 1)
    return repeats * (4 if "16dp256bit" in modifiers else 2 if "16dp128bit" in modifiers else 1)
