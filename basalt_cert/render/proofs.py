"""Proofs on the terminal."""

import json
from collections.abc import Sequence

from rich.text import Text

from basalt_cert.proofs.model import Finding, Proof, ProofVerdict
from basalt_cert.render.console import console, indented, text

_LABELS: dict[ProofVerdict, tuple[str, str]] = {
    "proved": ("proved", "green"),
    "tested": ("tested", "cyan"),
    "refuted": ("REFUTED", "bold red"),
    "unknown": ("UNKNOWN", "yellow"),
    "refused": ("REFUSED", "yellow"),
}
_MARGIN = 9
_WITNESS_WIDTH = 200


def print_proofs(proofs: Sequence[Proof]) -> None:
    out = console()
    for proof in proofs:
        label, style = _LABELS[proof.verdict]
        about = text(f"  {proof.kind}, {proof.seconds:.1f} s", "dim")
        out.print(Text.assemble((label.ljust(_MARGIN), style), text(proof.file), about), soft_wrap=True)
        lines = [] if any(f.message == proof.summary for f in proof.findings) else [text(proof.summary)]
        lines += [line for finding in proof.findings for line in _finding(finding)]
        if proof.verdict in ("proved", "tested"):
            lines += [text(f"Assumes: {assumption}", "dim") for assumption in proof.assumptions]
        for line in lines:
            out.print(indented(line, _MARGIN))


def _finding(finding: Finding) -> list[Text]:
    place = f" at {finding.where}" if finding.where else ""
    lines = [Text.assemble(text(f"{finding.kind}{place}: ", "bold"), text(finding.message))]
    if finding.witness:
        witness = json.dumps(finding.witness)
        if len(witness) > _WITNESS_WIDTH:
            witness = f"{witness[:_WITNESS_WIDTH]}... (--json has all of it)"
        lines.append(text(f"Witness: {witness}", "dim"))
    return lines
