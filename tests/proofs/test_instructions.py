"""`wmma`, loops round `atom.cas`, mbarriers and tensor copies: right, and with one mistake each."""

import re

import pytest

from basalt_cert.errors import InputError
from tests.proofs.cases import HOPPER, KERNELS, Pair, edited, given, launch, outcome, result

SOURCE = (KERNELS / "hopper.cu").read_text() + "int main() {}"
RELEASE = '            PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(shared(empty + s)));\n'
READ = "            out[t] = stage[s][31 - t];\n"


@pytest.mark.parametrize("name", HOPPER)
def test_proved(name, tmp_path):
    assert outcome(HOPPER[name].prove(tmp_path, SOURCE)) == "proved"


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("wmma", "wmma::col_major", "wmma::row_major", "refuted output_differs"),
        ("wmma", "(left, a, 16)", "(left, a, 24)", "refuted out_of_bounds"),
        ("wmma", "b[i];\n    __syncwarp();", "b[i];", "refused not_modelled"),
        ("wmma", "total.x[i] *= 2", "total.x[i] *= threadIdx.x ? 2 : 3", "refused not_modelled"),
        ("wmma", "i < total.num_elements", "i <= total.num_elements", "unknown undefined_behaviour"),
        ("stages", "__align__(128)", "__align__(16)", "refused not_modelled"),
        ("swaps", "fmaxf(own,", "[](float a, float b) { return a > b ? a : b; }(own,", "proved"),
        (
            "swaps",
            "fmaxf(own,",
            "[](float a, float b) { return a < b ? a : b; }(own,",
            "refuted output_differs",
        ),
        ("swaps", "fmaxf(own,", "fminf(own,", "refuted output_differs"),
        ("swaps", "fmaxf(own,", "-fmaxf(own,", "refused not_modelled"),
        ("swaps", "while (assumed != old)", "while (0)", "refuted race"),
        ("swaps", "while (assumed != old)", "while (assumed > old)", "refused not_modelled"),
        ("swaps", "atomicCAS(", "atomicCAS_block(", "refuted race"),
        ("stages", 'PTX("fence.proxy.async;");', "", "refuted missing_fence"),
        ("stages", 'PTX("cp.async.bulk.wait_group.read 0;");', "", "refuted race"),
        ("stages", READ + RELEASE, RELEASE + READ, "refuted race"),
        ("stages", "[%0], 128;", "[%0], 256;", "refuted deadlock"),
        ("stages", "    __syncthreads();\n", "", "refuted race"),
        ("stages", '"r"(row)', '"r"(row + 1)', "refuted output_differs"),
        ("stages", "wait(empty + s, parity ^ 1);", "", "refused not_modelled"),
        ("stages", "wait(full + s, parity);", "wait(full + s, 0);", "refused not_modelled"),
        ("stages", "@!p bra again;", "", "refused not_modelled"),
    ],
)
def test_mistakes(name, old, new, expected, tmp_path):
    proof = HOPPER[name].prove(tmp_path, edited(SOURCE, old, new))
    assert outcome(proof) == expected, proof.summary


def test_a_tensor_map_that_the_driver_would_not_make(tmp_path):
    pair = HOPPER["stages"]
    args = [pair.candidate["args"][0] | {"box": [1, 3]}, "y"]
    with pytest.raises(InputError, match=r"candidate.args\[0\]: .*multiples of 16 bytes"):
        pair.against("reversed_in_stages", 1, 64, args=args, arch="sm_90").prove(tmp_path, SOURCE)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("ret;", "ret;", "proved"),
        (r"fence.proxy.async.shared::cta;", "", "refuted missing_fence"),
        (r"fence.proxy.tensormap::generic.acquire.*", "bar.warp.sync -1;", "refuted missing_fence"),
        (r"wgmma.wait_group.sync.aligned \d+;", "", "refuted race"),
    ],
)
def test_triton_for_sm_90(old, new, expected, tmp_path):
    """Triton lays out its tiles independently of us, so this also checks `wgmma` and the swizzles.

    The last tile hangs over the edge of the matrices. Block, shared memory and scratch are left to Triton.
    """
    ptx, count = re.subn(old, new, (KERNELS / "triton_matmul_sm90.ptx").read_text())
    assert count
    (tmp_path / "t.ptx").write_text(ptx)
    buffers = {"a": given(64 * 40, "float16"), "b": given(40 * 16, "float16"), "c": result(64 * 16)}
    candidate = {"file": "t.ptx", "kernel": "matmul_sm90", "grid": [1]}
    proof = Pair(buffers, (40,), launch("tall_product", 64, 16), candidate).prove(tmp_path, SOURCE)
    assert outcome(proof) == expected, proof.summary
