"""What a proof file of the kind `equivalence` or `safety` says of one shape. `reading.py` fills these in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct
from msgspec.json import schema

from basalt_cert.numerics.formats import format_name
from basalt_cert.proofs.ptx.terms import WIDTH
from basalt_cert.proofs.ranges import Range

KINDS = {
    **{"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64"},
    **{"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"},
    **{f"{sign}int{bits}": f"b{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
MAX_PTX_BYTES = 64 << 20
MAX_SHARED_BYTES = 227 << 10
MAX_LAUNCHES = 64
MAX_INCLUDE_FOLDERS = 64


def _whole(**limits: Any) -> Any:
    return Annotated[int, Meta(**limits)] | str


def _schema_of(model: type) -> Any:
    return schema(model)["$defs"][model.__name__]


# A file, and so its schema, may have an expression for a size. It is a number before a model is filled in.
if TYPE_CHECKING:
    Whole = int
    Count = int
    Size = int
    Axis = int
    SharedBytes = int
    Repeats = int
    Scalar = int | float
else:
    Whole, Count, Size, Axis = _whole(), _whole(ge=1), _whole(ge=1, lt=1 << 31), _whole(ge=1, lt=1 << 32)
    SharedBytes, Repeats = _whole(ge=0, le=MAX_SHARED_BYTES), _whole(ge=1, le=1 << 15)
    Scalar = int | float | str
Extent = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=3)]
Axes = Annotated[tuple[Axis, ...], Meta(min_length=1, max_length=5)]


def dtype_named(spelling: str) -> str:
    return format_name(spelling, tuple(KINDS))


class Pointer(NamedTuple):
    """Written as `"x + 64"`."""

    buffer: str
    offset: int = 0  # in elements


class Buffer(Struct, frozen=True, forbid_unknown_fields=True):
    dtype: str
    count: Count = 0  # It may be left to `shape` or `values`.
    role: Literal["input", "output", "inout", "scratch"] = "input"
    shape: tuple[Count, ...] | None = None  # as a PyTorch function sees it
    # What is known of an integer input, such as an index:
    min: Whole | None = None
    max: Whole | None = None
    distinct: bool = False
    sorted: bool = False
    values: Annotated[Any, Meta(extra_json_schema={"type": ["array", "string"]})] = None

    @property
    def kind(self) -> str:
        return KINDS[self.dtype]

    @property
    def is_given(self) -> bool:
        return self.role in ("input", "inout")

    @property
    def is_result(self) -> bool:
        return self.role in ("output", "inout")

    @property
    def contents(self) -> Sequence[int | Pointer]:
        """Empty unless the file gives them."""
        return self.values or ()

    @property
    def range(self) -> tuple[int, int]:
        low = -(1 << WIDTH[self.kind] - 1) if self.dtype.startswith("int") else 0
        high = low + (1 << WIDTH[self.kind]) - 1
        return low if self.min is None else self.min, high if self.max is None else self.max


class Number(Struct, frozen=True, forbid_unknown_fields=True):
    """A number that is neither an `int` nor a `float`, or an array of one number."""

    dtype: str
    value: Scalar
    count: Repeats = 1


class TensorMap(Struct, frozen=True, forbid_unknown_fields=True):
    """A `CUtensorMap` of a buffer. Sizes count elements, and the contiguous axis comes last."""

    tensor: str
    shape: Axes
    box: Axes
    strides: Axes | None = None
    swizzle: Literal[0, 32, 64, 128] = 0
    offset: Whole = 0


# A string is the name of a buffer, and a tuple a structure.
Argument: TypeAlias = "str | int | float | Pointer | Number | TensorMap | tuple[Argument, ...]"
_ARGUMENT = {
    "anyOf": [{"type": ["string", "number", "boolean", "array"]}, _schema_of(Number), _schema_of(TensorMap)]
}


class Launch(Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    kernel: str
    grid: Extent
    block: Extent | None = None  # Triton's PTX states its own
    args: tuple[Annotated[Any, Meta(extra_json_schema=_ARGUMENT)], ...] = ()  # each an `Argument`
    shared: SharedBytes | None = None  # bytes of dynamic shared memory
    arch: Annotated[str, Meta(pattern=r"^sm_\d+[af]?$")] = "sm_80"
    defines: dict[str, str | int | float] = {}
    include: Annotated[tuple[str, ...], Meta(max_length=MAX_INCLUDE_FOLDERS)] = ()


class TorchFunction(Struct, frozen=True, forbid_unknown_fields=True):
    python: str  # as "file.py:function"
    args: tuple[str | bool | int | float, ...]
    results: tuple[str, ...] = ()


Launches: TypeAlias = Launch | Annotated[tuple[Launch, ...], Meta(min_length=1, max_length=MAX_LAUNCHES)]
_REFERENCE = {
    "anyOf": [
        {"$ref": "#/$defs/Launch"},
        {"type": "array", "items": {"$ref": "#/$defs/Launch"}, "minItems": 1, "maxItems": MAX_LAUNCHES},
        _schema_of(TorchFunction),
    ]
}


class Equivalence(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    buffers: dict[str, Buffer]
    reference: Annotated[Any, Meta(extra_json_schema=_REFERENCE)]  # `Launches` or a `TorchFunction`
    candidate: Launches
    ranges: dict[str, Range] = {}

    @property
    def sides(self) -> dict[str, dict[str, Launch]]:
        """Those that are launches."""
        sides = {"reference": self.reference, "candidate": self.candidate}
        return {
            side: keyed(side, each) for side, each in sides.items() if not isinstance(each, TorchFunction)
        }


class Safety(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    buffers: dict[str, Buffer]
    kernel: Launches
    ranges: dict[str, Range] = {}

    @property
    def sides(self) -> dict[str, dict[str, Launch]]:
        return {"kernel": keyed("kernel", self.kernel)}


Spec: TypeAlias = Equivalence | Safety


def keyed(side: str, launches: Launches) -> dict[str, Launch]:
    """The launches in order, by what messages call them."""
    if isinstance(launches, Launch):
        return {side: launches}
    return {f"{side}[{index}]": launch for index, launch in enumerate(launches)}
