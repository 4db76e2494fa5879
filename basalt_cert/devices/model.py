"""A device as discovery describes it, and the runtime on which portable kernels run."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import FNUZ_DTYPES, Array

HOST = "cpu"

Extent = tuple[int, ...]  # of a launch, in up to three dimensions


class Device(Struct, frozen=True, kw_only=True):
    id: str  # cuda:0, opencl:1, cpu; torch-mps:0 or jax-tpu:0 where only a framework reaches it
    name: str
    maker: str = ""  # as the driver spells it
    kind: str = "gpu"  # or cpu, accelerator
    driver: str = ""
    uuid: str = ""
    details: dict[str, str] = {}
    declarations: tuple[Declaration, ...] = ()  # from the device's own query
    problem: str = ""  # why it cannot be used, and the mend
    also: tuple[str, ...] = ()  # the IDs under which frameworks find the same card

    @property
    def backend(self) -> str:
        return self.id.partition(":")[0].partition("-")[0]

    @property
    def index(self) -> int:
        return int(self.id.partition(":")[2] or 0)

    @property
    def is_exclusive(self) -> bool:
        """Whether it takes one process at a time."""
        return self.backend in ("torch", "jax") or self.details.get("compute mode") == "exclusive"

    @property
    def own_dtypes(self) -> tuple[str, ...]:
        """The optional ones that its matrix units compute in."""
        return FNUZ_DTYPES if self.details.get("architecture", "").startswith("gfx94") else ()

    @property
    def ids(self) -> tuple[str, ...]:
        return self.id, *self.also

    def is_found_by(self, framework: str) -> bool:
        return any(each.startswith(f"{framework}-") for each in self.ids)

    @property
    def is_stand_in(self) -> bool:
        return "stand-in" in self.details

    def framework_name(self, framework: str) -> str:
        """What that framework calls it; "cpu" if the framework does not reach it."""
        for each in self.ids:
            if each.startswith(f"{framework}-"):
                return each.removeprefix(f"{framework}-")
        if self.backend != "cuda":
            return HOST
        return f"gpu:{self.index}" if framework == "jax" else self.id  # JAX's `cuda` leaves AMD's cards out.


class Runtime(Protocol):
    """What CUDA and OpenCL have in common. Queues are numbered, and each runs in order."""

    max_group: int

    def __hash__(self) -> int: ...

    def build(self, source: str, options: Sequence[str] = ()) -> Any: ...

    def group_limit(self, program: Any, kernel: str) -> int:
        """The largest work group for that kernel. Its registers may make it smaller than `max_group`."""

    def upload(self, host: Array) -> Any: ...

    def write(self, buffer: Any, host: Array) -> None: ...

    def pointer(self, buffer: Any, start: int) -> Any:
        """A kernel argument that points `start` bytes into the buffer."""

    def download(self, buffer: Any) -> Array:
        """The buffer's bytes, once the work on queue 0 is done."""

    def launch(
        self, program: Any, kernel: str, groups: Extent, group: Extent, args: Sequence[Any], queue: int = 0
    ) -> None: ...

    def copy(
        self, target: Any, target_at: int, source: Any, source_at: int, size: int, queue: int
    ) -> None: ...

    def wait(self, queue: int, on: Sequence[int]) -> None:
        """Hold back later work on `queue` until what is now on those queues is done."""

    def versions(self) -> dict[str, str]: ...
