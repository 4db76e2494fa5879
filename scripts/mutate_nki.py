"""Compares the NKI prover with plain enumeration on mutants of the test kernels.

python scripts/mutate_nki.py [COUNT [SEED]]
"""

import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from basalt_cert.proofs.nki.search import search
from basalt_cert.proofs.nki.spec import read_spec
from tests.proofs.nki import corpus


def main(count: int | None = None, seed: int = 0) -> int:
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for subject, text, change in itertools.islice(corpus.mutants(seed), count):
            path = corpus.write_mutant(Path(folder), subject, text)
            expected, got = corpus.by_enumeration(path), corpus.by_prover(path)
            tally[expected.verdict] += 1
            tally["needed enumeration"] += search(read_spec(path), 60).enumerated > 0
            if got != expected:
                tally["DISAGREE"] += 1
                print(f"{subject.kernel}: {change}\n    prover {got}\n    enumeration {expected}", flush=True)
    print(f"{dict(tally)} in {time.process_time():.0f} CPU s")
    return 1 if tally["DISAGREE"] else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
