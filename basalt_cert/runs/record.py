"""Gathers results, and all that they depend on, into a certificate's predicate."""

import os
import platform
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from basalt_cert.certificate.model import (
    SCORING,
    Audit,
    ContractRecord,
    Environment,
    ModelRun,
    Predicate,
    Run,
    Soak,
)
from basalt_cert.certificate.score import scored
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import Contract
from basalt_cert.devices.profiles import FALLBACK, arithmetic_variables, profiles_for, shipped_profiles
from basalt_cert.files import read_text, text_digest
from basalt_cert.privacy import printable_everywhere, scrub, scrubbed
from basalt_cert.proofs.model import Proof
from basalt_cert.runs import known_files
from basalt_cert.runs.settings import Settings
from basalt_cert.version import __version__


@dataclass(frozen=True)
class Evidence:
    runs: tuple[Run, ...] = ()
    soaks: tuple[Soak, ...] = ()
    audits: tuple[Audit, ...] = ()
    audit_note: str = ""
    proofs: tuple[Proof, ...] = ()
    models: tuple[ModelRun, ...] = ()
    ops_files: tuple[str, ...] = ()


def record(
    created: str,
    seconds: float,
    settings: Settings,
    contracts: tuple[ContractRecord, ...],
    partial_because: Sequence[str],
    evidence: Evidence,
) -> Predicate:
    tested: list[Run | Soak] = [*evidence.runs, *evidence.soaks]
    profiles = [profile for each in tested for profile in profiles_for(each.device, each.stack.name)]
    profiles += [profile for each in evidence.models for profile in profiles_for(each.device, "torch")]
    unscored = Predicate(
        kcert=__version__,
        created=created,
        seconds=round(seconds, 1),
        level=settings.level,
        seed=settings.seed,
        complete=not partial_because,
        partial_because=tuple(map(printable_everywhere, partial_because)),
        vendors=(),
        environment=environment(),
        contracts=contracts,
        profiles={profile.file: profile.digest for profile in [*profiles, shipped_profiles()[FALLBACK]]},
        runs=evidence.runs,
        audits=evidence.audits,
        audit_note=evidence.audit_note,
        proofs=evidence.proofs,
        soaks=evidence.soaks,
        models=evidence.models,
        scoring=SCORING,
        own_ops=dict(_remembered(Path(file)) for file in evidence.ops_files),
    )
    return scored(unscored)


def _remembered(path: Path) -> tuple[str, str]:
    known_files.remember(digest := text_digest(read_text(path)), path)
    return digest, printable_everywhere(path.name)


def environment() -> Environment:
    libraries = {name: version(name) for name in ("numpy", "ml_dtypes")}
    return Environment(
        node=scrub(os.environ.get("KCERT_NODE") or socket.gethostname()),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        versions={"python": platform.python_version(), **libraries},
        variables=scrubbed(arithmetic_variables()),
    )


def contract_records(suite: Sequence[Contract]) -> tuple[ContractRecord, ...]:
    shipped = {contract.digest: contract.id for contract in shipped_contracts()}
    for contract in suite:
        if contract.digest not in shipped:
            known_files.remember(contract.digest, contract.path)
    return tuple(
        ContractRecord(
            id=contract.id,
            version=contract.terms.version,
            title=contract.terms.title,
            promise=contract.terms.postcondition.promise,
            bound=contract.terms.tolerance.bound,
            digest=contract.digest,
            shipped=contract.digest in shipped,
            replaces_shipped=contract.digest not in shipped and contract.id in shipped.values(),
        )
        for contract in suite
    )
