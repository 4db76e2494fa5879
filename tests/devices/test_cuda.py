"""The CUDA build of the portable kernels: compiled and read everywhere, and run where there is a GPU."""

import re
from functools import cache

import pytest

from basalt_cert.devices.nvrtc import FAST_MATH_OPTIONS, IEEE_OPTIONS, compile_cuda
from basalt_cert.stacks.portable.launches import source
from basalt_cert.stacks.portable.results import PORTABLE_OPS

each_architecture = pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])


@cache
def entries(name, arch, options=IEEE_OPTIONS):
    compiled = compile_cuda(source(name), arch, options)
    assert compiled.binary.startswith(b"\x7fELF")
    return {body.partition("(")[0]: body for body in compiled.ptx.split(".entry ")[1:]}


@each_architecture
def test_every_kernel_compiles(arch):
    for name in ("good.c", "bad.c"):
        assert entries(name, arch).keys() >= set(re.findall(r"^KERNEL (\w+)\(", source(name), re.MULTILINE))
    assert entries("good.c", arch).keys() >= {f"op_{op}" for op in PORTABLE_OPS}


@each_architecture
def test_good_keeps_ieee_arithmetic(arch):
    good = entries("good.c", arch)
    text = "".join(good.values())
    # The math library's own range reductions may use ex2.approx.ftz and rcp.approx.ftz.
    assert not re.findall(r"\b(?:add|sub|mul|fma|div|sqrt|max|cvt|setp)[.\w]*\.ftz\S*", text)
    assert not re.findall(r"\b(?:div|sqrt)\.(?:approx|full)\S*|\b(?:add|fma|mul)[.\w]*\.b?f16|tf32", text)
    assert not re.findall(
        r"\b(?:atom|red)[.\w]*\.f32", text
    )  # They flush subnormals, and their order varies.
    assert "fma.rn.f32" in good["op_matmul"]
    assert "cvt.rn.f16.f32" in good["op_cast"]
    assert re.search(r"bar(rier)?\.sync", good["op_reduce_sum"])


def test_fast_math_does_show_in_the_ptx():
    assert "fma.rn.ftz.f32" in entries("good.c", "sm_90", FAST_MATH_OPTIONS)["op_matmul"]


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy", reason="needs CuPy and a CUDA device")
    if not module.is_available():
        pytest.skip("needs a CUDA device")
    return module


@pytest.mark.gpu
def test_the_cuda_stack_calibrates_and_passes(cupy, kcert):
    result = kcert("run", "--device=cuda:0", "--stack=cuda", "--level=quick", "--json")
    assert result.status == 0, result.checks("fail")
    assert result.predicate["audits"]


@pytest.mark.gpu
def test_cupys_flushing_passes_only_by_its_declaration(cupy, kcert):
    result = kcert("run", "--device=cuda:0", "--stack=cupy", "--contract=C-PRC-03", "--no-audit", "--json")
    assert not result.checks("error")
    assert result.checks("pass")["C-PRC-03", "exp", "float32"]["relied_on"]


@pytest.mark.gpu
def test_check_matmul_locates_a_cell_on_the_device(cupy):
    from basalt_cert import check_matmul

    a, b = cupy.random.default_rng(0).standard_normal((2, 2048, 2048), dtype=cupy.float32)
    c = a @ b
    c[5, 7] += 1
    assert check_matmul(a, b, c).cells == [(5, 7)]
