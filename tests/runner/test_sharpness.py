"""No check is vacuous, and none accuses Good."""

import numpy as np
import pytest
from basalt_cert.kernels.host_good import HOST_GOOD
from basalt_cert.kernels.host_gradients import HOST_GRADIENTS

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import cases_of, checks_of
from basalt_cert.judge.tally import run_cases
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES
from tests.zoo.common import loaded

GOOD = HOST_GOOD | HOST_GRADIENTS
each_contract = pytest.mark.parametrize("contract", shipped_contracts(), ids=lambda contract: contract.id)


def stack_of(ops):
    return loaded({**ops, "DTYPES": DTYPES + FP8_DTYPES})


def spoilt(kernel):
    def spoil(result):
        return (1.5 * result.astype(np.float32)).astype(result.dtype)

    def wrong(*args):
        result = kernel(*args)
        return tuple(map(spoil, result)) if isinstance(result, tuple) else spoil(result)

    return wrong


@each_contract
def test_every_check_rejects_results_half_as_large_again(contract):
    stack = stack_of({op: spoilt(kernel) for op, kernel in GOOD.items()})
    verdicts = {
        pair: run_cases(contract, cases_of(contract, *pair, "standard", 1), stack, stop_early=True).verdict
        for pair in checks_of(contract)
    }
    assert [pair for pair, verdict in verdicts.items() if verdict != "fail"] == []


@each_contract
def test_good_passes_fresh_cases(contract):
    stack = stack_of(GOOD)
    for pair in checks_of(contract):
        fresh = [
            case
            for seed in (11, 12)
            for case in cases_of(contract, *pair, "standard", seed)
            if case.seed is not None
        ]
        tally = run_cases(contract, fresh, stack)
        assert (tally.failure and tally.failure.case.id, tally.error) == (None, None)
