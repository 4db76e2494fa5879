"""The standard level catches each imitation. `scripts/campaigns/reported_rates.py` tries the twins too."""

from pathlib import Path

import pytest

from basalt_cert.devices.host import host_device
from basalt_cert.ops.catalogue import load_catalogue
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.worker.process import InProcess
from basalt_cert.worker.serve import Kernels
from tests.zoo.common import tallies

FOLDER = Path(__file__).parent
IMITATIONS = [path for path in sorted(FOLDER.glob("*.py")) if "\nFAULT = True" in path.read_text()]
# docs/measurements.md says why an honest kernel may do what these do.
WITHIN_BOUNDS = ("shift_absorbs_logarithm", "softmax_beside_infinity", "softplus_tail")


@pytest.mark.parametrize("path", [p for p in IMITATIONS if p.stem not in WITHIN_BOUNDS], ids=lambda p: p.stem)
def test_the_reported_fault_is_caught(path):
    reference = FOLDER / "references" / path.name
    catalogue = load_catalogue([reference] if reference.exists() else [])
    subject = Subject(StackSpec(FILE, path=str(path)), host_device())
    stack = open_stack(InProcess(Kernels().answer), subject, catalogue, 30)
    assert any(tally.failure for *_, tally in tallies(stack))
