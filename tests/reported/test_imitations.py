"""Without kcert: on its report's trigger each imitation is wrong, and its twin agrees with PyTorch."""

import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
FOLDER = Path(__file__).parent
HALF, BRAIN, FP8 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def normal(*shape, dtype=np.float32, mean=0):
    return (np.random.default_rng(shape).normal(size=shape) + mean).astype(dtype)


def full(value, *shape, dtype=np.float32):
    return np.full(shape, value, dtype)


def row(*values, dtype=np.float32):
    return np.array([values], dtype)


def int4(m, k, n, dtype):
    return normal(m, k, dtype=dtype), normal(k, n, dtype=np.int8), full(0.5, k // 64, n, dtype=dtype)


def fp8(scale):
    return normal(4, 256, dtype=FP8), normal(256, 8, dtype=FP8), abs(normal(4, 2)), full(scale, 2, 8)


def heads(h, s, t, d, causal):
    k = normal(1, 1, t, d, dtype=HALF)
    return normal(1, h, s, d, dtype=HALF), k, k[:, :, ::-1], causal, d**-0.5


def pages(size, length):
    cache = normal(1, size, 1, 64, dtype=HALF)
    cache[:, length:] = np.nan
    table, lengths = full(0, 1, 1, dtype=np.int32), full(length, 1, dtype=np.int32)
    return normal(1, 2, 64, dtype=HALF), cache, cache, table, lengths, 0.125


def level(score, value, keys):
    k, v = (full(each, 1, 1, keys, 64, dtype=HALF) for each in (score, value))
    return full(1, 1, 1, 1, 64, dtype=HALF), k, v, False, 1 / 64


def zeros_after_millions():
    x = abs(normal(1, 1, 160, 160)) * 1e6
    x[:, :, 120:, 80:] = 0
    return x, 2, 2, 0


TRIGGERS = {
    "argmax_of_nans": lambda: (full(np.nan, 1, 16),),
    "argmax_sentinel": lambda: (full(-np.inf, 4, 12),),
    "channel_index_wraps": lambda: (normal(1, 1, 1, 3), normal(65_537, 1, 1, 3), normal(65_537), 1, 0, 1, 1),
    "crowded_radix_bucket": lambda: (normal(1, 262_144), 2048),
    "fast_tanh_overflows": lambda: (row(10, 10.5, dtype=BRAIN),),
    "groups_left_over": lambda: (normal(2, 33 * 128, dtype=BRAIN), 128),
    "half_tile_of_k": lambda: int4(16, 576, 32, np.float32),
    "head_size_fixed": lambda: heads(1, 32, 32, 128, True),
    "integers_through_float": lambda: (full(127, 1, 4608, dtype=np.int8), np.int8(normal(4608, 8, mean=100))),
    "large_pages": lambda: pages(256, 200),
    "last_tile_unclipped": lambda: (normal(1, 16, 32_767), normal(1, 32_767, 16)),
    "long_sort": lambda: (normal(1, 32_769),),
    "negative_variance": lambda: (full(1234, 1, 256), full(1, 256), full(0, 256), 1e-5),
    "odd_work_group": lambda: (full(3, 2, 2 * 768, dtype=BRAIN),),
    "one_group": lambda: (normal(2, 4, 3, 3), 1, normal(4), normal(4), 1e-5),
    "padding_in_maximum": lambda: level(-1000, 1, 113),
    "padding_in_variance": lambda: (normal(4, 1536, mean=1), normal(1536), normal(1536), 1e-5),
    "pairs_saturate": lambda: (full(255, 2, 4, dtype=np.uint8), full(127, 4, 2, dtype=np.int8)),
    "phantom_tokens": lambda: (normal(2, 129_920, dtype=BRAIN, mean=-12), np.array([5, -100]), -100),
    "pooling_by_prefix_sums": zeros_after_millions,
    "quantised_vector_tail": lambda: int4(1, 4096, 33, HALF),
    "rotation_spills": lambda: (normal(8, 4, 6), np.cos(normal(4, 3)), np.sin(normal(4, 3))),
    "scales_never_advance": lambda: fp8(1),
    "seven_heads_a_group": lambda: heads(7, 32, 32, 128, True),
    "shift_absorbs_logarithm": lambda: (normal(4, 3, mean=-1e7),),
    "sigmoid_not_positive": lambda: (row(-18),),
    "sliced_rows": lambda: (normal(4, 4)[:, :2],),
    "softmax_beside_infinity": lambda: (row(2.5, 7, np.inf, -1, 0.5),),
    "softplus_tail": lambda: (row(-12.3392),),
    "stale_value_slots": lambda: pages(16, 11),
    "strided_gradient": lambda: (normal(4, 8), normal(8), 1e-5, normal(8, 4).T),
    "tall_depthwise_filter": lambda: (normal(2, 8, 256, 4), normal(16, 1, 256, 1), full(0, 16), 1, 0, 1, 8),
    "tiny_block_scales": lambda: fp8(1e-23),
    "transposed_parameter": lambda: (normal(2, 3).T, *[abs(normal(3, 2))] * 3, 1, 0.1, 0.9, 0.999, 1e-8, 0.1),
    "unshifted_logsumexp": lambda: (row(89, 89, dtype=HALF),),
    "weighted_values_overflow": lambda: level(0, 2, 33_000),
}


def spread(q, scales):
    return q * scales.repeat_interleave(len(q) // len(scales), 0)


def paged_attention(q, k, v, table, lengths, scale):
    k, v = (cache[0, : lengths[0], 0] for cache in (k, v))
    return torch.softmax(q @ k.T * scale, -1) @ v


def rope(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def adamw(p, g, m, v, step, lr, beta1, beta2, eps, decay):
    p.grad = g
    optimiser = torch.optim.AdamW([p], lr, (beta1, beta2), eps, decay)
    optimiser.state[p] = {"step": torch.tensor(step - 1.0), "exp_avg": m, "exp_avg_sq": v}
    optimiser.step()
    return p


def rmsnorm_backward(x, weight, eps, dy):
    return torch.autograd.grad(F.rms_norm(x.requires_grad_(), weight.shape, weight, eps), x, dy)[0]


EXPECTED = {
    "adamw": adamw,
    "argmax": lambda x: x.argmax(-1),
    "avg_pool": F.avg_pool2d,
    "bmm": torch.bmm,
    "conv": F.conv2d,
    "cross_entropy": lambda x, target, skip: F.cross_entropy(x, target, ignore_index=skip, reduction="none"),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "groupnorm": F.group_norm,
    "layernorm": lambda x, *rest: F.layer_norm(x, x.shape[1:], *rest),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "matmul_fp8_scaled": lambda a, b, a_scales, b_scales: spread(a.T, a_scales.T).T @ spread(b, b_scales),
    "matmul_int4": lambda x, q, scales: x @ spread(q, scales),
    "matmul_int8": torch.matmul,
    "paged_attention": paged_attention,
    "quantize_fp8": lambda x, block: x,
    "rmsnorm_backward": rmsnorm_backward,
    "rope": rope,
    "sdpa": lambda q, k, v, causal, scale: F.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=True
    ),
    "sigmoid": torch.sigmoid,
    "silu_mul": lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "softmax": lambda x: x.softmax(-1),
    "softplus": F.softplus,
    "sort_rows": lambda x: x.sort().values,
    "topk": lambda x, k: x.topk(k).values,
}


def tensor(x):
    if not isinstance(x, np.ndarray):
        return x
    return torch.from_numpy(x.astype(np.int64 if x.dtype.kind in "iu" else np.float64))


def agrees(op, result, expected):
    first = result[0] if isinstance(result, tuple) else result
    if op == "quantize_fp8":
        restored = spread(tensor(first).T, tensor(result[1]).T).T
        return np.allclose(restored.numpy(), expected, rtol=2**-4, atol=1e-4)
    if first.dtype.kind == "i":
        return np.array_equal(first, expected)
    limits = ml_dtypes.finfo(first.dtype)
    relative, absolute = float(limits.eps), float(limits.smallest_subnormal)
    return np.allclose(first.astype(np.float64), expected, relative, absolute, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    sorted({path.stem for path in FOLDER.glob("[a-z]*.py")} - {"honest", "test_caught", "test_imitations"}),
)
def test_only_the_fault_is_wrong_on_the_trigger(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    stack = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(stack)
    op, arguments = stack.OFFERS[-1], TRIGGERS[name]()
    expected = EXPECTED[op](*map(tensor, arguments)).numpy()
    with np.errstate(all="ignore"):
        assert not agrees(op, getattr(stack, op)(*arguments), expected)
        stack.FAULT = False
        assert agrees(op, getattr(stack, op)(*arguments), expected)
