"""The least that NVIDIA's compiler ever leaves, where that is more than the audit asks.

The audit must never accuse good code, so it checks only what is known to be needed. A schedule must never be
wrong, so it also keeps every gap that shipped code always keeps.
`scripts/sass/mine_sass_habits.py` writes these.
"""

from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass import layout
from basalt_cert.sass.architectures import DATA
from basalt_cert.sass.forms import Form
from basalt_cert.sass.program import Indices, Program
from basalt_cert.sass.tables import FILES, READ_AFTER_WRITE, RELATIONS, WRITE_AFTER_WRITE, Table, units

OTHER = "other"

# Instructions of these units differ too much to be counted together.
_BY_NAME = {"async", "barrier", "branch", "mbarrier", "special", "store", "sync"}
_NEVER_RUN = "@!PT"


class Habits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    scoreboarded: tuple[str, ...]  # Units that it often awaits, whatever the audit's table says.
    # By the kinds of two instructions, which need share no register: the cycles from the one to the other.
    spacing: dict[str, dict[str, int]]
    # By relation, register file and earlier pipe, joined with spaces, and then by later pipe: the cycles.
    latencies: dict[str, dict[str, int]]


def habits_path(arch: int) -> Path:
    return DATA / "habits" / f"sm_{arch}.json"


@cache
def load_habits(arch: int) -> Habits:
    return msgspec.json.decode(habits_path(arch).read_bytes(), type=Habits)


def assumed_cycles(table: Table) -> NDArray[np.uint8]:
    """Where shipped code shows nothing, a register is not overwritten before it could have been read."""
    cycles = table.cycles.copy()
    cycles[WRITE_AFTER_WRITE] = np.maximum(cycles[WRITE_AFTER_WRITE], cycles[READ_AFTER_WRITE])
    return cycles


def cautious_cycles(table: Table) -> NDArray[np.uint8]:
    """As `table.cycles`."""
    cycles = assumed_cycles(table)
    for row, cells in load_habits(table.arch).latencies.items():
        relation, file, earlier = row.split()
        for later, least in cells.items():
            cell = RELATIONS.index(relation), FILES.index(file), *map(table.pipes.index, (earlier, later))
            cycles[cell] = max(table.cycles[cell], least)
    return cycles


def unit_name(form: Form) -> str:
    return list(units())[form.unit.bit_length() - 1] if form.known else OTHER


def kinds_of(program: Program) -> tuple[list[str], Indices]:
    """The kinds of instruction in a program, and each step's index among them."""
    by_form = [_kind(form) for form in program.decoded]
    kinds = [_NEVER_RUN, *sorted(set(by_form))]
    indices = np.array([kinds.index(kind) for kind in by_form], np.int64)[program.steps["form"]]
    return kinds, np.where(program.steps["guard"] == layout.NEVER, 0, indices)


def _kind(form: Form) -> str:
    if form.name == "WARPGROUP":
        return ".".join((form.name, *form.modifiers[:1]))
    return form.name if unit_name(form) in _BY_NAME else unit_name(form)


def spacing_between(kinds: list[str], arch: int) -> NDArray[np.int64]:
    rows = [load_habits(arch).spacing.get(kind, {}) for kind in kinds]
    return np.array([[row.get(later, row.get(OTHER, 1)) for later in kinds] for row in rows], np.int64)
