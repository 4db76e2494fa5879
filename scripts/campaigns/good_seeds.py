"""Runs Good on the fresh cases of many new seeds, and counts false alarms. Fixed cases ignore the seed.

Run from the repository's root: python -m scripts.campaigns.good_seeds [SEEDS [DEVICE]]
"""

import secrets
import sys

from threadpoolctl import threadpool_limits

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, checks_of, fresh_cases_of
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.judge.verdict import Ending
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.runs.discover import inventory_for
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.model import StackSpec
from basalt_cert.worker.process import Worker
from basalt_cert.worker.remote import CALL_SECONDS
from tests.zoo.common import complaints


def main(count="200", wanted="0"):
    seeds, judged, alarms = [secrets.randbits(32) for _ in range(int(count))], 0, 0
    with Worker() as worker, threadpool_limits(1, "blas"):
        device = inventory_for(wanted, worker).pick(wanted)
        stack = open_stack(worker, Subject(StackSpec(device.backend), device), shipped_ops(), CALL_SECONDS)
        for contract in shipped_contracts():
            for op, dtype in checks_of(contract, shipped_ops()):
                choices = [
                    Choices("standard", seed, one_path=True) for seed in seeds if stack.offers(op.name, dtype)
                ]
                tally = tally_cases(
                    CaseRunner(contract, stack),
                    (c for each in choices for c in fresh_cases_of(contract, op, dtype, each)),
                )
                judged, alarms = (
                    judged + tally.judged,
                    alarms + tally.counts[Ending.FAILED] + bool(tally.error),
                )
                for complaint in complaints([(contract.id, op.name, tally)]):
                    print(complaint, flush=True)
    print(f"{device.id}: {alarms} false alarms in {judged:,} fresh cases of {len(seeds)} seeds")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
