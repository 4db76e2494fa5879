"""Runs Good on the fresh cases of many new seeds, and counts false alarms. Fixed cases ignore the seed.

Run from the repository's root: python -m scripts.good_seeds [SEEDS [DEVICE]]
"""

import secrets
import sys

from threadpoolctl import threadpool_limits

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import cases_of, checks_of
from basalt_cert.diagnose.explain import detail
from basalt_cert.judge.tally import run_cases
from basalt_cert.runs.discover import inventory_for
from basalt_cert.stacks.model import StackSpec
from basalt_cert.worker.process import Worker
from basalt_cert.worker.remote import RemoteStack


def main(count="200", wanted="0"):
    seeds, judged, alarms = [secrets.randbits(32) for _ in range(int(count))], 0, 0
    with Worker() as worker, threadpool_limits(1, "blas"):
        device = inventory_for(wanted, worker).pick(wanted)
        stack = RemoteStack(worker, StackSpec("good"), device)
        stack.declarations = stack.info.declarations
        for contract in shipped_contracts():
            for pair in (pair for pair in checks_of(contract) if stack.offers(*pair)):
                cases = (case for seed in seeds for case in cases_of(contract, *pair, "standard", seed))
                tally = run_cases(contract, (case for case in cases if case.seed is not None), stack)
                judged, alarms = judged + tally.judged, alarms + tally.counts["failed"] + bool(tally.error)
                if tally.failure or tally.error:
                    print(tally.error or f"{tally.failure.case.id}: {detail(tally.failure)}", flush=True)
    print(f"{device.id}: {alarms} false alarms in {judged:,} fresh cases of {len(seeds)} seeds")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
