"""The Triton kernels behind the `triton_*.ptx` files here. To make them again, run this file with Triton
installed. It needs no GPU."""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + columns
    row = tl.load(x + at, mask=columns < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + at, weights / tl.sum(weights, axis=0), mask=columns < n)


@triton.jit
def matmul(a, b, c, n, BLOCK: tl.constexpr):
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    steps = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, n, BLOCK):
        left = tl.load(a + rows * n + k + steps[None, :])
        right = tl.load(b + (k + steps[:, None]) * n + columns)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total)


@triton.jit
def matmul_sm90(a, b, c, n, BLOCK: tl.constexpr):
    """64 x n times n x 16, on tensor maps that it makes itself."""
    left = tl.make_tensor_descriptor(a, [64, n], [n, 1], [64, BLOCK])
    right = tl.make_tensor_descriptor(b, [n, 16], [16, 1], [BLOCK, 16])
    total = tl.zeros((64, 16), tl.float32)
    for k in range(0, n, BLOCK):
        total = tl.dot(left.load([0, k]), right.load([k, 0]), total)
    tl.make_tensor_descriptor(c, [64, 16], [16, 1], [64, 16]).store([0, 0], total)


def save(kernel, types, block, warps, aligned, arch=80):
    signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(types)) if aligned}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": block}, hints)
    ptx = triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": warps}).asm["ptx"]
    ptx = re.sub(r'"/[^"]*/', '"', ptx.split("\t.section")[0])  # No paths, and no debug sections.
    Path(__file__).with_name(f"triton_{kernel.__name__}.ptx").write_text(re.sub(r"[ \t]*//.*", "", ptx))


if __name__ == "__main__":
    save(softmax, ["*fp32", "*fp32", "i32"], block=64, warps=4, aligned=False)
    save(matmul, ["*fp16", "*fp16", "*fp32", "i32"], block=16, warps=1, aligned=True)
    save(matmul_sm90, ["*fp16", "*fp16", "*fp32", "i32"], block=32, warps=4, aligned=True, arch=90)
