"""Compiles one kernel out of a unit."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from basalt_cert.devices.nvrtc import IEEE_OPTIONS, compile_cuda
from basalt_cert.errors import DeviceError
from basalt_cert.proofs.ptx.cuda import private_arrays, unset_variables
from basalt_cert.proofs.ptx.cuda.declarations import Declaration
from basalt_cert.proofs.ptx.cuda.headers import (
    INCLUDED_BY_CUDA,
    TORCH_HEADER,
    cuda_folders,
    stand_ins,
    standard_library,
    torch_types,
)
from basalt_cert.proofs.ptx.cuda.tokens import expanded, words_of
from basalt_cert.proofs.ptx.cuda.unit import File, Unit, needed

_PRELUDE = Path(__file__).with_name("prelude.h")
_REPLACED = re.compile(r"(?<![\w:./])(?:__(?=ldg))?((?<=__)ldg|sinf|cosf|sincosf)\b")  # See the prelude.
_CHECKS = private_arrays.CHECKS + unset_variables.CHECKS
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
    is_checked: bool = False  # for stray indices into private arrays, and for variables that are never set


def is_device_code_only(unit: Unit) -> bool:
    headers = [header for file in unit.files for header in file.includes.values() if isinstance(header, str)]
    return not any(each.is_host or each.host_members for each in unit.declarations) and not any(
        stand_ins(header, set()) or not header.endswith(".h") for header in headers
    )


def has_anything_to_check(request: Request) -> bool:
    kept = needed(request.unit, _roots(request), set())[0]
    texts = (_blanked(file, kept) for file in request.unit.files)
    return any(_checked(text, request.unit) != text for text in texts)


def _checked(text: str, unit: Unit) -> str:
    return private_arrays.with_checks(unset_variables.with_junk(text, unit.macros))


def _roots(request: Request) -> list[str]:
    return [request.kernel, *words_of(request.epilogue)]


def build(request: Request) -> str:
    """The PTX. Raises DeviceError, with the compiler's first errors."""
    unit, first_error = request.unit, None
    # The epilogue instantiates the one kernel that is wanted.
    rejected = {
        each for each in unit.declarations if each.is_instantiation and request.epilogue and request.kernel
    }
    unwanted = rejected.copy()
    for _ in range(_MAX_RETRIES):
        kept, words = needed(unit, _roots(request), rejected)
        if not request.kernel:
            kept = set(unit.declarations)
            words = expanded((word for each in kept for word in each.words), unit.macros)
        try:
            return _compile(request, kept, words)
        except DeviceError as error:
            first_error = first_error or error
            blamed = {each for each in _at_fault(unit, str(error)) & kept if _can_go(each, kept)}
            if not blamed or not request.kernel:
                # If a rejected declaration was needed after all, then its own error is the cause.
                missed = any(f'"{name}"' in str(error) for each in rejected - unwanted for name in each.names)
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
    if declaration.is_function and ("{" in declaration.words or ";" not in declaration.words):
        return False
    return declaration.is_function or not any(
        other is not declaration and not other.is_macro and other.names & declaration.names for other in kept
    )


def _label(file: File) -> str:
    return re.sub(r'["\n]', "_", file.path.as_posix())


def _blanked(file: File, kept: set[Declaration], includes: Callable[[File | str], str] | None = None) -> str:
    """The text without the other declarations. Directives stay, since they may reach further."""
    gaps = [span for d in file.declarations for span in (d.host_members if d in kept else (d.span,))][::-1]
    kernels = [d.span for d in file.declarations if d.is_kernel and d in kept]
    returns = {
        token
        for token, following in pairwise(file.tokens)
        if (token.text, following.text) == ("return", ";") and any(a < token.start < b for a, b in kernels)
    }
    pieces, done = [], 0
    for token in file.tokens:
        while gaps and gaps[-1][1] <= token.start:
            gaps.pop()
        directive, rest = token.directive
        is_pragma_of_a_loop = directive == "pragma" and rest.startswith(("unroll", "omp"))
        goes_with_its_code = not directive or directive == "include" or is_pragma_of_a_loop
        if gaps and gaps[-1][0] <= token.start and goes_with_its_code:
            new = ""
        elif token in returns:
            new = "return kcert_return()"  # See the prelude.
        elif includes and token in file.includes:
            new = includes(file.includes[token])
        else:
            continue
        pieces += [file.text[done : token.start], new, "\n" * token.text.count("\n")]
        done = token.end
    return "".join([*pieces, file.text[done:]])


def _compile(request: Request, kept: set[Declaration], words: set[str]) -> str:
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
            text = _REPLACED.sub(r"kcert_\1", _blanked(file, kept, include))
            text = _checked(text, request.unit) if request.is_checked else text
            copies[file] = f'#line 1 "{_label(file)}"\n{text}\n'
        for header, text in copies.items():
            (folder / f"{numbers[header]}.h").write_text(text, "utf-8", errors="replace")
        for empty in INCLUDED_BY_CUDA:
            (folder / empty).touch()
        own = {name for each in kept if not each.is_macro for name in each.names}
        (folder / TORCH_HEADER).write_text(torch_types(words, own), "utf-8")
        opening = _standard_library(request.unit, kept, words) + _CHECKS * request.is_checked
        source = f"{opening}{include(files[0])}\n{request.epilogue}\n"
        flags = list(_flags(request, words, [*cuda_folders(), folder, _PRELUDE.parent]))
        return compile_cuda(source, request.arch.replace("sm_", "compute_"), flags, name="kcert").ptx


def _standard_library(unit: Unit, kept: set[Declaration], words: set[str]) -> str:
    users = [each.words for each in kept] + [frozenset(unit.macros[w]) for w in words & unit.macros.keys()]
    is_open = any(each.is_implicit and not each.is_function and "std" in each.words for each in kept)
    qualified = {word for own in users if "std" in own for word in own}
    return standard_library(qualified, words if is_open else set())


def _flags(request: Request, words: set[str], folders: Sequence[Path]) -> Iterator[str]:
    yield from (*IEEE_OPTIONS, "-lineinfo", "-w", "--device-int128", "-default-device")
    yield "--std=c++17" if words.isdisjoint(_CXX20) else "--std=c++20"
    yield f"--pre-include={_PRELUDE}"
    yield from (f"-D{define}" for define in request.defines)
    yield from (f"-I{folder}" for folder in folders)
