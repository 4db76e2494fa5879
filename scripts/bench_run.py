"""Times `kcert run` with warm caches, and beside it another checkout's if one is given.

Run from the repository's root: python -m scripts.bench_run [--peer FOLDER] [--home FOLDER] [STACK...]
"""

import argparse
import json
import tempfile
from pathlib import Path

from scripts.timing import kcert

ROOT = Path(__file__).resolve().parents[1]
RUN = ["run", "--no-audit", "--seed=1"]
JOBS = {
    "the default run": [*RUN, "--device=opencl:0", "--stack=opencl"],
    "a stack file with one op": [*RUN, "--device=cpu", f"--stack={ROOT}/examples/stacks/softmax_numpy.py"],
}


def measure(args, code, home):
    """The better of two runs, the first of which may also have to fill the caches."""
    with tempfile.TemporaryDirectory() as out:
        cost = min(
            (kcert(*args, f"--out={out}", home=home, code=code) for _ in range(2)), key=lambda c: c.seconds
        )
        runs = json.loads(next(Path(out).glob("*.json")).read_text())["statement"]["predicate"]["runs"]
    cases = sum(
        check.get("cases", 0) for run in runs for each in run["contracts"] for check in each["checks"]
    )
    return cost, cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="*", metavar="STACK")
    parser.add_argument("--peer", type=Path, metavar="FOLDER")
    parser.add_argument("--home", type=Path, metavar="FOLDER", help="keep the caches here")
    options = parser.parse_args()
    jobs = JOBS | {stack: [*RUN, "--device=cpu", f"--stack={stack}"] for stack in options.stacks}
    with tempfile.TemporaryDirectory() as scratch:
        for title, args in jobs.items():
            found = [
                measure(args, code, options.home or Path(scratch))
                for code in filter(None, [ROOT, options.peer])
            ]
            for whose, (cost, cases) in zip((title, "  the peer"), found, strict=False):
                rate = f"{cases:8,} cases{cases / cost.seconds:7,.0f} a second"
                print(f"{whose:28}{cost.seconds:7.1f} s{cost.mebibytes:7,} MiB{rate}", flush=True)
            for (peer, theirs), (ours, cases) in zip(found[1:], found, strict=False):
                longer = ours.seconds / peer.seconds
                print(
                    f"  {longer:.2f} times as long, at {cases / theirs / longer:.2f} times the cases a second"
                )


if __name__ == "__main__":
    main()
