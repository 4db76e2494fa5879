"""Hold the audit against nvdisasm on real libraries: decoding, and seeded unsafe edits of every kind.

Run from the repository's root: python -m scripts.sass.audit_campaign LIBRARY... [--arch sm_90]
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

from basalt_cert.sass import containers
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import parse_arch, read_cubin
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.tables import load_table
from tests.sass.listing import listings
from tests.sass.oracle import caught, disagreements, sample_edits

REQUIRED = 0.99


def sample_cubins(path: Path, arch: int, count: int, largest: int, rng: random.Random) -> list[bytes]:
    found = containers.entries(path, containers.mapped(path))
    entries = [entry for entry in found if isinstance(entry, containers.Entry) and entry.arch == arch]
    rng.shuffle(entries)
    cubins = []
    for entry in entries:
        if len(cubins) < count and max(entry.size, len(entry.payload)) <= largest:
            data = containers.unpack(entry)
            if any(len(kernel.code) > 1024 for kernel in read_cubin(data).kernels):
                cubins.append(bytes(data))
    return cubins


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--cubins", type=int, default=2, help="from each file, for each architecture")
    parser.add_argument("--largest", type=int, default=600_000, help="bytes; listing a cubin is slow")
    parser.add_argument("--per-kind", type=int, default=20, help="edits of each kind in each cubin")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    outcomes: dict[str, Counter[bool]] = defaultdict(Counter)
    differing: Counter[str] = Counter()
    compared = 0
    for arch in options.arch or known_architectures():
        decoder = Decoder(load_table(arch), Cache())
        for path in options.paths:
            for data in sample_cubins(path, arch, options.cubins, options.largest, rng):
                cubin, listed = read_cubin(memoryview(data)), listings(data)
                compared += sum(len(listing.lines) for listing in listed.values())
                for line, difference in disagreements(cubin, listed, decoder):
                    differing[line.name] += 1
                    if differing[line.name] <= 2:
                        print(f"decoding  sm_{arch}  {line.text}: {difference}")
                edits = sample_edits(cubin, listed, options.per_kind, rng)
                for (kernel, edit), is_caught in zip(edits, caught(edits, decoder), strict=True):
                    outcomes[f"sm_{arch}"][is_caught] += 1
                    outcomes[edit.kind][is_caught] += 1
                    outcomes["all"][is_caught] += 1
                    if not is_caught and outcomes[edit.kind][False] <= 5:
                        pair = " > ".join(
                            f"{line.index * 16:#x} {line.text}" for line in (edit.first, edit.second)
                        )
                        print(f"missed  {edit.kind}  sm_{arch}  {kernel.name[:40]}  {pair}")
    print(f"decoded differently: {differing.total():,} of {compared:,} instructions {dict(differing)}")
    for name, counts in sorted(outcomes.items()):
        print(f"{name:20} {counts[True]:7,} of {counts.total():7,}  {counts[True] / counts.total():8.2%}")
    return any(counts[True] < REQUIRED * counts.total() for counts in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
