"""Write the scheduler's habits: the least gaps that some libraries ever leave, and the units that they await.

Run from the repository's root: python -m scripts.sass.mine_sass_habits LIBRARY... [--arch sm_90]
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
import numpy as np

from basalt_cert.sass import layout
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import parse_arch
from basalt_cert.sass.encoding import LONGEST_STALL, SCOREBOARDS
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.program import Program, build_program
from basalt_cert.sass.scheduler.habits import OTHER, Habits, assumed_cycles, habits_path, kinds_of, unit_name
from basalt_cert.sass.scheduler.stalls import near_pairs
from basalt_cert.sass.tables import FILES, RELATIONS, Table, load_table
from basalt_cert.sass.walk import find_hits
from scripts.sass.sass_samples import RELATIVES, sampled_kernels

HORIZONS = (20, 16, 12)  # By relation: gaps are seen up to here.
ENOUGH = 30  # Pairs seen. The least of fewer is mostly chance.
LATEST_READ = 7  # Cycles after issue, for a pair that is seen too seldom to tell.
OFTEN = 0.1  # Of a unit's instructions. In a queue, only the last needs a scoreboard.


class Least:
    """The least value seen for each pair of keys, and how often the pair was seen."""

    def __init__(self) -> None:
        self.values: dict[str, dict[str, int]] = defaultdict(dict)
        self.counts: Counter[tuple[str, str]] = Counter()

    def add(self, cells: np.ndarray, values: np.ndarray, name) -> None:
        """`name` gives the row and the column of a cell's number."""
        counts, least = np.bincount(cells), np.full(cells.max(initial=0) + 1, 255)
        np.minimum.at(least, cells, values.astype(np.int64))
        for cell in np.flatnonzero(counts).tolist():
            row, column = name(cell)
            self.values[row][column] = min(self.values[row].get(column, 255), int(least[cell]))
            self.counts[row, column] += int(counts[cell])

    def trusted(self, row: str) -> dict[str, int]:
        return {
            key: value for key, value in sorted(self.values[row].items()) if self.counts[row, key] >= ENOUGH
        }


def note_spacing(program: Program, spacing: Least) -> None:
    kinds, kind_of = kinds_of(program)
    for earlier, later, cycles in near_pairs(program.steps, LONGEST_STALL):
        near = cycles <= LONGEST_STALL
        cells = kind_of[earlier[near]] * len(kinds) + kind_of[later[near]]
        spacing.add(cells, cycles[near], lambda cell: (kinds[cell // len(kinds)], kinds[cell % len(kinds)]))
    timed = program.steps["stall"] > 0
    spacing.add(kind_of[timed], program.steps["stall"][timed], lambda cell: (kinds[cell], OTHER))


def note_latencies(program: Program, table: Table, latencies: Least) -> None:
    def name(cell: int) -> tuple[str, str]:
        relation, file, earlier, later = np.unravel_index(cell, table.cycles.shape)
        return f"{RELATIONS[relation]} {FILES[file]} {table.pipes[earlier]}", table.pipes[later]

    horizons = np.empty_like(table.cycles)
    horizons[:] = np.reshape(HORIZONS, (-1, 1, 1, 1))
    program.uses["late"] = False
    hits = find_hits(program, horizons)[0]
    cells = hits["kind"], hits["register"] >> layout.FILE_SHIFT, hits["earlier_pipe"], hits["later_pipe"]
    latencies.add(np.ravel_multi_index(cells, horizons.shape), hits["given"], name)


def mine(paths: list[Path], arch: int, per_file: int) -> Habits:
    table, spacing, latencies = load_table(arch), Least(), Least()
    decoder, signalled, seen = Decoder(table, Cache()), Counter(), Counter()
    for source in (arch, *RELATIVES.get(arch, ())):
        # A relative's code fills in only what the architecture's own has too little of.
        own_spacing, own_latencies = Least(), Least()
        for kernels in sampled_kernels(paths, source, per_file):
            program = build_program(kernels, decoder)
            note_spacing(program, own_spacing)
            note_latencies(program, table, own_latencies)
            forms, signals = program.steps["form"], program.steps["write_scoreboard"] < SCOREBOARDS
            for form, count, signalling in zip(
                program.decoded, np.bincount(forms), np.bincount(forms, signals), strict=True
            ):
                seen[unit_name(form)] += count
                signalled[unit_name(form)] += signalling
        for total, part in ((spacing, own_spacing), (latencies, own_latencies)):
            for (row, column), count in part.counts.items():
                if total.counts[row, column] < ENOUGH:
                    total.values[row][column] = min(
                        total.values[row].get(column, 255), part.values[row][column]
                    )
                    total.counts[row, column] += count
    return Habits(
        scoreboarded=tuple(
            sorted(
                u for u in seen if signalled[u] > OFTEN * seen[u] and u not in {*table.scoreboarded, OTHER}
            )
        ),
        spacing={
            row: cells for row in sorted(spacing.values) if (cells := beyond_usual(spacing.trusted(row)))
        },
        latencies={
            row: cells for row in sorted(latencies.values) if (cells := beyond_table(row, latencies, table))
        },
    )


def beyond_usual(cells: dict[str, int]) -> dict[str, int]:
    usual = cells.get(OTHER, 1)
    return {later: least for later, least in cells.items() if least > (1 if later == OTHER else usual)}


def beyond_table(row: str, latencies: Least, table: Table) -> dict[str, int]:
    """The cells of a row that differ from what the scheduler would assume."""
    relation, file, earlier = row.split()
    cell = RELATIONS.index(relation), FILES.index(file), table.pipes.index(earlier)
    listed, assumed = (
        dict(zip(table.pipes, c[cell].tolist(), strict=True)) for c in (table.cycles, assumed_cycles(table))
    )
    cells = {}
    for pipe, gap in sorted(latencies.values[row].items()):
        if latencies.counts[row, pipe] < ENOUGH:
            gap = min(gap, LATEST_READ if relation == "write_after_read" else assumed[pipe])
        if max(gap, listed[pipe], 1) != max(assumed[pipe], 1):
            cells[pipe] = gap
    return cells


def as_json(habits: Habits) -> str:
    """One row a line, so that a change is easy to read."""
    parts = []
    for name, value in msgspec.structs.asdict(habits).items():
        if isinstance(value, dict):
            rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(cells)}" for key, cells in value.items())
        parts.append(f' "{name}": ' + (f"{{\n{rows}\n }}" if isinstance(value, dict) else json.dumps(value)))
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--per-file", type=int, default=200_000, help="instructions to take from each file")
    options = parser.parse_args()
    for arch in options.arch or known_architectures():
        habits = mine(options.paths, arch, options.per_file)
        habits_path(arch).write_text(as_json(habits))
        print(f"sm_{arch}: also awaited: {', '.join(habits.scoreboarded) or 'none'}", flush=True)


if __name__ == "__main__":
    main()
