"""MXFP4 and NVFP4: e2m1 values, two to a byte with the first in the low half, and a scale for each block.

An MX block has 32 values and a power of two. An NV block has 16 and an e4m3 number, under one float32 scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import DTYPES, E4M3, FLOAT32, Array, finite, wide
from basalt_cert.numerics.primitives import dot
from basalt_cert.ops.drafts import NO_PROBE, Draft
from basalt_cert.ops.expected import Expected, any_right_answer
from basalt_cert.ops.model import Args, Variant
from basalt_cert.ops.shipped.define import Define, shipped
from basalt_cert.ops.shipped.real_sizes import CELLWISE, FEW_ROWS, HIDDEN
from basalt_cert.ops.signature import Operand, operand

MX_BLOCK, NV_BLOCK = 32, 16
_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = np.concatenate([_SIZES, -_SIZES])  # by code
_MX_EXPONENTS = 20  # either way, in a product: no sum of them then leaves float32's range
_LEAST_MX_SCALE = 2.0**-126
_RECIPROCAL_ERROR = 2.0**-20  # Quantisers multiply by a quick reciprocal of the scale.
_NO_SUBNORMALS = dict.fromkeys(("subnormal_inputs", "subnormal_results", "smallest_normals"), NO_PROBE)


def unpacked(pairs: Any) -> Any:
    return np.take(_VALUES, np.stack([pairs % 16, pairs // 16], -1).reshape(len(pairs), -1))


def packed(values: Array) -> Array:
    """Of the nearest e2m1 numbers. A tie goes to the even code."""
    size, midpoints = np.abs(np.nan_to_num(values)), (_SIZES[1:] + _SIZES[:-1]) / 2
    below, above = (np.searchsorted(midpoints, size, side) for side in ("left", "right"))
    codes = (np.where(below % 2, above, below) + 8 * (values < 0)).reshape(len(values), -1)
    return np.asarray(codes[:, ::2] + 16 * codes[:, 1::2], np.uint8)


def _scaled(pairs: Any, scales: Any, block: int) -> Any:
    return scales.astype(np.float32).repeat(block, axis=1) * unpacked(pairs).astype(np.float32)


def _pairs(name: str, dims: str) -> Operand:
    def draw(draft: Draft) -> Array:
        return draft.draws.integers(draft.shape(name), 0, 256).astype(np.uint8)

    return replace(operand(name, f"uint8{dims}"), draw=draw)


def _product(scales: str, block: int, arrange: Callable[[Array], Array], **others: object) -> Define:
    """`arrange` turns whatever a probe has put into the scales into valid ones."""

    def with_valid_scales(variant: Variant, args: Args) -> Args:
        return *args[:2], *map(arrange, args[2:4]), *args[4:]

    inputs = {"a": _pairs("a", "[M, K/2]"), "b": _pairs("b", "[N, K/2]")}
    return shipped(
        {**inputs, "a_scales": f"{scales}[M, K/{block}]", "b_scales": f"{scales}[N, K/{block}]", **others},
        {"M": 8, "K": 64, "N": 8},
        long_axis="K",
        rows="M",
        width="N",
        traits="reduces sums multiplies",
        largest="M N",
        batch="M",
        dtypes=(FLOAT32.name,),
        arrange=with_valid_scales,
        probes=_NO_SUBNORMALS,
        real_sizes={"K": (128, *HIDDEN[2::2]), "M": FEW_ROWS, "N": (1, 16, 64, 129)},
    )


def _powers_of_two(scales: Array) -> Array:
    return FLOAT32.store(np.exp2(np.rint(np.log2(np.abs(scales))).clip(-_MX_EXPONENTS, _MX_EXPONENTS)))


@_product("float32", MX_BLOCK, _powers_of_two)
def matmul_mxfp4(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    return dot(_scaled(a, a_scales, MX_BLOCK), _scaled(b, b_scales, MX_BLOCK).T)


@_product("e4m3", NV_BLOCK, np.abs, alpha=[1.0, 0.0123])
def matmul_nvfp4(a: Any, b: Any, a_scales: Any, b_scales: Any, alpha: float) -> Any:
    return dot(_scaled(a, a_scales, NV_BLOCK), _scaled(b, b_scales, NV_BLOCK).T) * alpha


def _blocks(x: Array, block: int) -> tuple[Array, Array]:
    """With the largest size in each."""
    blocks = wide(x).reshape(len(x), -1, block)
    return blocks, np.abs(blocks).max(axis=-1, keepdims=True)


def _mx_scales(largest: Array) -> Array:
    """As the OCP's specification has it."""
    return np.asarray(np.maximum(np.exp2(np.floor(np.log2(largest)) - 2), _LEAST_MX_SCALE))


def _nv_scales(largest: Array, scale: float) -> Array:
    return E4M3.round(np.minimum(largest / 6 / scale, E4M3.largest))


def _expect_quantised(
    blocks: Array, usual: Array, is_legal: Callable[[Array], Array], dtype: str, factor: float = 1.0
) -> list[Expected]:
    """Any legal scale is right, with values that are the nearest under it. A tie may go either way.

    A block with a NaN must get a NaN for its scale. Its values are not judged, nor is a block with an Inf.
    """
    has_nan, has_inf = (test(blocks).any(axis=-1, keepdims=True) for test in (np.isnan, np.isinf))

    def right_scales(results: Sequence[Array]) -> Array:
        given = wide(results[1])[..., None]
        return np.where(has_nan, np.nan, np.where(has_inf | is_legal(given), given, usual))[..., 0]

    def right_values(results: Sequence[Array]) -> Array:
        scales = right_scales(results)[..., None] * factor
        true = (blocks / scales).clip(-6, 6)
        nearest, given = packed(true), results[0].astype(np.uint8)
        error, least = (np.abs(unpacked(each).reshape(true.shape) - true) for each in (given, nearest))
        is_right = has_nan | has_inf | (scales == 0) | (error <= least + _RECIPROCAL_ERROR * np.abs(true))
        return wide(np.where(is_right.reshape(*given.shape, 2).all(axis=-1), given, nearest))

    zeros = np.zeros((len(blocks), blocks[0].size // 2)), np.zeros(blocks.shape[:2])
    return [
        any_right_answer(right_values, zeros, ("uint8",)),
        any_right_answer(right_scales, zeros, (dtype,)),
    ]


def _expect_mx(x: Array) -> list[Expected]:
    """Libraries round the scale down, as specified, or up, so that no value saturates."""
    blocks, largest = _blocks(x, MX_BLOCK)
    usual = _mx_scales(finite(largest))

    def is_legal(given: Array) -> Array:
        is_power_of_two = np.frexp(given)[0] == 0.5
        return np.asarray(is_power_of_two & ((given == usual) | (given == 2 * usual) | (largest == 0)))

    return _expect_quantised(blocks, usual, is_legal, FLOAT32.name)


def _expect_nv(x: Array, scale: float) -> list[Expected]:
    """The largest value may be put at 6 or at 4, and a scale may be kept out of e4m3's subnormals."""
    blocks, largest = _blocks(x, NV_BLOCK)
    at_six, at_four = (np.minimum(finite(largest) / top / scale, E4M3.largest) for top in (6, 4))

    def is_legal(given: Array) -> Array:
        lowest, highest = at_six - E4M3.ulp(at_six), np.maximum(at_four + E4M3.ulp(at_four), E4M3.tiny)
        return np.asarray((given >= np.maximum(lowest, 0)) & (given <= highest))

    return _expect_quantised(blocks, _nv_scales(finite(largest), scale), is_legal, E4M3.name, scale)


def _quantiser(block: int, expect: Callable[..., Any], **others: object) -> Define:
    return shipped(
        {"x": "[R, N]", **others},
        {"R": 4, "N": 64},
        long_axis="N",
        rows="R",
        traits="fuses",
        batch="R",
        fitted=lambda sizes: sizes | {"N": sizes["N"] + -sizes["N"] % block},
        dtypes=DTYPES,
        expect=expect,
        probes=_NO_SUBNORMALS,
        real_sizes=CELLWISE,
    )


@_quantiser(MX_BLOCK, _expect_mx)
def quantize_mxfp4(x: Any) -> Any:
    blocks, largest = _blocks(x, MX_BLOCK)
    scales = _mx_scales(largest)
    return packed(blocks / scales), FLOAT32.store(scales[..., 0])


@_quantiser(NV_BLOCK, _expect_nv, scale=[1.0, 0.0123])
def quantize_nvfp4(x: Any, scale: float) -> Any:
    blocks, largest = _blocks(x, NV_BLOCK)
    scales = _nv_scales(largest, scale)
    return packed(blocks / scales / scale), E4M3.store(scales[..., 0])
