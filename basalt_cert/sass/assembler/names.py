"""Finds every offset of a kernel that anything refers to, so that the text can give it a name."""

from dataclasses import dataclass, field

from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.assembler.offsets import UnmovableError, update_offsets
from basalt_cert.sass.assembler.source import START, label_for
from basalt_cert.sass.assembler.spelling import Spelling
from basalt_cert.sass.cubin import WORD_BYTES, Kernel
from basalt_cert.sass.encoder.syntax import Statement

_RETURN_ADDRESS_REACH = 64  # In instructions before a call.


@dataclass
class Names:
    """What must be named in one kernel. As `offsets.Moves`, it moves nothing and notes what it is asked."""

    size: int
    places: set[int] = field(default_factory=set)
    instructions: set[int] = field(default_factory=set)
    operands: dict[int, str] = field(default_factory=dict)  # By index: the label for the last operand.
    unnamed: set[int] = field(default_factory=set)  # Indices of branches whose targets can have no label.
    fixed: str = ""  # Why its instructions cannot move, if they cannot.

    def place(self, offset: int) -> int:
        if offset % WORD_BYTES or not 0 <= offset <= self.size:
            raise UnmovableError(f"the cubin refers to its offset {offset:#x}, where no instruction starts")
        self.places |= {offset} - {0, self.size}
        return offset

    def copies(self, offset: int) -> list[int]:
        if offset % WORD_BYTES or offset >= self.size:
            raise UnmovableError(f"the cubin refers to its offset {offset:#x}, where no instruction starts")
        self.instructions.add(offset)
        return [offset]

    def refer(self, index: int, offset: int) -> None:
        self.places.add(offset)
        self.operands[index] = label_for(offset)


def find_names(kernel: Kernel, spelt: list[Spelling], image: Image, section: int) -> Names:
    names = Names(len(kernel.code))
    try:
        update_offsets(image, section, names)
    except UnmovableError as error:
        names.fixed = str(error)
    for index, spelling in enumerate(spelt):
        statement, offset = spelling.statement, index * WORD_BYTES
        is_relative = bool(statement and (statement.has_target or statement.has_base))
        if offset in kernel.relocated:  # The loader will fill in its address, wherever it then is.
            names.unnamed |= {index} if is_relative else set()
        elif statement and is_relative:
            _name_target(index, statement, kernel, names)
            if statement.name == "CALL":
                _name_return_address(index, spelt, names)
        elif "LEPC" in spelling.text + spelling.remark:
            names.fixed = f"it does arithmetic on its own address, from the LEPC at {offset:#x}"
        elif not statement and (not spelling.remark or encoding.is_control_transfer(spelling.word)):
            names.fixed = f"the instruction at {offset:#x} cannot be encoded, and may depend on its address"
    return names


def _name_target(index: int, statement: Statement, kernel: Kernel, names: Names) -> None:
    offset = index * WORD_BYTES
    target = offset + WORD_BYTES + int(statement.values[-1])
    if statement.has_base and target == 0:
        names.operands[index] = START
    elif not statement.has_base and target % WORD_BYTES == 0 and 0 <= target <= names.size:
        names.refer(index, target)
    else:
        names.unnamed.add(index)
        names.fixed = f"no label can stand for the operand of its {statement.name} at {offset:#x}"
    if statement.name.startswith("BRX") and offset not in kernel.branch_targets:
        names.fixed = f"the targets of its {statement.name} at {offset:#x} are not recorded"


def _name_return_address(call: int, spelt: list[Spelling], names: Names) -> None:
    """A caller first moves the offset of the instruction after the call into a register."""
    after = (call + 1) * WORD_BYTES
    moves = [
        index
        for index in range(max(0, call - _RETURN_ADDRESS_REACH), call)
        if (found := spelt[index].statement) and found.shape == "MOV R, int" and found.values[-1] == after
    ]
    if len(moves) == 1:
        names.refer(moves[0], after)
    # ptxas also leaves a long loop by a call over its closing branch, which never returns.
    elif moves or names.operands.get(call) != label_for(after + WORD_BYTES):
        names.fixed = f"the return address of its call at {call * WORD_BYTES:#x} was not found"
