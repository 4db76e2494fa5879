"""The proof file: which kernel, with which arguments, over which ranges."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from basalt_cert.devices.profiles import TileLimits, shipped_profiles
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import convert, read_toml
from basalt_cert.numerics.formats import format_name
from basalt_cert.proofs.nki import scalars, syntax
from basalt_cert.proofs.nki.expressions import signature
from basalt_cert.proofs.nki.machine import DType, Storage, Tensor
from basalt_cert.proofs.nki.sources import Sources
from basalt_cert.proofs.nki.stops import Place
from basalt_cert.proofs.nki.terms import Int, interval, variable
from basalt_cert.proofs.nki.tiles import DTYPES

Region: TypeAlias = dict[str, range]
Point: TypeAlias = dict[str, int]
_Bounded: TypeAlias = Annotated[int, Meta(ge=-(2**52), le=2**52)]  # a witness must survive JSON


class Range(Struct, frozen=True, forbid_unknown_fields=True):
    min: _Bounded
    max: _Bounded
    step: Annotated[int, Meta(ge=1)] = 1


class ProofFile(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Literal["nki"]
    kernel: str
    args: list[Any]
    ranges: dict[str, Any] = {}
    grid: list[int | str] = []
    target: str = "trn1"


@dataclass(frozen=True)
class Spec:
    sources: Sources
    file: str
    function: str
    place: Place
    args: dict[str, Any]  # by the name of the parameter, as the proof file gives them
    grid: list[int | str]
    ranges: Region
    target: str
    limits: TileLimits

    def arguments(self, values: Mapping[str, Int]) -> list[Any]:
        return [_argument(name, given, values, self.place) for name, given in self.args.items()]

    def launch_grid(self, values: Mapping[str, Int]) -> tuple[Int, ...]:
        return tuple(_integer(_parse(str(count)), values) for count in self.grid)


def symbolic(values: range) -> Int:
    """Any member of `values`, written so that a multiple of 128 is seen to be one."""
    if len(values) == 1:
        return values[0]
    return (
        variable(values[0] // values.step, values[-1] // values.step).term * values.step
        + values[0] % values.step
    )


def read_spec(path: Path) -> Spec:
    given, _ = read_toml(path, ProofFile)
    file, _, function = given.kernel.rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f'{path}: kernel: write it as "file.py:function", not {given.kernel!r}')
    targets = shipped_profiles()["aws"].says.limits
    if given.target not in targets:
        raise InputError(f"{path}: {unknown('target', given.target, targets)}")
    ranges = {name: _range(name, table, f"{path}: ranges.{name}") for name, table in given.ranges.items()}
    sources = Sources(path.parent)
    line, parameters = _find(sources.tree(file), function, len(given.args), f"{path}: ", file)
    args = dict(zip(parameters, given.args, strict=True))
    place = Place(file, line)
    spec = Spec(sources, file, function, place, args, given.grid, ranges, given.target, targets[given.target])
    _check_arguments(spec, path)
    return spec


def _range(name: str, table: Any, where: str) -> range:
    given = convert(table, Range, where)
    if not name.isidentifier():
        raise InputError(f"{where}: the name of a range must be like that of a Python variable")
    if given.min > given.max:
        raise InputError(f"{where}: the range is empty, since min ({given.min}) is above max ({given.max})")
    return range(given.min, given.max + 1, given.step)


def _find(tree: ast.Module, name: str, count: int, prefix: str, file: str) -> tuple[int, list[str]]:
    """The line of the function, and the names of the parameters that `count` arguments fill."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if name not in functions:
        if name in syntax.bindings(tree):  # imported or assigned: its parameters show only when it runs
            return 1, [f"args[{at}]" for at in range(count)]
        problem = unknown("function", name, functions) if functions else "it defines no function"
        raise InputError(f"{prefix}kernel: {file}: {problem}")
    node = functions[name]
    try:
        signature(node.args, lambda _: None).bind(*range(count))
    except TypeError as error:
        wanted = ", ".join(signature(node.args, lambda _: None).parameters)
        raise InputError(f"{prefix}args: {count} given for {name}({wanted}): {error}") from error
    names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
    return node.lineno, [names[at] if at < len(names) else f"args[{at}]" for at in range(count)]


def _check_arguments(spec: Spec, path: Path) -> None:
    used: set[str] = set()

    class Recording(dict[str, Int]):
        def __getitem__(self, name: str) -> Int:
            used.add(name)
            return super().__getitem__(name)

    values = Recording({name: symbolic(members) for name, members in spec.ranges.items()})
    where = "grid"
    try:
        spec.launch_grid(values)
        for at, (name, given) in enumerate(spec.args.items()):
            where = f"args[{at}]"
            value = _argument(name, given, values, spec.place)
            if isinstance(value, Tensor) and any(interval(extent)[0] < 0 for extent in value.shape):
                raise InputError(f"a size in {given!r} can be negative")
    except InputError as error:
        raise InputError(f"{path}: {where}: {error}") from error
    for name in spec.ranges:
        if name not in used:
            raise InputError(f"{path}: ranges.{name}: no argument uses this range")


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f'{text!r} is not a tensor such as "float32[M, 128]", a range or a literal'
        ) from error


def _argument(name: str, given: Any, values: Mapping[str, Int], place: Place) -> Any:
    def build(node: ast.expr) -> Any:
        match node:
            case ast.Subscript(ast.Name(dtype), extents):
                parts = extents.elts if isinstance(extents, ast.Tuple) else [extents]
                shape = tuple(_integer(part, values) for part in parts)
                return Tensor(
                    Storage(
                        f"`{name}`", "HBM", _dtype(dtype), place, shape, is_argument=True, is_shared=True
                    ),
                    shape,
                    shape,
                )
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(map(build, parts))
            case ast.Name(word) if word in DTYPES and word not in values:
                return DTYPES[word]
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(float())):
                return ast.literal_eval(node)
        return _integer(node, values)

    if isinstance(given, list):
        return tuple(_argument(name, part, values, place) for part in given)
    if not isinstance(given, str | int | float):
        raise InputError(f"a {type(given).__name__} is not a tensor, a range or a literal")
    return build(_parse(given)) if isinstance(given, str) else given


def _dtype(spelling: str) -> DType:
    if spelling in DTYPES:
        return DTYPES[spelling]
    if re.fullmatch(r"tf32|tensorfloat32", spelling):
        return DTYPES["tfloat32"]
    return DTYPES[format_name(spelling, tuple(DTYPES))]


def _integer(node: ast.expr, values: Mapping[str, Int]) -> Int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if name in values:
            return values[name]
        case ast.Name(name):
            raise InputError(unknown("range", name, values) if values else f"{name!r} is not under [ranges]")
        case ast.UnaryOp(ast.USub(), operand):
            return -_integer(operand, values)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as op, right):
            a, b = _integer(left, values), _integer(right, values)
            if isinstance(op, ast.FloorDiv) and interval(b)[0] < 1:
                raise InputError(f"the divisor in `{ast.unparse(node)}` must be positive")
            return scalars.OPERATORS[syntax.OPERATORS[type(op)]](a, b)
    raise InputError(f"`{ast.unparse(node)}` is not made of whole numbers, ranges and + - * //")
