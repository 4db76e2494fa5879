import numpy as np
import pytest

from basalt_cert import assert_conforms
from tests.zoo.common import softmax

RELU = "import numpy as np\ndef relu(x): return np.maximum(x, 0)\n"
FEW = "--contract=C-PRC-03", "--no-audit"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def relu(x)\n    return x", ["line 1"]),
        ("x = 1\nimport no_such_module", ["line 2", "no_such_module"]),
        ("import sys\nsys.exit(0)", ["line 2"]),
        ("def sofmax(x): ...", ["line 1", "'softmax'"]),
        (RELU + "DECLARES = {'subnormal': 'flush'}", ["line 3", "'subnormals'"]),
        (RELU + "DECLARE = {'subnormals': 'flush'}", ["line 3", "'DECLARES'"]),
        (RELU + "DTYPES = ['flaot16']", ["line 3", "'float16'"]),
        ("def matmul(a): ...", ["line 1", "matmul(a, b)"]),
    ],
)
def test_a_mistake_is_named_with_file_and_line(kcert, source, words):
    assert kcert.judge(source, *FEW).is_refusal("kernels.py", *words)


def test_a_kernel_that_prints_exits_crashes_or_hangs_costs_only_its_own_check(kcert):
    source = """
        import ctypes, os, sys, time
        import numpy as np
        print("loading")
        def relu(x):
            os.write(1, b"noise")
            return np.maximum(x, 0)
        def exp(x): sys.exit(0)
        def gelu(x): ctypes.string_at(0)
        def cumsum(x): time.sleep(600)
        def variance(x): raise MemoryError
        def softmax(x): raise NotImplementedError
        def transpose(x): return x.T.copy()
    """
    result = kcert.judge(source, *FEW, "--timeout=3")
    assert {op for _, op, _ in result.checks("error")} == {"exp", "gelu", "cumsum", "variance"}
    assert {op for _, op, _ in result.checks("pass")} == {"relu", "transpose"}
    assert result.status == 3
    assert [vendor["name"] for vendor in result.predicate["vendors"]] == ["User kernels"]


def test_a_declaration_passes_but_not_strictly(kcert):
    flushing = "import numpy as np\ndef relu(x): return np.where(x < 2.0**-126, 0, x)\n"
    assert kcert.judge(flushing, *FEW).status == 1
    [score] = kcert.judge(flushing + "DECLARES = {'subnormals': 'flush'}", *FEW).predicate["vendors"]
    assert (score["pass_percent"], score["strict_percent"]) == (100, 0)


def test_a_file_saved_as_utf_16_under_an_awkward_name_runs(kcert):
    (kcert.folder / "mes noyaux é.py").write_bytes(
        (RELU + "DTYPES = ['half']").replace("\n", "\r\n").encode("utf-16")
    )
    result = kcert("run", "--device=cpu", "--stack=mes noyaux é.py", "--level=quick", "--json", *FEW)
    assert list(result.checks("pass")) == [("C-PRC-03", "relu", "float16")]


@pytest.mark.parametrize(("limit", "status"), [("i < n", 0), ("i <= n", 1), ("i < n - 1", 1)])
def test_an_opencl_kernel_meets_poison_and_guard_bands(kcert, limit, status):
    kcert.write(
        "k.py",
        f'''
        from basalt_cert import Kernel, output
        ARRAYS = "opencl"
        kernel = Kernel("""kernel void relu(global float *y, global const float *x, int n) {{
            int i = get_global_id(0);
            if ({limit}) y[i] = x[i] < 0 ? 0 : x[i];
        }}""", "relu")
        def relu(x):
            y = output(x.shape, x.dtype)
            kernel(y, x, x.size, threads=x.size)
            return y
        ''',
    )
    assert (
        kcert(
            "run", "--device=opencl:0", "--stack=k.py", "--contract=C-EXC-02", "--level=quick", "--no-audit"
        ).status
        == status
    )


def test_a_failure_is_shrunk_to_its_boundary(kcert):
    result = kcert.judge(
        "def reduce_sum(x): return x[:, :32].sum(axis=-1)", "--contract=C-CMP-03", "--no-audit"
    )
    [check] = result.checks("fail").values()
    assert "N=32, fails at N=33" in check["witness"]["boundary"]


def test_assert_conforms_passes_a_stable_softmax_and_explains_an_unstable_one():
    assert_conforms(softmax, op="softmax", level="quick")
    with pytest.raises(AssertionError, match="FAIL  C-PRC-02  softmax  float32"):
        assert_conforms(
            lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), op="softmax", contracts="C-PRC-02"
        )
    with pytest.raises(ValueError, match="'softmax'"):
        assert_conforms(softmax, op="sofmax")
