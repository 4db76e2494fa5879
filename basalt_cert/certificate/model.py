"""The predicate of a certificate, format version 1.

Stored certificates must open in every later release: add fields with defaults, and never change one.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from msgspec import Struct, field

from basalt_cert.devices.model import Device
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.proofs.model import Proof
from basalt_cert.sass import model as sass

Verdict: TypeAlias = Literal["pass", "fail", "error", "uncalibrated", "unsupported", "not_run"]
Role: TypeAlias = Literal["baseline", "bad", "good"]
Evidence: TypeAlias = Literal["tested", "audited", "static"]
EventKind: TypeAlias = Literal["transient", "repeatable", "error"]
Traits: TypeAlias = dict[str, float | int | str]

WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "uncalibrated", "pass", "not_run", "unsupported")
JUDGED: tuple[Verdict, ...] = ("pass", "fail", "error")
WRONG: tuple[Verdict, ...] = ("fail", "error")
USER_KERNELS = "User kernels"


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index, default="not_run")


class Record(Struct, frozen=True, kw_only=True):
    pass


class Sparse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For records that come by the hundred."""


class Value(Sparse, frozen=True):
    decimal: str
    hex: str
    bits: str = ""


class Witness(Sparse, frozen=True, kw_only=True):
    case: str
    fault: str
    detail: str
    cell: tuple[int, ...] = ()
    observed: Value | None = None
    expected: Value | None = None
    bound: str = ""
    boundary: str = ""
    shrunk_from: str = ""
    after_case: str = ""  # for an inconsistency: the case that gave the other answer
    calls_before: int = 0  # for faults that need a warm process


class Check(Sparse, frozen=True, kw_only=True):
    op: str
    dtype: str
    verdict: Verdict
    diagnosis: str
    cases: int = 0  # that were run and judged
    failed: int = 0
    declined: int = 0
    vacuous: int = 0  # left out, since zeros would have passed them
    withheld: int = 0  # left out: they could stray on a GPU, or need more than the machine has
    relied_on: tuple[str, ...] = ()  # the weaker declarations without which it would have failed
    worst_ratio: float | Literal["inf"] | None = None  # residual over bound
    inputs_digest: str = ""
    outputs_digest: str = ""
    fixed_inputs_digest: str = ""
    fixed_outputs_digest: str = ""
    observed: dict[str, str] = field(default_factory=dict)
    witness: Witness | None = None


class CalibrationKernel(Sparse, frozen=True, kw_only=True):
    role: Role
    name: str
    device: str
    smoke: Verdict
    contract: Verdict
    mechanism: str = ""
    digest: str = ""  # of a user's own file
    case: str = ""  # the first that it failed


class Calibration(Record, frozen=True):
    baseline: Verdict = "not_run"
    bad: Verdict = "not_run"
    good: Verdict = "not_run"
    calibrated: bool = False
    note: str = ""
    kernels: tuple[CalibrationKernel, ...] = ()


class ContractResult(Record, frozen=True):
    id: str
    verdict: Verdict
    calibration: Calibration
    checks: tuple[Check, ...]


class StackRecord(Record, frozen=True):
    name: str
    origin: Literal["portable", "library", "user"]
    digest: str = ""  # of the stack file, or of the portable kernels' source
    versions: dict[str, str] = field(default_factory=dict)
    declarations: tuple[Declaration, ...] = ()


class Run(Record, frozen=True):
    vendor: str  # the maker of the silicon
    device: Device
    stack: StackRecord
    contracts: tuple[ContractResult, ...]
    coarse: bool = False  # it compiles once for each shape, and so was given fewer
    fingerprint: dict[str, Traits] = field(default_factory=dict)  # by op and dtype, as "matmul.float32"

    @property
    def title(self) -> str:
        return f"{self.stack.name} on {self.device.id}"

    def checks(self) -> Iterator[tuple[str, Check]]:
        return ((contract.id, check) for contract in self.contracts for check in contract.checks)


class Audit(Record, frozen=True):
    """The machine code found for one architecture."""

    arch: str
    verdict: sass.Verdict  # the worst among the files
    calibration: sass.Calibration | None
    files: tuple[sass.FileAudit, ...]

    @property
    def title(self) -> str:
        return "SASS audit" if self.arch == "all" else f"SASS audit for {self.arch}"

    @property
    def calibrated(self) -> bool:
        return bool(self.calibration and self.calibration.holds)


class Event(Record, frozen=True):
    """One wrong result of a soak, or one crash or hang."""

    kind: EventKind
    seconds: float  # since the start
    dtype: str
    witness: Witness


class Soak(Record, frozen=True):
    vendor: str
    device: Device
    stack: StackRecord
    seconds: float
    calls: dict[str, int]  # the products whose every cell was checked, by dtype
    operations: float  # the multiplications and additions in them
    events: tuple[Event, ...]

    @property
    def title(self) -> str:
        return f"soak of {self.stack.name} on {self.device.id}"


class Score(Record, frozen=True):
    name: str
    pass_percent: float | None
    strict_percent: float | None
    coverage_percent: float
    counts: dict[str, int]


class VendorScore(Score, frozen=True, kw_only=True):
    portable_only: bool  # none of the vendor's libraries ran, only kcert's kernels through its compiler
    evidence: tuple[Evidence, ...]
    parts: tuple[Score, ...]


class ContractRecord(Record, frozen=True):
    id: str
    version: int
    title: str
    promise: str
    bound: str
    digest: str
    shipped: bool


class Environment(Record, frozen=True):
    node: str  # KCERT_NODE, or else the host's name
    system: str
    versions: dict[str, str]  # of what judged; each stack lists its own
    variables: dict[str, str]


class Predicate(Record, frozen=True):
    kcert: str
    created: str
    seconds: float
    level: str
    seed: int
    complete: bool
    partial_because: tuple[str, ...]
    vendors: tuple[VendorScore, ...]
    environment: Environment
    contracts: tuple[ContractRecord, ...]
    profiles: dict[str, str]
    runs: tuple[Run, ...]
    audits: tuple[Audit, ...] = ()
    audit_note: str = ""  # why nothing was audited, or why for this architecture
    proofs: tuple[Proof, ...] = ()
    soaks: tuple[Soak, ...] = ()
    public_key: str = ""


class Source(Record, frozen=True):
    """A certificate, as a comparison or a report names it."""

    name: str  # the file's, with no folder
    created: str
    node: str
    digest: str  # of the signed statement
    file_sha256: str
    signer: str
    trusted: bool
