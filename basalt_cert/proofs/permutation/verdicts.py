"""What one shape shows, and how a wrong cell is put into words."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import Array, bits_of
from basalt_cert.proofs.model import Finding, ProofVerdict
from basalt_cert.proofs.permutation.spec import Shape
from basalt_cert.proofs.permutation.tokens import ZERO


@dataclass(frozen=True)
class Outcome:
    verdict: ProofVerdict
    findings: tuple[Finding, ...] = ()
    why_not_proved: str = ""


def refuted(kind: str, message: str, where: str = "", **witness: Any) -> Outcome:
    return Outcome("refuted", (Finding(kind=kind, message=message, where=where, witness=witness),))


def _cell(flat: int, shape: Shape) -> list[int]:
    return [int(index) for index in np.unravel_index(flat, shape)]


def _origin(source: int, shape: Shape) -> str:
    if source >= 0:
        return f"input{_cell(source, shape)}"
    return "a zero" if source == ZERO else "something that is no cell of the input"


def _first(wrong: Array, expected: Array, shape: Shape) -> tuple[int, str, dict[str, Any]]:
    """The first wrong cell: its flat index, what it should hold in words, and the same as data."""
    flat = int(np.argmax(wrong))
    cell, source = _cell(flat, expected.shape), int(expected.flat[flat])
    witness = {
        "shape": list(shape),
        "cell": cell,
        "expected_from": _cell(source, shape) if source >= 0 else None,
        "wrong_cells": int(wrong.sum()),
    }
    return flat, f"For shape {list(shape)}, output{cell} should be {_origin(source, shape)}", witness


def wrong_source(expected: Array, found: Array, shape: Shape, wrong: Array | None = None) -> Outcome:
    flat, should, witness = _first(expected != found if wrong is None else wrong, expected, shape)
    source = int(found.flat[flat])
    came_from = _cell(source, shape) if source >= 0 else None
    return refuted(
        "wrong_source", f"{should}, but is {_origin(source, shape)}.", **witness, came_from=came_from
    )


def wrong_value(expected: Array, wanted: Array, got: Array, wrong: Array, shape: Shape) -> Outcome:
    flat, should, witness = _first(wrong, expected, shape)
    want, have = (
        f"{x.flat[flat]} ({int(bits_of(x).flat[flat]):#x})" for x in (wanted, np.ascontiguousarray(got))
    )
    return refuted(
        "value_changed", f"{should}, which is {want}, but is {have}.", **witness, expected=want, got=have
    )
