"""Kernels as GPUs have them, whose results are easy to misread."""

import numpy as np
import pytest

from basalt_cert import assert_conforms
from basalt_cert.ops.shipped.attention import MASK_LEAKS


def sdpa_with_a_finite_penalty(q, k, v, causal, scale):
    (queries, keys), repeats = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    k, v = (each.astype(np.float32).repeat(repeats, axis=1) for each in (k, v))
    scores = q.astype(np.float32) @ k.mT * np.float32(scale)
    if causal:
        scores -= np.float32(1e6) * ~np.tri(queries, keys, keys - queries, dtype=bool)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(q.dtype)


def test_a_mask_that_leaks_is_not_called_an_ignored_parameter():
    with pytest.raises(AssertionError) as failure:
        assert_conforms(sdpa_with_a_finite_penalty, op="sdpa", dtypes=["bfloat16"], contracts="C-PRC-02")
    assert MASK_LEAKS in str(failure.value)
    assert "causal is ignored" not in str(failure.value)


def padded(x, tile):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % tile)])


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        (lambda x: softmax(padded(x, 32))[:, : x.shape[1]], {"op": "softmax"}),
        (lambda x: padded(x, 8).var(-1), {"op": "variance"}),
        (lambda x: padded(x, 128).mean(-1), {"reference": lambda x: x.mean(-1), "inputs": {"x": "[R, N]"}}),
    ],
)
def test_a_masked_load_whose_zeros_count_is_named(kernel, op):
    with pytest.raises(AssertionError, match="Zeros that pad the axis N"):
        assert_conforms(kernel, **op, contracts="C-CMP-03", level="quick")


def test_a_call_that_raises_confirms_no_padding():
    def kernel(x):
        if x.shape[1] % 32 == 0:
            raise ValueError("no whole tiles")
        return softmax(x) + np.float32(0.01) * (x > 1)

    with pytest.raises(AssertionError) as failure:
        assert_conforms(kernel, op="softmax", contracts="C-PRC-01", level="quick")
    assert "pad the axis" not in str(failure.value)


def test_scales_that_never_advance_are_not_called_padding():
    def kernel(x, q, scales):
        return x @ (q * scales[:1])

    with pytest.raises(AssertionError) as failure:
        assert_conforms(kernel, op="matmul_int4", contracts="C-CMP-03", level="quick")
    assert "pad the axis" not in str(failure.value)


def test_a_kernel_that_wants_tensors_is_told_how_to_get_them():
    with pytest.raises(AssertionError, match='pass arrays="torch"'):
        assert_conforms(lambda x: x.relu(), op="relu", contracts="C-PRC-03", level="quick")


def test_a_narrow_sum_that_no_probe_measures_is_imprecise_and_is_not_blamed_on_the_inputs(kcert):
    options = "--device=cpu", "--stack=torch", "--contract=C-PRC-01", "--seed=1"
    failed = (
        kcert("run", *options, "--op=gather_backward", "--op=conv_backward", "--no-audit", "--json")
        .checks("fail")
        .values()
    )
    assert {check["severity"] for check in failed} == {"imprecise"}
    assert [check["diagnosis"] for check in failed if "inputs keep" in check["diagnosis"]] == []
