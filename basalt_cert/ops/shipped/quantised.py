"""Products of integers, and values that share a scale block by block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.value import trace
from basalt_cert.numerics.formats import DTYPES, E4M3, FLOAT32, Array, finite, wide
from basalt_cert.numerics.primitives import dot
from basalt_cert.ops.axes import Allowed
from basalt_cert.ops.drafts import NO_PROBE, Draft, Probes, Values, probe
from basalt_cert.ops.expected import Expected, any_right_answer
from basalt_cert.ops.shipped.define import shipped, size_of
from basalt_cert.ops.shipped.real_sizes import BLOCKS, CELLWISE, FEW_ROWS, HIDDEN, PRODUCTS
from basalt_cert.ops.shipped.sum_probes import accumulator_from_factors
from basalt_cert.ops.signature import operand

_INT8: Probes = {"negative_zero": NO_PROBE}
_SCALED: Probes = {}
_PRODUCT = "reduces sums multiplies"
_IN_BLOCKS = {"K": (128, *HIDDEN[2::2]), "M": FEW_ROWS, "N": (1, 16, 64, 129), "G": BLOCKS}
# Quantisers keep a block's largest value above a floor, so that an all-zero block has a scale too.
_HIGHEST_FLOOR = 2.0**-9


def _bytes(draft: Draft) -> Array:
    limits = np.iinfo(draft.variant["a"])
    return draft.draws.integers(draft.shape("a"), limits.min, limits.max + 1).astype(limits.dtype)


@probe("exact.large_sums", _INT8, options=lambda op: ["odd", "lowest"])
def extreme_bytes(draft: Draft) -> Values:
    """The largest products: two of them overflow 16 bits, and a long sum of odd ones outgrows a float."""
    limits = np.iinfo(draft.variant["a"])
    a, b = (limits.max, 127) if draft.option == "odd" else (limits.min or limits.max, -128)
    values = {"a": np.full(draft.shape("a"), a, limits.dtype), "b": np.full(draft.shape("b"), b, np.int8)}
    values["a"][:, 0] -= draft.option == "odd" and draft.sizes["K"] % 2 == 0
    return values


@shipped(
    {"a": replace(operand("a", "int8[M, K]"), draw=_bytes), "b": "int8[K, N]"},
    {"M": 8, "K": 16, "N": 8},
    long_axis="K",
    rows="M",
    width="N",
    traits=_PRODUCT,
    largest="M N",
    summed="K",
    batch="M",
    dtypes=(FLOAT32.name,),
    allowed={"K": Allowed(max=2**31 // (255 * 128))},  # so that no sum overflows
    own_variants=lambda dtype: {kind: {"a": kind} for kind in ("int8", "uint8")},
    probes=_INT8,
    real_sizes=PRODUCTS,
)
def matmul_int8(a: Any, b: Any) -> Any:
    return a.astype(np.int32) @ b.astype(np.int32)


@shipped(
    {"x": "[M, K]", "q": "int8[K, N] in -8..7", "scales": "[K/G, N]"},
    {"M": 8, "K": 64, "N": 8, "G": 32},
    long_axis="K",
    rows="M",
    width="N",
    traits=_PRODUCT,
    largest="M N",
    batch="M",
    dtypes=DTYPES,
    homogeneous={"x": 1},
    allowed={"G": Allowed(only=BLOCKS)},
    real_sizes=_IN_BLOCKS,
)
def matmul_int4(x: Any, q: Any, scales: Any) -> Any:
    return dot(x, q.astype(x.dtype) * scales.repeat(len(q) // len(scales), axis=0))


@probe("exact.accumulator", _SCALED)
def accumulator_under_unit_scales(draft: Draft) -> Values:
    return draft.fill(np.ones) | accumulator_from_factors(draft)


@shipped(
    {"a": "e4m3[M, K]", "b": "e4m3[K, N]", "a_scales": "float32[M, K/G]", "b_scales": "float32[K/G, N]"},
    {"M": 8, "K": 64, "N": 8, "G": 32},
    long_axis="K",
    rows="M",
    width="N",
    traits=_PRODUCT,
    largest="M N",
    batch="M",
    dtypes=(FLOAT32.name,),
    homogeneous={"a_scales": 1, "b_scales": 1},
    allowed={"G": Allowed(only=BLOCKS)},
    probes=_SCALED,
    real_sizes=_IN_BLOCKS,
)
def matmul_fp8_scaled(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    block = len(b) // len(b_scales)
    left, right = a.astype(np.float32), b.astype(np.float32)
    return dot(left * a_scales.repeat(block, axis=1), right * b_scales.repeat(block, axis=0))


def _usual_scales(blocks: Array) -> Array:
    return np.asarray(np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), _HIGHEST_FLOOR) / E4M3.largest)


def _expect_quantised(x: Array, block: int) -> list[Expected]:
    """Any scale is right with which q * scale is as near to x as e4m3 allows.

    That is half a step of e4m3, and near zero a whole one, since a scale may be rounded up to a power of two.
    A NaN must stay one. The rest of its block is not judged, and nor is a block with an Inf.
    """
    blocks = wide(x).reshape(len(x), -1, block)
    usual = wide(FLOAT32.store(_usual_scales(finite(blocks))))
    allowed = (E4M3.u + 4 * trace().how.step) * np.abs(blocks) + E4M3.least * usual
    has_special = ~np.isfinite(blocks).all(axis=-1, keepdims=True)

    def is_near(q: Array, scales: Array) -> Any:
        near = has_special | (np.abs(q * scales - blocks) <= allowed)
        return np.where(np.isnan(blocks), np.isnan(q * scales), near)

    def rounded(scales: Array) -> Array:
        return E4M3.round(np.where(blocks == 0, 0, blocks / scales).clip(-E4M3.largest, E4M3.largest))

    def right_scales(results: Sequence[Array]) -> Array:
        given = wide(results[1])[..., None]
        is_right = is_near(wide(results[0]).reshape(blocks.shape), given) | is_near(rounded(given), given)
        return np.where(is_right.all(axis=-1, keepdims=True), given, usual)[..., 0]

    def right_values(results: Sequence[Array]) -> Array:
        given, scales = wide(results[0]).reshape(blocks.shape), right_scales(results)[..., None]
        return np.where(is_near(given, scales), given, rounded(scales)).reshape(x.shape)

    zeros = np.zeros(x.shape), np.zeros(blocks.shape[:2])
    return [
        any_right_answer(right_values, zeros, (E4M3.name,)),
        any_right_answer(right_scales, zeros, (FLOAT32.name,)),
    ]


@shipped(
    {"x": "[R, N]", "block": size_of("block")},
    {"R": 4, "N": 64, "block": 32},
    long_axis="N",
    rows="R",
    traits="fuses",
    batch="R",
    allowed={"block": Allowed(only=BLOCKS)},
    fitted=lambda sizes: sizes | {"N": sizes["N"] + -sizes["N"] % sizes["block"]},
    dtypes=DTYPES,
    expect=_expect_quantised,
    probes={"subnormal_inputs": NO_PROBE},
    real_sizes=CELLWISE,
)
def quantize_fp8(x: Any, block: int) -> Any:
    blocks = x.reshape(len(x), -1, block)
    scales = _usual_scales(blocks)
    return (blocks / scales).reshape(x.shape).astype(E4M3.dtype), scales[..., 0]
