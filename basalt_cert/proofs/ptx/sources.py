"""From a launch's file to its entry. A `.cu` file is compiled on the way."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from basalt_cert.devices.nvrtc import IEEE_OPTIONS, compile_cuda, nvrtc_version
from basalt_cert.errors import DeviceError, InputError, unknown
from basalt_cert.files import read_text, text_digest
from basalt_cert.proofs.kinds import missing
from basalt_cert.proofs.ptx import private_arrays
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.spec import MAX_PTX_BYTES, Launch
from basalt_cert.proofs.ptx.syntax import Function, Module

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
# Kernels include these by habit. NVRTC has none of them, and the prelude has what kernels want from them.
_HOST_HEADER = re.compile(
    r"^[ \t]*#[ \t]*include[ \t]*"
    r"<(c?(assert|math|float|limits|std(int|io|lib|def))(\.h)?|cuda(_runtime)?\.h)>",
    re.MULTILINE,
)
_PRELUDE = Path(__file__).with_name("prelude.h")


@dataclass
class Sources:
    """The files of one proof."""

    proof_file: Path
    digests: dict[str, str] = field(default_factory=dict)
    compiler: str = ""
    _modules: dict[tuple[str, ...], Module] = field(default_factory=dict)

    def entry(self, launch: Launch, side: str) -> tuple[Module, Function]:
        defines = _defines(launch)
        key = (launch.file, launch.arch, *defines)
        if key not in self._modules:
            self._modules[key] = self._load(self.proof_file.parent / launch.file, launch.arch, defines)
        module = self._modules[key]
        return module, _find_entry(module, launch.kernel, f"{self.proof_file}: {side}.kernel")

    def checked_entry(self, launch: Launch, side: str) -> tuple[Module, Function] | None:
        """The kernel with a trap for each index past a private array; None if the compiler rules all out."""
        path = self.proof_file.parent / launch.file
        if path.suffix == ".ptx" or not (text := private_arrays.with_checks(self._read(path))):
            return None
        options = [f"-I{path.parent}", *_defines(launch)]
        try:
            ptx = compile_to_ptx(f"{private_arrays.CHECKS}#line 1\n{text}", path.name, launch.arch, options)
        except DeviceError:  # C++ that the rewriting misread.
            return None
        if "trap;" not in ptx:
            return None
        module = parse(ptx, f"the PTX of {path.name}")
        return module, _find_entry(module, launch.kernel, f"{self.proof_file}: {side}.kernel")

    def _load(self, path: Path, arch: str, defines: list[str]) -> Module:
        text = self._read(path)
        if path.suffix == ".ptx":
            return parse(text, path.name)
        try:
            self.compiler = f"NVRTC {nvrtc_version()}"
        except DeviceError as error:
            raise missing("NVRTC, to compile CUDA", self.proof_file) from error
        try:
            ptx = compile_to_ptx(text, path.name, arch, [f"-I{path.parent}", *defines])
        except DeviceError as error:
            raise InputError(f"{path}: {error}") from error
        return parse(ptx, f"the PTX of {path.name}")

    def _read(self, path: Path) -> str:
        """The text. Its digest is kept, and those of the user's headers that it includes."""
        text = read_text(path, MAX_PTX_BYTES, errors="replace")
        name = Path(os.path.relpath(path, self.proof_file.parent)).as_posix()
        if name not in self.digests:
            self.digests[name] = text_digest(text)
            for header in _INCLUDE.findall(text):
                if (path.parent / header).is_file():
                    self._read(path.parent / header)
        return text


def compile_to_ptx(source: str, name: str, arch: str = "sm_80", options: Sequence[str] = ()) -> str:
    roots = [root for entry in sys.path for root in Path(entry or ".").glob("nvidia/*")]
    roots += [Path(root) for root in (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME")) if root]
    folders = [
        root / sub for root in (*roots, Path("/usr/local/cuda")) for sub in ("include", "include/cccl")
    ]
    includes = [f"-I{folder}" for folder in folders if folder.is_dir()]
    flags = [*IEEE_OPTIONS, "-lineinfo", f"--pre-include={_PRELUDE}", *options, *includes]
    return compile_cuda(_HOST_HEADER.sub("", source), arch.replace("sm_", "compute_"), flags, name=name).ptx


@cache
def ptx_of_routines(functions: tuple[str, ...]) -> str:
    """A kernel such as `exp_float32` for each function and precision."""
    kernels = [
        f'extern "C" __global__ void {name}_{dtype}({type_} *x, {type_} *y) {{ *y = {name}{suffix}(*x); }}'
        for name in functions
        for dtype, type_, suffix in (("float32", "float", "f"), ("float64", "double", ""))
    ]
    return compile_cuda("\n".join(kernels), "compute_80").ptx


def _defines(launch: Launch) -> list[str]:
    return [f"-D{name}={value}" for name, value in launch.defines.items()]


def _find_entry(module: Module, kernel: str, where: str) -> Function:
    entries = module.entries
    if not entries:
        raise InputError(f"{where}: {module.name} has no kernel; a template needs an instance")
    found = [kernel] if kernel in entries else [name for name in entries if _unmangled(name) == kernel]
    if not found:
        raise InputError(f"{where}: {unknown('kernel', kernel, map(_unmangled, entries))}")
    if len(found) > 1:
        raise InputError(f"{where}: several kernels are called {kernel!r}; choose from {', '.join(found)}")
    return entries[found[0]]


def _unmangled(symbol: str) -> str:
    """`ns::name` for a C++ symbol, without its template and parameter types."""
    start = re.match(r"_Z(N?)L?", symbol)
    if not start:
        return symbol
    names, rest = list[str](), symbol[start.end() :]
    while (length := re.match(r"\d+", rest)) and (start[1] or not names):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(names) or symbol
