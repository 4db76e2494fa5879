"""Schedule a sample of shipped kernels from wiped control fields, audit them, and count the stall cycles.

Run from the repository's root: python -m scripts.sass.measure_sass_scheduler LIBRARY... [--arch sm_90]

Each instruction counts once, however often it would run. A drain counts as it does in a repair.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from basalt_cert.errors import KcertError
from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import Cubin, Kernel, parse_arch
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.hazards import audit_cubins
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.scheduler.schedule import reschedule, stall_cycles
from basalt_cert.sass.tables import load_table
from scripts.sass.sass_samples import covering_groups, sampled_kernels
from tests.sass.support import wiped

TARGET = 1.05


def measure(kernels: list[Kernel], decoder: Decoder, totals: Counter[str], ratios: list[float]) -> None:
    arch = decoder.table.arch
    _, words = reschedule(
        [replace(kernel, code=memoryview(wiped(kernel.code))) for kernel in kernels], decoder
    )
    parts = np.split(words, np.cumsum([len(kernel.code) // 16 for kernel in kernels])[:-1])
    ours = [
        replace(kernel, code=memoryview(part.tobytes())) for kernel, part in zip(kernels, parts, strict=True)
    ]
    audits = audit_cubins([Cubin(arch, [kernel]) for kernel in ours], decoder)
    for kernel, part, audit in zip(kernels, parts, audits, strict=True):
        errors = [finding for finding in audit.findings if finding.severity == "error"]
        for error in errors[:1]:
            print(f"  {kernel.name[:50]}: {error.earlier_instruction} > {error.instruction}: {error.message}")
        shipped, cycles = stall_cycles(encoding.as_words(kernel.code)), stall_cycles(part)
        totals.update(kernels=1, instructions=len(part), shipped=shipped, ours=cycles, unclean=bool(errors))
        ratios.append(cycles / shipped)
    # nvdisasm knows which instructions may signal a scoreboard, and refuses the others.
    sample = encoding.as_integers(covering_groups(words, words[:, 0] & 0xFFF))
    printed = texts_of(sample, arch)
    totals.update(illegal=sum(word not in printed for word in sample))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--per-file", type=int, default=200_000, help="instructions to take from each file")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    failed = False
    for arch in options.arch or known_architectures():
        decoder, totals, ratios = Decoder(load_table(arch), Cache()), Counter(), []
        for kernels in sampled_kernels(options.paths, arch, options.per_file, options.seed):
            try:
                measure(kernels, decoder, totals, ratios)
            except KcertError as error:
                print(f"  {error}")
                totals.update(refused=len(kernels))
        if ratios:
            ratio = totals["ours"] / totals["shipped"]
            print(
                f"sm_{arch}: {ratio:.3f} of the shipped cycles, the worst kernel {max(ratios):.3f};", end=" "
            )
            print(
                *(
                    f"{totals[key]:,} {key}"
                    for key in ("kernels", "instructions", "unclean", "illegal", "refused")
                ),
                sep=", ",
                flush=True,
            )
            failed |= ratio > TARGET or any(totals[key] for key in ("unclean", "illegal", "refused"))
    return failed


if __name__ == "__main__":
    sys.exit(main())
