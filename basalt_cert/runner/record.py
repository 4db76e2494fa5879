"""Gathers results, and all that they depend on, into a certificate's predicate."""

import os
import platform
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version

from basalt_cert.certificate.model import Audit, ContractRecord, Environment, Predicate, Run, Soak
from basalt_cert.certificate.score import scored
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import Contract
from basalt_cert.devices.profiles import FALLBACK, profiles_for, shipped_profiles
from basalt_cert.proofs.model import Proof
from basalt_cert.runner import ledger
from basalt_cert.runner.privacy import scrub
from basalt_cert.runner.settings import Settings
from basalt_cert.version import __version__


def record(
    created: str,
    seconds: float,
    settings: Settings,
    suite: Sequence[Contract],
    partial_because: Sequence[str],
    *,
    runs: tuple[Run, ...] = (),
    soaks: tuple[Soak, ...] = (),
    audits: tuple[Audit, ...] = (),
    audit_note: str = "",
    proofs: tuple[Proof, ...] = (),
) -> Predicate:
    tested: list[Run | Soak] = [*runs, *soaks]
    profiles = [profile for each in tested for profile in profiles_for(each.device, each.stack.name)]
    unscored = Predicate(
        kcert=__version__,
        created=created,
        seconds=round(seconds, 1),
        level=settings.level,
        seed=settings.seed,
        complete=not partial_because,
        partial_because=tuple(partial_because),
        vendors=(),
        environment=environment(),
        contracts=_contract_records(suite),
        profiles={profile.file: profile.digest for profile in [*profiles, shipped_profiles()[FALLBACK]]},
        runs=runs,
        audits=audits,
        audit_note=audit_note,
        proofs=proofs,
        soaks=soaks,
    )
    return scored(unscored)


def environment() -> Environment:
    # Those of every profile: a stack file may call any library.
    patterns = [pattern for profile in shipped_profiles().values() for pattern in profile.says.environment]
    names = sorted(name for name in os.environ if any(fnmatchcase(name, pattern) for pattern in patterns))
    libraries = {name: version(name) for name in ("numpy", "ml_dtypes")}
    return Environment(
        node=scrub(os.environ.get("KCERT_NODE") or socket.gethostname()),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        versions={"python": platform.python_version(), **libraries},
        variables={name: scrub(os.environ[name]) for name in names},
    )


def _contract_records(suite: Sequence[Contract]) -> tuple[ContractRecord, ...]:
    shipped = {contract.digest for contract in shipped_contracts()}
    for contract in suite:
        if contract.digest not in shipped:
            ledger.remember(contract.digest, contract.path)
    return tuple(
        ContractRecord(
            id=contract.id,
            version=contract.terms.version,
            title=contract.terms.title,
            promise=contract.terms.postcondition.promise,
            bound=contract.terms.tolerance.bound,
            digest=contract.digest,
            shipped=contract.digest in shipped,
        )
        for contract in suite
    )
