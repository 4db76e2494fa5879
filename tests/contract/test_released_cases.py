"""The first release's cases keep their IDs and input bits. The digests were taken with that release."""

import hashlib
import json

import numpy as np
import pytest

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.ops.catalogue import shipped_ops
from tests.support import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/released_cases.json").read_text())


def digest(case):
    parts = (arg.tobytes() if isinstance(arg, np.ndarray) else repr(arg).encode() for arg in case.inputs())
    return hashlib.sha256(case.id.encode() + b"".join(parts)).hexdigest()


@pytest.mark.parametrize("contract", shipped_contracts(), ids=lambda contract: contract.id)
def test_they_are_all_still_planned(contract):
    def of_op(op):
        dtypes = [dtype for dtype in contract.terms.precondition.dtypes if dtype in op.dtypes]
        cases = (case for dtype in dtypes for case in cases_of(contract, op, dtype, Choices("standard", 1)))
        digests = sorted(digest(case) for case in cases if case.since == 1)
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    assert {name: of_op(shipped_ops()[name]) for name in RELEASED[contract.id]} == RELEASED[contract.id]
