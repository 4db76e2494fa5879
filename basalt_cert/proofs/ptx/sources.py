"""From a launch's file and the name of its kernel to a PTX entry. CUDA is compiled on the way."""

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from basalt_cert.devices.nvrtc import compile_cuda, nvrtc_version
from basalt_cert.errors import DeviceError, InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.proofs.kinds import missing
from basalt_cert.proofs.ptx.cuda.build import Build, Request, build, is_device_code_only
from basalt_cert.proofs.ptx.cuda.unit import Unit, read_unit
from basalt_cert.proofs.ptx.names import KernelName, matching, name_of, parse_name
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.spec import MAX_PTX_BYTES, Launch
from basalt_cert.proofs.ptx.syntax import Function, Module

# Taking a kernel's address makes the compiler resolve its name, and instantiate it if it is a template.
_PICKER = "kcert_picker"
_MISSING_HEADER = re.compile(r'(\S+)\((\d+)\): catastrophic error: cannot open source file "(.*?)"')
_MAX_LISTED = 40


@dataclass(frozen=True)
class Kernel:
    module: Module
    entry: Function
    build: Build | None = None


@dataclass
class Sources:
    """The files of one proof."""

    proof_file: Path
    digests: dict[str, str] = field(default_factory=dict)
    compiler: str = ""
    _units: dict[Hashable, Unit] = field(default_factory=dict)
    _modules: dict[Hashable, tuple[Module, Build | None]] = field(default_factory=dict)
    _checked: dict[str, Module | None] = field(default_factory=dict)

    def kernel(self, launch: Launch, key: str) -> Kernel:
        """`key` is the launch's place in the proof file, for messages."""
        path, name = self.proof_file.parent / launch.file, parse_name(launch.kernel)
        where = f"{self.proof_file}: {key}.kernel"
        if path.suffix == ".ptx":
            if path not in self._modules:
                text = read_text(path, MAX_PTX_BYTES, errors="replace")
                self._record(path, text)
                self._modules[path] = parse(text, path.name), None
            module = self._modules[path][0]
            return Kernel(module, _find_entry(module, name, {}, where))
        unit = self._unit(path, launch.include)
        declared = _declared_kernels(unit)
        module, built = self._compiled(unit, launch, name, declared, where)
        if picker := module.entries.get(_PICKER):
            symbol = next(x for line in picker.body for x in line.operands if x in module.entries)
            return Kernel(module, module.entries[str(symbol)], built)
        return Kernel(module, _find_entry(module, name, declared, where), built)

    def with_bounds_checks(self, kernel: Kernel) -> Kernel | None:
        """The kernel with a trap for each index past a private array, if the compiler left any in it."""
        if not kernel.build:
            return None
        if kernel.build.ptx not in self._checked:
            ptx = kernel.build.with_bounds_checks()
            self._checked[kernel.build.ptx] = parse(ptx, kernel.module.name) if ptx else None
        module = self._checked[kernel.build.ptx]
        if not module or not (entry := module.entries.get(kernel.entry.name)):
            return None
        called = [function for function in module.functions.values() if not function.is_entry]
        has_trap = any(line.opcode == "trap" for function in (entry, *called) for line in function.body)
        return Kernel(module, entry) if has_trap else None

    def _record(self, path: Path, text: str) -> None:
        self.digests[Path(os.path.relpath(path, self.proof_file.parent)).as_posix()] = text_digest(text)

    def _unit(self, path: Path, include: tuple[str, ...]) -> Unit:
        if (path, include) not in self._units:
            try:
                self.compiler = f"NVRTC {nvrtc_version()}"
            except DeviceError as error:
                raise missing("NVRTC, to compile CUDA", self.proof_file) from error
            unit = self._units[path, include] = read_unit(path, [self.proof_file.parent / f for f in include])
            for file in unit.files:
                self._record(file.path, file.text)
        return self._units[path, include]

    def _compiled(
        self, unit: Unit, launch: Launch, name: KernelName, declared: dict[str, KernelName], where: str
    ) -> tuple[Module, Build | None]:
        path, bare = unit.files[0].path, name_of(name.path[-1]).path[-1]
        namesakes = {head: full for head, full in declared.items() if KernelName(name.path).describes(full)}
        paths = {full.path for full in namesakes.values()}
        epilogue = ""
        if name.template_arguments or name.parameters:
            epilogue = _picker(replace(name, path=paths.pop()) if len(paths) == 1 else name)
        defines = tuple(f"{macro}={value}" for macro, value in launch.defines.items())
        # A file with no host code is compiled whole, and once for all of its kernels.
        request = Request(unit, launch.arch, defines, "" if is_device_code_only(unit) else bare, epilogue)
        key = (path, launch.include, launch.arch, defines, request.kernel, epilogue)
        if key not in self._modules:
            try:
                built = build(request)
            except DeviceError as error:
                if header := _MISSING_HEADER.search(str(error)):
                    raise InputError(
                        f"{header[1]}, line {header[2]}: the header {header[3]!r} was not found; "
                        'name its folder in the launch, as include = ["folder"]'
                    ) from error
                if not str(error).partition(": ")[2].startswith(_PICKER):
                    raise InputError(f"{path}: {error}") from error
                if not namesakes:
                    raise InputError(
                        f"{where}: {_unknown(name, list(map(str, declared.values())))}"
                    ) from error
                cause = re.split(r"error: ", str(error))[1].split(_PICKER)[0].split(" 1 error")[0].strip()
                raise InputError(
                    f"{where}: {str(name)!r} does not pick one kernel ({cause}); "
                    f"there is {'; '.join(namesakes)}"
                ) from error
            self._modules[key] = parse(built.ptx, f"the PTX of {path.name}"), built
        return self._modules[key]


def _picker(name: KernelName) -> str:
    address = f"&{replace(name, parameters='')}"
    if name.parameters:
        address = f"static_cast<void (*){name.parameters}>({address})"
    return (
        f'#line 1 "{_PICKER}"\nextern "C" __global__ void {_PICKER}(void **p) {{ *p = (void *){address}; }}'
    )


def _declared_kernels(unit: Unit) -> dict[str, KernelName]:
    """By the head of the declaration, as it is written."""
    return {
        f"{each.head}{f' in {scope}' if (scope := '::'.join(each.namespace)) else ''}": KernelName(
            (*each.namespace, *each.names)
        )
        for each in unit.declarations
        if each.is_kernel and len(each.names) == 1
    }


def _find_entry(module: Module, name: KernelName, declared: dict[str, KernelName], where: str) -> Function:
    entries = module.entries
    found = [str(name)] if str(name) in entries else matching(name, entries)
    if len(found) == 1:
        return entries[found[0]]
    if found:
        choices = "; ".join(str(name_of(symbol)) for symbol in found[:_MAX_LISTED])
        raise InputError(f"{where}: several kernels are called {str(name)!r}; choose from {choices}")
    for head, full in declared.items():
        if name.describes(full):
            if head.startswith("template"):
                raise InputError(f"{where}: give the template's arguments, as '{name}<...>'; it is {head}")
            raise InputError(f"{where}: {name} has no code; check its #if against `arch` and `defines`")
    compiled = [replace(name_of(symbol), parameters="") for symbol in entries]
    raise InputError(f"{where}: {_unknown(name, list(map(str, [*declared.values(), *compiled])))}")


def _unknown(name: KernelName, known: list[str]) -> str:
    known = list(dict.fromkeys(known))
    if not known:
        return f"unknown kernel {str(name)!r}; the file has no kernel"
    nearest = get_close_matches(str(name), known, n=1)
    guess = f" did you mean {nearest[0]!r}? The" if nearest else " the"
    more = f" and {len(known) - _MAX_LISTED} more" if len(known) > _MAX_LISTED else ""
    return f"unknown kernel {str(name)!r};{guess} file has {', '.join(known[:_MAX_LISTED])}{more}"


@cache
def ptx_of_routines(functions: tuple[str, ...]) -> str:
    """A kernel such as `exp_float32` for each function and precision."""
    kernels = [
        f'extern "C" __global__ void {name}_{dtype}({type_} *x, {type_} *y) {{ *y = {name}{suffix}(*x); }}'
        for name in functions
        for dtype, type_, suffix in (("float32", "float", "f"), ("float64", "double", ""))
    ]
    return compile_cuda("\n".join(kernels), "compute_80").ptx
