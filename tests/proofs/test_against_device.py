"""The prover against real runs. scripts/campaigns/mutate_proofs.py is the long form."""

from itertools import islice

import numpy as np
import pytest

from basalt_cert.devices.opencl import discover
from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.prove import run
from basalt_cert.proofs.ptx.reading import ProofFile
from basalt_cert.proofs.ptx.sources import Sources
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import workspace
from tests.proofs import device
from tests.proofs.cases import PORTABLE, edited

pytestmark = pytest.mark.skipif(not discover(), reason="needs an OpenCL device")


@pytest.mark.parametrize("name", PORTABLE)
def test_the_executor_computes_what_the_device_does(name, tmp_path):
    pair = PORTABLE[name]
    path = pair.write(tmp_path, device.source_for(pair, {}))
    spec, output = ProofFile(path).first, list(pair.buffers)[-1]
    with workspace():
        execution = run(Sources(path), spec.sides["candidate"], spec.buffers, "candidate", Deadline(60))
        terms = [execution.result(output, index) for index in range(spec.buffers[output].count)]
        for inputs in islice(device.draws(pair, 1), 4):
            bits = {key: values.view(np.uint32) for key, values in inputs.items()}
            evaluator = Evaluator(lambda v, bits=bits: int(bits[v.data.buffer][v.data.cell]), rounded=True)
            ours = np.array([evaluator.bits(term) for term in terms], np.uint32).view(np.float32)
            np.testing.assert_allclose(ours, device.run(pair, "candidate", inputs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["equivalence", "safety"])
def test_no_verdict_on_a_mutant_is_contradicted(kind, tmp_path):
    checked = 0
    for mutant in islice(device.mutants(seed=0), 12 if kind == "equivalence" else 6):
        proof = mutant.prove(tmp_path, kind)
        if proof and device.can_be_checked(proof):
            assert not mutant.contradicts(proof), mutant
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.0f;\n    __syncthreads();", "0.0f;"),
        ("i < n ?", "i <= n ?"),
        ("cells[t] = i < n ? x[i] : 0.0f", "if (i < n) cells[t] = x[i]"),
    ],
)
def test_real_runs_can_show_a_kernel_to_be_unsafe(old, new):
    sources = {"sum_blocks": edited(device.source_of("sum_blocks"), old, new)}
    assert device.Mutant("two passes", new, sources).is_unsafe()
