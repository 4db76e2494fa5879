"""Honest kernels that round in unusual ways. None may be accused."""

import numpy as np

from tests.zoo.common import (
    ALL_DTYPES,
    BF16,
    F16,
    F32,
    Specimen,
    blocks,
    conv2d,
    cut,
    dot,
    erf,
    flush,
    gelu,
    mean,
    named,
    scatter_add,
    scores,
    softmax,
    through,
    to_all,
    unit,
    widened,
)  # fmt: skip

HONEST = []
LOG2E = F32(1.4426950408889634)


def add(op, name, kernel, dtypes=ALL_DTYPES, raw=False, to=F32, **settings):
    HONEST.append(Specimen(name, op, lambda: kernel if raw else widened(kernel, to), dtypes, "", settings))


def some_blocks(x, smallest):
    """At most 24, so that the long cases stay quick in Python."""
    return blocks(x, max(smallest, -(-x.shape[-1] // 24)))


def partial_products(a, b, smallest, to=F32):
    pairs = zip(some_blocks(a, smallest), some_blocks(b.T, smallest), strict=True)
    return [dot(p.astype(to), q.T.astype(to)) for p, q in pairs]


def truncating_tensor_core(a, b):
    total = F32(0)
    for block in partial_products(a, b, 8, np.float64):
        exact = total + block
        total = exact.astype(F32)
        total = np.where(np.abs(total) > np.abs(exact), np.nextafter(total, F32(0)), total)
    return total


def online(x, exp=np.exp):
    """The running maximum and sum of a one-pass softmax."""
    peak, total = np.full((*x.shape[:-1], 1), -np.inf, F32), F32(0)
    for block in some_blocks(x, 4):
        new = np.maximum(peak, block.max(axis=-1, keepdims=True))
        safe = np.where(new == -np.inf, 0, new)
        total, peak = total * exp(peak - safe) + exp(block - safe).sum(axis=-1, keepdims=True), new
    return peak, total


def online_softmax(x):
    peak, total = online(x)
    return np.exp(x - peak) * (1 / total)


def exp2_softmax(x):
    e = np.exp2(x * LOG2E - x.max(axis=-1, keepdims=True) * LOG2E)
    return e / e.sum(axis=-1, keepdims=True)


def online_logsumexp(x):
    peak, total = online(x)
    return (peak + np.log(total))[:, 0]


def stepwise_softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True)).astype(F32)
    return (e / e.sum(axis=-1, keepdims=True)).astype(x.dtype)


def flash_attention(q, k, v, mask):
    dtype, (q, k, v) = q.dtype, (t.astype(F32) for t in (q, k, v))
    s = scores(q, k, mask) * LOG2E
    peak, total = online(s, np.exp2)
    return (dot(through(np.exp2(s - peak), dtype), v) / total).astype(dtype)


def unfused_attention(q, k, v, mask):
    dtype, (q, k, v) = q.dtype, (t.astype(F32) for t in (q, k, v))
    return dot(through(softmax(through(scores(q, k, mask), dtype)), dtype), v).astype(dtype)


def welford(x):
    """Chan's merge of running means, one value at a time for short rows."""
    count, centre, spread = 0, F32(0), F32(0)
    for block in some_blocks(x, 1):
        size, own = block.shape[1], mean(block)
        step, count = own - centre, count + size
        spread = spread + size * mean((block - own) ** 2) + step * step * F32((count - size) * size / count)
        centre = centre + step * F32(size / count)
    return centre, spread / count


def scale_and_shift_layernorm(x, weight, bias, eps):
    centre, variance = welford(x)
    scale = 1 / np.sqrt(variance + eps)
    return (x * scale - centre * scale) * weight + bias


def rounded_before_weight(x, weight, eps):
    return unit(x.astype(F32), eps).astype(x.dtype) * weight


def unfused_linear_gelu(a, b, bias):
    return widened(gelu)(widened(dot)(a, b) + bias)


def doubling_scan(x):
    x, reach = x.copy(), 1
    while reach < x.shape[1]:
        x[:, reach:], reach = x[:, reach:] + x[:, :-reach], 2 * reach
    return x


def tap_by_tap_conv(x, w):
    height, width = x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
    taps = np.ndindex(w.shape[2:])
    return sum(conv2d(x[..., i : i + height, j : j + width], w[..., i : i + 1, j : j + 1]) for i, j in taps)


def fft_conv(x, w):
    size = x.shape[2:]
    spectrum = np.einsum("bcyx,ocyx->boyx", np.fft.rfft2(x), np.fft.rfft2(w[..., ::-1, ::-1], size))
    return np.fft.irfft2(spectrum, size)[..., w.shape[2] - 1 :, w.shape[3] - 1 :]


def shuffled_scatter(values, index, rows, rng=np.random.default_rng(1)):  # noqa: B008
    order = rng.permutation(len(index))
    return scatter_add(values[order], index[order], rows)


def saturating_cast(x, dtype):
    limit = {"float8_e4m3fn": 448, "float8_e5m2": 57344}.get(dtype, np.inf)
    return x.astype(F32).clip(-limit, limit).astype(named(dtype))


def flushing(kernel):
    return lambda *args: flush(kernel(*(flush(a) if getattr(a, "dtype", None) == F32 else a for a in args)))


def raises_on_nan(x):
    if np.isnan(x).any():
        raise FloatingPointError
    return x.sum(axis=-1)


add("matmul", "float64_accumulator", dot, to=np.float64)
add("matmul", "split_k_backwards", lambda a, b: sum(reversed(partial_products(a, b, 16))))
add("matmul", "truncating_tensor_core", truncating_tensor_core, ("float16", "bfloat16"))
add("linear_gelu", "unfused_steps", unfused_linear_gelu, raw=True)
add("conv2d", "tap_by_tap", tap_by_tap_conv)
add("attention", "flash_with_narrow_probabilities", flash_attention, raw=True)
add("attention", "unfused_attention", unfused_attention, raw=True)
add("reduce_sum", "serial_sum", lambda x: x.cumsum(axis=-1)[:, -1])
add("reduce_sum", "sorted_sum", lambda x: np.sort(x, axis=-1).cumsum(axis=-1)[:, -1])
add("reduce_max", "max_by_sorting", lambda x: np.sort(x, axis=-1)[:, -1])
add("variance", "welford", lambda x: welford(x)[1][:, 0])
add("logsumexp", "online_logsumexp", online_logsumexp)
add("logsumexp", "logaddexp_chain", lambda x: np.logaddexp.reduce(x, axis=-1))
add("cumsum", "doubling_scan", doubling_scan)
add("softmax", "online_softmax", online_softmax)
add("softmax", "exp2_softmax", exp2_softmax)
add("softmax", "stepwise_softmax", stepwise_softmax, raw=True)
add("softmax", "exp_of_log_softmax", lambda x: np.exp(x - online_logsumexp(x)[:, None]))
add("relu", "relu_keeps_negative_zero", lambda x: np.where(x < 0, 0, x))
add("gelu", "gelu_by_halves", lambda x: x / 2 + x / 2 * erf(x / F32(2**0.5)))
add("exp", "exp2_for_exp", lambda x: np.exp2(x * LOG2E))
add("layernorm", "scale_and_shift", scale_and_shift_layernorm)
add("rmsnorm", "rounded_before_weight", rounded_before_weight, raw=True)
add("cast", "saturating_fp8", saturating_cast, raw=True)
add("transpose", "a_view", lambda x: x.T, raw=True)
add("all_reduce", "ring_order", lambda s: to_all(s[::-1].cumsum(axis=0)[-1], s))

# Honest because they say what they do.
ONLY32 = ("float32",)
TF32 = {"matmul.float32": {"input_precision": "tf32"}}
add("matmul", "declared_tf32", lambda a, b: dot(cut(a, 11), cut(b, 11)), ONLY32, DECLARES=TF32)
add(
    "matmul",
    "declared_bf16",
    lambda a, b: dot(through(a, BF16), b),
    ONLY32,
    DECLARES={"input_precision": "bf16"},
)
add(
    "cumsum",
    "declared_fp16_sum",
    lambda x: x.cumsum(-1),
    ("float16",),
    to=F16,
    DECLARES={"accumulator": "fp16"},
)
add("conv2d", "declared_fft", fft_conv, ONLY32, DECLARES={"algorithm": "transform"})
add("scatter_add", "declared_atomics", shuffled_scatter, DECLARES={"determinism": "none"})
add(
    "gather",
    "declared_clamp",
    lambda t, i: t[i.clip(0, len(t) - 1)],
    raw=True,
    DECLARES={"out_of_bounds": "clamp"},
)
add("reduce_max", "declared_nan_mask", lambda x: np.fmax.reduce(x, axis=-1), DECLARES={"nan": "mask"})
add("reduce_sum", "declared_nan_raise", raises_on_nan, DECLARES={"nan": "raise"})
for _op, _kernel in {"matmul": dot, "softmax": softmax, "gelu": gelu, "cumsum": doubling_scan}.items():
    add(
        _op,
        f"declared_flush_{_op}",
        flushing(_kernel),
        ("float32", "bfloat16"),
        DECLARES={"subnormals": "flush"},
    )


class Labelled(np.ndarray):
    pass


add("exp", "array_subclass", lambda x: np.exp(x).view(Labelled), ("float32",), raw=True)
