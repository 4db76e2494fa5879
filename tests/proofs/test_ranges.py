"""`[ranges]` in proofs of CUDA kernels, and launches of any size."""

import random
from itertools import product

import numpy as np
import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.footprints import Footprint, Overlap, count_written
from basalt_cert.proofs.ptx.prove import prove
from basalt_cert.proofs.ptx.shapes import Shapes
from tests.proofs.cases import given, launch, outcome, prove_source, result, write_proof

VECTORS = {"x": given("n"), "y": result("n")}
EACH = launch("k", "(n + 31) // 32", 32, args=["x", "y", "n"])


def kernel(body, name="k"):
    return f"""__global__ void {name}(const float *x, float *y, int n) {{
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; {body}
    }}"""


def over(folder, body, *ends):
    return prove_source(folder, kernel(body), VECTORS, ranges={"n": ends}, kernel=EACH)


def test_proved_means_every_shape(tmp_path):
    proof = over(tmp_path, "if (i < n) y[i] = x[i];", 1, 200)
    assert (proof.verdict, proof.summary) == ("proved", "k is safe at all 200 shapes: n = 1..200.")


@pytest.mark.parametrize(
    ("body", "ends", "smallest"),
    [
        ("y[i] = x[i];", (32, 1 << 20), 33),
        ("if (i < n) y[i] = x[i + (n == 173)];", (1, 200), 173),
        ("if (i < n) y[i] = x[i + (n % 37 == 0)];", (1, 1000), 37),
        ("if (i < n) y[i % 700] = x[i];", (2, 1 << 20, 7), 702),
    ],
)
def test_a_refutation_gives_the_smallest_shape(body, ends, smallest, tmp_path):
    proof = over(tmp_path, body, *ends)
    assert (proof.verdict, proof.findings[0].witness["n"]) == ("refuted", smallest)
    assert proof.summary == f"It fails at n = {smallest}, the smallest shape that does."


def test_a_range_that_is_out_of_reach_is_unknown(tmp_path):
    proof = over(tmp_path, "if (i < n) y[i] = x[i];", 1, 10**6)
    assert outcome(proof) == "unknown shapes_left"
    assert {"n = 1..300", "n = 1023..1025", "n = 999999..1000000"} < set(proof.findings[0].witness["proved"])


def test_a_shape_that_is_refused_is_named(tmp_path):
    proof = over(tmp_path, 'if (n == 3) asm volatile("fence.proxy.alias;");', 1, 4)
    assert proof.verdict == "refused"
    assert proof.findings[0].message.startswith("With n = 3: ")


def test_an_index_past_2_to_the_31_is_found(tmp_path):
    source = (
        "__global__ void k(char *y, int columns) { y[(int)blockIdx.x * columns + (int)threadIdx.x] = 0; }"
    )
    sizes = {"rows": (1, 100_000), "columns": (1 << 14, 1 << 16, 1 << 14)}
    buffers, each_row = {"y": result("rows * columns", "int8")}, launch("k", "rows", 2, args=["y", "columns"])
    witness = prove(write_proof(tmp_path, source, buffers, sizes, kernel=each_row), 6).findings[0].witness
    assert (witness["rows"] - 2) * witness["columns"] < 2**31 <= (witness["rows"] - 1) * witness["columns"]


@pytest.mark.parametrize(
    ("tail", "expected"), [("i < n", "proved"), ("i < (n < 9 ? n : n / 4 * 4)", "refuted never_written")]
)
def test_equivalence_over_a_range(tail, expected, tmp_path):
    source = kernel("for (i = 0; i < n; i++) y[i] = x[i] / n;", "plain") + kernel(
        f"if ({tail}) y[i] = x[i] / n;"
    )
    plain = launch("plain", args=["x", "y", "n"])
    proof = prove_source(tmp_path, source, VECTORS, ranges={"n": (1, 40)}, reference=plain, candidate=EACH)
    assert outcome(proof) == expected
    assert expected == "proved" or proof.findings[0].witness["n"] == 9


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"grid": ["n / 2"]}, "kernel.grid: 'n / 2' is 0.5, and no whole number"),
        ({"grid": ["m"]}, "unknown range 'm'"),
        ({"grid": ["n // 32"]}, r"at n = 1: kernel.grid\[0\]: expected `int` >= 1"),
        ({"grid": ["n +"]}, "is not an expression"),
        ({"grid": ["open('f')"]}, "is not arithmetic"),
        ({"grid": ["9 ** 9 ** 9"]}, "an exponent is at most 64"),
        ({"grid": ["1 // (n - 1)"]}, "has no value"),
        ({"block": ["n * 512"]}, "at n = 3: kernel.block: a block has at most 1024"),
        ({"args": ["x", "y", "m"]}, "unknown buffer or range 'm'"),
    ],
)
def test_a_bad_expression(change, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        prove_source(tmp_path, kernel(""), VECTORS, ranges={"n": (1, 4)}, kernel=EACH | change)


def test_a_range_that_nothing_uses(tmp_path):
    with pytest.raises(InputError, match=r"ranges\.m: nothing uses"):
        prove_source(tmp_path, kernel(""), VECTORS, ranges={"n": (1, 4), "m": (1, 2)}, kernel=EACH)


def test_shapes_come_once_each_and_in_order():
    shapes = Shapes([range(-2, 5), range(8, 40, 8), range(1, 4)])
    assert list(shapes.ascending()) == sorted(product(*shapes.ranges), key=shapes.size)
    assert set(shapes.edges({48})) <= set(shapes.ascending())


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("i", "proved"),
        ("i % 2500000", "refuted race"),
        ("i + (blockIdx.x == 1200000) * 999999", "refuted out_of_bounds"),
    ],
)
def test_more_than_a_million_blocks(index, expected, tmp_path):
    buffers = {"x": given(2_999_999), "y": result(2_999_999)}
    each = launch("k", 1_500_000, 2, args=["x", "y", 2_999_999])
    assert (
        outcome(prove_source(tmp_path, kernel(f"if (i < n) y[{index}] = x[i];"), buffers, kernel=each))
        == expected
    )


def test_footprints_overlap_just_if_their_elements_do():
    draw, overlaps = random.Random(0), 0

    def footprint():
        offsets = np.array([0, *draw.sample(range(-40, 40), draw.randint(0, 2))])
        return Footprint({draw.randint(40, 52) for _ in range(draw.randint(1, 4))}, offsets, offsets)

    def elements(footprints):
        return [index + offset for each in footprints for index in each.indices for offset in each.offsets]

    for _ in range(1000):
        writes, reads = [footprint() for _ in range(draw.randint(1, 2))], [footprint()]
        written = elements(writes)
        if len(set(written)) == len(written) and set(written).isdisjoint(elements(reads)):
            assert count_written(writes, reads) == len(written)
            continue
        with pytest.raises(Overlap) as raised:
            count_written(writes, reads)
        overlaps += len(raised.value.blocks) >= 2
    assert overlaps > 300
