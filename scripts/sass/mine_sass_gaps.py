"""Print the smallest gap that compiled code leaves between each pair of pipes, beside the table's number.

A cell reads `later:gap(count)`, with `=` or the table's number after it. The smallest gap bounds the true
latency from above, so trust it only where the count is large.
"""

import argparse
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from basalt_cert.sass import containers, layout
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import Kernel, parse_arch, read_cubin
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.program import build_program
from basalt_cert.sass.tables import FILES, RELATIONS, Table, load_table, units
from basalt_cert.sass.walk import find_hits

BATCH_BYTES = 8 << 20


def batches(paths: list[Path], arch: int, per_cubin: int) -> Iterator[list[Kernel]]:
    batch, size = [], 0
    for path in paths:
        for entry in containers.entries(path, containers.mapped(path)):
            if isinstance(entry, containers.Entry) and entry.arch == arch:
                kernels = read_cubin(containers.unpack(entry)).kernels
                for kernel in kernels[:: max(1, len(kernels) // per_cubin)]:
                    batch.append(kernel)
                    size += len(kernel.code)
            if size > BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def with_long_latencies(table: Table) -> Table:
    """A table under which every near pair of uses is a hit."""
    cycles = np.zeros_like(table.cycles)
    waited_for = {units()[name].pipe or name for name, unit in units().items() if unit.scoreboarded}
    for index, pipe in enumerate(table.pipes):
        is_matrix = "mma" in pipe.lower()
        if pipe not in waited_for:
            cycles[0, :, index] = 20
            cycles[0, 0, index] = 48 if is_matrix else 13 if pipe == "fp64" else 10
            cycles[1, :, index] = 32 if is_matrix else 10
        cycles[2, :, index] = 12 if is_matrix else 5
    return dataclasses.replace(table, cycles=cycles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch")
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--per-cubin", type=int, default=4, help="kernels to take from each cubin")
    options = parser.parse_args()
    table = load_table(parse_arch(options.arch))
    decoder = Decoder(with_long_latencies(table), Cache())
    gaps: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for batch in batches(options.paths, table.arch, options.per_cubin):
        hits, _ = find_hits(build_program(batch, decoder), decoder.table.cycles)
        hits = hits[hits["kind"] < layout.UNAWAITED]
        cells = hits["kind"], hits["register"] >> layout.FILE_SHIFT, hits["earlier_pipe"], hits["later_pipe"]
        shape = (*table.cycles.shape, 64)
        flat, counts = np.unique(np.ravel_multi_index((*cells, hits["given"]), shape), return_counts=True)
        for *cell, gap, count in np.column_stack([*np.unravel_index(flat, shape), counts]).tolist():
            gaps[tuple(cell)][gap] += count
    rows = defaultdict(list)
    for cell, seen in sorted(gaps.items()):
        gap, listed = min(seen), table.cycles[cell]
        remark = "=" if gap == listed else f"[{listed}]" if listed else ""
        rows[cell[:3]].append(f"{table.pipes[cell[3]]}:{gap}({seen[gap]}){remark}")
    for (relation, file, pipe), cells in rows.items():
        print(RELATIONS[relation], FILES[file], table.pipes[pipe], ">", *cells)


if __name__ == "__main__":
    main()
