"""The proof file: which kernel, with which arguments, over which ranges."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from basalt_cert.devices.profiles import TileLimits, shipped_profiles
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import read_toml
from basalt_cert.proofs.nki import syntax
from basalt_cert.proofs.nki.arguments import Builder, integer, parse
from basalt_cert.proofs.nki.expressions import signature
from basalt_cert.proofs.nki.library import ignore
from basalt_cert.proofs.nki.sources import Sources
from basalt_cert.proofs.nki.stops import Place
from basalt_cert.proofs.nki.terms import Int, interval, variable
from basalt_cert.proofs.ranges import Range, read_ranges

Region: TypeAlias = dict[str, range]
Point: TypeAlias = dict[str, int]


class ProofFile(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Literal["nki"]
    kernel: str
    args: list[Any]
    ranges: dict[str, Range] = {}
    grid: list[int | str] = []
    target: str | None = None
    kwargs: dict[str, Any] = {}
    outputs: list[str] = []
    import_paths: list[str] = []


@dataclass(frozen=True)
class Spec:
    sources: Sources
    file: str
    function: str
    place: Place
    args: dict[str, Any]  # by the name of the parameter, as the proof file gives them
    kwargs: dict[str, Any]
    outputs: frozenset[str]  # the parameters whose tensors start out unwritten
    grid: list[int | str]
    ranges: Region
    target: str
    is_target_chosen: bool
    limits: TileLimits

    def builder(self, values: Mapping[str, Int], resolve: Callable[[str], Any]) -> Builder:
        return Builder(values, self.place, self.outputs, resolve)

    def launch_grid(self, values: Mapping[str, Int]) -> tuple[Int, ...]:
        return tuple(integer(parse(str(count)), values) for count in self.grid)


def symbolic(values: range) -> Int:
    """Any member of `values`, written so that a multiple of 128 is seen to be one."""
    if len(values) == 1:
        return values[0]
    return (
        variable(values[0] // values.step, values[-1] // values.step).term * values.step
        + values[0] % values.step
    )


def read_spec(path: Path) -> Spec:
    ranges, given = read_ranges(path), read_toml(path, ProofFile)[0]
    file, _, function = given.kernel.rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f'{path}: kernel: write it as "file.py:function", not {given.kernel!r}')
    targets = shipped_profiles()["aws"].says.limits
    target = "trn1" if given.target is None else given.target
    if target not in targets:
        raise InputError(f"{path}: {unknown('target', target, targets)}")
    for folder in given.import_paths:
        if not (path.parent / folder).is_dir():
            raise InputError(f"{path}: import_paths: {folder!r} is not a folder")
    sources = Sources(path.parent, tuple(map(Path, given.import_paths)))
    line, parameters = _find(sources.tree(file), function, given, f"{path}: ", file)
    args = dict(zip(parameters, given.args, strict=True))
    place = Place(file, line)
    spec = Spec(
        sources,
        file,
        function,
        place,
        args,
        given.kwargs,
        frozenset(given.outputs),
        given.grid,
        ranges,
        target,
        given.target is not None,
        targets[target],
    )
    _check_arguments(spec, path)
    return spec


def _find(tree: ast.Module, name: str, given: ProofFile, prefix: str, file: str) -> tuple[int, list[str]]:
    """The line of the function, and the names of the parameters that `args` fills."""
    functions, count = (
        {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)},
        len(given.args),
    )
    if name not in functions:
        if name in syntax.bindings(tree):  # imported or assigned: its parameters show only when it runs
            return 1, [f"args[{at}]" for at in range(count)]
        problem = unknown("function", name, functions) if functions else "it defines no function"
        raise InputError(f"{prefix}kernel: {file}: {problem}")
    node = functions[name]
    wanted = signature(node.args, lambda _: None)
    for key in given.kwargs:
        if key not in wanted.parameters and not node.args.kwarg:
            raise InputError(f"{prefix}kwargs: {unknown('parameter', key, wanted.parameters)}")
    try:
        wanted.bind(*range(count), **given.kwargs)
    except TypeError as error:
        raise InputError(
            f"{prefix}args: {count} given for {name}({', '.join(wanted.parameters)}): {error}"
        ) from error
    names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
    return node.lineno, [names[at] if at < len(names) else f"args[{at}]" for at in range(count)]


def _check_arguments(spec: Spec, path: Path) -> None:
    used: set[str] = set()

    class Recording(dict[str, Int]):
        def __getitem__(self, name: str) -> Int:
            used.add(name)
            return super().__getitem__(name)

    values = Recording({name: symbolic(members) for name, members in spec.ranges.items()})
    # What a name of the kernel's stands for shows only when its file runs.
    builder = spec.builder(values, resolve=lambda _: ignore)
    where = "grid"
    try:
        spec.launch_grid(values)
        for at, (name, given) in enumerate([*spec.args.items(), *spec.kwargs.items()]):
            where = f"args[{at}]" if at < len(spec.args) else f"kwargs.{name}"
            builder.argument(name, given)
            if any(interval(n)[0] < 0 for tensor in builder.tensors.values() for n in tensor.shape):
                raise InputError(f"a size in {given!r} can be negative")
    except InputError as error:
        raise InputError(f"{path}: {where}: {error}") from error
    for name in spec.ranges:
        if name not in used:
            raise InputError(f"{path}: ranges.{name}: no argument uses this range")
    with_tensors = [name for name, _ in builder.tensors]
    for name in sorted(spec.outputs.difference(with_tensors)):
        raise InputError(f"{path}: outputs: {unknown('tensor parameter', name, with_tensors)}")
