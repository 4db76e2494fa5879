"""Reads and checks a proof file of the kind `equivalence` or `safety`, at one shape after another."""

import ast
import hashlib
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from basalt_cert.errors import InputError, unknown
from basalt_cert.files import convert, read_text, read_toml
from basalt_cert.proofs.ptx import expressions
from basalt_cert.proofs.ptx.names import parse_name
from basalt_cert.proofs.ptx.spec import (
    MAX_PTX_BYTES,
    Argument,
    Buffer,
    Equivalence,
    Launch,
    Launches,
    Number,
    Pointer,
    Safety,
    Spec,
    TensorMap,
    TorchFunction,
    dtype_named,
    keyed,
)
from basalt_cert.proofs.ptx.terms import WIDTH
from basalt_cert.proofs.ranges import read_ranges

Shape: TypeAlias = Mapping[str, int]  # a value of each range

MAX_VALUES_BYTES = 64 << 20
_MAX_COUNT = 1 << 36
_MAX_THREADS = 1024
_MAX_EXTENTS = {"grid": ((1 << 31) - 1, 65_535, 65_535), "block": (1024, 1024, 64)}
_MAX_NESTING = 16
_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".ptx")
_SIZES = ("count", "shape", "min", "max", "grid", "block", "shared", "box", "strides", "offset")
_WITH_OFFSET = re.compile(r"\s*(\w+)\s*([-+].*)?", re.DOTALL)


class TooLarge(InputError):
    """A buffer that no device could hold."""


class _Outline(Struct):
    kind: str
    buffers: dict[str, dict[str, Any]] = {}


class _KernelReference(Struct):
    reference: Launches


class _TorchReference(Struct):
    reference: TorchFunction


class ProofFile:
    def __init__(self, path: Path) -> None:
        self.path, self.ranges = path, read_ranges(path)
        self.digests: dict[str, str] = {}  # of the files that hold buffers' values
        self._outline, self._table = read_toml(path, _Outline)[0], read_toml(path, dict[str, Any])[0]
        self._values: dict[str, bytes] = {}
        for name in self.ranges.keys() & self._outline.buffers.keys():
            raise InputError(f"{path}: ranges.{name}: a buffer has that name too")
        self.first = self.at({name: values[0] for name, values in self.ranges.items()})
        for launches in self.first.sides.values():
            for key, launch in launches.items():
                check_files(launch, path, key)
        others = {key: table for key, table in self._table.items() if key != "ranges"}
        for name in self.ranges.keys() - {node.id for node in _nodes(others) if isinstance(node, ast.Name)}:
            raise InputError(f"{path}: ranges.{name}: nothing uses this range")

    @property
    def constants(self) -> set[int]:
        """The numbers that the file divides by. Kernels' tiles are among them."""
        divisors = [
            n.right
            for n in _nodes(self._table)
            if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv)
        ]
        divisors += [arg for n in _nodes(self._table) if isinstance(n, ast.Call) for arg in n.args]
        return {n.value for n in divisors if isinstance(n, ast.Constant) and isinstance(n.value, int)}

    def at(self, shape: Shape) -> Spec:
        with blaming(f"{self.path}: at {described(shape)}" if shape else str(self.path)):
            return self._spec(_Names(list(self._outline.buffers), shape))

    def _spec(self, names: "_Names") -> Spec:
        buffers = {name: self._buffer(name, table, names) for name, table in self._outline.buffers.items()}
        table = {
            key: names.with_numbers(part, key)
            for key, part in self._table.items()
            if key not in ("buffers", "ranges")
        }
        table |= {"ranges": self._table.get("ranges", {})}
        table |= {"buffers": {}} if "buffers" in self._table else {}
        if self._outline.kind == "safety":
            safety = convert(table, Safety, "")
            return replace(safety, buffers=buffers, kernel=names.launches(safety.kernel, "kernel"))
        spec = convert(table, Equivalence, "")
        if not any(buffer.is_result for buffer in buffers.values()):
            raise InputError("buffers: none has the role 'output' or 'inout', so nothing would be compared")
        reference: Launches | TorchFunction
        if isinstance(spec.reference, dict) and "python" in spec.reference:
            reference = self._function(convert(table, _TorchReference, "").reference, buffers, names)
        else:
            reference = names.launches(convert(table, _KernelReference, "").reference, "reference")
        return replace(
            spec, buffers=buffers, reference=reference, candidate=names.launches(spec.candidate, "candidate")
        )

    def _function(
        self, function: TorchFunction, buffers: dict[str, Buffer], names: "_Names"
    ) -> TorchFunction:
        file, _, name = function.python.rpartition(":")
        with blaming("reference.python"):
            if not file or not name.isidentifier():
                raise InputError(f'expected "FILE.py:function", not {function.python!r}')
            read_text(self.path.parent / file)
        args = []
        for index, given in enumerate(function.args):
            with blaming(f"reference.args[{index}]"):
                if not isinstance(arg := names.argument(given), str | int | float):
                    raise InputError("a function takes a whole buffer, and can slice it itself")
                args.append(arg)
        results = [name for name, buffer in buffers.items() if buffer.is_result]
        for name in function.results:
            if name not in results:
                raise InputError(f"reference.results: {unknown('output', name, results)}")
            if function.results.count(name) > 1:
                raise InputError(f"reference.results: {name!r} stands twice")
        for name in results:
            if buffers[name].role == "output" and name not in (*function.results, *args):
                raise InputError(f"reference.results: the output {name!r} is missing")
        return replace(function, args=tuple(args))

    def _buffer(self, name: str, table: dict[str, Any], names: "_Names") -> Buffer:
        table = names.with_numbers(table, f"buffers.{name}")
        with blaming(f"buffers.{name}"):
            buffer = convert(table, Buffer, "")
            buffer = replace(
                buffer, dtype="uint64" if buffer.dtype == "pointer" else dtype_named(buffer.dtype)
            )
            if "role" not in table:
                raise InputError("the key 'role' is missing")
            if table.keys() & {"min", "max", "distinct", "sorted", "values"}:
                if "int" not in buffer.dtype or not buffer.is_given:
                    raise InputError("only an integer input can have min and max, distinct, sorted or values")
                if "values" in table:
                    buffer = replace(buffer, values=self._contents(buffer, names))
            buffer = replace(buffer, count=_count(buffer))
            _check_range(buffer)
            return buffer

    def _contents(self, buffer: Buffer, names: "_Names") -> Sequence[int | Pointer]:
        if (buffer.min, buffer.max, buffer.distinct, buffer.sorted) != (None, None, False, False):
            raise InputError("with values, it needs no min, max, distinct or sorted")
        if isinstance(buffer.values, str):
            return self._read_values(buffer)
        contents, (low, high) = list[int | Pointer](), buffer.range
        for index, given in enumerate(convert(buffer.values, list[int | str], "values")):
            with blaming(f"values[{index}]"):
                value = names.argument(given)
                value = Pointer(value) if isinstance(value, str) else value
                if isinstance(value, Pointer) and buffer.kind != "b64":
                    raise InputError('a table of pointers has the dtype "pointer"')
                if not isinstance(value, Pointer) and not (isinstance(value, int) and low <= value <= high):
                    raise InputError(f"{value} does not fit in {buffer.dtype}")
                contents.append(value)
        return contents

    def _read_values(self, buffer: Buffer) -> Sequence[int]:
        name, size = buffer.values, WIDTH[buffer.kind] // 8
        if name not in self._values:
            try:
                with (self.path.parent / name).open("rb") as file:
                    self._values[name] = file.read(MAX_VALUES_BYTES + 1)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"values: {name} cannot be read: {getattr(error, 'strerror', error)}"
                ) from error
            self.digests[name] = hashlib.sha256(self._values[name]).hexdigest()
        if len(data := self._values[name]) > MAX_VALUES_BYTES or len(data) % size:
            raise InputError(
                f"values: {name} must hold raw {buffer.dtype}, up to {MAX_VALUES_BYTES >> 20} MiB"
            )
        code: Any = {1: "B", 2: "H", 4: "I", 8: "Q"}[size]
        return memoryview(data).cast(code)


def _count(buffer: Buffer) -> int:
    counts = {"count": buffer.count} if buffer.count else {}
    counts |= {"shape": math.prod(buffer.shape)} if buffer.shape is not None else {}
    counts |= {"values": len(buffer.values)} if buffer.values is not None else {}
    if not counts:
        raise InputError("the key 'count' is missing")
    if len(set(counts.values())) > 1 or not min(counts.values()):
        found = " and ".join(f"{count:,} by its {key}" for key, count in counts.items())
        raise InputError(f"it needs one size, of 1 or more, but has {found}")
    if min(counts.values()) > _MAX_COUNT:
        raise TooLarge("a buffer has at most 2^36 elements")
    return min(counts.values())


def _check_range(buffer: Buffer) -> None:
    (low, high), (least, most) = buffer.range, replace(buffer, min=None, max=None).range
    if not least <= low <= high <= most:
        raise InputError(f"min and max must be in order, from {least} to {most}")
    if buffer.distinct and high - low + 1 < buffer.count:
        raise InputError(f"there are no {buffer.count:,} distinct values from {low} to {high}")


@dataclass(frozen=True)
class _Names:
    """What a string in the file can refer to."""

    buffers: Collection[str]
    shape: Shape

    def with_numbers(self, part: Any, where: str) -> Any:
        """A table, or a list of them, with its sizes worked out."""
        if isinstance(part, list):
            return [
                self.with_numbers(each, f"{where}[{index}]") if isinstance(each, dict) else each
                for index, each in enumerate(part)
            ]
        if not isinstance(part, dict):
            return part
        table = part.copy()
        for key in filter(part.__contains__, _SIZES):
            with blaming(f"{where}.{key}".lstrip(".")):
                given = part[key]
                table[key] = list(map(self._size, given)) if isinstance(given, list) else self._size(given)
        return table

    def _size(self, given: object) -> object:
        return expressions.whole(given, self.shape) if isinstance(given, str) else given

    def launches(self, launches: Launches, side: str) -> Launches:
        done = tuple(self.launch(launch, key) for key, launch in keyed(side, launches).items())
        return done[0] if isinstance(launches, Launch) else done

    def launch(self, launch: Launch, key: str) -> Launch:
        if math.prod(launch.block or ()) > _MAX_THREADS:
            raise InputError(f"{key}.block: a block has at most {_MAX_THREADS} threads")
        for name, limits in _MAX_EXTENTS.items():
            for axis, size, limit in zip("xyz", getattr(launch, name) or (), limits, strict=False):
                if size > limit:
                    raise InputError(f"{key}.{name}: no device launches more than {limit:,} along {axis}")
        args = []
        for index, arg in enumerate(launch.args):
            with blaming(f"{key}.args[{index}]"):
                args.append(self.argument(arg))
        return replace(launch, args=tuple(args))

    def argument(self, given: object, depth: int = 0) -> Argument:
        if isinstance(given, int | float):
            return given
        if isinstance(given, str):
            return self._named(given)
        if isinstance(given, list) and depth < _MAX_NESTING:
            return tuple(self.argument(field, depth + 1) for field in given)
        if not isinstance(given, dict):
            raise InputError(
                f"expected a buffer, a number, a tensor map, or structures up to {_MAX_NESTING} deep"
            )
        table = self.with_numbers(given, "")
        if given.keys() & {"dtype", "value"}:
            if isinstance(given.get("value"), str):
                table["value"] = expressions.evaluate(given["value"], self.shape)
            number = convert(table, Number, "")
            return replace(number, dtype=dtype_named(number.dtype))
        tensor_map = convert(table, TensorMap, "")
        if tensor_map.tensor not in self.buffers:
            raise InputError(unknown("buffer", tensor_map.tensor, self.buffers))
        return tensor_map

    def _named(self, text: str) -> Argument:
        if text in self.buffers:
            return text
        if text in self.shape:
            return self.shape[text]
        first = _WITH_OFFSET.fullmatch(text)
        if first and first[1] in self.buffers:
            return Pointer(first[1], expressions.whole(f"0 {first[2] or ''}", self.shape))
        if first and first[1].isidentifier() and first[1] not in self.shape:
            raise InputError(
                unknown("buffer or range" if self.shape else "buffer", first[1], [*self.buffers, *self.shape])
            )
        return expressions.evaluate(text, self.shape)


def with_arguments(launch: Launch, buffers: Collection[str], sizes: Shape, key: str) -> Launch:
    """A launch as another kind of proof file gives it, checked and ready to run."""
    if any(isinstance(size, str) for size in (*launch.grid, *(launch.block or ()), launch.shared)):
        raise InputError(f"{key}: grid, block and shared are plain numbers in this kind of proof")
    return _Names(buffers, sizes).launch(launch, key)


def check_files(launch: Launch, path: Path, key: str) -> None:
    with blaming(f"{path}: {key}.file"):
        if Path(launch.file).suffix not in _SUFFIXES:
            raise InputError(f"expected a {', '.join(_SUFFIXES[:-1])} or .ptx file, not {launch.file!r}")
        read_text(path.parent / launch.file, MAX_PTX_BYTES, errors="replace")
    with blaming(f"{path}: {key}.kernel"):
        parse_name(launch.kernel)
    for folder in launch.include:
        if not os.path.isdir(path.parent / folder):  # noqa: PTH112 (Path raises for a name that is too long)
            raise InputError(f"{path}: {key}.include: {path.parent / folder} is not a folder")


def _nodes(part: object) -> Iterator[ast.AST]:
    """Of all the expressions in a part of the file."""
    if isinstance(part, dict):
        for key in part.keys() & {*_SIZES, "args", "value", "values"}:
            yield from _nodes([part[key]])
        part = [each for each in part.values() if isinstance(each, dict | list)]
    for each in part if isinstance(part, list) else ():
        with suppress(InputError):
            yield from ast.walk(expressions.parse(each)) if isinstance(each, str) else _nodes(each)


def described(shape: Shape) -> str:
    return ", ".join(f"{name} = {value}" for name, value in shape.items())


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error
