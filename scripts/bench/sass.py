"""Times the `kcert sass` commands from start to exit on a library's cubin, and basalt's scheduler beside.

Run from the repository's root: python -m scripts.bench.sass LIBRARY [--peer BASALT --cuda-bin FOLDER]

Each command starts with an empty cache of results, and with Numba's loops already compiled. basalt
schedules only a cubin that holds one kernel, so `--peer` takes such a cubin.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from basalt_cert.sass import encoding
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, parse_arch, read_cubin
from basalt_cert.sass.scheduler.schedule import stall_cycles
from scripts.bench.audit import Timing, show
from scripts.bench.timing import timed
from scripts.sass.sass_samples import cubins_in


def size(cubin: Cubin) -> int:
    return sum(len(kernel.code) for kernel in cubin.kernels) // WORD_BYTES


def cycles(path: Path) -> int:
    kernels = read_cubin(memoryview(path.read_bytes())).kernels
    return sum(stall_cycles(encoding.as_words(kernel.code)) for kernel in kernels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--arch", type=parse_arch, default=120)
    parser.add_argument(
        "--instructions", type=int, default=100_000, help="take the smallest cubin with so many"
    )
    parser.add_argument("--peer", type=Path, help="the `basalt` command")
    parser.add_argument("--cuda-bin", type=Path, help="for basalt: a folder with ptxas and nvdisasm")
    options = parser.parse_args()
    large = (
        pair for pair in cubins_in([options.library], options.arch) if size(pair[1]) >= options.instructions
    )
    usable = (pair for pair in large if len(pair[1].kernels) == 1 or not options.peer)
    if not (chosen := min(usable, key=lambda pair: size(pair[1]), default=None)):
        sys.exit(f"{options.library} has no such cubin of {options.instructions:,} instructions")
    print(f"{'':38}{'instructions':>13}{'wall s':>8}{'CPU s':>8}{'MiB':>7}{'a second':>13}")
    with tempfile.TemporaryDirectory() as name:
        shipped, text, assembled, ours, theirs = (Path(name, str(number)) for number in range(5))
        shipped.write_bytes(chosen[0])
        kcert = [sys.executable, "-m", "basalt_cert"]
        timed([*kcert, "audit", shipped], KCERT_HOME=f"{name}/warm-up")
        timings = {}
        for command, source, target in (
            ("disassemble", shipped, text),
            ("assemble", text, assembled),
            ("schedule", shipped, ours),
        ):
            costs = timed(
                [*kcert, "sass", command, source, "-o", target], KCERT_HOME=f"{name}/{command}"
            ).figures
            timings[command] = show(f"kcert sass {command}", Timing(size(chosen[1]), *costs))
        print(f"kcert's stall cycles over the shipped: {cycles(ours) / cycles(shipped):.3f}")
        if options.peer:
            command = [options.peer, *(["--cuda-bin", options.cuda_bin] if options.cuda_bin else [])]
            costs = timed([*command, "schedule", shipped, "-o", theirs]).figures
            peer = show("basalt schedule", Timing(size(chosen[1]), *costs))
            if not theirs.exists():
                sys.exit("basalt wrote no cubin")
            ratio, slower = cycles(theirs) / cycles(shipped), peer.cpu / timings["schedule"].cpu
            print(f"basalt's: {ratio:.3f}. Its CPU time over kcert's: {slower:.1f}")
        return assembled.read_bytes() != shipped.read_bytes()


if __name__ == "__main__":
    sys.exit(main())
