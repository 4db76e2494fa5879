"""Matrix instructions, as the package mmasim models them bit for bit."""

import sys
from unittest.mock import Mock

import pytest
import torch

from basalt_cert import assert_conforms

sys.modules["mmasim.arithmetic.fma"] = Mock()  # It compiles C++ on import, for float32 and float64 alone.
nvidia, amd = pytest.importorskip("mmasim.nv_ptx.sim"), pytest.importorskip("mmasim.amd.sim")

# A model takes a Python step for every few terms, so the sums stay short.
SHORT = {"K": {"max": 128}}
CONTRACTS = ["C-PRC-01", "C-PRC-03", "C-ORD-01"]


def product(unit, result=None):
    def kernel(a, b):
        a, b = (torch.nn.functional.pad(x.float(), (0, -len(b) % unit.k)).to(x.dtype) for x in (a, b.T))
        sums = torch.zeros(len(a), len(b))
        for left, right in zip(a.split(unit.k, 1), b.split(unit.k, 1), strict=True):
            sums = unit.dpa(*torch.broadcast_tensors(left[:, None], right[None]), sums)
        return sums.to(result or a.dtype)

    return torch.no_grad()(kernel)


def judge(unit, dtype, **more):
    op, result = ("matmul_fp8", torch.float32) if "float8" in dtype else ("matmul", None)
    options = {"arrays": "torch", "dtypes": dtype, "domain": SHORT, "contracts": CONTRACTS, "level": "quick"}
    assert_conforms(product(unit, result), op, seed=1, **options, **more)


@pytest.mark.parametrize(
    ("model", "arch", "instruction", "dtype"),
    [
        (nvidia.MMA, "Ampere", "m16n8k16.f32.f16.f16.f32", "float16"),
        (nvidia.WGMMA, "Hopper", "m64n8k16.f32.bf16.bf16", "bfloat16"),
        (amd.MFMA, "CDNA1", "f32_16x16x16f16", "float16"),
        (amd.MFMA, "CDNA3", "f32_16x16x16_f16", "float16"),
    ],
)
def test_an_honest_instruction_passes(model, arch, instruction, dtype):
    judge(model(arch, instruction), dtype)


def test_tf32_passes_only_where_it_is_declared():
    unit = nvidia.MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32")
    judge(unit, "float32", declares={"input_precision": "tf32"})
    with pytest.raises(AssertionError, match="The inputs keep 11 significant bits"):
        judge(unit, "float32")


def test_the_h100s_fp8_accumulator_is_named():
    with pytest.raises(AssertionError, match="The running sum keeps 14 significant bits"):
        judge(nvidia.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"), "float8_e4m3fn")


def test_the_mi250s_flushing_is_named():
    with pytest.raises(AssertionError, match=r"Subnormal \w+ become zero"):
        judge(amd.MFMA("CDNA2", "f32_16x16x16f16"), "float16")
