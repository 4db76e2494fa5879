"""Times `kcert audit` on a library from start to exit, and basalt beside it. Linux only.

Run from the repository's root: python -m scripts.bench.audit LIBRARY [--peer BASALT --cuda-bin FOLDER]

basalt (`pip install basalt-sass`) reads one sm_120 cubin at a time, and would take hours over a large
library. So the two are compared on a random sample of the library's cubins, the same for both.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.sass import containers
from basalt_cert.sass.cubin import WORD_BYTES, read_cubin
from scripts.bench.timing import timed

PEER_ARCH = 120
LEAST_SAMPLED = 5_000  # Instructions in a cubin. On smaller ones basalt would be timed on its start-up.


@dataclass(frozen=True)
class Timing:
    instructions: int
    wall: float
    cpu: float
    mebibytes: int

    @property
    def rate(self) -> float:
        return self.instructions / self.wall


def time_kcert(path: Path, arch: str, home: Path, compiled: Path) -> Timing:
    command = [sys.executable, "-m", "basalt_cert", "audit", path, "--arch", arch, "--json"]
    cost = timed(command, KCERT_HOME=str(home), NUMBA_CACHE_DIR=str(compiled))
    return Timing(sum(file["instructions"] for file in json.loads(cost.output)["files"]), *cost.figures)


def time_peer(cubins: list[Path], command: list[str | Path]) -> Timing:
    costs = [timed([*command, "verify", cubin]) for cubin in cubins]
    walls, cpus, peaks = zip(*(cost.figures for cost in costs), strict=True)
    counts = [re.search(r"(\d+) instructions in", cost.output) for cost in costs]
    if not all(counts):
        sys.exit("basalt gave no count of instructions; --cuda-bin must hold ptxas and nvdisasm")
    return Timing(sum(int(count[1]) for count in counts), sum(walls), sum(cpus), max(peaks))


def write_sample(library: Path, folder: Path, instructions: int, seed: int) -> list[Path]:
    found = containers.entries(library, containers.mapped(library))
    entries = [entry for entry in found if isinstance(entry, containers.Entry) and entry.arch == PEER_ARCH]
    random.Random(seed).shuffle(entries)
    folder.mkdir()
    paths, left = [], instructions
    for entry in entries:
        data = containers.unpack(entry)
        count = sum(len(kernel.code) for kernel in read_cubin(data).kernels) // WORD_BYTES
        if LEAST_SAMPLED <= count <= left:
            paths.append(folder / f"{len(paths)}.cubin")
            paths[-1].write_bytes(data)
            left -= count
    if not paths:
        sys.exit(f"{library} has no sm_{PEER_ARCH} cubin of {LEAST_SAMPLED:,} to {left:,} instructions")
    return paths


def show(name: str, timing: Timing) -> Timing:
    costs = f"{timing.wall:8.1f}{timing.cpu:8.1f}{timing.mebibytes:7,}"
    print(f"{name:38}{timing.instructions:13,}{costs}{timing.rate:13,.0f}", flush=True)
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--peer", type=Path, help="the `basalt` command")
    parser.add_argument("--cuda-bin", type=Path, help="for basalt: a folder with ptxas and nvdisasm")
    parser.add_argument("--sample", type=int, default=150_000, help="instructions to give basalt")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    library, arch, shared = options.library, options.arch, f"sm_{PEER_ARCH}"
    print(f"{'':38}{'instructions':>13}{'wall s':>8}{'CPU s':>8}{'MiB':>7}{'a second':>13}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        loops = folder / "numba"
        show(f"kcert {arch}, first run after install", time_kcert(library, arch, folder / "first", loops))
        show(f"kcert {arch}, empty cache", time_kcert(library, arch, folder / "second", loops))
        show(f"kcert {arch}, from the cache", time_kcert(library, arch, folder / "second", loops))
        if not options.peer:
            return
        cubins = write_sample(library, folder / "sample", options.sample, options.seed)
        ours = show("kcert, the sample", time_kcert(folder / "sample", shared, folder / "third", loops))
        command = [options.peer, *(["--cuda-bin", options.cuda_bin] if options.cuda_bin else [])]
        peer = show(f"basalt, the sample of {len(cubins)} cubins", time_peer(cubins, command))
    by_clock, by_cpu = peer.wall / ours.wall, peer.cpu / ours.cpu
    print(f"basalt's time over kcert's: {by_clock:.0f} by the clock, {by_cpu:.0f} in CPU seconds")


if __name__ == "__main__":
    main()
