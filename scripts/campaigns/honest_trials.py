"""Counts false alarms: honest kernels on ordinary values, with shapes and seeds that are new each time.

Run from the repository's root: python -m scripts.campaigns.honest_trials [--trials N]

The kernels are the zoo's honest ones, and stock PyTorch and JAX in float32, for the ops that they compute in
float32 throughout.
"""

import argparse
import secrets
import warnings
from collections import Counter

import numpy as np
from threadpoolctl import threadpool_limits

from basalt_cert.contract.case import Case
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.devices.host import host_device
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.judge.verdict import Ending
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.model import StackSpec
from basalt_cert.worker.process import InProcess
from basalt_cert.worker.serve import Kernels
from tests.zoo.common import complaints, stack_of
from tests.zoo.honest import HONEST

OPS = (
    "matmul linear bmm sdpa softmax log_softmax layernorm rmsnorm gelu silu reduce_sum variance cross_entropy"
)
SHAPES = 3  # of each kernel; few, since JAX compiles each


def kernels():
    for specimen in HONEST:
        stack = stack_of(specimen)
        yield from (("the zoo", stack, specimen.op, dtype) for dtype in specimen.dtypes)
    for library in ("torch", "jax"):
        stack = open_stack(
            InProcess(Kernels().answer), Subject(StackSpec(library), host_device()), shipped_ops(), 30
        )
        names = [each for name in OPS.split() for each in (name, f"{name}_backward")]
        yield from ((library, stack, name, "float32") for name in names)


def cases(contract, op, dtype, count):
    dice = np.random.default_rng()
    for _ in range(SHAPES):
        sizes = op.fit(
            {axis: int(dice.integers(1, 7)) for axis in op.friendly}
            | {op.roles[0]["K"]: int(dice.integers(2, 200))}
        )
        variants = [name for name, values in op.variants(dtype).items() if op.suits(sizes, values)]
        for turn in range(count // SHAPES if variants else 0):
            probe = ("normal", "positive")[turn % 2]
            yield Case(contract.id, op, dtype, sizes, variants[0], "dense", probe, seed=secrets.randbits(32))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=110_000)
    options, judged, alarms = parser.parse_args(), Counter(), Counter()
    warnings.simplefilter("ignore")
    [contract] = [each for each in shipped_contracts() if each.id == "C-PRC-01"]
    offered = [each for each in kernels() if each[1].offers(*each[2:]) and not each[1].domain(each[2])]
    with threadpool_limits(1):
        for source, stack, name, dtype in offered:
            planned = cases(contract, shipped_ops()[name], dtype, options.trials // len(offered))
            tally = tally_cases(CaseRunner(contract, stack), planned)
            judged[source] += tally.judged
            alarms[source] += tally.counts[Ending.FAILED] + bool(tally.error)
            for complaint in complaints([(contract.id, name, tally)]):
                print(f"{source}, {tally.counts[Ending.FAILED]} times: {complaint}", flush=True)
    for source, count in judged.items():
        print(f"{source}: {alarms[source]} false alarms in {count:,} trials")


if __name__ == "__main__":
    main()
