"""A device as discovery describes it, and the runtime on which portable kernels run."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array

HOST = "cpu"


class Device(Struct, frozen=True, kw_only=True):
    id: str  # cuda:0, opencl:1, cpu
    name: str
    maker: str = ""  # as the driver spells it
    kind: str = "gpu"  # or cpu, accelerator
    driver: str = ""
    uuid: str = ""
    details: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    declarations: tuple[Declaration, ...] = ()  # from the device's own query
    problem: str = ""  # why it cannot be used, and the mend

    @property
    def backend(self) -> str:
        return self.id.partition(":")[0]

    @property
    def index(self) -> int:
        return int(self.id.partition(":")[2] or 0)


class Runtime(Protocol):
    """What CUDA and OpenCL have in common. Queues are numbered, and each runs in order."""

    max_group: int

    def build(self, source: str) -> Any: ...

    def upload(self, host: Array) -> Any: ...

    def write(self, buffer: Any, host: Array) -> None: ...

    def download(self, buffer: Any) -> Array:
        """The buffer's bytes, once the work on queue 0 is done."""

    def launch(
        self, program: Any, kernel: str, groups: int, group: int, args: Sequence[Any], queue: int = 0
    ) -> None: ...

    def copy(
        self, target: Any, target_at: int, source: Any, source_at: int, size: int, queue: int
    ) -> None: ...

    def wait(self, queue: int, on: Sequence[int]) -> None:
        """Hold back later work on `queue` until what is now on those queues is done."""

    def versions(self) -> dict[str, str]: ...
