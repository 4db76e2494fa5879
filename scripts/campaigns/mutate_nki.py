"""Compares the NKI prover with plain enumeration on mutants of the test kernels.

python scripts/campaigns/mutate_nki.py [COUNT [SEED [NAME_PART]]]

It lists the mutants that are proved, so that you can see for yourself that each is harmless.
"""

import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from basalt_cert.proofs.nki.prove import prove
from tests.proofs.nki import corpus


def main(count: str = "", seed: str = "0", part: str = "") -> int:
    verdicts, kinds, disagreements = Counter[str](), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        for mutant in itertools.islice(corpus.mutants(int(seed), part), int(count) if count else None):
            path = corpus.write_mutant(Path(folder), mutant)
            expected, proof = corpus.by_enumeration(path), prove(path, 60)
            verdicts[proof.verdict] += 1
            if proof.verdict == "refuted":
                kinds[proof.findings[0].kind] += 1
            if (got := corpus.answer(proof)) != expected:
                disagreements += 1
                print(f"DISAGREE {mutant.change}\n    prover {got}\n    enumeration {expected}", flush=True)
            elif proof.verdict == "proved":
                print(f"proved   {mutant.change}", flush=True)
    print(f"{dict(verdicts)}\nrefuted for {dict(kinds)}")
    print(f"{disagreements} disagree with enumeration, in {time.process_time():.0f} CPU s")
    return 1 if disagreements else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
