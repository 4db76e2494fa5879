from dataclasses import replace

import pytest

from tests.zoo.common import complaints, stack_of, tallies
from tests.zoo.honest import HONEST


def test_there_are_enough():
    assert len(HONEST) >= 25


@pytest.mark.parametrize("specimen", HONEST, ids=lambda specimen: specimen.name)
def test_an_honest_kernel_passes_every_check(specimen):
    """The dtypes take turns at the standard level here; scripts/zoo_rates.py gives it to them all."""
    in_turn = specimen.dtypes[HONEST.index(specimen) % len(specimen.dtypes)]
    checks = [*tallies(stack_of(specimen), "quick"), *tallies(stack_of(replace(specimen, dtypes=(in_turn,))))]
    assert complaints(checks) == []
    assert {tally.verdict for *_, tally in checks} == {"pass"}
