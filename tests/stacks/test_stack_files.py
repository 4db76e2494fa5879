import numpy as np
import pytest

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
        (RELU + "OFFERS = ['relu', 'silu']", ["line 3", "'silu'", "no function"]),
        (RELU + "DOMAIN = {'relu': {'Q': [1]}}", ["line 3", "'Q'"]),
        (RELU + "DOMAIN = {'relu': {'N': []}}", ["line 3", "no size"]),
        (RELU + "DOMAIN = {'relu': {'N': {'multiple_of': 64, 'max': 32}}}", ["line 3", "no size"]),
        (RELU + "DOMAIN = {'relu': {'N': [10**9]}}", ["smallest shape"]),
        ("class ModelNew: ...", ["ModelNew", "--ops"]),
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


def test_every_function_with_an_ops_name_is_offered_unless_the_file_lists_its_own(kcert):
    source = RELU + "def log(x): return np.log(x)\ndef rms_norm(x, weight, eps): ...\n"
    unlisted, listed = kcert.judge(source, *FEW), kcert.judge(source + "OFFERS = ['relu']", *FEW)
    assert {op for _, op, _ in unlisted.checks("pass")} == {"relu", "log"}
    assert "'rmsnorm'" in unlisted.err
    assert {op for _, op, _ in listed.checks("pass")} == {"relu"}
    assert "log is not judged" in listed.err


def test_a_kernel_is_judged_inside_its_domain_which_stands_beside_the_score(kcert):
    source = "def reduce_sum(x): return x.reshape(len(x), -1, 128)[:, :{}].sum((1, 2))\n"
    source += "DOMAIN = dict(reduce_sum=dict(N=dict(multiple_of=128)))"
    options = "--contract=C-ORD-01", "--no-audit"
    whole = kcert.judge(source.format(""), *options)
    [score] = whole.predicate["vendors"]
    assert (whole.status, score["strict_percent"], score["narrowed"] > 0) == (0, 0, True)
    [check] = kcert.judge(source.format(2), *options).checks("fail").values()
    assert "N=256, fails at N=384" in check["witness"]["boundary"]


def test_an_input_may_be_overwritten_only_where_that_is_declared(kcert):
    source = "import numpy as np\ndef cumsum(x): return np.cumsum(x, -1, out=x).copy()\n"
    options = "--contract=C-CMP-03", "--no-audit"
    assert kcert.judge(source, *options).status == 1
    [check] = (
        kcert.judge(source + "DECLARES = {'cumsum': {'overwrites': ['x']}}", *options).checks("pass").values()
    )
    assert check["relied_on"] == ["overwrites = x"]


def test_a_record_binds_imported_modules_packages_and_switches(kcert):
    def record(helper, **variables):
        kcert.write("helper.py", helper)
        source = RELU + "import helper, os\nos.environ.get('MY_SWITCH')"
        return kcert.judge(source, *FEW, **variables).predicate["runs"][0]["stack"]

    first, second = record("A = 1"), record("A = 2", TRITON_INTERPRET="1", MY_SWITCH="secret")
    assert first["digest"] != second["digest"]
    assert first["versions"]["numpy"] == np.__version__
    assert second["variables"]["TRITON_INTERPRET"] == "1"
    assert second["variables"]["MY_SWITCH"].startswith("sha256:")
