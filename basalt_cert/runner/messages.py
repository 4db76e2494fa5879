"""What passes between kcert and its worker: MessagePack, so that a reply can never run code here."""

import struct
from typing import IO, Any, Literal, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct

from basalt_cert.contract.model import Layout
from basalt_cert.devices.model import Device
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array, name_of, storage
from basalt_cert.stacks.model import StackSpec

_LENGTH = struct.Struct("<Q")


class Message(Struct, frozen=True, tag=True):
    pass


class Packed(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "Packed":
        return cls(name_of(array.dtype), array.shape, array.tobytes())

    def array(self) -> Array:
        return np.frombuffer(self.data, storage(self.dtype)).reshape(self.shape)


class Discover(Message, frozen=True):
    backend: str


class TryDevice(Message, frozen=True):
    device: Device


class Load(Message, frozen=True):
    slot: int
    spec: StackSpec
    device: Device


class Call(Message, frozen=True):
    """Inputs only: the worker never sees a case's ID, its seed or its expected result."""

    slot: int
    op: str
    args: tuple[Packed | float | int | str | None, ...]
    result_dtype: str
    layout: Layout = "dense"
    schedule: str | None = None
    inspect: bool = False  # look at the inputs and their guard bands afterwards
    watch: bool = False  # read the latest results again
    in_place: bool = False  # refill the previous call's buffers and pass the same objects
    keep: bool = False  # for `Repeat`


class Repeat(Message, frozen=True):
    """Make the kept call again and again, until a result has other bits or the time is up."""

    slot: int
    seconds: float


class Devices(Message, frozen=True):
    devices: tuple[Device, ...] = ()


class Loaded(Message, frozen=True):
    checks: frozenset[tuple[str, str]]  # pairs of op and dtype
    on_host: bool
    arrays: str
    versions: dict[str, str]
    declarations: tuple[Declaration, ...]
    schedules: dict[str, tuple[str, ...]]
    ranks: int
    index_bits: int
    compiles_each_shape: bool


class Outcome(Message, frozen=True):
    status: Literal["returned", "raised", "declined", "withheld", "malformed"]
    result: Packed | None = None
    text: str = ""
    changed_input: str = ""
    broken_guard: str = ""
    changed_earlier: bool = False
    spoiled: bool = False  # the device is unusable until the worker is replaced


class Repeated(Message, frozen=True):
    calls: int
    odd: Outcome | None = None  # of the last call, if it was not like the kept one


class Trouble(Message, frozen=True):
    text: str
    users_fault: bool = False


Request: TypeAlias = Discover | TryDevice | Load | Call | Repeat
Reply: TypeAlias = Devices | Loaded | Outcome | Repeated | Trouble


def send(pipe: IO[bytes], message: Message) -> None:
    body = msgspec.msgpack.encode(message)
    pipe.write(_LENGTH.pack(len(body)) + body)
    pipe.flush()


def receive(pipe: IO[bytes], decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    header = pipe.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise EOFError
    return decoder.decode(pipe.read(*_LENGTH.unpack(header)))
