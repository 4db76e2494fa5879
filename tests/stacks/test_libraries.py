"""Each test asks the library itself first, and then demands the verdict that matches.

So it stays true on another CPU or version, whether or not the fault shows there.
"""

import subprocess
import sys

import pytest

from basalt_cert.stacks.clblast import clblast_library


def shows(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


def run(kcert, stack, ops, *contracts, level="standard"):
    selected = [*(f"--contract={contract}" for contract in contracts), *(f"--op={op}" for op in ops.split())]
    result = kcert(
        "run", "--device=cpu", f"--stack={stack}", f"--level={level}", *selected, "--no-audit", "--json"
    )
    assert result.checks("pass"), result.err
    assert not result.checks("error")
    return result.checks()


def caught(check):
    return check["verdict"] == "fail" or bool(check.get("relied_on"))


def test_numpy(kcert):
    stalls = shows("import numpy as n; print(n.ones(4096, 'f2').cumsum()[-1] < 4096)")
    checks = run(kcert, "numpy", "cumsum scatter_add reduce_sum", "C-PRC-01")
    for op in ("cumsum", "scatter_add", "reduce_sum"):
        assert caught(checks["C-PRC-01", op, "float16"]) == stalls
        assert not caught(checks["C-PRC-01", op, "float32"])


def test_torch(kcert):
    leaks = shows(
        "import torch as t; a = t.ones(32, 33).bfloat16(); a[1, 0] = t.nan\n"
        "print(bool((a @ t.ones(33, 32).bfloat16())[0].isnan().any()))"
    )
    overflows = shows(
        "import torch as t; x = t.full((1, 65536), 2.0).half()\n"
        "print(bool(t.cat([x, -x], 1).sum(-1).isnan()))"
    )
    flushes = shows(
        "import torch as t; a = t.full((64, 64), 2.0**-130).bfloat16()\n"
        "print(not (a @ t.eye(64).bfloat16()).any())"
    )
    # Where these three do not show, the same fault may still show at another shape.
    checks = run(
        kcert,
        "torch",
        "matmul reduce_sum softmax_backward all_reduce",
        "C-PRC-01",
        "C-PRC-03",
        "C-EXC-01",
        "C-ORD-03",
    )
    assert checks["C-PRC-01", "reduce_sum", "bfloat16"].get("severity") != "wrong"
    assert caught(checks["C-EXC-01", "matmul", "bfloat16"]) or not leaks
    assert caught(checks["C-PRC-01", "reduce_sum", "float16"]) or not overflows
    assert caught(checks["C-PRC-03", "matmul", "bfloat16"]) or not flushes
    for control in [
        ("C-PRC-01", "matmul"),
        ("C-EXC-01", "matmul"),
        ("C-PRC-01", "softmax_backward"),
        ("C-ORD-03", "all_reduce"),
    ]:
        assert checks[*control, "float32"]["verdict"] == "pass"


def test_torchs_racing_index_put(kcert):
    races = shows(
        "import torch as t; v, i = t.randn(10**5, 8), t.randint(2, (10**5,))\n"
        "print(len({str(t.zeros(2, 8).index_put((i,), v, True).tolist()) for _ in range(10)}) > 5)"
    )
    source = """
        import torch
        ARRAYS = "torch"
        torch.use_deterministic_algorithms({})
        def scatter_add(values, index, rows):
            return torch.zeros(rows, values.shape[1]).index_put((index,), values, accumulate=True)
    """

    def status(deterministic):
        kcert.write("k.py", source.format(deterministic))
        return kcert("run", "--device=cpu", "--stack=k.py", "--contract=C-ORD-02", "--no-audit").status

    assert status(True) == 0
    assert not races or any(status(False) == 1 for _ in range(3))  # A race can be lost by chance.


def test_torch_with_medium_precision(kcert):
    narrows = shows(
        "import torch as t; t.set_float32_matmul_precision('medium'); a = t.full((64, 64), 1 + 2.0**-12)\n"
        "print(not t.equal(a @ t.eye(64), a))"
    )
    assert (
        caught(
            run(kcert, "torch:medium", "matmul", "C-PRC-01", level="quick")["C-PRC-01", "matmul", "float32"]
        )
        == narrows
    )


def test_jax(kcert):
    flushes = shows("import jax; print(float(jax.numpy.full((2, 8), 2.0**-130).sum()) == 0)")
    checks = run(kcert, "jax", "reduce_sum gather", "C-PRC-03", "C-EXC-02", level="quick")
    assert caught(checks["C-PRC-03", "reduce_sum", "float32"]) == flushes
    assert not caught(checks["C-PRC-03", "reduce_sum", "float16"])
    assert checks["C-EXC-02", "gather", "float32"]["relied_on"]


def test_jaxs_attention_on_huge_logits(kcert):
    overflows = shows(
        "import jax; q = 1e5 * jax.random.normal(jax.random.key(0), (1, 8, 2, 8))\n"
        "print(not jax.numpy.isfinite(jax.jit(jax.nn.dot_product_attention)(q, q, q)).all())"
    )
    check = run(kcert, "jax", "attention rsqrt", "C-PRC-02", "C-EXC-02", level="quick")[
        "C-PRC-02", "attention", "float32"
    ]
    assert (check["verdict"] == "fail") == overflows


def test_what_jax_cannot_be_given_is_said_to_be_untested(kcert):
    check = run(kcert, "jax", "relu", "C-CMP-03", level="quick")["C-CMP-03", "relu", "float32"]
    assert {"transposed layout", "guard bands"} <= set(check["untested"])


def test_torch_takes_every_op_that_it_offers(kcert):
    checks = run(kcert, "torch", "*", "C-CMP-03", level="quick")
    ran = {op for (_, op, dtype), check in checks.items() if dtype == "float32" and check.get("cases")}
    assert ran >= {"sdpa", "sdpa_backward", "cross_entropy", "topk", "conv_backward", "matmul_int4", "adamw"}


def test_a_library_that_does_not_load_counts_against_nobody(kcert):
    kcert.write("broken/jax/__init__.py", "raise OSError('libxla.so: no such file')")
    options = "--device=cpu", "--stack=jax", "--contract=C-PRC-03", "--level=quick", "--no-audit", "--json"
    result = kcert("run", *options, PYTHONPATH=str(kcert.folder / "broken"))
    assert "libxla.so" in result.predicate["runs"][0]["problem"]
    assert (result.status, result.predicate["vendors"][0]["pass_percent"]) == (3, None)


@pytest.mark.skipif(not clblast_library(), reason="needs CLBlast: apt install libclblast1")
def test_clblast_joins_the_default_stacks(kcert):
    result = kcert(
        "run",
        "--device=opencl:0",
        "--contract=C-PRC-01",
        "--op=matmul",
        "--level=quick",
        "--no-audit",
        "--json",
    )
    assert [run["stack"]["name"] for run in result.predicate["runs"]] == ["opencl", "clblast"]
    assert result.checks()["C-PRC-01", "matmul", "float32"]["verdict"] == "pass"
