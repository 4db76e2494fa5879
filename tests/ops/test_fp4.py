"""MXFP4, NVFP4 and MI300's fp8, against ml_dtypes' own conversions."""

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e4m3fnuz

from basalt_cert import assert_conforms
from basalt_cert.devices.model import Device

QUICK = {"level": "quick", "seed": 1}


def decoded(pairs, scales, halves=(0, 4)):
    codes = np.stack([(pairs >> shift) & 15 for shift in halves], -1).reshape(*scales.shape, -1)
    values = codes.view(float4_e2m1fn).astype(np.float32) * scales.astype(np.float32)[..., None]
    return values.reshape(len(pairs), -1)


def encoded(values):
    codes = np.nan_to_num(values).clip(-6, 6).astype(float4_e2m1fn).view(np.uint8).reshape(len(values), -1)
    return codes[:, ::2] | codes[:, 1::2] << 4


def product(a, b, a_scales, b_scales, alpha=1.0):
    return decoded(a, a_scales) @ decoded(b, b_scales).T * np.float32(alpha)


def halves_swapped_in_one_operand(a, b, a_scales, b_scales, alpha=1.0):
    return decoded(a, a_scales, (4, 0)) @ decoded(b, b_scales).T * np.float32(alpha)


def scales_stop_advancing(a, b, a_scales, b_scales, alpha=1.0):
    return product(a, b, a_scales[:, np.arange(a_scales.shape[1]).clip(0, 3)], b_scales, alpha)


@pytest.mark.parametrize("op", ["matmul_mxfp4", "matmul_nvfp4"])
def test_products(op):
    assert assert_conforms(product, op=op, **QUICK).resolution < 1e-3
    for faulty in (halves_swapped_in_one_operand, scales_stop_advancing):
        with pytest.raises(AssertionError, match="on ordinary values"):
            assert_conforms(faulty, op=op, **QUICK)


def mx(exponent=lambda top: np.floor(np.log2(top)) - 2, rounded=lambda q: q, largest=np.max):
    @np.errstate(all="ignore")
    def quantize_mxfp4(x):
        blocks = x.astype(np.float32).reshape(len(x), -1, 32)
        scales = np.float32(np.exp2(exponent(np.float64(largest(np.abs(blocks), -1))).clip(-126, 127)))
        return encoded(rounded(blocks / scales[..., None])), scales

    return quantize_mxfp4


def nv(top=6, floor=0.0, rounds_its_scale=True):
    @np.errstate(all="ignore")
    def quantize_nvfp4(x, scale):
        blocks = x.astype(np.float32).reshape(len(x), -1, 16)
        exact = (np.abs(blocks).max(-1) / np.float32(top * scale)).clip(floor, 448)
        scales = exact.astype(float8_e4m3fn)
        divisor = scales.astype(np.float32) if rounds_its_scale else exact
        return encoded(blocks * (1 / (divisor * np.float32(scale)))[..., None]), scales

    return quantize_nvfp4


@pytest.mark.parametrize(
    "kernel", [mx(), mx(lambda top: np.ceil(np.log2(top / 6))), nv(), nv(floor=2.0**-6), nv(top=4)]
)
def test_every_usual_way_to_choose_a_scale_passes(kernel):
    assert_conforms(kernel, op=kernel.__name__, dtypes=["float32", "bfloat16"], **QUICK)


@pytest.mark.parametrize(
    "kernel",
    [
        mx(lambda top: np.floor(np.log2(top)) - 3),
        mx(lambda top: np.log2(top / 6)),
        mx(rounded=np.trunc),
        mx(largest=np.nanmax),
        nv(top=12),
        nv(rounds_its_scale=False),
    ],
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_faulty_quantiser_fails(kernel):
    with pytest.raises(AssertionError, match=r"C-(PRC|EXC|CMP)"):
        assert_conforms(kernel, op=kernel.__name__, **QUICK)


def test_fnuz_is_not_the_other_fp8():
    def honest(a, b):
        return a.astype(np.float32) @ b.astype(np.float32)

    def reads_the_wrong_format(a, b):
        assert a.dtype == float8_e4m3fnuz
        return honest(a.view(float8_e4m3fn), b)

    assert_conforms(honest, op="matmul_fp8", dtypes=["e4m3fnuz", "e5m2fnuz"], **QUICK)
    with pytest.raises(AssertionError, match="float8_e4m3fnuz"):
        assert_conforms(reads_the_wrong_format, op="matmul_fp8", dtypes=["e4m3fnuz"], **QUICK)


def test_only_an_mi300_is_tested_in_fnuz_unasked():
    cards = [
        Device(id="cuda:0", name="card", details={"architecture": each}) for each in ("gfx942", "gfx950")
    ]
    assert [len(card.own_dtypes) for card in cards] == [2, 0]
