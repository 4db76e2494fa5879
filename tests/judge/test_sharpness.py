"""No check is vacuous, and none accuses Good."""

import numpy as np
import pytest

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of, checks_of, fresh_cases_of
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, is_real
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import good_kernel
from tests.zoo.common import complaints, loaded

each_contract = pytest.mark.parametrize("contract", shipped_contracts(), ids=lambda contract: contract.id)


def stack_of(change):
    kernels = {name: change(good_kernel(op)) for name, op in shipped_ops().items()}
    return loaded({**kernels, "DTYPES": DTYPES + FP8_DTYPES})


def spoilt(kernel):
    def spoil(result):
        return (1.5 * result.astype(np.float32)).astype(result.dtype) if is_real(result) else ~result

    def wrong(*args):
        result = kernel(*args)
        return tuple(map(spoil, result)) if isinstance(result, tuple) else spoil(result)

    return wrong


@each_contract
def test_every_check_rejects_results_half_as_large_again(contract):
    stack = stack_of(spoilt)
    passed = [
        (op.name, dtype)
        for op, dtype in checks_of(contract, shipped_ops())
        if not tally_cases(
            CaseRunner(contract, stack), cases_of(contract, op, dtype, Choices("quick", 1)), True
        ).failure
    ]
    assert passed == []


@each_contract
def test_good_passes_fresh_cases(contract):
    stack, checks = stack_of(lambda good: good), []
    for op, dtype in checks_of(contract, shipped_ops()):
        fresh = fresh_cases_of(contract, op, dtype, Choices("standard", 11))
        checks.append((contract.id, op.name, tally_cases(CaseRunner(contract, stack), fresh)))
    assert sum(tally.judged for *_, tally in checks)
    assert complaints(checks) == []
