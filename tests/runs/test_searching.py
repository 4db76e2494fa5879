"""A library's own ops, generated programs, and inputs that need several things to meet."""

import subprocess
import sys

import numpy as np
import pytest

from basalt_cert import assert_conforms
from basalt_cert.judge.values import compare
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.trials.generated.programs import Program

RUN = ("run", "--device=cpu", "--level=quick", "--no-audit", "--json", "--seed=1", "--jobs=1")
ROUGH_ERF = """
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("erf", lambda x: torch.tanh(1.2 * x) if x.dtype == torch.float32 else 1 - x.erfc(), "CPU")
"""
LOSSY_NEG = """
import torch
library = torch.library.Library("aten", "IMPL")
lossy = {torch.int64: lambda x: x.double().long(), torch.complex64: torch.conj_physical}
library.impl("neg", lambda x: lossy.get(x.dtype, torch.clone)(x) * -1, "CPU")
"""
SHARP_SOFTMAX = """
import jax
softmax = jax.nn.softmax
jax.nn.softmax = lambda x: softmax(1.1 * x)
"""


def planted(kcert, fault):
    """The variables under which every process has this fault."""
    return {"PYTHONPATH": str(kcert.write("planted/sitecustomize.py", fault).parent)}


def test_an_aten_op_that_kcert_does_not_ship_is_judged(kcert):
    options = (*RUN, "--stack=torch", "--op=aten.erf", "--op=aten.lerp", "--dtype=float32")
    result = kcert(*options, **planted(kcert, ROUGH_ERF))
    assert result.status == 1, result.err
    assert {op for _, op, _ in result.checks("fail")} == {"aten.erf"}
    assert result.checks()["C-PRC-01", "aten.erf", "float32"]["severity"] == "wrong"
    assert {"aten.lerp", "aten.lerp_backward"} <= {op for _, op, _ in result.checks("pass")}


def test_results_that_have_several_right_answers_accuse_nobody(kcert):
    names = ("linalg_cond", "linalg_det", "ctc_loss", "as_strided_copy", "linear_cross_entropy", "cdist")
    result = kcert(*RUN, "--stack=torch", "--dtype=float32", *(f"--op=aten.{name}" for name in names))
    assert (result.checks("fail"), bool(result.checks("pass"))) == ({}, True)


def test_onnx_ops_are_judged_and_a_logarithm_near_zero_is_not_accused(kcert):
    names = ("SoftmaxCrossEntropyLoss", "LogSoftmax", "LayerNormalization", "Gemm", "ReduceMax")
    result = kcert(*RUN, "--stack=onnxruntime", *(f"--op=onnx.{name}" for name in names))
    assert {op for _, op, _ in result.checks("pass")} == {f"onnx.{name}" for name in names}
    assert {(contract, op) for contract, op, _ in result.checks("fail")} <= {("C-EXC-01", "onnx.ReduceMax")}


def test_an_op_set_needs_the_stack_that_has_it(kcert):
    assert kcert(*RUN, "--stack=numpy", "--op=onnx.*").is_refusal("onnxruntime")
    assert kcert(*RUN, "--stack=numpy", "--programs=3").is_refusal("compiles graphs")


def test_honest_runtimes_pass_generated_programs(kcert):
    result = kcert(*RUN, "--stack=onnxruntime", "--stack=jax", "--op=transpose", "--programs=12")
    assert result.status == 0, result.err
    checks = [
        check
        for run in result.predicate["runs"]
        for contract in run["contracts"]
        for check in contract["checks"]
        if check["op"] == "programs"
    ]
    assert [(check["verdict"], check["cases"]) for check in checks] == [("pass", 12)] * 2


def test_a_failing_program_shrinks_to_its_fault_and_has_a_script(kcert, monkeypatch):
    variables = planted(kcert, SHARP_SOFTMAX)
    result = kcert(*RUN, "--stack=jax", "--op=transpose", "--programs=20", **variables)
    assert result.status == 1, result.err
    witnesses = [check["witness"] for check in result.checks("fail").values()]
    witness = min(witnesses, key=lambda each: len(each["ops"]))
    assert witness["ops"] == ["softmax"]
    kcert("replay", kcert.written(), witness["case"], "--script=bug.py", **variables)
    monkeypatch.setenv("PYTHONPATH", variables["PYTHONPATH"])
    assert kcert.fails_by_assertion("bug.py")


def drops_far_rows(a, b):
    product = a @ b
    product[1 << 19 :] = 0
    return product


def assumes_one_layout(a, b):
    is_mixed = a.flags.c_contiguous and b.flags.f_contiguous and not b.flags.c_contiguous
    return a @ (b.T.reshape(b.shape) if is_mixed else b)


@pytest.mark.parametrize("kernel", [drops_far_rows, assumes_one_layout])
def test_far_sizes_and_mixed_layouts_are_tried(kernel):
    assert_conforms(np.matmul, op="matmul", contracts="C-CMP-03", seed=1)
    with pytest.raises(AssertionError, match="C-CMP-03"):
        assert_conforms(kernel, op="matmul", contracts="C-CMP-03", seed=1)


def starts_from_its_first_term(a, b):
    product = np.full((len(a), b.shape[1]), np.nan, np.float32)  # as it was allocated
    if len(b):
        product[...] = a @ b
    return product


def refuses_empty_operands(a, b):
    assert a.size
    return a @ b


def test_a_sum_of_no_terms_is_zero_unless_the_kernel_refuses_it():
    options = {"op": "matmul", "contracts": "C-CMP-03", "seed": 1}
    assert_conforms(refuses_empty_operands, **options)
    with pytest.raises(AssertionError, match="an operand is empty"):
        assert_conforms(starts_from_its_first_term, **options)


def test_integers_and_coordinates_that_round_accuse_nobody(kcert):
    names = ("addmv", "arange", "__rdiv__", "tanhshrink", "upsample_bilinear", "native_layer_norm")
    result = kcert(*RUN, "--stack=torch", *(f"--op=aten.{name}" for name in names))
    assert result.checks("fail") == {}
    assert {(op, dtype) for _, op, dtype in result.checks("pass")} >= {("aten.addmv", "int64")}


def test_integers_meet_their_whole_range_and_complex_numbers_are_judged(kcert):
    options = (*RUN, "--stack=torch", "--op=aten.neg", "--dtype=int64", "--dtype=complex64")
    assert {dtype for _, _, dtype in kcert(*options).checks("pass")} == {"int64", "complex64"}
    result = kcert(*options, **planted(kcert, LOSSY_NEG))
    assert {dtype for _, _, dtype in result.checks("fail")} == {"int64", "complex64"}


@pytest.mark.parametrize(
    "steps",
    [
        (("padded_conv", 2), ("tanh", 1), ("through_integers", 1)),
        (("pad_with_ones", 2), ("scale", 1), ("through_half", 1), ("normalise", 1)),
    ],
)
def test_casts_of_values_that_are_all_alike_accuse_nobody(steps):
    for seed in range(10):
        program = Program(f"alike/{seed}", seed, (2, 16, 8, 17), steps)
        standard = program.standard(Behaviour())
        honest = [np.float32(standard.op.reference(*program.args))]
        assert not compare(standard, program.args, standard.expectation(program.args), honest).finding


def test_narrow_integers_wrap_round_and_booleans_do_not_count(kcert):
    names = ("neg", "abs", "any", "hardtanh", "scatter_add", "masked_cumprod", "cosine_embedding_loss")
    dtypes = ("--dtype=bool", "--dtype=int8", "--dtype=uint8")
    result = kcert(*RUN, "--stack=torch", *dtypes, *(f"--op=aten.{name}" for name in names))
    assert result.checks("fail") == {}
    assert len({op for _, op, _ in result.checks("pass")}) == len(names)


def test_a_compiled_op_meets_special_values_compiled(kcert):
    drops_nan = """
    import torch
    compile = torch.compile
    def backend(graph, inputs):
        return lambda *args: [y.nan_to_num(0.0) for y in graph(*args)]
    torch.compile = lambda function, **_: compile(function, backend=backend)
    """
    options = (*RUN, "--stack=torch:compile", "--op=aten.neg", "--dtype=float32")
    assert ("C-EXC-01", "aten.neg", "float32") in kcert(*options, **planted(kcert, drops_nan)).checks("fail")


def test_a_sample_whose_work_grows_as_a_power_of_its_length_is_given_up():
    source = """
from basalt_cert.devices.host import host_device
from basalt_cert.stacks.model import StackSpec
from basalt_cert.worker.op_sets.aten import calls_of
from basalt_cert.worker.protocol import RunOwnOp

order = RunOwnOp(StackSpec("torch"), host_device(), "aten.combinations", "float32", "standard", 77)
print(max(len(each.data) for call in calls_of(order) for each in call.arrays))
"""
    # Apart from the other tests, since importing PyTorch's samples changes its settings.
    assert 0 < int(subprocess.check_output([sys.executable, "-c", source])) <= 32 << 20


@pytest.mark.parametrize(
    ("op", "dtype"), [("masked_prod", "complex64"), ("linspace", "uint8"), ("cdist", "float32")]
)
def test_overflow_cut_ends_and_an_empty_batch_accuse_nobody(kcert, op, dtype):
    options = "--stack=torch", f"--op=aten.{op}", f"--dtype={dtype}", "--level=standard", "--seed=77"
    result = kcert(*RUN, *options)
    assert (result.checks("fail"), bool(result.checks("pass"))) == ({}, True)


def test_an_empty_result_costs_no_op_its_verdict(kcert):
    result = kcert(*RUN, "--stack=onnxruntime", "--op=onnx.Resize", "--level=standard", "--seed=4242")
    assert {op for _, op, _ in result.checks("pass")} == {"onnx.Resize"}
