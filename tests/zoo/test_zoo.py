from functools import cache

import numpy as np
import pytest

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.judge.calibration import smoke_test
from basalt_cert.numerics.formats import FP8_DTYPES
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import good_kernel
from basalt_cert.ops.model import Trait
from basalt_cert.ops.references import several
from basalt_cert.stacks.calibration.derived import DERIVED
from tests.zoo.causes import PLANTED, named_cause
from tests.zoo.common import loaded, stack_of, tallies
from tests.zoo.faulty import FAULTY


@cache
def cause_of(name):
    return named_cause(next(specimen for specimen in FAULTY if specimen.name == name))


def test_the_zoo_covers_every_class():
    assert len(FAULTY) >= 60
    assert {specimen.breaks for specimen in FAULTY} == {contract.id for contract in shipped_contracts()}


@pytest.mark.parametrize("op", shipped_ops().values(), ids=lambda op: op.name)
@pytest.mark.parametrize("fault", ["rounded_results", "dropped_tail"])
def test_a_fault_planted_in_any_op_is_caught(op, fault):
    """Whole numbers and 8-bit results have no low bits to lose, so one of their cells is changed."""
    good = good_kernel(op)

    def faulty(*args):
        results = several(DERIVED[fault](good)(*args))
        if results[0].dtype != np.float32 or op.has(Trait.WIDENS):
            results[0].flat[-1] = results[0].flat[-1] == 0
        return results

    names = {op.name: faulty, "DTYPES": ["float32", *FP8_DTYPES]}
    assert any(tally.failure for *_, tally in tallies(loaded(names), "quick"))


@pytest.mark.parametrize("specimen", FAULTY, ids=lambda specimen: specimen.name)
def test_a_fault_that_allclose_misses_is_caught_under_its_class(specimen):
    assert smoke_test(stack_of(specimen), shipped_ops()[specimen.op], specimen.dtypes[0]) == "pass"
    assert cause_of(specimen.name) is not None


def test_nine_in_ten_named_causes_are_the_planted_one():
    named = {specimen.name: cause for specimen in FAULTY if (cause := cause_of(specimen.name))}
    wrong = {name: cause for name, cause in named.items() if cause != PLANTED.get(name)}
    assert len(wrong) <= len(named) // 10 >= 5, wrong
