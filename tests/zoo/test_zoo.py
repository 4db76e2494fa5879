from functools import cache

import pytest

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.judge.calibration import smoke_test
from basalt_cert.ops.catalogue import shipped_ops
from tests.zoo.causes import PLANTED, named_cause
from tests.zoo.common import stack_of
from tests.zoo.faulty import FAULTY


@cache
def cause_of(name):
    return named_cause(next(specimen for specimen in FAULTY if specimen.name == name))


def test_the_zoo_covers_the_first_ops_and_every_class():
    assert len(FAULTY) >= 60
    assert {specimen.op for specimen in FAULTY} >= {
        name
        for name, op in shipped_ops().items()
        if op.since == 1 and not op.forward and name != "matmul_fp8"
    }
    assert {specimen.breaks for specimen in FAULTY} == {contract.id for contract in shipped_contracts()}


@pytest.mark.parametrize("specimen", FAULTY, ids=lambda specimen: specimen.name)
def test_a_fault_that_allclose_misses_is_caught_under_its_class(specimen):
    assert smoke_test(stack_of(specimen), shipped_ops()[specimen.op], specimen.dtypes[0]) == "pass"
    assert cause_of(specimen.name) is not None


def test_nine_in_ten_named_causes_are_the_planted_one():
    named = {specimen.name: cause for specimen in FAULTY if (cause := cause_of(specimen.name))}
    wrong = {name: cause for name, cause in named.items() if cause != PLANTED.get(name)}
    assert len(wrong) <= len(named) // 10 >= 5, wrong
