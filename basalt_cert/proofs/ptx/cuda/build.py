"""Compiles one kernel out of a unit."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.devices.nvrtc import IEEE_OPTIONS, compile_cuda
from basalt_cert.errors import DeviceError
from basalt_cert.proofs.ptx.cuda import private_arrays
from basalt_cert.proofs.ptx.cuda.declarations import Declaration
from basalt_cert.proofs.ptx.cuda.headers import INCLUDED_BY_CUDA, cuda_folders, stand_ins
from basalt_cert.proofs.ptx.cuda.tokens import expanded, words_of
from basalt_cert.proofs.ptx.cuda.unit import File, Unit, needed

_PRELUDE = Path(__file__).with_name("prelude.h")
_STANDARD_LIBRARY = ("std", "numeric_limits", "is_same", "is_same_v")
_CXX20 = ("concept", "requires", "consteval", "constinit", "bit_cast")
_ERROR_PLACE = re.compile(r"\((\d+)\): (?:catastrophic )?error")
_MAX_RETRIES = 8


@dataclass(frozen=True)
class Request:
    unit: Unit
    arch: str
    defines: tuple[str, ...]  # as `NAME=value`
    kernel: str  # its bare name, or nothing for all kernels
    epilogue: str = ""  # code to put after the source


@dataclass(frozen=True)
class Build:
    request: Request
    ptx: str
    kept: set[Declaration]
    words: set[str]

    def with_bounds_checks(self) -> str | None:
        """The PTX with a trap for each index past a private array; None if the compiler rules all out."""
        if not any(private_arrays.with_checks(_blanked(file, self.kept)) for file in self.request.unit.files):
            return None
        try:
            ptx = _compile(self.request, self.kept, self.words, private_arrays.with_checks)
        except DeviceError:  # C++ that the rewriting misread.
            return None
        return ptx if ptx.count("trap;") > self.ptx.count("trap;") else None


def is_device_code_only(unit: Unit) -> bool:
    headers = [header for file in unit.files for header in file.includes.values() if isinstance(header, str)]
    return not any(each.is_host or each.host_members for each in unit.declarations) and not any(
        stand_ins(header, set()) or not header.endswith(".h") for header in headers
    )


def build(request: Request) -> Build:
    """Raises DeviceError, with the compiler's first errors."""
    unit, rejected, first_error = request.unit, set[Declaration](), None
    roots = [request.kernel, *words_of(" ".join((request.epilogue, *request.defines)))]
    for _ in range(_MAX_RETRIES):
        kept, words = needed(unit, roots, rejected)
        if not request.kernel:
            kept = set(unit.declarations)
            words = expanded((word for each in kept for word in each.words), unit.macros)
        try:
            return Build(request, _compile(request, kept, words), kept, words)
        except DeviceError as error:
            first_error = first_error or error
            blamed = {each for each in _at_fault(unit, str(error)) & kept if _can_go(each, kept)}
            if not blamed or not request.kernel:
                # If a rejected declaration was needed after all, then its own error is the cause.
                missed = any(f'"{name}"' in str(error) for each in rejected for name in each.names)
                raise (first_error if missed else error) from None
            rejected |= blamed
    raise first_error or AssertionError


def _at_fault(unit: Unit, errors: str) -> set[Declaration]:
    found = set()
    for place in _ERROR_PLACE.finditer(errors):
        for file in (file for file in unit.files if errors.endswith(_label(file), 0, place.start())):
            lines = file.text.split("\n")[: int(place[1])]
            end = len("\n".join(lines))
            start = end - len(lines[-1])
            found |= {each for each in file.declarations if each.span[0] <= end and start < each.span[1]}
    return found


def _can_go(declaration: Declaration, kept: set[Declaration]) -> bool:
    """Host code may come in by sharing a word with the kernel, as `const std::string name` does.

    It can go if no other declaration would silently take its place.
    """
    if declaration.is_function and "{" in declaration.words:
        return False
    return declaration.is_function or not any(
        other is not declaration and other.names & declaration.names for other in kept
    )


def _label(file: File) -> str:
    return re.sub(r'["\n]', "_", file.path.as_posix())


def _blanked(file: File, kept: set[Declaration], includes: Callable[[File | str], str] | None = None) -> str:
    """The text without the other declarations. Directives stay, since they may reach further."""
    gaps = [span for d in file.declarations for span in (d.host_members if d in kept else (d.span,))][::-1]
    pieces, done = [], 0
    for token in file.tokens:
        while gaps and gaps[-1][1] <= token.start:
            gaps.pop()
        directive, rest = token.directive
        is_pragma_of_a_loop = directive == "pragma" and rest.startswith(("unroll", "omp"))
        goes_with_its_code = not directive or directive == "include" or is_pragma_of_a_loop
        if gaps and gaps[-1][0] <= token.start and goes_with_its_code:
            new = ""
        elif includes and token in file.includes:
            new = includes(file.includes[token])
        else:
            continue
        pieces += [file.text[done : token.start], new, "\n" * token.text.count("\n")]
        done = token.end
    return "".join([*pieces, file.text[done:]])


def _compile(
    request: Request,
    kept: set[Declaration],
    words: set[str],
    rewrite: Callable[[str], str | None] | None = None,
) -> str:
    files = request.unit.files
    with tempfile.TemporaryDirectory(prefix="kcert-") as name:
        folder, copies = Path(name), dict[File | str, str]()

        def include(header: File | str) -> str:
            if isinstance(header, str):
                if (others := stand_ins(header, words)) is None:
                    return f"#include <{header}>"
                copies[header] = "".join(f"#include <{other}>\n" for other in others)
            return f'#include "{(folder / f"{numbers.setdefault(header, len(numbers))}.h").as_posix()}"'

        numbers: dict[File | str, int] = {file: number for number, file in enumerate(files)}
        for file in files:
            text = re.sub(r"\b__ldg\b", "kcert_ldg", _blanked(file, kept, include))
            copies[file] = f'#line 1 "{_label(file)}"\n{(rewrite and rewrite(text)) or text}\n'
        for header, text in copies.items():
            (folder / f"{numbers[header]}.h").write_text(text, "utf-8", errors="replace")
        for empty in INCLUDED_BY_CUDA:
            (folder / empty).touch()
        source = f"{private_arrays.CHECKS if rewrite else ''}{include(files[0])}\n{request.epilogue}\n"
        flags = list(_flags(request, kept, words, [*cuda_folders(), folder]))
        return compile_cuda(source, request.arch.replace("sm_", "compute_"), flags, name="kcert").ptx


def _flags(
    request: Request, kept: set[Declaration], words: set[str], folders: Sequence[Path]
) -> Iterator[str]:
    yield from (*IEEE_OPTIONS, "-lineinfo", "-w", "--device-int128", "-default-device")
    yield "--std=c++17" if words.isdisjoint(_CXX20) else "--std=c++20"
    users = [each.words for each in kept if not each.is_implicit or each.is_function]
    users += [frozenset(request.unit.macros[word]) for word in words & request.unit.macros.keys()]
    if not all(own.isdisjoint(_STANDARD_LIBRARY) for own in users):
        yield "-DKCERT_STANDARD_LIBRARY"  # It takes seconds to compile.
    yield f"--pre-include={_PRELUDE}"
    yield from (f"-D{define}" for define in request.defines)
    yield from (f"-I{folder}" for folder in folders)
