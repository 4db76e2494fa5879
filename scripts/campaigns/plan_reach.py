"""Which pairs and triples of real sizes, parameters and layouts the planned cases of each op reach.

Run from the repository's root: python -m scripts.campaigns.plan_reach [--level LEVEL] [--missing] [OP...]
"""

import argparse
from itertools import combinations, product

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.model import LEVELS
from basalt_cert.contract.plan import Choices, cases_of, checks_of, real_sizes_of
from basalt_cert.ops.catalogue import shipped_ops


def reach(op, level):
    """For pairs and for triples: those that are reached, and all that there are."""
    dtype = op.dtypes[0]
    contracts = [
        contract for contract in shipped_contracts() if (op, dtype) in checks_of(contract, shipped_ops())
    ]
    cases = [case for contract in contracts for case in cases_of(contract, op, dtype, Choices(level, 1))]
    rows = [{**case.sizes, "variant": case.variant, "layout": case.layout} for case in cases]
    factors = {
        axis: [size for each in ranges for size in each]
        for axis, ranges in real_sizes_of(op, op.roles[0]).items()
    }
    factors |= {"variant": list(op.variants(dtype)), "layout": ["dense", "transposed"]}
    for strength in (2, 3):
        groups = list(combinations((name for name, values in factors.items() if len(values) > 1), strength))
        every = {
            tuple(zip(group, values, strict=True))
            for group in groups
            for values in product(*map(factors.get, group))
        }
        yield every & {tuple((name, row[name]) for name in group) for group in groups for row in rows}, every


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--level", default="standard", choices=LEVELS)
    parser.add_argument("--missing", action="store_true", help="list the pairs that are not reached")
    options, totals = parser.parse_args(), [0] * 4
    print(f"{'':20}{'pairs':>18}{'triples':>18}")
    for op in (
        op for name, op in shipped_ops().items() if name in (options.ops or [name]) and not op.forward
    ):
        pairs, triples = reach(op, options.level)
        counts = [len(each) for each in (*pairs, *triples)]
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        print(f"{op.name:20}" + "{:>9,} of {:<6,}{:>8,} of {:<6,}".format(*counts))
        for pair in sorted(pairs[1] - pairs[0], key=str) if options.missing else ():
            print("   ", ", ".join(f"{name}={value}" for name, value in pair))
    print(f"{'all':20}" + "{:>9,} of {:<6,}{:>8,} of {:<6,}".format(*totals))


if __name__ == "__main__":
    main()
