from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, print_json
from basalt_cert.errors import InputError

app = typer.Typer(help="Your signing key, and the signers that you trust.", no_args_is_help=True)


def _report(as_json: bool, sentence: str, **document: object) -> None:
    from basalt_cert.render.console import say

    if as_json:
        print_json(document)
    else:
        say(sentence)


@app.command()
def new(
    replace: Annotated[
        bool, typer.Option("--replace", help="Retire the present key; it stays trusted.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make your signing key. The first run does so too."""
    from basalt_cert.certificate import keys

    path, retired = keys.own_key_path(), None
    if path.exists():
        if not replace:
            raise InputError(f"{path}: you have a key already; --replace retires it and makes another")
        retired = keys.retire_own_key()
    made = keys.key_id(keys.own_key().public_key())
    kept = f"; the old one is now {retired}" if retired else ""
    _report(as_json, f"Made {made} in {path}{kept}", keyid=made, path=path, retired=retired)


@app.command()
def export(as_json: AsJson = False) -> None:
    """Print your public key as PEM."""
    from basalt_cert.certificate import keys

    public = keys.own_key().public_key()
    if as_json:
        print_json({"keyid": keys.key_id(public), "public_key": keys.public_pem(public)})
    else:
        print(keys.public_pem(public), end="")


@app.command()
def trust(
    file: Annotated[
        Path, typer.Argument(help="A public key as PEM, or a certificate whose signer to trust.")
    ],
    as_json: AsJson = False,
) -> None:
    """Trust a signer."""
    from basalt_cert.certificate import keys, store

    signed = file.suffix.lower() in (".json", ".html", ".htm")
    public = store.read_envelope(file).signer if signed else keys.read_public(file)
    keys.trust(public)
    _report(as_json, f"Now trusting {keys.key_id(public)}", keyid=keys.key_id(public))


@app.command()
def untrust(
    keyid: Annotated[str, typer.Argument(metavar="ID", help="A key's ID, or its start.")],
    as_json: AsJson = False,
) -> None:
    """Stop trusting a signer."""
    from basalt_cert.certificate import keys

    removed = keys.untrust(keyid)
    _report(as_json, f"No longer trusting {removed}", keyid=removed)


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List your key and the trusted signers."""
    from basalt_cert.certificate import keys

    signers = keys.known_signers()
    if as_json:
        print_json({"keys": [{"keyid": keyid, "role": role} for keyid, role in signers.items()]})
    else:
        print("\n".join(f"{keyid}  {role}" for keyid, role in signers.items()) or "No keys yet.")
