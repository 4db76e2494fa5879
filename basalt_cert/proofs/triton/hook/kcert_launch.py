# mypy: disable-error-code="import-untyped, import-not-found"
"""One launch, as a proof file. Each storage is a buffer, so tensors that share memory share one."""

import hashlib
import json
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from kcert_torch import UNWRITTEN_BYTE, bytes_of, from_empty, pointed_to

_MAX_VALUES_BYTES = 64 << 20  # as in a proof file
_MAX_POINTERS = 1 << 15
_NUMBERS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32", "fp64": "float64"}
_NUMBERS |= {"i1": "uint8", "u1": "uint8"}
_NUMBERS |= {
    f"{sign}{bits}": f"{name}{bits}"
    for sign, name in (("i", "int"), ("u", "uint"))
    for bits in (8, 16, 32, 64)
}
_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_SWIZZLE_BYTES = (0, 32, 64, 128)


class _NotModelled(Exception):
    pass


def _flattened(name: str, type_: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    """The arguments that reach the PTX: each one's name, Triton's name for its type, and its value."""
    if isinstance(type_, tuple):
        for index, (inner, item) in enumerate(zip(type_, value, strict=True)):
            yield from _flattened(f"{name}_{index}", inner, item)
    elif type_ != "constexpr":
        yield name, type_, value


def _tensor_of(value: Any) -> Any:
    """Descriptors and `triton.reinterpret` wrap one."""
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, torch.Tensor) and tensor.is_cpu else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], args: Sequence[Any]) -> None:
        self._kernel, self._grid = kernel, grid
        given = zip(kernel.src.signature.items(), args, strict=True)
        self._args = [each for (name, type_), value in given for each in _flattened(name, type_, value)]
        self._buffers: dict[Any, tuple[str, Any]] = {}  # the name and the dtype, by storage
        self._files: dict[str, bytes] = {}
        for name, _, value in self._args:
            if (tensor := _tensor_of(value)) is not None and tensor.untyped_storage().nbytes():
                self._include(name, tensor.untyped_storage(), tensor.dtype)

    @property
    def storages(self) -> list[Any]:
        return list(self._buffers)

    def count_as_written(self) -> None:
        from_empty.difference_update(self._buffers)

    def _include(self, name: str, storage: Any, dtype: Any) -> str:
        """Its dtype is that of its narrowest view, so that every view starts at an element."""
        name, other = self._buffers.get(storage, (name, dtype))
        self._buffers[storage] = name, min(other, dtype, key=lambda each: each.itemsize)
        return name

    def write(self, doubt: str) -> None:
        """Into a folder named by its contents, so that a launch is there once however often it is made."""
        kernel, note = self._kernel, dict[str, Any]()
        try:
            table = self._table()
        except _NotModelled as refusal:
            table, note["refusal"] = {}, str(refusal)
        self._files["launch.toml"] = "".join(
            f"{key} = {_toml(part)}\n" for key, part in table.items()
        ).encode()
        self._files["kernel.ptx"] = kernel.asm["ptx"].encode()
        folder = Path(
            os.environ["KCERT_LAUNCHES"], _digest("".join(map(_digest, self._files.values())).encode())
        )
        try:
            folder.mkdir()
        except FileExistsError:
            return
        for name, data in self._files.items():
            (folder / name).write_bytes(data)
        function, version = kernel.src.fn, kernel.metadata.triton_version
        buffers = table.get("buffers", {})
        has_integers = any(buffer.keys() & {"min", "values"} for buffer in buffers.values())
        sizes = [(buffer["dtype"], buffer["count"]) for buffer in buffers.values()]
        contents = {
            name: _digest(_toml(buffer).encode() + self._files.get(f"{name}.bin", b""))
            for name, buffer in buffers.items()
            if buffer["role"] != "output"
        }
        note |= {
            "kernel": kernel.name,
            "called_at": _caller(),
            "order": time.monotonic_ns(),
            "sources": {function.__name__: _digest(function.src.encode())},
            "assumptions": [f"the PTX that Triton {version} makes for {os.environ['KCERT_ARCH']}"],
            "outline": _digest(_toml([sizes, table.get("kernel", {})]).encode() + self._files["kernel.ptx"]),
            "contents": contents,
            "doubt": doubt if has_integers else "",
        }
        (folder / "note.part").write_text(json.dumps(note), "utf-8")
        (folder / "note.part").rename(folder / "note.json")

    def _table(self) -> dict[str, Any]:
        metadata = self._kernel.metadata
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        args = [arg for name, type_, value in self._args for arg in self._arguments(name, type_, value, maps)]
        buffers = dict[str, Any]()
        while len(buffers) < len(self._buffers):  # A table of pointers brings more.
            storage, (name, dtype) = list(self._buffers.items())[len(buffers)]
            buffers[name] = self._buffer(name, storage, dtype)
        launch = {"file": "kernel.ptx", "kernel": metadata.name, "grid": self._grid, "args": args}
        return {"kind": "safety", "buffers": buffers, "kernel": launch | {"shared": metadata.shared}}

    def _arguments(self, name: str, type_: str, value: Any, maps: Iterator[Any]) -> list[Any]:
        if type_.startswith("tensordesc"):
            return self._descriptor(name, value, next(maps, None))
        if (tensor := _tensor_of(value)) is not None:
            return [self._pointer(name, tensor.data_ptr(), tensor.untyped_storage())]
        if type_.startswith("*") and hasattr(value, "data_ptr"):
            raise _NotModelled(f"Its argument {name} is no PyTorch tensor with memory of its own")
        if type_.startswith("*") or type_ in ("i64", "u64"):
            return [self._pointer(name, int(value or 0))]
        if type_ not in _NUMBERS:
            raise _NotModelled(f"Its argument {name} is a {type_}, and that is not modelled")
        return [{"dtype": _NUMBERS[type_], "value": float(value) if "f" in type_ else int(value)}]

    def _pointer(self, name: str, address: int, storage: Any = None) -> str | int:
        """A number is a pointer too, if it lies in a tensor whose address the program has taken."""
        if storage is None:
            owners = (own for own in pointed_to if 0 <= address - own.data_ptr() < own.nbytes())
            if (storage := next(owners, None)) is not None:
                self._include(name, storage, pointed_to[storage])
        if storage not in self._buffers:
            return address
        name, dtype = self._buffers[storage]
        offset, rest = divmod(address - storage.data_ptr(), dtype.itemsize)
        if rest:
            raise _NotModelled(f"A pointer into {name} is not at an element, and that is not modelled")
        return f"{name} + {offset}"

    def _descriptor(self, name: str, given: Any, compiled: dict[str, Any] | None) -> list[Any]:
        base, sizes = given.base, [*map(int, given.shape), *map(int, given.strides)]
        pointer = self._pointer(name, base.data_ptr(), base.untyped_storage())
        if compiled is None:  # Before sm_90, Triton makes plain loads and stores of it.
            return [pointer, *sizes, int(given.padding == "nan"), int(given.round_f32_to_tf32), *sizes]
        buffer, dtype = self._buffers[base.untyped_storage()]
        if (
            given.padding == "nan"
            or compiled["fp4_padded"]
            or compiled.get("is_im2col")
            or dtype != base.dtype
        ):
            raise _NotModelled(
                f"The descriptor {name} pads, gathers or changes the dtype, and that is not modelled"
            )
        tensor_map = {
            "tensor": buffer,
            "offset": base.storage_offset(),
            "shape": sizes[: len(given.shape)],
            "strides": sizes[len(given.shape) :],
            "box": list(compiled["block_size"]),
            "swizzle": _SWIZZLE_BYTES[compiled["swizzle"]],
        }
        return [tensor_map, *sizes]

    def _buffer(self, name: str, storage: Any, dtype: Any) -> dict[str, Any]:
        """Floats may be anything. Integers steer the kernel, so they are what they really were."""
        raw, spelled = bytes_of(storage), str(dtype).removeprefix("torch.")
        if dtype.is_complex:
            raise _NotModelled(f"{name} is complex, and that is not modelled")
        if spelled not in _FLOATS and "int" not in spelled:  # such as bool, and the rarer 8-bit floats
            spelled = "uint8"
        table = {"dtype": spelled, "count": len(raw) // dtype.itemsize, "role": "inout"}
        if storage in from_empty and bool((raw == UNWRITTEN_BYTE).all()):
            return table | {"role": "output"}
        if dtype.is_floating_point:
            return table
        values = raw[: len(raw) // dtype.itemsize * dtype.itemsize].numpy().view(spelled)
        if dtype.itemsize == 8 and len(values) <= _MAX_POINTERS and values.max() >> 32:
            entries = [self._pointer(f"{name}_{index}", int(value)) for index, value in enumerate(values)]
            return table | {"values": entries}
        if values.min() == values.max():
            return table | {"min": int(values[0]), "max": int(values[0])}
        if values.nbytes > _MAX_VALUES_BYTES:
            raise _NotModelled(f"{name} holds more than {_MAX_VALUES_BYTES >> 20} MiB of integers")
        self._files[f"{name}.bin"] = values.tobytes()
        return table | {"values": f"{name}.bin"}


def _caller() -> str:
    """The line of the program that made the launch."""
    import triton

    own = tuple(str(Path(file).parent) + os.sep for file in (triton.__file__, __file__))
    frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(own))
    return f"{Path(frame.filename).name}:{frame.lineno}"
