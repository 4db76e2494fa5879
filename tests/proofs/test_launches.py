"""Sequences of launches, structures as arguments, and blocks that are proved as one."""

import random

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx import execute
from basalt_cert.proofs.ptx.numbers import INTEGER
from basalt_cert.proofs.ptx.spreads import spread_of
from basalt_cert.proofs.ptx.stops import NotAlike
from basalt_cert.proofs.ptx.terms import workspace
from basalt_cert.proofs.ptx.values import integer, part, resize
from tests.proofs.cases import edited, given, launch, matmul, outcome, prove_source, result

TWO_PASSES = """
__device__ float factor = 1;
__global__ void serial(const float *x, float *y) { *y = 0; for (int i = 0; i < 32; i++) *y += 2 * x[i]; }
__global__ void set_up() { factor = 2; }
__global__ void partial(const float *x, float *part) {
    float sum = 0;
    for (int i = 0; i < 8; i++) sum += x[blockIdx.x * 8 + i];
    part[blockIdx.x] = sum;
}
__global__ void finish(const float *part, float *y) { *y = factor * (part[0] + part[1] + part[2] + part[3]); }
int main() {}
"""
BUFFERS = {"x": given(32), "part": result(4, role="scratch"), "y": result(1)}
SERIAL, SET_UP = launch("serial", args=["x", "y"]), launch("set_up", args=[])
PARTIAL, FINISH = launch("partial", 4, args=["x", "part"]), launch("finish", args=["part", "y"])


@pytest.mark.parametrize(
    ("sequence", "expected", "alone"),
    [
        ([SET_UP, PARTIAL, FINISH], "proved", "proved"),
        ([PARTIAL, FINISH], "refuted output_differs", "proved"),
        ([SET_UP, FINISH, PARTIAL], "refuted uninitialized_read", "refuted uninitialized_read"),
        (
            [SET_UP, PARTIAL | {"grid": [3]}, FINISH],
            "refuted uninitialized_read",
            "refuted uninitialized_read",
        ),
        ([SET_UP, PARTIAL | {"grid": [5]}, FINISH], "refuted out_of_bounds", "refuted out_of_bounds"),
    ],
)
def test_a_sequence(sequence, expected, alone, tmp_path):
    proof = prove_source(tmp_path, TWO_PASSES, BUFFERS, reference=SERIAL, candidate=sequence)
    assert outcome(proof) == expected
    assert outcome(prove_source(tmp_path, TWO_PASSES, BUFFERS, kernel=sequence)) == alone


@pytest.mark.parametrize(
    ("sequence", "problem"),
    [
        ([], "length >= 1"),
        ([PARTIAL] * 65, "length <= 64"),
        ([PARTIAL, FINISH | {"args": ["part"]}], r"candidate\[1\].args: finish takes 2 arguments"),
    ],
)
def test_a_bad_sequence(sequence, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        prove_source(tmp_path, TWO_PASSES, BUFFERS, reference=SERIAL, candidate=sequence)


STRUCTURE = """
struct View { int first; const float *data; float scale; long long step; };
__global__ void plain(const float *x, float *y) { *y = 0.5f * (x[3] + x[5]); }
__global__ void viewed(View v, float *y) { *y = v.scale * (v.data[v.first] + v.data[v.first + v.step]); }
"""


def with_view(folder, view):
    sides = {"reference": launch("plain"), "candidate": launch("viewed", args=[view, "y"])}
    return prove_source(folder, STRUCTURE, {"x": given(8), "y": result(1)}, **sides)


def test_a_structure_passed_by_value(tmp_path):
    step = {"dtype": "int64", "value": 2}
    assert outcome(with_view(tmp_path, [3, "x", 0.5, step])) == "proved"
    assert outcome(with_view(tmp_path, [6, "x", 0.5, step])) == "refuted out_of_bounds"
    assert "padding in candidate.args[0]" in with_view(tmp_path, [3, "x", 0.5, 2, 2]).summary
    for view, problem in (
        ([3, "x"], "takes 32 bytes here, but these fields fill 16"),
        (3, "list its fields"),
    ):
        with pytest.raises(InputError, match=problem):
            with_view(tmp_path, view)


def test_like_blocks_are_run_once(tmp_path, monkeypatch):
    runs, run = [], execute.Grid.run
    monkeypatch.setattr(execute.Grid, "run", lambda grid, *args: runs.append(args[0]) or run(grid, *args))
    assert matmul(32, 4).prove(tmp_path).verdict == "proved"
    assert [len(blocks) for blocks in runs] == [64, 64]


ROWS = """
__constant__ float table[2] = {1, 2};
__global__ void rows(const float *x, float *y) {
    int i = blockIdx.x * 4 + threadIdx.x;
    y[i] = x[i] + x[i + 1];
}
__global__ void other(const float *x, float *y) {
    int b = blockIdx.x, i = b * blockDim.x + threadIdx.x;
    y[i] = x[i + 1] + x[i];
}"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("y[i] =", "y[i] =", "proved"),
        ("x[i + 1]", "x[b == 13 ? i : i + 1]", "refuted output_differs"),
        ("x[i + 1]", "x[i + 1 - b / 31]", "refuted output_differs"),
        ("x[i + 1]", "x[threadIdx.x + 1]", "refuted output_differs"),
        ("x[i + 1] + x[i]", "x[i + 1 - 2 * b] + x[i - 2 * b]", "refuted output_differs"),
        ("x[i + 1]", "b + x[i + 1]", "refuted output_differs"),
        ("x[i + 1]", "table[b / 31] * x[i + 1]", "refuted output_differs"),
        ("y[i] =", "if (x[i] != b || b == 0) y[i] =", "refuted uninitialized_read"),
        ("y[i] =", "y[i % 62] =", "refuted race"),
        ("y[i] =", "y[i + b / 31] =", "refuted out_of_bounds"),
        ("y[i] =", "if (b != 20) y[i] =", "refuted never_written"),
    ],
)
def test_a_block_that_differs_is_not_taken_for_the_first(old, new, expected, tmp_path):
    sides = {"reference": launch("rows", 16, 4), "candidate": launch("other", 32, 2)}
    proof = prove_source(tmp_path, edited(ROWS, old, new), {"x": given(65), "y": result(64)}, **sides)
    assert outcome(proof) == expected


def test_a_block_that_reads_what_its_neighbour_writes(tmp_path):
    source = "__global__ void k(float *y) { y[blockIdx.x] = y[blockIdx.x + 1]; }"
    proof = prove_source(tmp_path, source, {"y": result(9, role="inout")}, kernel=launch("k", 8))
    assert outcome(proof) == "refuted race"


@pytest.mark.parametrize("width", [32, 64, 128])
def test_arithmetic_on_many_blocks_at_once_is_that_of_each(width):
    generator = random.Random(0)
    binary = [name for name in INTEGER if name not in ("popc", "clz", "brev")]

    def draw():
        first, step = (
            generator.choice([0, 1, 2, 8, 12, 31, 64, 2 ** (width - 1) - 4, 2**width - 4]) for _ in range(2)
        )
        return [(first + n * step) % 2**width for n in range(4)]

    with workspace():
        for _ in range(2500):
            op, a, b = generator.choice(binary), draw(), generator.choice([draw(), draw()[:1] * 4])
            expected = [integer(op, width)(x, y) for x, y in zip(a, b, strict=True)]
            try:
                got = integer(op, width)(spread_of(a, width), spread_of(b, width))
            except NotAlike as parting:
                assert 0 in b if parting.ways is None else list(parting.ways) == expected
                continue
            assert got == spread_of(expected, width), (op, a, b)
            for is_signed in (False, True):
                wide = spread_of([resize(x, width, 2 * width, is_signed) for x in expected], 2 * width)
                assert resize(got, width, 2 * width, is_signed) == wide
            offset = generator.choice([0, 4, 16])
            assert part(got, offset, 16) == spread_of([part(x, offset, 16) for x in expected], 16)


def test_the_safety_of_a_launch_of_real_size(tmp_path):
    source = """__global__ void k(const float *x, float *y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i] + i;
    }"""
    buffers = {"x": given(4_000_000), "y": result(4_000_005)}
    kernels = [launch("k", 15_626, 256, args=["x", "y", n]) for n in (4_000_000, 4_000_001)]
    right, wrong = (prove_source(tmp_path, source, buffers, kernel=kernel) for kernel in kernels)
    assert right.summary.endswith("does not write 5 of the 4000005 cells of y.")
    assert (outcome(wrong), wrong.findings[0].witness["block"]) == ("refuted out_of_bounds", (15_625, 0, 0))
