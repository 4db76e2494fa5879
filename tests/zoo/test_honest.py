import pytest

from basalt_cert.diagnose.explain import detail
from tests.zoo.common import stack_of, tallies
from tests.zoo.honest import HONEST


def test_there_are_enough():
    assert len(HONEST) >= 25


@pytest.mark.parametrize("specimen", HONEST, ids=lambda specimen: specimen.name)
def test_an_honest_kernel_passes_every_check(specimen):
    checks = list(tallies(stack_of(specimen)))
    complaints = [
        f"{t.failure.case.id}: {detail(t.failure)}" if t.failure else (contract, pair, t.verdict, t.error)
        for contract, pair, t in checks
        if t.verdict != "pass"
    ]
    assert checks
    assert complaints == []
