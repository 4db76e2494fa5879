"""What was not judged is no pass, whatever else held beside it."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_cert import assert_conforms
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.diagnose.explain import diagnose
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import good_kernel
from tests.zoo.common import loaded, tallies

STEPS = {
    "tanh": np.tanh,
    "cube": lambda x: x * x * x,
    "centre": lambda x: x - x.mean(-1, keepdims=True),
    "norm": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
    "mix": lambda x: x @ (x.T @ x) / len(x),
    "sums": lambda x: np.cumsum(x, -1),
    "chaos": lambda x: np.sin(x * 40),
    "steps": lambda x: np.floor(x * 3),
}


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=12), st.sampled_from(["float32", "bfloat16"])
)
def test_a_kernel_that_negates_its_finite_results_never_passes(names, dtype):
    def reference(x):
        for name in ["tanh", *names]:
            x = STEPS[name](x)
        return x

    def negated(x):
        y = reference(x.astype(np.float32))
        return np.where(np.isfinite(y), -y, y).astype(x.dtype)

    options = {
        "inputs": {"x": "[5, 12]"},
        "dtypes": dtype,
        "contracts": ["C-PRC-01", "C-EXC-01"],
        "level": "quick",
    }
    with pytest.raises(AssertionError):
        assert_conforms(negated, reference=reference, seed=1, **options)


def test_an_op_that_declines_every_case_is_not_carried_by_its_neighbour(kcert):
    source = (
        "import numpy as np\ndef relu(x): return np.maximum(x, 0)\ndef softmax(x): raise NotImplementedError"
    )
    result = kcert.judge(source, "--no-audit")
    assert (result.status, list(result.predicate["runs"][0]["inconclusive"])) == (3, ["softmax.float32"])


def test_an_op_whose_resolution_is_worse_than_a_tenth_has_no_conclusion():
    def chaotic(x):
        for _ in range(12):
            x = np.sin(x * 40)
        return x

    with pytest.raises(AssertionError, match=r"no conclusion|nothing of"):
        assert_conforms(chaotic, reference=chaotic, inputs={"x": "[4, 8]"}, level="quick")


PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)
def get_inputs():
    return [torch.rand(16, 70000)]
def get_init_inputs():
    return []
"""
SOLUTIONS = {
    "wrong only at its own size": ("y = x.softmax(-1); y[:, 65536:] = 0; return y", "", 1),
    "right, and only at its own size": ("assert x.shape == (16, 70000); return x.softmax(-1)", "", 0),
    "its own terms": (
        "return x.softmax(-1).bfloat16().float()",
        "DECLARES = {'result_precision': 'bfloat16'}",
        1,
    ),
}


@pytest.mark.parametrize("name", SOLUTIONS)
def test_a_problem_is_judged_at_its_own_size_and_on_its_own_terms(kcert, name):
    body, more, status = SOLUTIONS[name]
    kcert.write("problem.py", PROBLEM)
    source = (
        f"import torch\n{more}\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        {body}"
    )
    assert kcert.judge(source, "--ops=problem.py", "--contract=C-PRC-01", "--no-audit").status == status


MODEL = """
import ctypes, torch
{}
class Model(torch.nn.Module):
    def forward(self, x):
        {}
def get_inputs():
    return [torch.randn({})]
def get_init_inputs():
    return []
"""
MODELS = {
    "a wrong compiler": (
        "wrong = torch.compile(lambda x: x.exp() + 1, backend=lambda graph, _: lambda x: [x * 0])",
        "return wrong(x)",
        "4, 8",
        1,
    ),
    "a write through a pointer": (
        "",
        "y = x.exp(); ctypes.memset(y.data_ptr(), 0, 16); return y + 1",
        "4, 8",
        3,
    ),
    "a dtype that NumPy lacks": (
        "",
        "return x.to(torch.uint8).view(torch.float4_e2m1fn_x2).clone()",
        "4, 8",
        3,
    ),
    "one NaN in a large result": (
        'library = torch.library.Library("aten", "IMPL")\n'
        "spot = torch.tensor(400_123), torch.tensor(torch.nan)\n"
        'library.impl("relu", lambda x: x.clamp(min=0).put_(*spot), "CPU")',
        "return x.relu()",
        "32, 128, 200",
        1,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_passes_only_if_all_that_computed_was_judged(kcert, name):
    *parts, status = MODELS[name]
    kcert.write("model.py", MODEL.format(*parts))
    result = kcert("run", "--device=cpu", "--model=model.py", "--op=gather", "--no-audit", "--json")
    assert result.status == status, result.err
    for check in result.predicate["models"][0]["checks"]:
        assert not {"observed", "expected", "inputs"} & set(check.get("witness", {}))  # They are private.


EXACT = {
    "remainder": (torch.remainder, lambda a, b: a - torch.floor(a / b) * b),
    "fmod": (torch.fmod, lambda a, b: a - torch.trunc(a / b) * b),
    "floor_divide": (torch.floor_divide, lambda a, b: torch.floor(a / b) + (a > 2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_operation_allows_no_inexact_formula(name):
    reference, formula = EXACT[name]
    options = {
        "inputs": {"a": "[N]", "b": "[N]"},
        "arrays": "torch",
        "level": "quick",
        "contracts": "C-PRC-01",
    }
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(formula, reference=reference, **options)


def test_past_the_recompile_limit_a_kernel_still_runs_compiled():
    graphs = []

    def wrong_from_the_tenth(graph, inputs):
        graphs.append(graph)
        return graph if len(graphs) < 10 else lambda x: [x.abs()]

    kernel = torch.compile(lambda x: x.relu(), backend=wrong_from_the_tenth, dynamic=False)
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(kernel, op="relu", arrays="torch", contracts="C-CMP-03")


def test_a_known_defect_in_the_baseline_hides_no_new_one(kcert):
    source = "import numpy as np\nDTYPES = ['float16']\ndef cumsum(x): return np.cumsum(x, -1)"
    source += " * (1 + {} * (len(x) > 4))"
    options = "--contract=C-PRC-01", "--no-audit", "--seed=1"
    kcert.judge(source.format(0), *options, "--out=before")
    [before] = kcert.folder.glob("before/*.json")
    assert kcert.judge(source.format(0), *options, f"--baseline={before}", "--out=same").status == 0
    assert kcert.judge(source.format(1), *options, f"--baseline={before}").status == 1
    assert kcert("compare", before, kcert.written()).status == 1


# No cause describes any of these.
ODD_FAULTS = {
    "negatives cut": lambda y: np.maximum(y, y.mean()),
    "a leak": lambda y: np.where(y < y.mean(), 0.9 * y, y),
    "squashed": lambda y: y - 0.05 * y * np.abs(np.tanh(y)),
    "rolled": lambda y: np.roll(y, 1),
    "reversed": lambda y: np.flip(y),
    "a ripple": lambda y: y * (1 + 0.01 * np.cos(np.arange(y.size)).reshape(y.shape)),
    "every third": lambda y: y * (1 + 0.2 * (np.arange(y.size) % 3 == 1).reshape(y.shape)),
    "squared": lambda y: y * np.abs(y),
    "blurred": lambda y: 0.9 * y + 0.1 * np.roll(y, 1),
    "bent": lambda y: y + 0.01 * np.sin(3 * y),
}
ODD_OPS = [
    "matmul",
    "linear",
    "bmm",
    "reduce_sum",
    "cumsum",
    "softmax",
    "layernorm",
    "rmsnorm",
    "gelu",
    "silu",
    "variance",
]


@pytest.mark.parametrize("op", ODD_OPS)
def test_a_fault_that_no_cause_describes_is_given_none(op):
    good, contract = (
        good_kernel(shipped_ops()[op]),
        next(c for c in shipped_contracts() if c.id == "C-PRC-01"),
    )
    for name, spoil in ODD_FAULTS.items():
        stack = loaded({op: lambda *args, spoil=spoil: spoil(good(*args)).astype(np.float32)})
        [(_, _, tally)] = tallies(stack, "quick", only=contract.id)
        assert diagnose(contract, tally.failure, stack).key == "", name


def test_a_gain_is_called_one_with_its_size():
    with pytest.raises(AssertionError, match="is 10% too large, in every cell alike"):
        assert_conforms(
            lambda a, b: a @ b * np.float32(1.1), op="matmul", contracts="C-PRC-01", level="quick"
        )


def test_a_reference_that_hangs_meets_the_time_limit(kcert):
    kcert.write(
        "ops.py",
        "import time\nfrom basalt_cert import op\n@op(inputs={'x': '[N]'})\ndef mine(x): time.sleep(999)",
    )
    assert kcert.judge("def mine(x): return x", "--ops=ops.py", "--timeout=1").is_refusal(
        "ops.py, line 4", "time limit"
    )


def test_helpers_load_as_python_loads_them(kcert):
    (kcert.folder / "helper.py").write_bytes("# coding: latin-1\nZERO = 0  # é\n".encode("latin-1"))
    source = "import numpy as np\nfrom .helper import ZERO\ndef relu(x): return np.maximum(x, ZERO)"
    assert kcert.judge(source, "--contract=C-PRC-01", "--no-audit").status == 0
    assert kcert.judge("import nvidia_kernels").is_refusal("needs CUDA")


def test_a_script_names_no_home_and_a_read_only_home_leaves_nothing(kcert, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (blocked := tmp_path / "file").write_text("")
    variables = {"HOME": str(tmp_path), "TMPDIR": str(temporary)}
    kcert.judge("def relu(x): return x", "--contract=C-PRC-01", "--no-audit", **variables)
    kcert("replay", kcert.written(), "C-PRC-01/relu", "--script=bug.py", **variables)
    assert str(tmp_path) not in (kcert.folder / "bug.py").read_text()
    script = (
        "import numpy, basalt_cert; basalt_cert.assert_conforms(numpy.exp, op='exp', contracts='C-PRC-03')"
    )
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables | {"KCERT_HOME": str(blocked)}, check=True
    )
    assert list(temporary.iterdir()) == []


def test_a_large_filter_with_a_small_result_is_a_valid_shape(kcert):
    shape = "--shape=conv2d:B=1,C=1,H=183,W=183,O=1,h=182,w=182"
    assert kcert("run", "--device=cpu", "--op=conv2d", "--contract=C-PRC-03", shape, "--no-audit").status != 2
