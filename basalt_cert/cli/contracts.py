from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, OwnContracts, print_json
from basalt_cert.errors import InputError

app = typer.Typer(help="Read, validate and start contracts.", no_args_is_help=True)


@app.command("list")
def list_contracts(contracts: OwnContracts = None, as_json: AsJson = False) -> None:
    """List the contracts."""
    from basalt_cert.contract.loader import load_suite
    from basalt_cert.ops.catalogue import shipped_ops
    from basalt_cert.render.catalogue import print_contracts

    suite = load_suite(shipped_ops(), contracts)
    if as_json:
        print_json({"contracts": [{"id": c.id, "title": c.terms.title, "digest": c.digest} for c in suite]})
    else:
        print_contracts(suite)


@app.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="A contract's ID.")],
    contracts: OwnContracts = None,
    toml: Annotated[bool, typer.Option("--toml", help="Print the file itself, to copy and edit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a contract's eight parts."""
    from basalt_cert.contract.loader import load_suite, select
    from basalt_cert.files import read_text
    from basalt_cert.ops.catalogue import shipped_ops
    from basalt_cert.render.catalogue import print_contract

    contract, *others = select(load_suite(shipped_ops(), contracts), [name])
    if others:
        raise InputError(f"{name!r} fits more than one contract; give one ID")
    if as_json:
        print_json(contract.terms)
    elif toml:
        print(read_text(contract.path), end="")
    else:
        print_contract(contract)


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="A contract file, or a folder of them.")],
    as_json: AsJson = False,
) -> None:
    """Validate contract files, without running them."""
    from basalt_cert.contract.loader import load_contracts
    from basalt_cert.contract.plan import checks_of
    from basalt_cert.ops.catalogue import shipped_ops
    from basalt_cert.render.console import say

    valid = [
        {"path": c.path, "id": c.id, "checks": len(checks_of(c, shipped_ops()))}
        for c in load_contracts(path, shipped_ops())
    ]
    if as_json:
        print_json({"contracts": valid})
    else:
        for contract in valid:
            say("{path}: {id} is valid, with {checks} checks".format_map(contract))


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="ID", help="The new contract's ID, such as X-SUM-01.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the file goes.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Write a working contract to start from."""
    import shlex

    from basalt_cert.contract.loader import start_contract
    from basalt_cert.render.console import say

    path = start_contract(name, out)
    if as_json:
        print_json({"path": path})
    else:
        say(f"Wrote {path}. Try it: kcert run --contracts {shlex.quote(str(path))} --contract {path.stem}")


@app.command()
def probes(as_json: AsJson = False) -> None:
    """List the probes that a protocol may name."""
    from basalt_cert.render.catalogue import print_probes, probe_summaries

    if as_json:
        print_json({"probes": probe_summaries()})
    else:
        print_probes()
