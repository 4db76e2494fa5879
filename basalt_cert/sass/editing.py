"""What the `kcert sass` commands do to files. Nothing is written until the result is whole and audited."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.files import read_text, write_over
from basalt_cert.sass.assembler.assemble import assemble
from basalt_cert.sass.assembler.source import MAX_TEXT_BYTES, parse_source
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import read_cubin, with_code
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.hazards import audit_cubins
from basalt_cert.sass.model import FileAudit
from basalt_cert.sass.opening import checked_cubin, open_cubin, require_other_file
from basalt_cert.sass.scheduler.schedule import reschedule, stall_cycles
from basalt_cert.sass.summary import file_summary
from basalt_cert.sass.tables import load_table


@dataclass(frozen=True)
class Assembly:
    audit: FileAudit
    is_written: bool
    moved: tuple[str, ...]  # The kernels in which instructions were inserted, removed or moved.
    filled_in: int  # Lines whose control fields were left open.
    adjusted: int  # Lines whose given control fields had to grow for their sake.


@dataclass(frozen=True)
class Rescheduling:
    audit: FileAudit
    is_written: bool
    cycles_before: int  # Of stall, with each instruction counted once.
    cycles_after: int


def assemble_file(source: Path, target: Path, allow_hazards: bool = False) -> Assembly:
    require_other_file(source, target)
    parsed = parse_source(read_text(source, MAX_TEXT_BYTES), str(source))
    original = checked_cubin(parsed.shell, f"{source}: its `.elf` block")
    with _decoder(original.arch) as decoder:
        result = assemble(parsed, original, decoder)
        audit = _audit(result.data, target, decoder)
    if is_written := allow_hazards or not audit.errors:
        write_over(target, result.data)
    return Assembly(audit, is_written, result.moved, result.filled_in, result.adjusted)


def schedule_file(source: Path, target: Path) -> Rescheduling:
    require_other_file(source, target)
    data, cubin = open_cubin(source)
    if not (kernels := [kernel for kernel in cubin.kernels if kernel.code]):
        raise InputError(f"{source}: it holds no instructions to schedule")
    with _decoder(cubin.arch) as decoder:
        before, after = reschedule(kernels, decoder)
        scheduled = with_code(data, kernels, after.tobytes())
        audit = _audit(scheduled, target, decoder)
    if is_written := not audit.errors:
        write_over(target, scheduled)
    return Rescheduling(audit, is_written, stall_cycles(before), stall_cycles(after))


@contextmanager
def _decoder(arch: int) -> Iterator[Decoder]:
    with closing(Cache()) as cache:
        yield Decoder(load_table(arch), cache)


def _audit(data: bytes, path: Path, decoder: Decoder) -> FileAudit:
    [result] = audit_cubins([read_cubin(memoryview(data))], decoder)
    return file_summary(path, [("", result)], [], is_listed=True)
