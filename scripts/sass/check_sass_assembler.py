"""Take cubins from libraries to text and back: unedited, and with instructions inserted all over.

Run from the repository's root: python -m scripts.sass.check_sass_assembler LIBRARY... [--arch sm_90]

Unedited, the bytes must be the same. Edited, nvdisasm's listing must be the same but for the insertions.
"""

import argparse
import random
import re
import sys
from collections import Counter
from pathlib import Path

from basalt_cert.errors import KcertError
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import parse_arch
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.tables import load_table
from scripts.sass.audit_campaign import sample_cubins
from tests.sass.moving import symbolic_listing, with_fillers
from tests.sass.support import assembled, text_of


def check(data: bytes, decoder: Decoder, rng: random.Random, counts: Counter[str]) -> str | None:
    """What went wrong, if anything did."""
    text = text_of(data)
    counts.update(cubins=1, kernels=text.count("\n.kernel "), instructions=text.count(" stall="))
    counts.update({"raw words": text.count(" .word ")})
    counts.update(
        f"fixed: {re.sub(' at 0x[0-9a-f]+', '', why)}" for why in re.findall(r"\n\.fixed (.*)", text)
    )
    if assembled(text, decoder) != data:
        return "the bytes differ"
    before, after = symbolic_listing(data), symbolic_listing(assembled(with_fillers(text, rng), decoder))
    return next((f"{a!r} became {b!r}" for a, b in zip(before, after, strict=False) if a != b), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--cubins", type=int, default=1, help="from each file, for each architecture")
    parser.add_argument("--largest", type=int, default=300_000, help="bytes; listing a cubin is slow")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, counts = random.Random(options.seed), Counter(failures=0)
    for arch in options.arch or known_architectures():
        decoder = Decoder(load_table(arch), Cache())
        for path in options.paths:
            for data in sample_cubins(path, arch, options.cubins, options.largest, rng):
                try:
                    problem = check(data, decoder, rng, counts)
                except KcertError as error:
                    problem = str(error)
                if problem:
                    counts.update(failures=1)
                    print(f"sm_{arch}  {path.name}: {problem}"[:300], flush=True)
    print(*(f"{count:9,}  {name}" for name, count in counts.items()), sep="\n")
    return bool(counts["failures"])


if __name__ == "__main__":
    sys.exit(main())
