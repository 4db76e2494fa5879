"""The model against silicon: whatever computes a wrong answer must have been reported."""

import numpy as np
import pytest

from basalt_cert.sass import encoding
from basalt_cert.sass.repair import repair_file
from tests.sass.edits import ALU, FMA
from tests.sass.support import kernel_named, listed, small, with_code

pytestmark = pytest.mark.gpu
THREADS = 32  # One warp, so that no other can fill the gap and hide a short stall.


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError:
        pytest.skip("needs a CUDA device")
    return cupy


def run_chain(cupy, cubin: bytes) -> bytes:
    x = cupy.asarray(np.random.default_rng(0).integers(1 << 32, size=THREADS, dtype=np.uint32))
    y = cupy.zeros_like(x)
    module = cupy.cuda.function.Module()
    module.load(cubin)
    module.get_function("chain")((1,), (THREADS,), (y, x))
    return y.get().tobytes()


def test_every_wrong_answer_is_reported_and_repaired(cupy, audit, tmp_path):
    cubin = small(f"sm_{cupy.cuda.Device().compute_capability}")
    kernel, lines = kernel_named(cubin, "chain"), listed(cubin)["chain"].lines.values()
    expected, wrong = run_chain(cupy, cubin), 0
    # The middle of the chain computes no address, so a stale register cannot send a store astray.
    loaded = next(line.index for line in lines if line.name == "LDG")
    addressed = {
        line.index - back for line in lines if "WIDE" in line.text or line.name == "STG" for back in range(6)
    }
    for line in lines:
        if line.index <= loaded or line.index in addressed or line.name not in ALU | FMA:
            continue
        words = encoding.as_words(kernel.code).copy()
        encoding.set_stall(words, line.index, 1)
        spoilt = with_code(cubin, kernel, words.tobytes())
        if run_chain(cupy, spoilt) != expected:
            wrong += 1
            assert audit(spoilt, "spoilt.cubin").verdict == "hazards", line.text
            repair_file(tmp_path / "spoilt.cubin", tmp_path / "mended.cubin")
            assert run_chain(cupy, (tmp_path / "mended.cubin").read_bytes()) == expected, line.text
    assert wrong, "no shortened stall changed the answer, so nothing was compared"
