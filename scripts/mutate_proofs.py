"""Tests the equivalence prover from outside, against real runs on the OpenCL device.

Every mutant that is proved must agree with its reference on the device, and every witness of a differing
output must show there. Run from the repository's root: python -m scripts.mutate_proofs
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.proofs.device import can_be_checked, mutants


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=280)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    tally, wrong, started = Counter[str](), 0, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for mutant in mutants(options.seed):
            if tally.total() == options.count:
                break
            if (proof := mutant.prove(Path(folder))) is None:
                continue
            outcome = " ".join([proof.verdict, *(finding.kind for finding in proof.findings[:1])])
            is_wrong = can_be_checked(proof) and mutant.contradicts(proof)
            tally[outcome] += 1
            wrong += is_wrong
            if is_wrong or proof.verdict != "refuted":
                print(f"{'WRONG ' * is_wrong}{outcome}: {mutant.family}, {mutant.edit}", flush=True)
    for outcome, count in sorted(tally.items()):
        print(f"{count:5} {outcome}")
    print(f"{tally.total()} mutants; the device contradicts {wrong}.")
    print(f"{time.monotonic() - started:.0f} s, {time.process_time():.0f} CPU s")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
