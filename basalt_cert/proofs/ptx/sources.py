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
from basalt_cert.proofs.functions import Function as UserFunction
from basalt_cert.proofs.functions import load
from basalt_cert.proofs.kinds import missing
from basalt_cert.proofs.ptx.cuda.build import Request, build, has_anything_to_check, is_device_code_only
from basalt_cert.proofs.ptx.cuda.headers import is_torch_header
from basalt_cert.proofs.ptx.cuda.unit import Unit, read_unit
from basalt_cert.proofs.ptx.cuda.unset_variables import MARK
from basalt_cert.proofs.ptx.names import KernelName, full_name, matching, name_of, parse_name
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.spec import MAX_PTX_BYTES, Launch, TorchFunction
from basalt_cert.proofs.ptx.syntax import Function, Module

# Taking a kernel's address makes the compiler resolve its name, and instantiate it if it is a template.
_PICKER = "kcert_picker"
_MISSING_HEADER = re.compile(r'failed: (.+?)\((\d+)\): catastrophic error: cannot open source file "(.*?)"')
_MAX_LISTED = 40


@dataclass(frozen=True)
class Kernel:
    module: Module
    entry: Function
    request: Request | None = None  # for this kernel alone, if it comes from CUDA


@dataclass
class Sources:
    """The files of one proof."""

    proof_file: Path
    digests: dict[str, str] = field(default_factory=dict)
    compiler: str = ""
    _units: dict[Hashable, Unit] = field(default_factory=dict)
    _modules: dict[Path | Request, Module] = field(default_factory=dict)
    _function: UserFunction | None = None
    _kernels: dict[str, Kernel] = field(default_factory=dict)
    _checked: dict[int, Kernel | None] = field(default_factory=dict)

    def kernel(self, launch: Launch, key: str) -> Kernel:
        """`key` is the launch's place in the proof file."""
        if key not in self._kernels:
            self._kernels[key] = self._find_kernel(launch, key)
        return self._kernels[key]

    def checked(self, kernel: Kernel) -> Kernel | None:
        """The kernel with checks for undefined behaviour; None if the compiler shows them all to pass."""
        if id(kernel) not in self._checked:
            self._checked[id(kernel)] = self._with_checks(kernel)
        return self._checked[id(kernel)]

    def function(self, given: TorchFunction) -> UserFunction:
        if not self._function:
            self._function = load(self.proof_file, "reference", given.python, self.digests)
        return self._function

    @property
    def uses_torch_headers(self) -> bool:
        headers = [
            header
            for unit in self._units.values()
            for file in unit.files
            for header in file.includes.values()
        ]
        return any(isinstance(header, str) and is_torch_header(header) for header in headers)

    def _find_kernel(self, launch: Launch, key: str) -> Kernel:
        path, name = self.proof_file.parent / launch.file, parse_name(launch.kernel)
        where = f"{self.proof_file}: {key}.kernel"
        if path.suffix == ".ptx":
            if path not in self._modules:
                text = read_text(path, MAX_PTX_BYTES, errors="replace")
                self._record(path, text)
                self._modules[path] = parse(text, path.name)
            return Kernel(self._modules[path], _find_entry(self._modules[path], name, {}, where))
        defines = tuple(f"{macro}={value}" for macro, value in launch.defines.items())
        unit = self._unit(path, launch.include, defines)
        declared, bare = _declared_kernels(unit), name_of(name.path[-1]).path[-1]
        request = Request(unit, launch.arch, defines, bare, _picker(name, declared))
        try:
            # A file with no host code is compiled whole, and once for all of its kernels.
            module = self._compiled(replace(request, kernel="") if is_device_code_only(unit) else request)
        except DeviceError as error:
            raise _explained(str(error), path, name, declared, where) from error
        if picker := module.entries.get(_PICKER):
            symbol = next(x for line in picker.body for x in line.operands if x in module.entries)
            return Kernel(module, module.entries[str(symbol)], request)
        return Kernel(module, _find_entry(module, name, declared, where), request)

    def _with_checks(self, kernel: Kernel) -> Kernel | None:
        if not kernel.request or not has_anything_to_check(kernel.request):
            return None
        try:
            module = self._compiled(replace(kernel.request, is_checked=True))
        except DeviceError:  # C++ that the rewriting misread.
            return None
        namesakes = (e for e in module.entries.values() if full_name(e.name) == full_name(kernel.entry.name))
        called = [function for function in module.functions.values() if not function.is_entry]
        for entry in namesakes:
            lines = [line for function in (entry, *called) for line in function.body]
            if any(line.opcode == "trap" or MARK in line.operands for line in lines):
                return Kernel(module, entry)
        return None

    def _record(self, path: Path, text: str) -> None:
        self.digests[Path(os.path.relpath(path, self.proof_file.parent)).as_posix()] = text_digest(text)

    def _unit(self, path: Path, include: tuple[str, ...], defines: tuple[str, ...]) -> Unit:
        if (key := (path, include, defines)) not in self._units:
            try:
                self.compiler = f"NVRTC {nvrtc_version()}"
            except DeviceError as error:
                raise missing("NVRTC, to compile CUDA", self.proof_file) from error
            unit = self._units[key] = read_unit(path, [self.proof_file.parent / f for f in include], defines)
            for file in unit.files:
                self._record(file.path, file.text)
        return self._units[key]

    def _compiled(self, request: Request) -> Module:
        if request not in self._modules:
            module = parse(build(request), f"the PTX of {request.unit.files[0].path.name}")
            self._modules[request] = replace(module, keeps_returns_apart=True)
        return self._modules[request]


def _namesakes(name: KernelName, declared: dict[str, KernelName]) -> dict[str, KernelName]:
    return {head: full for head, full in declared.items() if KernelName(name.path).describes(full)}


def _picker(name: KernelName, declared: dict[str, KernelName]) -> str:
    if not name.template_arguments and not name.parameters:
        return ""
    paths = {full.path for full in _namesakes(name, declared).values()}
    address = f"&{KernelName(paths.pop() if len(paths) == 1 else name.path, name.template_arguments)}"
    if name.parameters:
        address = f"static_cast<void (*){name.parameters}>({address})"
    body = f"*to = (void *){address};"
    return f'#line 1 "{_PICKER}"\nextern "C" __global__ void {_PICKER}(void **to) {{ {body} }}'


def _explained(
    errors: str, path: Path, name: KernelName, declared: dict[str, KernelName], where: str
) -> InputError:
    if header := _MISSING_HEADER.search(errors):
        return InputError(
            f"{header[1]}, line {header[2]}: the header {header[3]!r} was not found; "
            'name its folder in the launch, as include = ["folder"]'
        )
    errors = re.sub(r" \d+ (catastrophic )?errors? detected in .*", "", errors)
    if not (in_name := re.match(rf"[^:]*: {_PICKER}\(1\): error: (.*?)(?: {_PICKER}|$)", errors)):
        return InputError(f"{path}: {errors}")
    if not (namesakes := _namesakes(name, declared)):
        return InputError(f"{where}: {_unknown(name, list(map(str, declared.values())))}")
    choices = "; ".join(namesakes)
    return InputError(
        f"{where}: {str(name)!r} does not pick one kernel ({in_name[1]}); the file has {choices}"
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
