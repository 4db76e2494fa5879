"""Devices and contracts in the terminal."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.contract.probes import probe_for, probe_names
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.render.console import console, indented, row, table, text


def print_devices(devices: Sequence[Mapping[str, Any]]) -> None:
    out, grid = console(), table("#", "Device", "Name", "Vendor", "Driver", "Stacks")
    for d in devices:
        if not d["problem"]:
            row(grid, d["number"], d["id"], d["name"], d["vendor"], d["driver"], ", ".join(d["stacks"]))
    out.print(grid)
    for d in devices:
        for stack, provider in d["providers"].items():
            out.print(text(f"On {d['id']}, {stack} runs through {provider}.", "dim"))
    for d in devices:
        if d["problem"]:
            out.print()
            out.print(text(f"Not usable: {d['id']} ({d['name']})", "yellow"))
            out.print(indented(text(d["problem"]), 2))


def print_contracts(contracts: Sequence[Contract]) -> None:
    grid = table("ID", "Title", "Checks", "Promise", right=("Checks",))
    grid.columns[0].no_wrap = True
    for contract in contracts:
        row(
            grid,
            contract.id,
            contract.terms.title,
            len(checks_of(contract, shipped_ops())),
            contract.terms.postcondition.promise,
        )
    console().print(grid)


def print_contract(contract: Contract) -> None:
    terms, checks = contract.terms, checks_of(contract, shipped_ops())
    probes = dict.fromkeys(
        [*terms.protocol.probes, *(p for sweep in terms.protocol.sweep for p in sweep.probes)]
    )
    cases = sum(len(cases_of(contract, *pair, Choices("standard", seed=1))) for pair in checks)
    parts = {
        "Identifier": f"{contract.id}, version {terms.version}: {terms.title}",
        "Scope": ", ".join(dict.fromkeys(op.name for op, _ in checks)),
        "Precondition": ", ".join(terms.precondition.dtypes),
        "Postcondition": f"{terms.postcondition.relation}. {terms.postcondition.promise}",
        "Tolerance": terms.tolerance.bound,
        "": " ".join(terms.tolerance.derivation.split()),
        "Oracle": terms.oracle.kind,
        "Protocol": f"{', '.join(probes)}; {cases:,} cases in {len(checks)} checks at the standard level",
        "Signatures": " ".join(signature.says for signature in terms.signature),
        "Bad kernels": ", ".join(terms.calibration.bad),
        "Digest": contract.digest,
        "File": str(contract.path),
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for name, content in parts.items():
        row(grid, name, content)
    console().print(grid)


def probe_summaries() -> list[dict[str, Any]]:
    def summary(name: str) -> dict[str, Any]:
        by_op = {op.name: probe for op in shipped_ops().values() if (probe := probe_for(op, name))}
        manuals = (inspect.getdoc(probe.fill) for probe in by_op.values())
        return {"name": name, "ops": list(by_op), "summary": next(filter(None, manuals), "")}

    return list(map(summary, probe_names(shipped_ops())))


def print_probes() -> None:
    grid = table("Probe", "Inputs", "Ops")
    grid.columns[0].no_wrap = True
    for probe in probe_summaries():
        row(
            grid,
            probe["name"],
            probe["summary"],
            "all" if len(probe["ops"]) == len(shipped_ops()) else ", ".join(probe["ops"]),
        )
    console().print(grid)
