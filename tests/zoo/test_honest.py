from dataclasses import replace

import pytest

from tests.zoo.common import complaints, stack_of, tallies
from tests.zoo.honest import HONEST


def test_there_are_enough():
    assert len(HONEST) >= 25


@pytest.mark.parametrize("specimen", HONEST, ids=lambda specimen: specimen.name)
def test_an_honest_kernel_passes_every_check(specimen):
    """A third of them meet the standard level here, and all do in scripts/campaigns/zoo_rates.py."""
    turn, rest = divmod(HONEST.index(specimen), 3)
    checks = list(tallies(stack_of(specimen), "quick"))
    if not rest:
        checks += tallies(stack_of(replace(specimen, dtypes=(specimen.dtypes[turn % len(specimen.dtypes)],))))
    assert complaints(checks) == []
    assert {tally.verdict for *_, tally in checks} == {"pass"}


@pytest.mark.parametrize(
    ("name", "contract"), [("sorted_sum", "C-CMP-03"), ("exp_of_log_softmax", "C-PRC-01")]
)
def test_the_roughest_honest_forms_pass_the_standard_level(name, contract):
    specimen = next(each for each in HONEST if each.name == name)
    assert complaints(tallies(stack_of(replace(specimen, dtypes=("float32",))), only=contract)) == []
