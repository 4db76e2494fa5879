"""Hold the audit's register reads and writes against `nvdisasm -plr`, for every form in some libraries.

Run from the repository's root: python -m scripts.sass.check_sass_registers LIBRARY... [--arch sm_90]

nvdisasm marks registers only in a cubin, and slowly. So a sample of each form's words is laid end to end in a
kernel of our own. Branches cannot be moved there; `scripts.sass.audit_campaign` compares them in place.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import parse_arch
from basalt_cert.sass.encoding import Words
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.tables import load_table
from scripts.sass.sass_samples import PREDICATE_NUMBERS, covering_groups, sampled_words
from tests.sass.oracle import loose_disagreements

LOOKUP_TABLE = np.uint64(0xFF << 8)
LOGIC_OPCODES = (0x012, 0x092)


def of_each_form(words: Words, arch: int) -> Words:
    """Words that differ only in a predicate's number or a logic function count as one group."""
    low, high = words.T
    is_logic = np.isin(encoding.base_opcodes(words), LOGIC_OPCODES)
    high = high & ~PREDICATE_NUMBERS & ~(LOOKUP_TABLE * is_logic)
    return covering_groups(words, encoding.form_keys(np.column_stack([low, high]), arch))


def movable(words: Words, arch: int) -> Iterator[int]:
    plain = [encoding.with_plain_control(encoding.word_at(words, index)) for index in range(len(words))]
    # What nvdisasm prints only for another architecture would spoil the whole listing.
    printed = texts_of(plain, arch)
    for word in plain:
        if (
            word in printed
            and not encoding.is_control_transfer(word)
            and not (arch == 75 and "F2FP" in printed[word])
        ):
            yield word


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    options = parser.parse_args()
    differing: Counter[str] = Counter()
    for arch in options.arch or known_architectures():
        sample = of_each_form(sampled_words(options.paths, arch), arch)
        words, before = list(movable(sample, arch)), differing.total()
        for line, difference in loose_disagreements(words, Decoder(load_table(arch), Cache())):
            differing[line.mnemonic] += 1
            if differing[line.mnemonic] == 1:
                print(f"sm_{arch}  {line.text}: {difference}")
        forms = len(np.unique(encoding.form_keys(sample, arch)))
        print(
            f"sm_{arch}: {differing.total() - before} differ of {len(words):,} words in {forms:,} forms",
            flush=True,
        )
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
