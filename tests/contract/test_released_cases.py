"""A case's ID keeps giving the same bits, so that stored witnesses replay. The releases took the digests."""

import hashlib
import json
import lzma
from collections import defaultdict

import numpy as np

from basalt_cert.contract.case import parse_case
from basalt_cert.ops.catalogue import shipped_ops
from tests.support import RELEASE, ROOT


def digest(name):
    inputs = parse_case(name, shipped_ops()).inputs()
    parts = (arg.tobytes() if isinstance(arg, np.ndarray) else repr(arg).encode() for arg in inputs)
    return hashlib.sha256(name.encode() + b"".join(parts)).hexdigest()


def test_every_case_of_the_first_release():
    released = json.loads((ROOT / "tests/fixtures/released_cases.json").read_text())
    digests = defaultdict(list)
    for name in lzma.decompress((RELEASE / "first_cases.txt.xz").read_bytes()).decode().split():
        digests[tuple(name.split("/")[:2])].append(digest(name))
    assert released == {
        contract: {
            op: hashlib.sha256("".join(sorted(digests[contract, op])).encode()).hexdigest()[:16] for op in ops
        }
        for contract, ops in released.items()
    }


def test_a_case_of_every_other_op_and_probe():
    released = json.loads((RELEASE / "later_cases.json").read_text())
    assert {name: digest(name)[:8] for name in released} == released
