import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.permutation.prove import prove
from tests.proofs.cases import KERNELS, toml

LAYOUT = """
import numpy as np

def naive(x):
    return x.T

def tiled(x):
    y = np.empty(x.shape[::-1], x.dtype)
    for i in range(0, x.shape[0], 4):
        for j in range(0, x.shape[1], 4):
            y[j:j + 4, i:i + 4] = x[i:i + 4, j:j + 4].T
    return y

def ragged(x):
    y = np.empty(x.shape[::-1], x.dtype)
    y[:, :x.shape[0] // 4 * 4] = x[:x.shape[0] // 4 * 4].T
    return y

def sly(x):
    y = x.T.copy()
    try:
        if x[0, 0] == 123456:
            y[0, 0] = 0
    except Exception:
        pass
    return y
"""


def run(folder, candidate, reference="naive", shapes=((8, 8), (5, 7)), **more):
    """Each side is a function of LAYOUT, an expression in x, or a launch."""
    sides, source = {"reference": reference, "candidate": candidate}, LAYOUT
    for side, given in sides.items():
        if isinstance(given, str):
            source += f"\n{side} = {given if given.isidentifier() else 'lambda x: ' + given}"
            sides[side] = f"layout.py:{side}"
    (folder / "layout.py").write_text(source)
    table = {"kind": "permutation", **sides, "shapes": shapes, **more}
    (folder / "p.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in table.items()))
    return prove(folder / "p.toml", 60)


@pytest.mark.parametrize("dtype", ["float32", "bf16", "int8"])
def test_a_tiled_transpose_is_proved(dtype, tmp_path):
    assert run(tmp_path, "tiled", shapes=[[64, 48], [37, 41]], dtype=dtype).verdict == "proved"


def test_padding(tmp_path):
    proof = run(tmp_path, "np.hstack([x, np.zeros_like(x[:, :1])])", "np.pad(x, ((0, 0), (0, 1)))")
    assert proof.verdict == "proved"


@pytest.mark.parametrize(
    "candidate", ["x.astype(np.float32).T", "x.view(np.uint32).T.view(np.float32)", "sly"]
)
def test_a_black_box_is_only_tested(candidate, tmp_path):
    assert run(tmp_path, candidate).verdict == "tested"


@pytest.mark.parametrize(
    "candidate",
    [
        "abs(x.T)",
        "np.maximum(x.T, 0)",
        "np.floor(x.T)",
        "x.T.astype(np.float16).astype(x.dtype)",
        "x.T @ np.eye(len(x), dtype=x.dtype)",
        "np.where(np.isnan(x.T), 0, x.T)",
        "np.arange(x.size, dtype=np.float32).reshape(x.shape).T",
        "x.T + 0",
        "x.T if x.dtype == object else -x.T",
        "ragged",
        "x[:]",
        "x[99]",
    ],
)
def test_false_movers_are_refuted(candidate, tmp_path):
    assert run(tmp_path, candidate).verdict == "refuted"


def test_a_refutation_names_the_cell_and_its_source(tmp_path):
    """In bf16, whose labels would collide past 256."""
    swapped = "x.ravel()[np.r_[:1000, 1001, 1000, 1002:1200]].reshape(30, 40).T"
    witness = run(tmp_path, swapped, shapes=[[30, 40]], dtype="bfloat16").findings[0].witness
    assert (witness["cell"], witness["expected_from"], witness["came_from"]) == ([0, 25], [25, 0], [25, 1])


def test_a_reference_that_computes_is_refused(tmp_path):
    assert run(tmp_path, "x.cumsum(1)", "x.cumsum(1)").verdict == "refused"


def test_a_reference_that_fails_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"layout.py:\d+: the reference fails for shape \[8, 8\]"):
        run(tmp_path, "tiled", "x.reshape(3)")


@pytest.mark.parametrize(
    ("stored", "verdict"),
    [
        ("V", "proved"),
        ("tile[threadIdx.y][threadIdx.x]", "refuted"),
        ("fabsf(V)", "refuted"),
        ("isnan(V) ? 0 : V", "refuted"),
        ("(float)(int)V", "refuted"),
        ("V == 123456.0f ? 0 : V", "tested"),
    ],
)
def test_cuda_movers(stored, verdict, tmp_path):
    read = "tile[threadIdx.x][threadIdx.y]"
    source = (KERNELS / "portable.cu").read_text().replace(read, stored.replace("V", read))
    (tmp_path / "k.cu").write_text(source)
    args = ["input", "output", "shape[0]", "shape[1]"]
    launch = {"file": "k.cu", "kernel": "transpose_tiled", "grid": [2, 2], "block": [4, 4], "args": args}
    proof = run(tmp_path, launch)
    assert proof.verdict == verdict
    assert set(proof.sources) == {"k.cu", "layout.py"}
