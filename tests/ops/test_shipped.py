"""The shipped references against PyTorch in float64, and the ops that have many right answers."""

import numpy as np
import pytest
import torch

from basalt_cert import assert_conforms
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import E4M3, FLOAT32, is_real, wide
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import expect
from basalt_cert.ops.inference import sample
from basalt_cert.stacks.model import Form
from basalt_cert.stacks.torch import calls
from tests.zoo.common import ALL_DTYPES, complaints, loaded, softmax, tallies


def rope(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def paged_attention(q, k_cache, v_cache, table, lengths, scale):
    def of(cache, b):
        return cache[table[b].long()].flatten(0, 1)[: lengths[b]].transpose(0, 1)[None]

    rows = [
        calls.sdpa(q[b, None, :, None], of(k_cache, b), of(v_cache, b), False, scale) for b in range(len(q))
    ]
    return torch.cat(rows)[:, :, 0]


NO_LIKE_CALL = ("quantize_fp8", "cast", "matmul_fp8", "all_reduce")  # in float64
PEERS = vars(calls) | {
    "rope": rope,
    "paged_attention": paged_attention,
    "silu_mul": lambda x: calls.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "matmul_int8": lambda a, b: a.long() @ b.long(),
    "matmul_int4": lambda x, q, s: x @ (q.view(len(s), -1, q.shape[1]) * s[:, None]).flatten(0, 1),
    "matmul_fp8_scaled": lambda a, b, s, t: torch.einsum(
        "mgk,gkn,mg,gn->mn", a.view(len(a), len(t), -1), b.view(len(t), -1, b.shape[1]), s, t
    ),
}
WITH_A_PEER = [op for op in shipped_ops().values() if op.family in PEERS and op.family not in NO_LIKE_CALL]


@pytest.mark.parametrize("op", WITH_A_PEER, ids=lambda op: op.name)
def test_a_reference_means_what_pytorch_means(op):
    for variant in op.variants("float32").values():
        args = sample(op, op.friendly | {"N": variant["k"] + 3} if "k" in variant else op.friendly, variant)
        given = [torch.tensor(wide(a) if is_real(a) else a) if isinstance(a, np.ndarray) else a for a in args]
        if op.forward:
            theirs = calls.backward(
                PEERS[op.family], Form.of(op).differentiated, len(op.forward.operands), *given
            )
        else:
            theirs = PEERS[op.name](*given)
        theirs = theirs if isinstance(theirs, tuple) else (theirs,)
        for ours, true in zip(expect(op, Arithmetic(FLOAT32), args), theirs, strict=True):
            assert ours.value.shape == true.shape
            assert np.allclose(ours.value, true, 1e-9, 1e-12)


def quantiser(scale_of, convert=lambda q: q):
    def quantize_fp8(x, block):
        blocks = x.astype(np.float32).reshape(len(x), -1, block)
        scales = np.float32(scale_of(np.abs(blocks).max(-1, keepdims=True)))
        return convert(blocks / scales).reshape(x.shape).astype(E4M3.dtype), scales[..., 0]

    return quantize_fp8


def last_of_ties(x, k):
    indices = np.argsort(x.astype(np.float32), -1, kind="stable")[:, : -k - 1 : -1]
    return np.take_along_axis(x, indices, -1), indices


def first_of_each_value(x, k):
    values = last_of_ties(x, k)[0]
    return values, (x[:, None] == values[..., None]).argmax(-1)


def unused_slots_weighted_by_zero(q, k_cache, v_cache, table, lengths, scale):
    k, v = (
        c[table].reshape(len(q), -1, *c.shape[2:]).repeat(q.shape[1] // c.shape[2], 2)
        for c in (k_cache, v_cache)
    )
    scores = np.einsum("bhd,bthd->bht", q, k) * scale
    weights = softmax(np.where(np.arange(k.shape[1]) < lengths[:, None, None], scores, -np.inf))
    return np.einsum("bht,bthd->bhd", weights, v)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("topk", last_of_ties),
        ("argmax", lambda x: last_of_ties(x, 1)[1][:, 0]),
        ("quantize_fp8", quantiser(lambda top: np.maximum(top, 1e-10) / 448)),
        ("quantize_fp8", quantiser(lambda top: 2 ** np.ceil(np.log2(np.maximum(top, 1e-4) / 448)))),
    ],
)
def test_any_right_answer_passes(op, kernel):
    checks = list(tallies(loaded({op: kernel, "DTYPES": ALL_DTYPES}), "quick"))
    assert (complaints(checks), bool(checks)) == ([], True)


@pytest.mark.parametrize(
    ("op", "kernel", "probe"),
    [
        ("topk", first_of_each_value, "ties"),
        ("argmax", lambda x: np.where(np.isnan(x).any(-1), -1, x.argmax(-1)), "nan"),
        ("quantize_fp8", quantiser(lambda top: top / 448), "zero_blocks"),
        ("quantize_fp8", quantiser(lambda top: np.ones_like(top), lambda q: q.clip(-448, 448)), "outliers"),
        ("paged_attention", unused_slots_weighted_by_zero, "masked_special"),
        (
            "matmul_int8",
            lambda a, b: (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32),
            "exact.large_sums",
        ),
    ],
)
def test_a_wrong_answer_fails_on_the_probe_that_is_made_for_it(op, kernel, probe):
    stack, checks = loaded({op: kernel}), []
    for contract in shipped_contracts():
        cases = cases_of(contract, shipped_ops()[op], "float32", Choices("standard", 1))
        checks.append(
            tally_cases(CaseRunner(contract, stack), [case for case in cases if case.probe == probe])
        )
    assert any(tally.failure for tally in checks)


def adamw_that_subtracts_its_decay(p, g, m, v, step, lr, beta1, beta2, eps, decay):
    """As in the paper and in PyTorch's fused CUDA kernel, where an Inf in `p` gives NaN."""
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    spread = np.sqrt(v) / (1 - beta2**step) ** 0.5 + eps
    return p - lr * decay * p - lr / (1 - beta1**step) * m / spread, m, v


def test_a_decay_may_be_subtracted_but_may_not_hide_an_inf():
    def clipped(p, *others):
        return adamw_that_subtracts_its_decay(np.clip(p, -1e30, 1e30), *others)

    options = {"op": "adamw", "dtypes": ["float32"], "contracts": "C-EXC-01", "level": "quick"}
    assert_conforms(adamw_that_subtracts_its_decay, **options)
    with pytest.raises(AssertionError, match="expected Inf"):
        assert_conforms(clipped, **options)
