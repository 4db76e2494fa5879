"""How many of a library's distinct instructions encode to the shipped bits, with basalt beside it.

Run from the repository's root: python -m scripts.sass.measure_sass_encoder LIBRARY... [--peer BASALT]

The text is nvdisasm's, with each instruction's address, and goes the way of `kcert sass encode`. A random
sample would miss the rare forms, where a wrong encoding is likeliest, so `--most` also tries some of each.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import parse_arch
from basalt_cert.sass.encoder.lines import encode_lines
from basalt_cert.sass.encoder.readings import printed
from scripts.bench.audit import PEER_ARCH, write_sample
from scripts.sass.sass_samples import SCHEDULE_BITS, covering, cubins_in


def instructions(paths: list[Path], arch: int) -> np.ndarray:
    """With no control bits but the reuse flags."""
    code = b"".join(kernel.code for _, cubin in cubins_in(paths, arch) for kernel in cubin.kernels)
    words = encoding.as_words(code).copy()
    encoding.REUSE.set_all(words, encoding.REUSE.of(words) * encoding.YIELD.of(words))
    return words & np.array([~np.uint64(0), ~SCHEDULE_BITS])


def distinct(words: np.ndarray) -> np.ndarray:
    words = words[np.lexsort(words.T)]
    return np.concatenate([words[:1], words[1:][(words[1:] != words[:-1]).any(axis=1)]])


def outcomes(words: list[int], arch: int, show: bool) -> dict[int, str]:
    listed = printed(words, arch)
    lines = [f"/*{address:04x}*/ {text} ;" for address, text in listed.values()]
    found, reasons = dict.fromkeys(words, "refused"), Counter()
    for word, line, (_, result) in zip(listed, lines, encode_lines(lines, arch), strict=True):
        if isinstance(result, int):
            found[word] = "right" if result & ~encoding.SCHEDULE_BITS == word else "wrong"
            if found[word] == "wrong":
                print(f"WRONG  {line}  shipped {word:032x}, ours {result & ~encoding.SCHEDULE_BITS:032x}")
        elif show:
            reasons[reason := str(result).partition("`")[0] + line.split()[1][:3]] += 1
            if reasons[reason] == 1:
                print(f"refused  {line}  {result}")
    return found


def summary(counts: Counter[str]) -> str:
    share = counts["right"] / counts.total()
    return f"{counts.total():9,} {share:8.3%} right, {counts['refused']:6,} refused, {counts['wrong']} wrong"


def beside_peer(library: Path, command: list[str | Path], size: int, seed: int) -> None:
    """basalt counts every instruction of a cubin, repeats included, so here kcert does too."""
    with tempfile.TemporaryDirectory() as folder:
        cubins = write_sample(library, Path(folder, "sample"), size, seed)
        words = encoding.as_integers(instructions(cubins, PEER_ARCH))
        found = outcomes(list(dict.fromkeys(words)), PEER_ARCH, show=False)
        print(f"kcert, {len(cubins)} cubins of sm_{PEER_ARCH}: {summary(Counter(map(found.get, words)))}")
        theirs: Counter[str] = Counter()
        for cubin in cubins:
            said = subprocess.run(
                [*command, "assemble", "--cubin", cubin], capture_output=True, text=True
            ).stdout
            right, total = map(int, re.search(r"(\d+)/(\d+) instructions reassembled", said).groups())
            wrong = sum(map(int, re.findall(r"(\d+) assembled to different bytes", said)))
            theirs.update(right=right, wrong=wrong, refused=total - right - wrong)
        print(f"basalt, by its own count: {summary(theirs)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--most", type=int, help="take a random sample of so many distinct instructions")
    parser.add_argument("--refusals", action="store_true", help="show one of each kind")
    parser.add_argument("--peer", type=Path, help="the `basalt` command")
    parser.add_argument("--cuda-bin", type=Path, help="for basalt: a folder with ptxas and nvdisasm")
    parser.add_argument("--sample", type=int, default=60_000, help="instructions to give basalt")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    wrong = 0
    for arch in options.arch or known_architectures():
        if not len(words := distinct(instructions(options.paths, arch))):
            continue
        samples = {"all": words}
        if options.most and options.most < len(words):
            chosen = random.Random(options.seed).sample(range(len(words)), options.most)
            samples = {"at random": words[chosen], "of each form": covering(words, arch)}
        for name, sample in samples.items():
            counts = Counter(outcomes(encoding.as_integers(sample), arch, options.refusals).values())
            wrong += counts["wrong"]
            print(f"sm_{arch:<4} {len(words):9,} distinct; {name:12} {summary(counts)}", flush=True)
    if options.peer:
        command = [options.peer, *(["--cuda-bin", options.cuda_bin] if options.cuda_bin else [])]
        beside_peer(options.paths[0], command, options.sample, options.seed)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
