"""Each test asks the runtime itself first, and then demands the verdict that matches.

So it stays true on another CPU or version, whether or not the fault shows there.
"""

import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["onnx", "onnxruntime", "openvino"])), reason="needs both runtimes"
)

DIRECTLY = {
    "onnxruntime": """
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnx.parser, onnxruntime

def ask(node, x):
    header = '<ir_version: 10, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(header + "g (float[R, N] x) => (float[R, M] y) { y = %s(x) }" % node)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([x])})[0][0]

def saturates():
    graph = "g (uint8[1, 2] a, int8[2, 1] b) => (int32[1, 1] y) { y = MatMulInteger(a, b) }"
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + graph)
    inputs = {"a": np.uint8([[255, 255]]), "b": np.int8([[127], [127]])}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0] != 2 * 255 * 127
""",
    "openvino": """
import sys
sys.modules["openvino_telemetry"] = None
import openvino
from openvino import opset15 as ops

def ask(build, *xs, mode="ACCURACY"):
    xs = [x if isinstance(x, np.ndarray) else np.float32([x]) for x in xs]
    given = [ops.parameter([-1] * x.ndim, x.dtype) for x in xs]
    model = openvino.Model(build(*given), given)
    return openvino.compile_model(model, "CPU", {"EXECUTION_MODE_HINT": mode})(xs)[0].ravel()
""",
}


def shows(runtime, **questions):
    code = f"import numpy as np\nfrom math import inf, nan\n{DIRECTLY[runtime]}"
    code += "".join(f"print(bool({question}))\n" for question in questions.values())
    answers = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {name: answer == "True" for name, answer in zip(questions, answers, strict=True)}


def run(kcert, stack, contracts, ops, *more, level="quick"):
    chosen = [*(f"--contract={each}" for each in contracts), *(f"--op={each}" for each in ops), *more]
    fixed = ["--device=cpu", "--dtype=float32", "--jobs=1", "--seed=1", "--no-audit", "--json"]
    result = kcert("run", f"--stack={stack}", f"--level={level}", *chosen, *fixed)
    assert result.status in (0, 1), result.err
    assert not result.checks("error")
    return {
        (contract, op): check for (contract, op, _), check in result.checks().items() if check.get("cases")
    }


def failed(checks):
    return {key for key, check in checks.items() if check["verdict"] == "fail"}


def assert_the_script_shows_it(kcert, case):
    script = kcert.folder / "bug.py"
    assert kcert("replay", kcert.written(), case, "--script", script).status == 1
    alone = f"import runpy, sys; sys.modules['basalt_cert'] = None; runpy.run_path({str(script)!r})"
    ran = subprocess.run([sys.executable, "-c", alone], capture_output=True, text=True)
    assert ran.stderr.splitlines()[-1].startswith("AssertionError"), ran.stderr


def test_onnxruntime(kcert):
    seen = shows(
        "onnxruntime",
        drops='not all(np.isnan(ask("ReduceMax<axes = [1]>", x)) for x in np.where(np.eye(33), nan, 1))',
        hides='not np.isnan(ask("Relu", [nan]))',
        coarse='abs(ask("Sigmoid", [-15]) * (1 + np.exp(15)) - 1) > 1e-3',
    )
    checks = run(kcert, "onnxruntime", ["C-EXC-01", "C-PRC-01"], ["reduce_max", "relu", "sigmoid", "matmul"])
    faults = {
        "drops": ("C-EXC-01", "reduce_max"),
        "hides": ("C-EXC-01", "relu"),
        "coarse": ("C-PRC-01", "sigmoid"),
    }
    assert failed(checks) == {key for name, key in faults.items() if seen[name]}
    assert checks["C-PRC-01", "matmul"]["verdict"] == "pass"
    if seen["drops"]:
        assert_the_script_shows_it(kcert, "C-EXC-01/reduce_max")


def test_openvino_on_special_values(kcert):
    seen = shows(
        "openvino",
        exp="not np.isnan(ask(ops.exp, [nan]))",
        relu="not np.isnan(ask(ops.relu, [nan]))",
        reduce_max="not np.isnan(ask(lambda x: ops.reduce_max(x, 1), [nan, 1]))",
        tanh="not np.isnan(ask(ops.tanh, [nan]))",
    )
    checks = run(kcert, "openvino:accuracy", ["C-EXC-01"], seen)
    assert {op: checks["C-EXC-01", op]["verdict"] == "fail" for op in seen} == seen
    if seen["relu"]:
        assert_the_script_shows_it(kcert, "C-EXC-01/relu")


def test_openvino_at_the_ends_of_its_ranges(kcert):
    seen = shows(
        "openvino",
        overflows="np.isinf(ask(ops.exp, [88.5]))",
        wraps="ask(lambda t, i: ops.gather(t, i, 0), np.float32([5, 6]), np.int64([2**32])) != 0",
    )
    checks = run(kcert, "openvino:accuracy", ["C-PRC-01", "C-EXC-02"], ["exp", "gather"], level="standard")
    faults = {"overflows": ("C-PRC-01", "exp"), "wraps": ("C-EXC-02", "gather")}
    assert failed(checks) == {key for name, key in faults.items() if seen[name]}


@pytest.mark.parametrize(("stack", "mode"), [("openvino", "PERFORMANCE"), ("openvino:accuracy", "ACCURACY")])
def test_openvino_passes_in_a_narrow_type_only_by_declaring_it(kcert, stack, mode):
    product = f"ask(lambda a, b: ops.matmul(a, b, False, False), [1 + 2**-12], [1], mode={mode!r})"
    narrows = shows("openvino", narrows=f"{product} == 1")["narrows"]
    check = run(kcert, stack, ["C-PRC-01"], ["matmul"])["C-PRC-01", "matmul"]
    assert (check["verdict"] == "fail" or bool(check.get("relied_on"))) == narrows


@pytest.mark.parametrize("runtime", DIRECTLY)
def test_every_op_gives_results_of_the_right_form(kcert, runtime):
    """A mistake of ours in building an op would show at once, on ordinary values."""
    stack = "openvino:accuracy" if runtime == "openvino" else runtime
    checks = run(kcert, stack, ["C-ORD-02"], [])
    assert len({op for (_, op), check in checks.items() if check["verdict"] == "pass"}) >= 25
    wrong = {op for _, op in failed(checks)} - {"cast", "scatter_add", "sigmoid", "silu"}
    saturates = runtime == "onnxruntime" and shows(runtime, it="saturates()")["it"]
    assert wrong == ({"matmul_int8"} if saturates else set())


def test_devices_names_their_providers(kcert):
    [host] = [device for device in kcert("devices", "--json").json["devices"] if device["id"] == "cpu"]
    assert {"onnxruntime", "openvino"} <= set(host["stacks"])
    assert host["providers"] == {"onnxruntime": "CPUExecutionProvider", "openvino": "the CPU plug-in"}


def test_telemetry_is_off_before_either_is_imported():
    """The check stops the import, so that nothing is sent even if it fails."""
    code = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
imported = set()

def watch(event, args):
    if event == "import" and args[0] in ("onnxruntime", "openvino"):
        imported.add(args[0])
        assert args[0] != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert args[0] != "openvino" or sys.modules["openvino_telemetry"] is None

sys.addaudithook(watch)
import basalt_cert.stacks.onnxruntime.stack, basalt_cert.stacks.openvino.stack
print(len(imported), sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__)
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.split() == ["2", "openvino.tools.ovc.telemetry_stub"]
