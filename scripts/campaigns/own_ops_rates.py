"""Verdicts on ops that kcert does not ship: their references and reordered kernels, and faults put into them.

Run from the repository's root: python -m scripts.campaigns.own_ops_rates [LEVEL [OP...]]
"""

import sys
import time
from collections import Counter

import torch

from basalt_cert.ops.users import definition_of, ops_of
from tests.ops import unshipped
from tests.ops.variations import FAULTS, as_written, reordered
from tests.zoo.common import ALL_DTYPES, complaints, loaded, tallies


def main(level="standard", *names):
    torch.set_num_threads(1)
    counts = Counter()
    for definition in filter(None, map(definition_of, vars(unshipped).values())):
        if names and definition.name not in names:
            continue
        started, catalogue = time.process_time(), {op.name: op for op in ops_of(definition)}
        op, notes = catalogue[definition.name], []
        for kernel in (as_written(op), {op.name: reordered(op), "DTYPES": ALL_DTYPES}):
            accused = complaints(tallies(loaded(kernel, catalogue), level))
            counts.update({"honest": 1, "accused": bool(accused)})
            notes += [f"ACCUSED {complaint}" for complaint in accused[:4]]
        for fault, make in FAULTS.items():
            if kernel := make(op):
                caught = any(t.failure for *_, t in tallies(loaded({op.name: kernel}, catalogue), level))
                counts.update({"faulty": 1, "caught": caught})
                notes += [f"MISSED {fault}"] * (not caught)
        print(
            f"{' and '.join(catalogue)}: {time.process_time() - started:.1f} s",
            *notes,
            sep="\n  ",
            flush=True,
        )
    print(
        "{caught} of {faulty} faults caught; {accused} of {honest} honest kernels accused".format_map(counts)
    )
    return counts["accused"] or counts["caught"] < counts["faulty"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
