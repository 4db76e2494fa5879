"""Tests the PTX prover from outside, on kernels with one edit each.

Portable kernels are really run, on the OpenCL device. A mutant that is proved equal must agree with its
reference there, and every witness of a differing output must show. One that is proved safe must not notice
the order of its threads, nor what unwritten memory holds. Each verdict must also be the one that is reached
block by block. Kernels on newer instructions cannot run there, so their proved mutants are listed to be read.
Loads at an index from the data are judged by trying every index.

Run from the repository's root: python -m scripts.campaigns.mutate_proofs
"""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx import execute
from tests.proofs.cases import HOPPER, KERNELS, outcome
from tests.proofs.device import can_be_checked, edits, mutants
from tests.proofs.lookups import lookups

NEWER_EDITS = [
    (r"(?m)^ +(PTX|wait|__sync|wmma::(fill|load|mma|store))[^\n]*;\n", [""]),
    (r"(?<![\w%.])(1|2|4|16|31|32|128)\b(?![.d])", ["0", "1", "8", "32"]),
    (r"\b(full|empty)\b(?!\[)", ["full", "empty"]),
    (r"\b(s|parity|row)\b(?! [=<])", ["0", "1"]),
    (r"\b(assumed|old|own)\b(?! =|;\n    do)", ["assumed", "old", "own"]),
    (r" != | == | < ", [" <= ", " > "]),
    (r"(row|col)_major", ["row_major", "col_major"]),
    (r"atomicCAS|fmaxf", ["atomicCAS_block", "fminf"]),
]


def lacks_witness(proof):
    return proof.verdict == "refuted" and not proof.findings[0].witness


def portable(folder, count, seed, tally):
    for mutant in islice(mutants(seed), count):
        for kind in ("equivalence", "safety"):
            if (proof := mutant.prove(folder, kind)) is None:
                continue
            with patch.object(execute, "run_folded", return_value=False):
                plain = mutant.prove(folder, kind) if proof.verdict != "unknown" else proof
            is_wrong = plain.verdict != proof.verdict or lacks_witness(proof)
            is_wrong = is_wrong or (can_be_checked(proof) and mutant.contradicts(proof))
            tally[f"{kind}: {outcome(proof)}"] += 1
            if is_wrong:
                tally["WRONG"] += 1
                print(f"WRONG {kind}, {outcome(proof)}: {mutant.family}, {mutant.edit}", flush=True)


def indexed(folder, count, seed, tally):
    for lookup in islice(lookups(seed), count):
        proof = lookup.prove(folder)
        tally[f"lookups: {outcome(proof)}"] += 1
        if proof.verdict == ("refuted" if lookup.is_safe else "proved") or lacks_witness(proof):
            tally["WRONG"] += 1
            print(f"WRONG {outcome(proof)}: {lookup}", flush=True)


def newer(folder, tally):
    source = (KERNELS / "hopper.cu").read_text() + "int main() {}"
    for pair in HOPPER.values():
        body = re.search(rf"void {pair.candidate['kernel']}\(.*?\n(.*?\n}}\n)", source, re.DOTALL)[1]
        for edit, text in edits(body, NEWER_EDITS):
            with suppress(InputError):
                proof = pair.prove(folder, source.replace(body, text), seconds=5)
                tally[f"newer instructions: {outcome(proof)}"] += 1
                tally["WRONG"] += lacks_witness(proof)
                if proof.verdict == "proved":
                    line = body[: int(edit.rpartition(" ")[2])].count("\n")
                    print(
                        f"proved: {edit.rpartition(' at ')[0]} in: {body.splitlines()[line].strip()}",
                        flush=True,
                    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=180, help="mutants of the portable kernels, and lookups")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    tally = Counter({"WRONG": 0})
    with tempfile.TemporaryDirectory() as folder:
        portable(Path(folder), options.count, options.seed, tally)
        indexed(Path(folder), options.count, options.seed, tally)
        newer(Path(folder), tally)
    for label, count in sorted(tally.items()):
        print(f"{count:5} {label}")
    print(f"{time.process_time():.0f} CPU s")
    return int(tally["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main())
