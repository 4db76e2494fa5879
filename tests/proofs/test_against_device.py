"""The prover against real runs. scripts/mutate_proofs.py is the long form."""

from itertools import islice

import numpy as np
import pytest

from basalt_cert.devices.opencl import discover
from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.prove import run
from basalt_cert.proofs.ptx.sources import Sources
from basalt_cert.proofs.ptx.spec import read_spec
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import workspace
from tests.proofs import device
from tests.proofs.cases import PORTABLE

pytestmark = pytest.mark.skipif(not discover(), reason="needs an OpenCL device")


@pytest.mark.parametrize("name", PORTABLE)
def test_the_executor_computes_what_the_device_does(name, tmp_path):
    pair = PORTABLE[name]
    path = pair.write(
        tmp_path, "".join(device.source_of(side["kernel"]) for side in (pair.reference, pair.candidate))
    )
    spec, output = read_spec(path), list(pair.buffers)[-1]
    with workspace():
        execution = run(Sources(path), spec.sides["candidate"], spec.buffers, "candidate", Deadline(60))
        terms = [execution.result(output, index) for index in range(spec.buffers[output].count)]
        for inputs in islice(device.draws(pair, 1), 4):
            bits = {key: values.view(np.uint32) for key, values in inputs.items()}
            evaluator = Evaluator(lambda v, bits=bits: int(bits[v.data.buffer][v.data.cell]), rounded=True)
            ours = np.array([evaluator.bits(term) for term in terms], np.uint32).view(np.float32)
            np.testing.assert_allclose(ours, device.run(pair, "candidate", inputs), rtol=1e-5, atol=1e-6)


def test_no_verdict_on_a_mutant_is_contradicted(tmp_path):
    checked = 0
    for mutant in islice(device.mutants(seed=0), 14):
        proof = mutant.prove(tmp_path)
        if proof and device.can_be_checked(proof):
            assert not mutant.contradicts(proof), mutant
            checked += 1
    assert checked >= 5
