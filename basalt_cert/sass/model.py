"""What an audit reports. This module is cheap to import."""

from typing import Literal

from msgspec import Struct

Verdict = Literal["clean", "hazards", "partial", "no_code", "unsupported", "corrupt", "not_run"]
Kind = Literal[
    "short_stall",
    "early_overwrite",
    "missing_wait",
    "write_after_write",
    "write_after_read",
    "arming_delay",
    "illegal_control",
    "stale_reuse",
]


class Finding(Struct, frozen=True, kw_only=True):
    """The instruction at `offset` comes too soon after the one at `earlier_offset`."""

    severity: Literal["error", "warning"]
    kind: Kind
    arch: str
    kernel: str
    offset: int
    instruction: str
    message: str
    earlier_offset: int | None = None
    earlier_instruction: str | None = None
    register: str | None = None
    cycles_needed: int | None = None
    cycles_given: int | None = None
    source: str | None = None  # Of `cycles_needed`: measured, published or mined.
    place: str = ""  # Of the cubin, within the file.


class FileAudit(Struct, frozen=True, kw_only=True):
    path: str
    verdict: Verdict
    sha256: str | None = None  # Absent if the file could not be read, or time ran out first.
    architectures: tuple[str, ...] = ()
    kernels: int = 0
    instructions: int = 0
    unchecked: int = 0
    unchecked_names: dict[str, int] = {}  # Instructions and architectures, with their counts.
    errors: int = 0
    warnings: int = 0
    findings: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()  # The parts that could not be read.
    cubins_not_run: int = 0
    # Of the audited instructions alone, so that copies share it however they are named, packed or padded.
    code_sha256: str | None = None


class CubinAudit(Struct, frozen=True, kw_only=True):
    """One cubin's share of a `FileAudit`."""

    arch: int
    supported: bool = True
    kernels: int = 0
    instructions: int = 0
    unchecked: dict[str, int] = {}
    findings: tuple[Finding, ...] = ()
    problem: str | None = None
    code_sha256: str | None = None  # Absent if it holds no instruction.


class Change(Struct, frozen=True, kw_only=True):
    kernel: str
    offset: int
    description: str


class Repair(Struct, frozen=True, kw_only=True):
    """What was added to a cubin's control bits."""

    added_cycles: int  # Of issue, with each instruction counted once.
    added_waits: int
    changes: tuple[Change, ...]


Outcome = Literal["pass", "fail"]


class Calibration(Struct, frozen=True, kw_only=True):
    """The audit, tried on a shipped kernel and on spoilt copies of it. Each must pass or fail as named."""

    path: str
    arch: str
    kernel: str
    baseline: Outcome  # Every stall cut and every wait removed: must fail.
    bad: Outcome  # One stall cut, and one wait removed: `fail` only if each such copy is caught.
    good: Outcome  # As shipped: must pass.
    edits: tuple[str, ...]

    @property
    def holds(self) -> bool:
        return (self.baseline, self.bad, self.good) == ("fail", "fail", "pass")
