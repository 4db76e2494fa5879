"""Builds a cubin from its text: encodes the lines, fills in open control fields, and updates its tables."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.sass import encoding, layout
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.assembler.instructions import encode_kernels
from basalt_cert.sass.assembler.offsets import update_offsets
from basalt_cert.sass.assembler.resources import Resources
from basalt_cert.sass.assembler.source import KernelText, Line, Source, label_for
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, read_cubin
from basalt_cert.sass.encoding import Words
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.program import Program, build_program
from basalt_cert.sass.scheduler.draft import Flags
from basalt_cert.sass.scheduler.schedule import fill_in
from basalt_cert.sass.signals import first_illegal_signal
from basalt_cert.sass.tables import FILES

_PADDING = 0x000FC000_00000000_00000000_00007918  # The NOP with which ptxas ends a kernel.
_ALIGNED_WORDS = 8


@dataclass(frozen=True)
class Assembled:
    data: bytes
    moved: tuple[str, ...]  # The kernels in which instructions were inserted, removed or moved.
    filled_in: int  # Lines whose control fields were left open.
    adjusted: int  # Lines whose given control fields had to grow for their sake.


class _Moves:
    """As `offsets.Moves`, from a kernel's labels and identities."""

    def __init__(self, kernel: KernelText, old_size: int, new_size: int) -> None:
        self._labels = kernel.labels
        self._ends = {0: 0, old_size: new_size}
        self._copies = defaultdict(list)
        for index, line in enumerate(kernel.lines):
            if line.fields.identity is not None:
                self._copies[line.fields.identity].append(index * WORD_BYTES)
        self.has_moved = (
            len(kernel.lines) * WORD_BYTES != old_size
            or any(at != [was] for was, at in self._copies.items())
            or any(
                name.startswith(".L_") and name != label_for(at * WORD_BYTES)
                for name, at in self._labels.items()
            )
        )

    def place(self, offset: int) -> int:
        if offset in self._ends:
            return self._ends[offset]
        if label_for(offset) not in self._labels:
            raise InputError(f"the label {label_for(offset)} is gone, but the cubin's tables refer to it")
        return self._labels[label_for(offset)] * WORD_BYTES

    def copies(self, offset: int) -> list[int]:
        return self._copies.get(offset, [])


def assemble(source: Source, original: Cubin, decoder: Decoder) -> Assembled:
    """`original` is what the source's shell holds."""
    _require_same_kernels(source, original)
    image, moved = Image(source.shell), []
    encoded = encode_kernels(source, original.arch)
    for kernel, old, section, words in zip(
        source.kernels, original.kernels, image.code, encoded, strict=True
    ):
        if len(words) * WORD_BYTES != len(old.code):
            words += [_PADDING] * (-len(words) % _ALIGNED_WORDS)
        moves = _Moves(kernel, len(old.code), len(words) * WORD_BYTES)
        with _blaming(source, kernel):
            if not kernel.fixed:
                update_offsets(image, section, moves)
            elif moves.has_moved:
                raise InputError(f"its instructions cannot be inserted, removed or moved: {kernel.fixed}")
        image.replace(section, encoding.as_code(words))
        moved += [kernel.name] * moves.has_moved
    # The scheduler and the register count need the kernels as they now lie, with their branch targets.
    image = Image(data := image.to_bytes())
    kernels = read_cubin(memoryview(data)).kernels
    program = build_program(kernels, decoder)
    _require_aligned_registers(source, program, decoder)
    resources = Resources(image)
    for number, (kernel, section) in enumerate(zip(source.kernels, image.code, strict=True)):
        with _blaming(source, kernel):
            resources.update(section, encoding.as_words(kernels[number].code), _registers(program, number))
    is_open = _open_steps(source, program)
    filled = _filled_in(kernels, program, is_open, decoder)
    if (index := first_illegal_signal(program, filled, original.arch)) is not None:
        line = _line_of(source, program, index)
        raise source.error(line.number, line.column, "this instruction cannot signal such a scoreboard")
    for section, code in zip(image.code, np.split(filled, program.starts[1:-1]), strict=False):
        image.replace(section, code.tobytes())
    adjusted = (filled != program.words).any(axis=1) & ~is_open
    return Assembled(image.to_bytes(), tuple(moved), int(is_open.sum()), int(adjusted.sum()))


@contextmanager
def _blaming(source: Source, kernel: KernelText) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise source.error(kernel.number, 0, f"{kernel.name[:80]}: {error}") from error


def _require_same_kernels(source: Source, original: Cubin) -> None:
    for index, expected in enumerate([*(kernel.name for kernel in original.kernels), None]):
        found = source.kernels[index] if index < len(source.kernels) else None
        if (found.name if found else None) != expected:
            wanted = f"`.kernel {expected[:80]}`" if expected else "no more kernels"
            problem = f"expected {wanted}; kernels cannot be added, removed, renamed or reordered"
            raise source.error(found.number if found else 1, 0, problem)
        if found and not found.lines and original.kernels[index].code:
            raise source.error(found.number, 0, f"{found.name[:80]} has no instructions")


def _open_steps(source: Source, program: Program) -> Flags:
    is_open = np.zeros(len(program.steps), bool)
    for kernel, start in zip(source.kernels, program.starts.tolist(), strict=False):
        is_open[start : start + len(kernel.lines)] = [line.fields.is_open for line in kernel.lines]
    return is_open


def _filled_in(kernels: list[Kernel], program: Program, is_open: Flags, decoder: Decoder) -> Words:
    """Kernels with no open line are left out: they may hold what the scheduler does not know."""
    words = program.words.copy()
    is_chosen = [bool(part.any()) for part in np.split(is_open, program.starts[1:-1])]
    if any(is_chosen):
        steps = np.repeat(is_chosen, np.diff(program.starts))
        words[steps] = fill_in(list(compress(kernels, is_chosen)), is_open[steps], decoder)
    return words


def _line_of(source: Source, program: Program, index: int) -> Line:
    kernel = program.kernel_of(index)
    return source.kernels[kernel].lines[index - int(program.starts[kernel])]


def _registers(program: Program, kernel: int) -> int:
    """One more than the highest general register that it uses."""
    steps = program.steps[program.starts[kernel] : program.starts[kernel + 1]]
    uses = program.uses[steps["first_use"][0] : steps["end_use"][-1]] if len(steps) else program.uses[:0]
    return int(uses["high"][uses["low"] >> layout.FILE_SHIFT == layout.GENERAL_FILE].max(initial=0))


def _require_aligned_registers(source: Source, program: Program, decoder: Decoder) -> None:
    """nvdisasm prints a misaligned pair without complaint, but a GPU would not run it."""
    uses, pipes = program.uses, decoder.table.pipes
    # The halves of a wide product, and of what it adds, are kept as separate uses.
    first = uses["low"] - (uses["pipe"] == pipes.index("wide_addend_high"))
    count = uses["high"] - first + (uses["pipe"] == pipes.index("wide_low"))
    is_checked = first >> layout.FILE_SHIFT == layout.GENERAL_FILE
    is_checked |= (first >> layout.FILE_SHIFT == FILES.index("UR")) & (count == 2)
    alignment = np.select([count > 2, count == 2], [4, 2], 1)
    for which in np.flatnonzero(is_checked & (first % alignment != 0))[:1].tolist():
        line = _line_of(source, program, int(program.steps["end_use"].searchsorted(which, "right")))
        file, number = divmod(int(first[which]), 1 << layout.FILE_SHIFT)
        register = f"{FILES[file]}{number}"
        problem = (
            f"{register} starts {count[which]} registers, so it must be a multiple of {alignment[which]}"
        )
        raise source.error(line.number, line.column + max(0, line.text.find(register)), problem)
