import pytest

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.judge.calibration import smoke_test
from basalt_cert.stacks.portable.launches import PORTABLE_OPS
from tests.zoo.common import stack_of, tallies
from tests.zoo.faulty import FAULTY


def test_the_zoo_covers_every_op_and_class():
    assert len(FAULTY) >= 60
    assert {specimen.op for specimen in FAULTY} >= set(PORTABLE_OPS)
    assert {specimen.breaks for specimen in FAULTY} == {contract.id for contract in shipped_contracts()}


@pytest.mark.parametrize("specimen", FAULTY, ids=lambda specimen: specimen.name)
def test_a_fault_that_allclose_misses_is_caught_under_its_class(specimen):
    assert smoke_test(stack_of(specimen), specimen.op, specimen.dtypes[0]) == "pass"
    # A fault that waits for many calls needs the contracts before its own to have run.
    only = None if "calls" in specimen.name else specimen.breaks
    checks = tallies(stack_of(specimen), only=only)
    assert any(contract == specimen.breaks and tally.verdict == "fail" for contract, _, tally in checks)
