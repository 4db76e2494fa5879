"""The predicate of a report, format version 1. As for certificates: add fields with defaults, change none."""

from typing import Literal

from msgspec import Struct

from basalt_cert.certificate.fitness import Fitness
from basalt_cert.certificate.model import Score, Source, VendorScore
from basalt_cert.judge.results import Record, Severity, Sparse, Verdict, Witness


class ListedSource(Source, frozen=True, kw_only=True):
    complete: bool
    stands: bool  # False once newer certificates have replaced all that it says


class Entry(Score, frozen=True, kw_only=True):
    """One stack on one device, or the code that one certificate audited or proved."""

    vendor: str
    model: str
    source: int  # a place in `sources`


class Problem(Sparse, frozen=True, kw_only=True):
    """A check that went wrong in the same way on devices of one model."""

    op: str
    dtype: str
    verdict: Verdict
    diagnosis: str
    entries: tuple[int, ...]  # places in `entries`
    witness: Witness | None = None  # from the first of them
    source: int | None = None  # of that witness, where it is not that entry's own


class Subject(Score, frozen=True, kw_only=True):
    """One stack on all devices of one model, under one contract."""

    devices: int
    problems: tuple[Problem, ...]


class Cell(Score, frozen=True, kw_only=True):
    """One vendor under one contract, which `name` gives."""

    vendor: str
    verdict: Verdict
    subjects: tuple[Subject, ...]


class Rank(Score, frozen=True, kw_only=True):
    """A vendor's score on the checks that every ranked vendor ran."""

    rank: int


class OddDevice(Record, frozen=True):
    entry: int
    peers: int  # the devices of its model and software, itself included
    checks: tuple[str, ...]  # those in which its bits are not the majority's
    variables: tuple[str, ...]  # those that it sets otherwise than the majority, which may be why


class Node(Sparse, frozen=True, kw_only=True):
    name: str
    status: Literal["certified", "unreachable", "timed_out", "failed", "key_changed", "interrupted"]
    detail: str = ""
    certificate: str = ""  # its file, from the report's folder
    earlier: str = ""  # the certificate that stands, from an earlier try, if this one gave none

    @property
    def standing(self) -> str:
        return self.certificate if self.status == "certified" else self.earlier


class Fleet(Record, frozen=True):
    seed: int
    arguments: tuple[str, ...]  # what every node's kcert was given
    nodes: tuple[Node, ...]

    @property
    def missing(self) -> list[Node]:
        return [node for node in self.nodes if node.status != "certified"]


class OpResult(Struct, frozen=True, array_like=True):
    """The gravest of one op's checks on one machine."""

    verdict: Verdict
    severity: Severity | None
    dtypes: tuple[str, ...]  # in which it failed


class Machine(Record, frozen=True):
    """One stack on all devices of one model."""

    name: str
    fitness: tuple[Fitness, ...]
    ops: dict[str, OpResult]


class SharedFailure(Record, frozen=True):
    """One that every machine with this library has, and that is therefore the library's."""

    library: str
    op: str
    dtypes: tuple[str, ...]
    severity: Severity | None
    diagnosis: str


class SideBySide(Record, frozen=True):
    machines: tuple[Machine, ...] = ()
    shared: tuple[SharedFailure, ...] = ()


class Report(Record, frozen=True):
    kcert: str
    created: str
    vendors: tuple[VendorScore, ...]
    ranking: tuple[Rank, ...]
    shared_checks: int
    odd_devices: tuple[OddDevice, ...]
    fleet: Fleet | None
    contracts: dict[str, str]  # titles by ID
    grid: tuple[Cell, ...]
    entries: tuple[Entry, ...]
    sources: tuple[ListedSource, ...]
    duplicates: int
    public_key: str = ""
    side_by_side: SideBySide = SideBySide()
