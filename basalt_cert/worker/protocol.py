"""What passes between kcert and its workers: MessagePack, so that a reply can never run code here."""

import struct
from enum import StrEnum, auto
from typing import IO, Any, TypeAlias

import msgspec
from msgspec import Struct

from basalt_cert.devices.model import Device
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.ops.domain import Domain, Layout
from basalt_cert.stacks.model import Form, StackSpec
from basalt_cert.trials.recorded import Packed, Recorded, Share, Weights
from basalt_cert.user_files import Dependencies

_LENGTH = struct.Struct("<Q")


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Padding(Struct, frozen=True):
    """Puts a call's real values at the far end of tensors of over 2^31 elements."""

    count: int  # of slices of zeros before them
    axes: dict[int, int]  # along which each operand is padded, by its place
    indices: tuple[int, ...]  # the places of the operands that point along that axis, and so move too


class Call(Struct, frozen=True, omit_defaults=True):
    """Inputs only: the worker never sees a case's ID, its seed or its expected result."""

    op: str
    args: tuple[Any, ...]  # in a batch, an array is a list that holds its place in `arrays`
    layout: Layout = "dense"
    schedule: str | None = None
    inspect: bool = False  # look at the inputs and their guard bands afterwards
    watch: bool = False  # read the latest results again
    in_place: bool = False  # refill the previous call's buffers and pass the same objects
    keep: bool = False  # for `Repeat`
    indexed: bool = False  # its first operand is a table, whose guard bands must reach past any bad index
    padding: Padding | None = None


class Discover(Message, frozen=True):
    library: str


class TryDevice(Message, frozen=True):
    device: Device


class Preload(Message, frozen=True):
    """Start on a stack file's imports now. It has no reply: any mistake is reported by `Load`."""

    path: str


class Load(Message, frozen=True):
    slot: int
    spec: StackSpec
    device: Device
    forms: dict[str, Form]


class Batch(Message, frozen=True):
    """Each call is answered as soon as it is made, so that a crash or a hang is laid at the right one."""

    slot: int
    arrays: list[Packed]
    calls: list[Call]


class Repeat(Message, frozen=True):
    """Make the kept call again and again, until a result has other bits or the time is up."""

    slot: int
    seconds: float


class Describe(Message, frozen=True):
    slot: int


class RunModel(Message, frozen=True):
    """Answered by a `Recorded` for each call that the model makes, and then by `ModelEnd`."""

    path: str
    device: Device
    runtime: StackSpec | None = None  # of an ONNX file
    seed: int = 0


class ListOwnOps(Message, frozen=True):
    op_set: str  # aten or onnx


class RunOwnOp(Message, frozen=True):
    """Answered as `RunModel` is."""

    spec: StackSpec
    device: Device
    op: str
    dtype: str
    level: str
    seed: int


class RunGenerated(Message, frozen=True):
    """The source defines `run`, which takes those arrays, and returns one."""

    source: str
    arrays: tuple[Packed, ...]


class Names(Message, frozen=True):
    names: tuple[str, ...]


class Devices(Message, frozen=True):
    devices: tuple[Device, ...] = ()


class Loaded(Message, frozen=True):
    checks: frozenset[tuple[str, str]]  # pairs of op and dtype
    on_host: bool
    arrays: str
    versions: dict[str, str]
    declarations: tuple[Declaration, ...]
    schedules: dict[str, tuple[str, ...]]
    domains: dict[str, Domain]
    layouts: tuple[str, ...]
    has_guards: bool
    holds_empty_tensors: bool
    ranks: int
    index_bits: int
    compiles_each_shape: bool
    hints: tuple[str, ...]


class Described(Message, frozen=True):
    """What a stack has come to depend on by now. Libraries are loaded as they are first used."""

    dependencies: Dependencies | None
    libraries: dict[str, str]


class Status(StrEnum):
    RETURNED = auto()
    RAISED = auto()
    MALFORMED = auto()
    DECLINED = auto()  # it raised NotImplementedError
    ABSENT = auto()  # a backward pass that the library cannot derive
    NO_ROOM = auto()
    FIXED = auto()  # a solution that takes only its problem's shapes


class Outcome(Message, frozen=True):
    status: Status
    results: tuple[Packed, ...] = ()
    text: str = ""
    traceback: str = ""
    changed_inputs: tuple[str, ...] = ()
    broken_guard: str = ""
    changed_earlier: bool = False
    spoiled: bool = False  # the device is unusable until the worker is replaced; the batch ends here
    configurations: tuple[str, ...] = ()  # that Triton's autotuner had to choose from


class Repeated(Message, frozen=True):
    calls: int
    odd: Outcome | None = None  # of the last call, if it was not like the kept one


class ModelEnd(Message, frozen=True):
    dependencies: Dependencies | None = None
    problem: str = ""
    past_limit: int = 0  # calls that were like earlier ones, and were not reported


class Trouble(Message, frozen=True):
    text: str
    kind: str = "DeviceError"  # the name of an exception in errors.py


Request: TypeAlias = (
    Discover
    | TryDevice
    | Preload
    | Load
    | Batch
    | Repeat
    | Describe
    | RunModel
    | ListOwnOps
    | RunOwnOp
    | RunGenerated
)
Reply: TypeAlias = (
    Devices
    | Loaded
    | Described
    | Outcome
    | Repeated
    | Recorded
    | Share
    | Weights
    | ModelEnd
    | Names
    | Trouble
)


def send(pipe: IO[bytes], message: Struct) -> None:
    body = msgspec.msgpack.encode(message)
    pipe.write(_LENGTH.pack(len(body)) + body)
    pipe.flush()


def receive(pipe: IO[bytes], decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    header = pipe.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise EOFError
    return decoder.decode(pipe.read(*_LENGTH.unpack(header)))
