"""The SASS audit as a part of a run."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.certificate.model import Audit
from basalt_cert.contract.model import Level
from basalt_cert.devices.model import Device
from basalt_cert.home import cache_dir
from basalt_cert.privacy import scrub, scrubbed
from basalt_cert.runs.settings import Progress
from basalt_cert.sass.discover import cubins_under, kernel_caches, vendor_libraries
from basalt_cert.sass.model import FileAudit, Verdict

SECONDS: dict[Level, float] = {"quick": 15, "standard": 90, "thorough": 1800}
MAX_FINDINGS = 200  # kept for one file, errors first; its counts are of them all

_NOTHING_FOUND = "No NVIDIA machine code was found, so none was audited."
_WORST_FIRST: tuple[Verdict, ...] = (
    "hazards",
    "corrupt",
    "not_run",
    "partial",
    "unsupported",
    "clean",
    "no_code",
)


def audit_machine(
    given: Sequence[Path], devices: Sequence[Device], level: Level, progress: Progress
) -> tuple[tuple[Audit, ...], str]:
    """The audits, and what a reader should know of their choice. The user's own paths get the time first."""
    architectures = sorted(
        {arch for d in devices if (arch := d.details.get("architecture", "")).startswith("sm_")}
    )
    # The vendor's libraries come first, cuBLAS leading, so that no cache uses up the time before them.
    own_caches = [cache_dir("cubins"), cache_dir("cupy")] if architectures else []
    compiled = (path for folder in (*own_caches, *kernel_caches()) for path in cubins_under(folder))
    found = list(dict.fromkeys([*vendor_libraries(), *compiled]))
    if not given and not found:
        return (), _NOTHING_FOUND

    from basalt_cert.sass.audit import newest_common_arch

    deadline, note = time.monotonic() + SECONDS[level], ""
    if not architectures and found:
        architectures = list(filter(None, [newest_common_arch(found)]))
        chosen = "".join(architectures) or "every architecture"
        note = f"There is no NVIDIA device, so what is installed was audited for {chosen}."
    # A file that the user names is audited for whatever it holds: it may be meant for another machine.
    jobs: list[tuple[Sequence[Path], str | None]] = [(given, None)]
    jobs += [(found, arch or None) for arch in architectures or [""]]
    audits = [_audit(paths, arch, deadline, progress) for paths, arch in jobs if paths]
    if not any(audit.files for audit in audits):
        note = _NOTHING_FOUND
    return tuple(audit for audit in audits if audit.files), note


def _audit(paths: Sequence[Path], arch: str | None, deadline: float, progress: Progress) -> Audit:
    from basalt_cert.sass.audit import audit_paths
    from basalt_cert.sass.calibrate import calibrate

    files = audit_paths(paths, arch, max(deadline - time.monotonic(), 0), progress)
    if arch:  # Code for other cards alone is no concern of this one's.
        files = [file for file in files if file.verdict != "no_code"]
    # From clean files if there are any, since the shipped kernel must be right.
    judged = [
        file.path for wanted in ("clean", "partial", "hazards") for file in files if file.verdict == wanted
    ]
    calibration = calibrate(judged, arch) if judged else None
    return Audit(
        arch=arch or "all",
        verdict=min((file.verdict for file in files), key=_WORST_FIRST.index, default="no_code"),
        calibration=calibration and replace(calibration, path=scrub(calibration.path)),
        files=tuple(map(_for_certificate, files)),
    )


def _for_certificate(file: FileAudit) -> FileAudit:
    findings = sorted(file.findings, key=lambda finding: finding.severity)[:MAX_FINDINGS]
    return replace(file, path=scrub(file.path), problems=scrubbed(file.problems), findings=tuple(findings))
