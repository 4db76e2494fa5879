"""Adds up the results of cubins into that of a file, and those of files into that of a folder."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.sass.cubin import Cubin, arch_name, parse_arch
from basalt_cert.sass.model import CubinAudit, FileAudit, Verdict


def code_digest(cubin: Cubin) -> str | None:
    return _digest_of_set(hashlib.sha256(kernel.code).hexdigest() for kernel in cubin.kernels if kernel.code)


def placed(place: str, problem: str) -> str:
    return f"{place}: {problem}" if place else problem


def file_summary(
    path: Path, cubins: Sequence[tuple[str, CubinAudit | None]], problems: Sequence[str], is_listed: bool
) -> FileAudit:
    """`cubins` has the place of each, and its result unless time ran out. So may the listing itself."""
    parts = [(place, _as_file(cubin)) for place, cubin in cubins]
    total = _total(path, parts)
    total = replace(total, problems=(*problems, *total.problems))
    return replace(total, verdict=_verdict(total, is_listed))


def folder_summary(folder: Path, files: Sequence[FileAudit]) -> FileAudit:
    total = _total(folder, [(str(Path(file.path).relative_to(folder)), file) for file in files])
    is_listed = all(file.verdict != "not_run" for file in files)
    sha256 = _digest_of_set(file.sha256 for file in files) if is_listed else None
    return replace(total, verdict=_verdict(total, is_listed), sha256=sha256)


def _as_file(cubin: CubinAudit | None) -> FileAudit:
    if cubin is None:
        return FileAudit(path="", verdict="not_run", cubins_not_run=1)
    return FileAudit(
        path="",
        verdict="not_run",
        architectures=(arch_name(cubin.arch),) if cubin.supported and cubin.instructions else (),
        kernels=cubin.kernels,
        instructions=cubin.instructions,
        unchecked_names=cubin.unchecked,
        findings=cubin.findings,
        problems=(cubin.problem,) if cubin.problem else (),
        code_sha256=cubin.code_sha256,
    )


def _total(path: Path, parts: Sequence[tuple[str, FileAudit]]) -> FileAudit:
    """With no verdict yet."""
    unchecked: Counter[str] = Counter()
    for _, part in parts:
        unchecked.update(part.unchecked_names)
    findings = [
        replace(finding, place=", ".join(filter(None, (place, finding.place))))
        for place, part in parts
        for finding in part.findings
    ]
    errors = sum(finding.severity == "error" for finding in findings)
    return FileAudit(
        path=str(path),
        verdict="not_run",
        architectures=tuple(
            sorted({arch for _, part in parts for arch in part.architectures}, key=parse_arch)
        ),
        kernels=sum(part.kernels for _, part in parts),
        instructions=sum(part.instructions for _, part in parts),
        unchecked=unchecked.total(),
        unchecked_names=dict(unchecked.most_common()),
        errors=errors,
        warnings=len(findings) - errors,
        findings=tuple(findings),
        problems=tuple(placed(place, problem) for place, part in parts for problem in part.problems),
        cubins_not_run=sum(part.cubins_not_run for _, part in parts),
        code_sha256=_digest_of_set(part.code_sha256 for _, part in parts),
    )


def _digest_of_set(members: Iterable[str | None]) -> str | None:
    """Order and repeats do not count, and a digest that stands alone stays as it is."""
    distinct = sorted(set(filter(None, members)))
    if len(distinct) < 2:
        return distinct[0] if distinct else None
    return hashlib.sha256(" ".join(distinct).encode()).hexdigest()


def _verdict(audit: FileAudit, is_listed: bool) -> Verdict:
    if audit.errors:
        return "hazards"
    if audit.problems:
        return "corrupt"
    if audit.cubins_not_run or not is_listed:
        return "not_run"
    if not audit.instructions:
        return "no_code"
    if not audit.architectures:
        return "unsupported"
    return "partial" if audit.unchecked else "clean"
