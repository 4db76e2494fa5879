"""Times the four kinds of work that must be quick, and beside them another checkout's if one is given.

Run from the repository's root: python -m scripts.bench.run [--peer FOLDER]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.bench.timing import kcert, timed

ROOT = Path(__file__).resolve().parents[2]
RUN = ["run", "--no-audit", "--seed=1"]
SIX_CALLS = """
import numpy as np
from basalt_cert import assert_conforms

def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)

for seed in range(6):
    assert_conforms(softmax, op="softmax", seed=seed)
"""


def costs(code, level):
    """Each kind of work has a home of its own, which is empty the first time."""
    with tempfile.TemporaryDirectory() as scratch:
        homes = [Path(scratch, name) for name in ("default", "torch", "calls")]
        run = [*RUN, f"--level={level}", f"--out={scratch}"]
        default = [*run, "--device=opencl:0", "--stack=opencl"]
        yield "the default run, the first time", kcert(*default, home=homes[0], code=code)
        yield "the same, again", kcert(*default, home=homes[0], code=code)
        yield "PyTorch on the CPU", kcert(*run, "--device=cpu", "--stack=torch", home=homes[1], code=code)
        variables = {"PYTHONPATH": str(code), "KCERT_HOME": str(homes[2])}
        yield "six calls of assert_conforms", timed([sys.executable, "-c", SIX_CALLS], code, **variables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="FOLDER")
    parser.add_argument("--level", default="standard")
    options = parser.parse_args()
    checkouts = [ROOT, *([options.peer.resolve()] if options.peer else [])]
    for (title, ours), *peer in zip(*(costs(code, options.level) for code in checkouts), strict=True):
        line = f"{title:32}{ours.seconds:6.1f} s{ours.mebibytes:6,} MiB  exit {ours.status}"
        for _, theirs in peer:
            line += f"  the peer {theirs.seconds:6.1f} s: {theirs.seconds / ours.seconds:.2f} times faster"
        print(line, flush=True)


if __name__ == "__main__":
    main()
