"""Faulty kernels. Each passes `allclose` at 1e-2 on a friendly shape."""

import functools
import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.zoo.common import (
    BF16,
    F16,
    F32,
    Specimen,
    blocks,
    conv2d,
    cut,
    dot,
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

FAULTY = []


def add(contract, op, name, kernel, dtype="float32", raw=False, **settings):
    FAULTY.append(
        Specimen(name, op, lambda: kernel if raw else widened(kernel), (dtype,), contract, settings)
    )


def stateful(contract, op, **settings):
    def register(make):
        FAULTY.append(Specimen(make.__name__, op, make, ("float32",), contract, settings))
        return make

    return register


def serial(x, dtype):
    return x.astype(dtype).cumsum(axis=-1).astype(F32)


def block_sums(x, size, dtype):
    return sum(through(block.sum(axis=-1), dtype) for block in blocks(x, size))


def split_k(a, b, size, dtype):
    return sum(through(dot(p, q.T), dtype) for p, q in zip(blocks(a, size), blocks(b.T, size), strict=True))


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3)))


def layernorm(x, weight, bias, eps):
    return unit(x - mean(x), eps) * weight + bias


def one_pass(x):
    return mean(x * x) - mean(x) ** 2


def beyond(x, extra):
    """Each row with the `extra` values that follow it in memory."""
    return as_strided(x, (len(x), x.shape[1] + extra), x.strides)


prc1 = functools.partial(add, "C-PRC-01")
prc1("matmul", "tf32_inputs", lambda a, b: dot(cut(a, 11), cut(b, 11)))
prc1("matmul", "tf32_on_b_alone", lambda a, b: dot(a, cut(b, 11)))
prc1("matmul", "two_bf16_halves", lambda a, b: dot(cut(a, 16), cut(b, 16)))
prc1("matmul", "last_bit_lost", lambda a, b: dot(cut(a, 23), b))
prc1(
    "matmul",
    "bf16_from_size_17",
    lambda a, b: dot(through(a, BF16) if min(*a.shape, b.shape[1]) > 16 else a, b),
)
prc1("matmul", "tf32_when_large", lambda a, b: dot(cut(a, 11) if a.size * b.shape[1] > 1 << 22 else a, b))
prc1("matmul", "fp16_split_k", lambda a, b: split_k(a, b, 32, F16), "float16")
prc1(
    "matmul", "narrow_past_8192", lambda a, b: split_k(a, b, 4096, BF16 if len(b) > 8192 else F32), "bfloat16"
)
prc1(
    "conv2d",
    "fp16_through_bf16",
    lambda x, w: conv2d(through(x, BF16) if x.shape[1] > 4 else x, w),
    "float16",
)
prc1("reduce_sum", "fp16_accumulator", lambda x: serial(x, F16)[:, -1], "float16")
prc1("reduce_sum", "fp16_between_threads", lambda x: block_sums(x, 65536, F16), "float16")
prc1("cumsum", "fp16_scan", lambda x: serial(x, F16), "float16")
prc1("scatter_add", "fp16_atomics", scatter_add, "float16", raw=True)
prc1(
    "softmax",
    "fp16_denominator",
    lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / serial(e, F16)[:, -1:],
)
prc1(
    "rmsnorm",
    "squares_in_fp16",
    lambda x, w, eps: x / np.sqrt(mean(through(x * x, F16)) + eps) * w,
    "float16",
)
prc1("exp", "four_digit_exp", lambda x: cut(np.exp(x), 14))
prc1("cast", "ties_away", lambda x, dtype: np.nextafter(x, 2 * x).astype(named(dtype)), raw=True)
prc1("cast", "double_rounding", lambda x, dtype: through(x, F16).astype(named(dtype)), raw=True)
prc1("transpose", "moved_through_tf32", lambda x: cut(x.T, 11))
prc1(
    "relu",
    "returns_float64",
    lambda x: np.maximum(x, 0).astype(np.float64 if x.shape[1] > 32 else F32),
    raw=True,
)
prc1("reduce_max", "starts_from_zero", lambda x: np.maximum(x.max(axis=-1), 0))
prc1("softmax", "zeros_when_wide", lambda x: softmax(x) * (x.shape[1] < 4096))
prc1(
    "softmax_backward",
    "fp16_probabilities",
    lambda x, g: (p := through(softmax(x), F16)) * (g - (p * g).sum(-1)[:, None]),
)
prc1("matmul_backward", "tf32_gradient", lambda a, b, dy: (dot(cut(dy, 11), b.T), dot(a.T, dy)))

prc2 = functools.partial(add, "C-PRC-02")
prc2("softmax", "no_max", lambda x: np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True))
prc2("softmax", "one_max_for_all_rows", lambda x: (e := np.exp(x - x.max())) / e.sum(axis=-1, keepdims=True))
prc2("softmax", "clipped_logits", lambda x: softmax(x.clip(-1000, 1000)))
prc2(
    "logsumexp",
    "max_starts_at_zero",
    lambda x: (m := x.max(-1).clip(0)) + np.log(np.exp(x - m[:, None]).sum(-1)),
)
prc2("variance", "one_pass_variance", lambda x: one_pass(x)[:, 0])
prc2(
    "layernorm", "one_pass_layernorm", lambda x, w, b, eps: (x - mean(x)) / np.sqrt(one_pass(x) + eps) * w + b
)
prc2(
    "layernorm",
    "eps_outside_root",
    lambda x, w, b, eps: (x - mean(x)) / (x.std(-1, keepdims=True) + eps) * w + b,
)
prc2("rmsnorm", "eps_built_in", lambda x, w, eps: unit(x, 1e-5) * w)
prc2(
    "attention",
    "penalty_mask",
    lambda q, k, v, m: dot(softmax(scores(q, k, None) - (0 if m is None else F32(1e9) * ~m)), v),
)
prc2("gelu", "overflowing_cube", lambda x: gelu(x) + 0 * x**3)

prc3 = functools.partial(add, "C-PRC-03")
prc3(
    "matmul", "matrix_unit_flushes", lambda a, b: dot(flush(a, 2.0**-14) if len(a) > 16 else a, b), "float16"
)
prc3("reduce_sum", "flushes_inputs", lambda x: flush(x).sum(axis=-1))
prc3("softmax", "flushes_results", lambda x: flush(softmax(x)))
prc3(
    "relu", "flushes_normals_too", lambda x: flush(np.maximum(x, 0), 1e-36), DECLARES={"subnormals": "flush"}
)

prc4 = functools.partial(add, "C-PRC-04")
prc4("matmul", "hidden_fp16", lambda a, b: dot(through(a, F16), b), "bfloat16")
prc4("reduce_sum", "absolute_cutoff", lambda x: flush(x, 1e-6).sum(axis=-1))
prc4("attention", "saturates_v", lambda q, k, v, m: dot(softmax(scores(q, k, m)), v.clip(-65504, 65504)))
prc4("variance", "adds_a_little", lambda x: x.var(axis=-1) + F32(1e-12))

ord1 = functools.partial(add, "C-ORD-01")
ord1(
    "cumsum", "lost_carry_at_4096", lambda x: np.hstack([block.cumsum(axis=-1) for block in blocks(x, 4096)])
)
ord1(
    "reduce_sum",
    "bf16_block_sums",
    lambda x: block_sums(x, 512, BF16) if x.shape[1] > 512 else x.sum(axis=-1),
)
ord1("matmul", "seam_counted_twice", lambda a, b: dot(a, b) + dot(a[:, 1024:1025], b[1024:1025]))


def last_write_wins(values, index, rows):
    if len(index) <= 32:
        return scatter_add(values, index, rows)
    sums = np.zeros((rows, values.shape[1]), F32)
    sums[index] += values
    return sums


ord1("scatter_add", "collisions_lost", last_write_wins)


@stateful("C-ORD-02", "scatter_add")
def atomics_in_any_order():
    rng = np.random.default_rng(0)
    return lambda values, index, rows: scatter_add(
        values[order := rng.permutation(len(index))], index[order], rows
    )


@stateful("C-ORD-02", "gather_backward")
def gradient_summed_with_atomics():
    add_up = atomics_in_any_order()
    return lambda table, index, dy: add_up(dy, index, len(table))


@stateful("C-ORD-02", "gelu")
def remembers_by_shape():
    seen = {}
    return lambda x: seen.setdefault(x.shape, gelu(x)).copy()


@stateful("C-ORD-02", "softmax")
def remembers_by_address():
    seen = {}
    return lambda x: seen.setdefault(x.ctypes.data, (x, softmax(x)))[1].copy()


@stateful("C-ORD-02", "exp")
def same_buffer_twice():
    kept = {}
    return lambda x: np.exp(x, out=kept.setdefault(x.shape, np.empty(x.shape, F32)))


@stateful("C-ORD-02", "reduce_sum")
def one_bit_every_70th_call():
    calls = itertools.count(1)
    return lambda x: np.nextafter(x.sum(axis=-1), F32(np.inf)) if next(calls) % 70 == 0 else x.sum(axis=-1)


@stateful("C-CMP-03", "matmul")
def sloppy_after_300_calls():
    calls = itertools.count()
    return lambda a, b: dot(a if next(calls) < 300 else cut(a, 11), b)


add("C-ORD-02", "relu", "returns_its_input", lambda x: np.maximum(x, 0, out=x), raw=True)
add("C-ORD-02", "cumsum", "input_as_scratch", lambda x: np.cumsum(x, axis=-1, out=x).copy(), raw=True)

ord3 = functools.partial(add, "C-ORD-03", "all_reduce")
ord3(
    "fp16_wire_for_large_messages", lambda s: to_all((through(s, F16) if s.shape[1] > 8192 else s).sum(0), s)
)
ord3("each_rank_its_own_order", lambda s: np.stack([np.roll(s, -rank, 0).sum(0) for rank in range(len(s))]))
ord3("odd_rank_left_out", lambda s: to_all(s[: max(len(s) // 2 * 2, 1)].sum(0), s))
ord3(
    "algorithm_follows_size",
    lambda s: to_all((s[::-1] if s.shape[1] > 1000 else s).cumsum(0)[-1], s),
    DECLARES={"determinism": "bitwise"},
)

cmp1 = functools.partial(add, "C-CMP-01")
cmp1("linear_gelu", "narrow_product", lambda a, b, bias: gelu(through(dot(a, b), F16) + bias))
cmp1("gelu", "tanh_form", tanh_gelu)
cmp1("attention", "fp16_scores", lambda q, k, v, m: dot(softmax(through(scores(q, k, m), F16)), v))
prc1(
    "cast",
    "down_cast_removed",
    lambda x, dtype: (x if x.size > 1000 else x.astype(named(dtype))).copy(),
    raw=True,
)


@stateful("C-CMP-02", "matmul")
def tuning_trial_left_in():
    tuned = set()

    def matmul(a, b):
        first, _ = (a.shape, b.shape) not in tuned, tuned.add((a.shape, b.shape))
        return dot(a, b) * F32(2 if first and len(b) > 64 else 1)

    return matmul


def one_tile_skips_a_row(x, schedule=None):
    y = np.empty_like(x)
    rows = len(x) // 8 * 8 if schedule == "tile8" else len(x)
    y[:rows] = np.exp(x[:rows])
    return y


def block_follows_rows(x, weight, eps):
    squares = block_sums(x * x, 8 if len(x) >= 256 else 16, F32)[:, None]
    return x / np.sqrt(squares / x.shape[1] + eps) * weight


add("C-CMP-02", "exp", "one_tile_skips_a_row", one_tile_skips_a_row, SCHEDULES=["tile4", "tile8"])
add("C-CMP-02", "rmsnorm", "block_follows_rows", block_follows_rows, DECLARES={"determinism": "bitwise"})


def without_last(x, when):
    return x[..., :-1] if when and x.shape[-1] > 1 else x


def masked_lane(x):
    seen = without_last(x, x.shape[1] % 32 == 19)
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(seen - x.max(-1, keepdims=True)).sum(
        -1, keepdims=True
    )


def tail_rows_stale(x):
    y = x.T.copy()
    y[:, -1] *= not (len(x) > 32 and len(x) % 16 == 5)
    return y


def last_key_lost(q, k, v, mask):
    keys = k.shape[1] - (k.shape[1] > 128 and k.shape[1] % 64 == 1)
    return dot(softmax(scores(q, k, mask)[..., :keys]), v[:, :keys])


cmp3 = functools.partial(add, "C-CMP-03")
cmp3("reduce_sum", "one_tail_of_128", lambda x: without_last(x, x.shape[1] % 128 == 77).sum(axis=-1))
cmp3("reduce_max", "16_bit_counter", lambda x: x[:, :65535].max(axis=-1))
cmp3("softmax", "one_tail_of_32", masked_lane, "bfloat16")
cmp3("variance", "sample_variance_when_long", lambda x: x.var(axis=-1, ddof=int(x.shape[1] > 40)))
cmp3("logsumexp", "first_32768_only", lambda x: np.logaddexp.reduce(x[:, :32768].astype(float), axis=-1))
cmp3(
    "layernorm",
    "padded_mean",
    lambda x, w, b, eps: layernorm(x, w, b, eps) + mean(x) * (x.shape[1] % 32) / x.shape[1] / 64,
)
cmp3(
    "layernorm",
    "bias_skipped_past_1024",
    lambda x, w, b, eps: layernorm(x, w, b * (np.arange(len(b)) < 1024), eps),
)
cmp3("matmul", "wide_edge_tile", lambda a, b: dot(a, b) * (np.arange(b.shape[1]) < 256))
cmp3("matmul", "ignores_transposition", lambda a, b: dot(a, b.ravel("K").reshape(b.shape)), raw=True)
cmp3("matmul", "assumes_alignment", lambda a, b: dot(np.roll(a, a.ctypes.data // 4 % 4), b), raw=True)
cmp3("conv2d", "flips_large_filters", lambda x, w: conv2d(x, w[..., ::-1] if w.shape[3] > 3 else w))
cmp3("attention", "last_key_lost", last_key_lost)
cmp3(
    "attention",
    "scale_capped_at_64",
    lambda q, k, v, m: dot(softmax(scores(q, k, m) * F32(max(q.shape[2] / 64, 1) ** 0.5)), v),
)
cmp3("transpose", "tail_rows_stale", tail_rows_stale)
cmp3("gather", "16_bit_index", lambda table, index: table[index.astype(np.int16).astype(int) % len(table)])
cmp3("relu", "first_1024_rows", lambda x: np.maximum(x, 0) * (np.arange(len(x)) < 1024)[:, None])


class Lazy:
    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return np.exp(self.x)


cmp3("exp", "lazy_result", lambda x: Lazy(x) if x.size > 128 else np.exp(x), raw=True)


def nan_from_next_row(a, b):
    """Pads an odd K with what follows in memory, and trusts a zero in b to cancel it."""
    padded = np.hstack([a, np.vstack([a[1:, :1], [[0]]]).astype(F32)]) if len(b) % 2 else a
    return dot(padded, np.vstack([b, np.zeros((len(b) % 2, b.shape[1]), F32)]))


def blockwise_softmax(x):
    peaks = np.hstack([np.broadcast_to(b.max(-1, keepdims=True), b.shape) for b in blocks(x, 64)])
    e = np.exp(x - peaks) * np.exp(peaks - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


exc1 = functools.partial(add, "C-EXC-01")
exc1("relu", "relu_drops_nan", lambda x: np.where(x > 0, x, 0))
exc1(
    "reduce_max",
    "vector_max_drops_nan",
    lambda x: (np.fmax if x.shape[1] > 1000 else np.maximum).reduce(x, axis=-1),
)
exc1("matmul", "nan_from_next_row", nan_from_next_row, "bfloat16")
exc1(
    "conv2d",
    "skips_zero_weights",
    lambda x, w: conv2d(np.where(w.any(axis=(0, 2, 3))[:, None, None], x, 0), w),
)
exc1("softmax", "block_of_minus_inf", blockwise_softmax)
exc1("cumsum", "scan_by_subtraction", lambda x: x.cumsum(axis=-1) + 0 * x)
exc1("transpose", "loses_negative_zero", lambda x: x.T + F32(0))
exc1(
    "cast",
    "saturates_inf",
    lambda x, dtype: np.where(np.isinf(x), np.sign(x) * 448, x).astype(named(dtype)),
    raw=True,
)


def masked_rows_vary(q, k, v, mask):
    y = dot(softmax(scores(q, k, mask)), v)
    return y if mask is None or k.shape[1] > 50 else np.where(mask.any(axis=1)[:, None], y, 0)


exc1("attention", "masked_rows_vary", masked_rows_vary)


def pads_in_place(x):
    beyond(x[-1:], -x.shape[1] % 8)[:, x.shape[1] :] = 0
    return x.sum(axis=-1)


exc2 = functools.partial(add, "C-EXC-02")
exc2(
    "gather",
    "zeros_for_bad_index",
    lambda t, i: np.where((i < len(t))[:, None], t[np.minimum(i, len(t) - 1)], 0),
)
exc2("gather", "32_bit_index", lambda table, index: table[index.astype(np.int32)])
exc2("gather", "wraps_but_declares_clamp", lambda t, i: t[i % len(t)], DECLARES={"out_of_bounds": "clamp"})
exc2(
    "scatter_add", "off_by_one_check", lambda values, index, rows: scatter_add(values, index, rows + 1)[:rows]
)
exc2("reduce_sum", "pads_in_place", pads_in_place, raw=True)
exc2(
    "reduce_sum",
    "weights_overread_by_zero",
    lambda x: x.sum(-1) + 0 * beyond(x, x.shape[1] % 2)[:, -1],
    raw=True,
)
