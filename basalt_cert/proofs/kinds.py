"""The kinds of proof file, and the module that proves each."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, cast

from msgspec import Struct

from basalt_cert.errors import InputError
from basalt_cert.files import read_toml
from basalt_cert.proofs.model import Proof

_MODULES = {
    "equivalence": "ptx.prove",
    "safety": "ptx.prove",
    "permutation": "permutation.prove",
    "nki": "nki.prove",
}
_OPTIONAL = {"z3": "Z3", "mpmath": "mpmath"}


class Prover(Protocol):
    def check(self, path: Path) -> object: ...

    def prove(self, path: Path, seconds: float) -> Proof: ...


class _Header(Struct):
    kind: Literal["equivalence", "safety", "permutation", "nki"]


def read_kind(path: Path) -> tuple[str, str]:
    """The file's kind, and the digest of its text."""
    header, digest = read_toml(path, _Header)
    return header.kind, digest


def prover(kind: str, path: Path) -> Prover:
    with needing_extras(path):
        return cast(Prover, import_module(f"basalt_cert.proofs.{_MODULES[kind]}"))


@contextmanager
def needing_extras(path: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name in _OPTIONAL:
            raise missing(_OPTIONAL[error.name], path) from error
        raise


def missing(dependency: str, path: Path) -> InputError:
    return InputError(f"{path}: this proof needs {dependency}; run: pip install 'basalt-cert[proofs]'")
