"""Measures `check_matmul`: its cost, what it detects, and whether it accuses honest products.

Run from the repository's root: python -m scripts.bench.freivalds overhead|detection|honest [--cupy]
"""

import argparse
import itertools
import time

import numpy as np

from basalt_cert import check_matmul


def plain_check(xp, a, b, c):
    """Three products with ten vectors, and the published fitted threshold."""
    r = xp.asarray(np.random.default_rng().choice(np.float32([-1, 1]), (b.shape[1], 10)))
    cr = c @ r
    return bool(abs(a @ (b @ r) - cr).max() <= 1e-4 * (1 + abs(cr).max()))


def best_seconds(repeats, work, *args):
    def once():
        started = time.monotonic()
        work(*args)
        return time.monotonic() - started

    return min(once() for _ in range(repeats))


def overhead(xp, sizes):
    print(f"{'n':>7}{'product s':>11}{'check_matmul':>14}{'plain, k=10':>13}{'rows redone':>13}")
    for n in sizes:
        a, b = (xp.random.default_rng(seed).standard_normal((n, n), dtype=xp.float32) for seed in (n, n + 1))
        c = a @ b
        product = best_seconds(3, lambda a, b: float((a @ b)[0, 0]), a, b)  # Reading a cell waits for a GPU.
        ours, plain = best_seconds(5, check_matmul, a, b, c), best_seconds(5, plain_check, xp, a, b, c)
        shares, redone = (
            f"{ours / product:14.2%}{plain / product:13.2%}",
            check_matmul(a, b, c).rows_recomputed,
        )
        print(f"{n:7,}{product:11.3f}{shares}{redone:13,}", flush=True)


def detection(trials=100):
    dice = np.random.default_rng(0)
    a, b = dice.standard_normal((4096, 2048), np.float32), dice.standard_normal((2048, 1024), np.float32)
    c = a @ b
    print(f"One wrong cell in 4096x2048x1024. {check_matmul(a, b, c)}")
    print(f"{'error':>7}{'located':>9}{'plain sees':>12}")
    for error in (0.05, 0.1, 0.125, 0.15, 0.175, 0.2, 0.35, 0.5, 1.0):
        located = seen = 0
        for cell in map(tuple, dice.integers(0, c.shape, (trials, 2)).tolist()):
            right = c[cell]
            c[cell] += error
            located += check_matmul(a, b, c).cells == [cell]
            seen += not plain_check(np, a, b, c)
            c[cell] = right
        print(f"{error:7}{located / trials:9.0%}{seen / trials:12.0%}", flush=True)


def honest(count=10_000):
    from tests.numerics.products import KINDS, honest_product

    kinds = itertools.cycle(itertools.product(KINDS, ("float32", "float16", "bfloat16")))
    cases = [(*next(kinds), seed * 7 // 3) for seed in range(count)]
    accused = [case for case in cases if not check_matmul(*honest_product(*case)).ok]
    print(f"False alarms in {count:,} honest products: {len(accused)}", *accused, sep="\n")
    raise SystemExit(bool(accused))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overhead", "detection", "honest"])
    parser.add_argument("--cupy", action="store_true", help="measure the overhead on a GPU, up to n=32,768")
    options = parser.parse_args()
    if options.what == "overhead":
        overhead(
            __import__("cupy" if options.cupy else "numpy"),
            [1024 << i for i in range(6 if options.cupy else 4)],
        )
    else:
        {"detection": detection, "honest": honest}[options.what]()
