"""The predicate of a certificate, format version 1.

Stored certificates must open in every later release: add fields with defaults, and never change one.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from msgspec import field

from basalt_cert.certificate.trace import Trace
from basalt_cert.devices.model import Device
from basalt_cert.judge.results import Calibration, Check, Record, Traits, Verdict, Witness
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.proofs.model import Proof
from basalt_cert.sass import model as sass

Evidence: TypeAlias = Literal["tested", "audited", "static"]
EventKind: TypeAlias = Literal["transient", "repeatable", "error"]

USER_KERNELS = "User kernels"
STAND_IN = "No vendor (stand-in driver)"
SCORING = 3  # the rule by which new certificates are scored; see score.py


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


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
    maker: str = ""  # of the code
    modules: dict[str, str] = field(default_factory=dict)  # the digests of the user's own that it imported
    variables: dict[str, str] = field(default_factory=dict)  # that were set, and may switch what it runs
    place: str = ""  # a digest of a stack file's path, which tells two files of one name apart


class Run(Record, frozen=True):
    vendor: str  # the maker of the silicon
    device: Device
    stack: StackRecord
    contracts: tuple[ContractResult, ...]
    coarse: bool = False  # it compiles once for each shape, and so was given fewer
    fingerprint: dict[str, Traits] = field(default_factory=dict)  # by op and dtype, as "matmul.float32"
    problem: str = ""  # why the stack could not be run at all, which counts against nobody
    # Why the values of a kernel that it offers were not judged, by op and dtype as in the fingerprint.
    inconclusive: dict[str, str] = field(default_factory=dict)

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


class CheckAtShapes(Record, frozen=True):
    contract: str
    shapes: tuple[str, ...]  # as --shape takes them
    check: Check


class ModelRun(Record, frozen=True):
    """A run of a user's program or model. A check is all calls of one ATen op in one dtype."""

    name: str
    vendor: str
    device: Device
    stack: StackRecord
    calls: int  # less views and allocations
    judged: int
    checks: tuple[Check, ...]  # those that failed come first, in the order of their first wrong call
    unjudged: dict[str, int] = field(default_factory=dict)  # by op and reason; any one leaves no conclusion
    # The contracts, on other inputs of the model's shapes. They warn, and count in no score.
    at_shapes: tuple[CheckAtShapes, ...] = ()
    problem: str = ""  # why it did not run to its end, which counts against nobody
    draws: int = 0  # of its calls, those that only draw random numbers, and so have no right result
    past_limit: int = 0  # further calls, of ops and shapes that had been judged, past the limit of calls
    weights: str = ""  # their digest, as the modules were first called
    command: str = ""  # of a program, less its arguments
    runtime: str = ""  # the stack that ran an ONNX file
    trace: Trace | None = None
    fingerprint: dict[str, Traits] = field(default_factory=dict)  # of PyTorch's ops that it uses

    @property
    def title(self) -> str:
        through = f" through {self.runtime}" if self.runtime else ""
        return f"{'program' if self.command else 'model'} {self.name}{through} on {self.device.id}"


class Score(Record, frozen=True):
    name: str
    pass_percent: float | None
    strict_percent: float | None
    coverage_percent: float
    counts: dict[str, int]
    offered_coverage_percent: float | None = None  # of the checks of the ops and dtypes that were offered
    declined: int = 0  # checks of offered ops that were declined, in whole or in part
    excused: int = 0  # checks with cases that a declaration made vacuous
    narrowed: int = 0  # checks of offered ops that were not run, or ran inside a domain


class VendorScore(Score, frozen=True, kw_only=True):
    portable_only: bool  # none of the vendor's libraries ran, only kcert's kernels through its compiler
    evidence: tuple[Evidence, ...]
    parts: tuple[Score, ...]
    code: tuple[str, ...] = ()  # each library behind the score, with its maker


class ContractRecord(Record, frozen=True):
    id: str
    version: int
    title: str
    promise: str
    bound: str
    digest: str
    shipped: bool
    replaces_shipped: bool = False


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
    scoring: int = 1
    own_ops: dict[str, str] = field(default_factory=dict)  # the names of the user's ops files, by digest

    models: tuple[ModelRun, ...] = ()

    @property
    def tested(self) -> list[Run | Soak | ModelRun]:
        return [*self.runs, *self.soaks, *self.models]

    @property
    def unjudged(self) -> set[str]:
        """The kernels and the calls of models that should have been judged, and were not."""
        return {
            *(kernel for run in self.runs for kernel in run.inconclusive),
            *(call for model in self.models for call in (*model.unjudged, model.problem) if call),
        }

    @property
    def was_interrupted(self) -> bool:
        return any(reason.startswith("it was interrupted") for reason in self.partial_because)


class Source(Record, frozen=True):
    """A certificate, as a comparison or a report names it."""

    name: str  # the file's, with no folder
    created: str
    node: str
    digest: str  # of the signed statement
    file_sha256: str
    signer: str
    trusted: bool
