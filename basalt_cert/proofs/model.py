"""What every prover returns. Certificates store these, so add fields with defaults and never change one."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

ProofVerdict: TypeAlias = Literal["proved", "tested", "refuted", "unknown", "refused"]


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    message: str
    where: str = ""  # file name and line
    witness: dict[str, Any] = field(default_factory=dict)  # JSON data; no NaN, Inf or integer past 2^53


class Proof(Struct, frozen=True, kw_only=True):
    file: str
    kind: str
    verdict: ProofVerdict
    summary: str
    assumptions: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    sources: dict[str, str] = field(default_factory=dict)  # SHA-256 by name, relative to the proof file
    seconds: float = 0.0
