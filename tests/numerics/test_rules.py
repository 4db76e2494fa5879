"""Each rule's value is float64's, and its bound holds an honest run but not much more."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from basalt_cert.numerics.bounded import functions
from basalt_cert.numerics.bounded.aten.shadow import shadowing, to_array
from basalt_cert.numerics.bounded.namespaces import tracking_new_arrays
from basalt_cert.numerics.bounded.tracked import Tracked
from basalt_cert.numerics.bounded.value import NoRule, stored, tracing
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FORMATS, wide
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import expected_of
from basalt_cert.trials.limits import Standard


def image(x):
    return x.reshape(2, 3, 4, 5)


def filters(y):
    return y.reshape(-1)[:54].reshape(3, 3, 2, 3)


def changed_in_place(x, y):
    z = x * 3
    z[:, ::2].mul_(y[:, ::2]).add_(1)
    return z


def rotated(x, y):
    """As Llama's own code turns its queries."""
    wide = torch.promote_types(x.dtype, torch.float)
    angles = y[:, :10].detach().to(wide)
    turned = torch.view_as_complex(x.to(wide).reshape(6, 10, 2)) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.view_as_real(turned).flatten(1).to(x.dtype)


def scatter_reduced(how, x, y):
    index = torch.tensor([0, 0, 1, 3, 3, 3])[:, None].expand(6, 20)
    return x.scatter_reduce(0, index, y, how, include_self=how in ("sum", "amin"))


def by_experts(x, y):
    ends = torch.tensor([2, 2, 6], dtype=torch.int32)
    x, weights = x[:, :16].contiguous(), torch.cat([y] * 4).flatten()[:384].view(3, 16, 8)
    if x.dtype == torch.double:  # PyTorch has no kernel for it.
        return torch.cat([x[:2] @ weights[0], x[2:] @ weights[2]])
    return torch._grouped_mm(x, weights, ends)


def in_float32(function):
    """For ops that PyTorch does not have in 16 bits."""
    return lambda *given: function(*(x.to(torch.promote_types(x.dtype, torch.float)) for x in given)).to(
        given[0]
    )


def long_convolution(x, y):
    return torch.fft.irfft(torch.fft.rfft(x, 40) * torch.fft.rfft(y, 40).conj(), 40)[:, :20]


def spectral_layer(x, y):
    """As a Fourier neural operator mixes the channels of its low modes."""
    modes, weights = (
        torch.fft.rfft2(image(x), norm="ortho"),
        torch.view_as_complex(y.reshape(-1)[:72].view(3, 3, 2, 2, 2)),
    )
    mixed = torch.zeros_like(modes)
    mixed[..., :2, :2] = torch.einsum("bixy,ioxy->boxy", modes[..., :2, :2], weights)
    return torch.fft.irfft2(mixed, (4, 5))


def solved(x, y, **how):
    return torch.linalg.solve_triangular(x[:, :6] / 4 + 2 * torch.eye(6), y[:, :6], **how)


# Each is given two [6, 20] tensors.
FORWARD_ONLY = {
    "histc": lambda x, y: torch.histc(x.detach(), 4, -1, 1.5),
    "experts": by_experts,
    "search": lambda x, y: (
        torch.searchsorted(x.sort()[0], y) + torch.searchsorted(x[0].sort()[0], y, right=True) + x
    ),
    "unique": lambda x, y: torch.cat([*x.detach().round().unique(return_counts=True)]),
    "runs": lambda x, y: torch.cat([*y[0].detach().sign().unique_consecutive(return_inverse=True)]),
    "round": lambda x, y: x.round(decimals=1),
}
TORCH = {
    **{
        name: lambda x, y, n=name: getattr(torch, n)(x)
        for name in ("exp", "expm1", "tanh", "sin", "cos", "erf")
    },
    **{
        name: lambda x, y, n=name: getattr(torch, n)(x.abs() + 0.5)
        for name in ("log", "log1p", "sqrt", "rsqrt")
    },
    **{
        name: lambda x, y, n=name: getattr(F, n)(x)
        for name in ("relu", "gelu", "silu", "softplus", "elu", "mish")
    },
    **{
        name: lambda x, y, n=name: getattr(x, n)(-1)
        for name in ("sum", "mean", "var", "std", "amax", "cumsum")
    },
    **{
        name: lambda x, y, n=name: getattr(x, n)(0)
        for name in ("softmax", "log_softmax", "logsumexp", "prod")
    },
    "arithmetic": lambda x, y: (x + y) * (x - 2 * y) / (y * y + 1),
    "power": lambda x, y: (x.abs() + 0.5) ** y,
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "where": lambda x, y: torch.where(x > y, x * 2, y).clamp(-1, 1.5),
    "maximum": lambda x, y: torch.maximum(x * 1.1, y),
    "logaddexp": torch.logaddexp,
    "norm": lambda x, y: x.norm(dim=1),
    "matmul": lambda x, y: x @ y.T,
    "linear": lambda x, y: F.linear(x, y, y[:, 0]),
    "einsum": lambda x, y: torch.einsum("ik,jk,ik->ij", x, y, y),
    "layer_norm": lambda x, y: F.layer_norm(x, (20,), y[0]),
    "rms_norm": lambda x, y: F.rms_norm(x, (20,), y[0], 1e-6),
    "group_norm": lambda x, y: F.group_norm(image(x), 3),
    "batch_norm": lambda x, y: F.batch_norm(image(x), None, None, y[0, :3], training=True),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True),
    "conv": lambda x, y: F.conv2d(image(x), filters(y), y[0, :3], (1, 2), 1),
    "conv_transposed": lambda x, y: F.conv_transpose2d(image(x), filters(y), None, 2, 1),
    "max_pool": lambda x, y: F.max_pool2d(image(x), 2, ceil_mode=True),
    "avg_pool": lambda x, y: F.avg_pool2d(image(x), 3, 2, 1, count_include_pad=False),
    "adaptive_pool": lambda x, y: F.adaptive_avg_pool2d(image(x), 3),
    "interpolate": lambda x, y: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
    "shrink": lambda x, y: F.interpolate(image(x), (3, 7), mode="bilinear", align_corners=True),
    "tan": lambda x, y: torch.tan(x / 3),
    "atan2": torch.atan2,
    "remainder": lambda x, y: x % 0.75 + y.fmod(0.75),
    "median": lambda x, y: x.median(1)[0] + y.median() + x.kthvalue(2, 1)[0],
    "rotation": rotated,
    **{f"scatter_{how}": partial(scatter_reduced, how) for how in ("sum", "mean", "amax", "amin")},
    **FORWARD_ONLY,
    **{f"cdist_{p}": in_float32(partial(torch.cdist, p=p)) for p in (1, 2, 3, np.inf)},
    "pdist": in_float32(lambda x, y: F.pdist(x)),
    "bags": lambda x, y: F.embedding_bag(
        torch.tensor([0, 5, 2, 2, 1]), x, torch.tensor([0, 3, 3]), mode="mean"
    ),
    "weighted_bags": lambda x, y: F.embedding_bag(
        torch.tensor([[0, 5], [2, 3]]), x, mode="sum", per_sample_weights=y[:2, :2], padding_idx=3
    ),
    "conv_with_spare_outputs": lambda x, y: F.conv_transpose2d(
        image(x), filters(y), output_padding=2, dilation=3
    ),
    "adaptive_max_pool": lambda x, y: F.adaptive_max_pool2d(image(x), 3),
    "nearest": lambda x, y: (
        F.interpolate(image(x), (7, 8)) + F.interpolate(image(y), (7, 8), mode="nearest-exact")
    ),
    "replicate": lambda x, y: F.pad(image(x), (2, 1, 0, 3), "replicate"),
    "bilinear": lambda x, y: F.bilinear(x[:, :4], x[:, 4:9], y.view(6, 4, 5)),
    "addbmm": lambda x, y: torch.addbmm(x[0, :3], x.view(2, 3, 20), y.view(2, 20, 3), alpha=2),
    "repeats": lambda x, y: x.repeat_interleave(torch.tensor([2, 0, 1, 3, 1, 1]), 0),
    "logcumsumexp": lambda x, y: x.logcumsumexp(1),
    "rare_pointwise": lambda x, y: (
        x.hypot(y) + x.fmax(y) + x.copysign(y) + (x * x + 1.5).acosh() + F.softshrink(y)
    ),
    "put": lambda x, y: x.put(torch.tensor([3, 3, 50]), y[0, :3], True).masked_scatter(y > 1, y),
    "unsorted_topk": lambda x, y: x.topk(3, sorted=False)[0].sum(-1),
    "long_convolution": in_float32(long_convolution),
    "spectral_layer": in_float32(spectral_layer),
    "fourier_mixing": in_float32(
        lambda x, y: torch.fft.fft2(x).real + torch.fft.ifft(torch.complex(x, y)).abs()
    ),
    "solve_lower": in_float32(partial(solved, upper=False, unitriangular=True)),
    "solve_upper": in_float32(partial(solved, upper=True)),
    "solve_right": in_float32(partial(solved, upper=True, left=False)),
    "sort": lambda x, y: (x + y).sort(-1)[0],
    "topk": lambda x, y: x.topk(3)[0],
    "gather": lambda x, y: (x * 3).gather(1, torch.arange(12).view(6, 2)),
    "index_add": lambda x, y: x.index_add(0, torch.tensor([0, 0, 1, 2, 2, 2]), y),
    "moves": lambda x, y: F.pad(torch.cat([x * 3, y]).flip(0).roll(2, 1).T.reshape(-1, 8).tril(), (1, 2)),
    "cast": lambda x, y: (x.float() * 1.7).to(x.dtype),
    "in_place": changed_in_place,
    "cross_entropy": lambda x, y: F.cross_entropy(x, torch.arange(6), reduction="none"),
}
NUMPY = {
    **{
        name: lambda x, y, n=name: getattr(np, n)(np.abs(x) / 8 + 0.125)
        for name in functions.FUNCTIONS
        if hasattr(np, name) and name != "arccosh"
    },
    "arccosh": lambda x, y: np.arccosh(x * x + 1.5),
    **{
        name: lambda x, y, n=name: getattr(np, n)(x, 0)
        for name in ("sum", "mean", "var", "std", "max", "prod")
    },
    **{
        name: lambda x, y, n=name: getattr(np, n)(x * y, 1)
        for name in ("cumsum", "sort", "argmax", "argsort")
    },
    "arithmetic": lambda x, y: (x + y) * (x - 2 * y) / (y**2 + 1),
    "where": lambda x, y: np.clip(np.where(x > y, x * 2, y), -1, 1.5),
    "angles": lambda x, y: np.arctan2(y, x) + np.tan(x / 3),
    "remainder": lambda x, y: x % 0.75 + np.fmod(y, 0.75) + x // 0.5,
    **{
        name: lambda x, y, n=name: getattr(np, n)(x, y) * 3
        for name in ("hypot", "copysign", "heaviside", "inner", "vecdot")
    },
    **{
        name: lambda x, y, n=name: getattr(np, n)(np.where(y > 1, np.nan, x), 1)
        for name in ("nansum", "nanmean", "nanmax", "nanmin")
    },
    **{
        f"convolve_{mode}": lambda x, y, m=mode: (
            np.convolve(x[0], y[0, :4], m) + np.correlate(x[1], y[1, :4], m)
        )
        for mode in ("valid", "same", "full")
    },
    "select": lambda x, y: np.select([x < -1, x < 1], [y, x * 2], 3) + np.ldexp(x, 2),
    "diff": lambda x, y: np.diff(x, 2, prepend=0, append=y[:, :1]),
    "average": lambda x, y: np.average(x, 0, abs(y[:, 0])) + np.ptp(x, 0) + np.trace(y),
    "quantiles": lambda x, y: np.median(x, 1) + np.percentile(y, 90, 1) + np.median(x[:5, :5]),
    "searchsorted": lambda x, y: np.searchsorted(np.float32([-1, 0, 1]), x) * y,
    "pieces": lambda x, y: np.add.reduceat(np.append(x, y, 1), [0, 3, 30], 1),
    "bincount": lambda x, y: np.bincount(np.arange(20) % 3, x[0], 4),
    "keywords": lambda x, y: x.sum(1, where=y > 0) + x.max(1, initial=2),
    "round": lambda x, y: np.rint(x * y * 10),
    "products": lambda x, y: np.tensordot(x @ y.T, np.einsum("ik,jk", x, y), 1),
    "moves": lambda x, y: np.pad(np.stack([x * 3, y]).transpose(2, 0, 1)[::2, :, [1, 1, 4]], 1),
    "norm": lambda x, y: np.linalg.norm(x, axis=1),
    "kron": lambda x, y: np.kron(x[:2, :3], y[:4]),
    "logcumsumexp": lambda x, y: np.logaddexp.accumulate(x, 1),
    "partition": lambda x, y: np.partition(x, (3, -2))[:, 4:-2].sum(1) + np.partition(y, 5)[:, 5],
}


def operands(seed, dtype):
    return FORMATS[dtype].store(np.random.default_rng(seed).standard_normal((2, 6, 20)))


def require_true_and_sharp(bounded, precise, honest, dtype):
    expectation = Standard(shipped_ops()["relu"], Arithmetic(FORMATS[dtype])).limits_of(
        expected_of(bounded), bounded.dtype
    )
    with np.errstate(all="ignore"):
        assert expectation.ratios(honest).max() <= 1
        if dtype == FLOAT32.name:
            assert np.allclose(bounded.value, precise, 1e-9, 1e-12)
            assert expectation.ratios(wide(honest) * 1.01 + 0.01).max() > 1


def with_gradients(function, x, y):
    leaves = [each.detach().requires_grad_() for each in (x, y)]
    result = function(*leaves)
    if function in FORWARD_ONLY.values():
        return [result]
    weights = (torch.arange(result.numel()) % 5 - 1.5).view(result.shape).to(result.dtype)
    return [
        result,
        *(
            each
            for each in torch.autograd.grad(result, leaves, weights, allow_unused=True)
            if each is not None
        ),
    ]


@pytest.mark.parametrize("name", TORCH)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_a_torch_rule_and_its_gradient(name, seed):
    for dtype in DTYPES:
        x, y = (torch.from_numpy(wide(each)).to(getattr(torch, dtype)) for each in operands(seed, dtype))
        with tracing(Arithmetic(FORMATS[dtype])):
            with shadowing() as shadows:
                made = with_gradients(TORCH[name], x, y)
            found = list(map(shadows.read, made))
        precise, fused = (
            with_gradients(TORCH[name], x.to(to), y.to(to)) for to in (torch.double, torch.float)
        )
        for bounded, true, honest in zip(found, precise, fused, strict=True):
            # The cast is a part of what it computes, so there float64 is no finer.
            true = bounded.value if name == "cast" else to_array(true)
            require_true_and_sharp(bounded, true, to_array(honest.to(x.dtype)), dtype)


@pytest.mark.parametrize("name", NUMPY)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_a_numpy_rule(name, seed):
    x, y = operands(seed, "float32")
    with tracing(Arithmetic(FLOAT32)):
        bounded = NUMPY[name](Tracked(stored(x)), Tracked(stored(y))).bounded
    assert bounded.dtype == NUMPY[name](x, y).dtype
    require_true_and_sharp(bounded, NUMPY[name](wide(x), wide(y)), NUMPY[name](x, y), "float32")


@pytest.mark.parametrize("spelling", ["scipy.special.{}", "special.{}", "{}"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_scipys_softmax_and_its_kin_are_stable_primitives(name, spelling):
    names = {}
    exec(f"import scipy.special\nfrom scipy import special\nfrom scipy.special import {name}", names)
    reference, (x, _) = eval(f"lambda x: {spelling.format(name)}(x, axis=0)", names), operands(1, "float32")
    with tracing(Arithmetic(FLOAT32)), tracking_new_arrays(reference):
        bounded = reference(Tracked(stored(x))).bounded
    require_true_and_sharp(bounded, reference(wide(x)), reference(x), "float32")


def test_a_keyword_with_no_rule_is_refused_by_name():
    with tracing(Arithmetic(FLOAT32)), pytest.raises(NoRule, match="mean with where="):
        np.mean(Tracked(stored(np.ones(2))), where=True)


def test_a_value_within_its_error_of_a_boundary_may_go_either_way():
    x = Tracked(stored(np.float32([0.1, 0.2, 7.0])))
    with tracing(Arithmetic(FLOAT32)):
        chosen = np.where(x * 10 > 1, 100.0, -100.0).bounded
    assert (chosen.errors > 100).tolist() == [True, False, False]


def test_an_expert_that_gets_no_token_needs_no_rule():
    with tracing(Arithmetic(FLOAT32)), shadowing() as shadows:
        assert shadows.read(F.softplus(torch.ones(0, 3)).softmax(-1)).shape == (0, 3)


def test_cells_that_no_expert_writes_are_not_expected_to_be_zero():
    ends = torch.tensor([4, 8], dtype=torch.int32)
    with tracing(Arithmetic(FLOAT32)), shadowing(), pytest.raises(NoRule, match="no group"):
        torch._grouped_mm(torch.ones(2, 4, 8), torch.ones(8, 16), ends)


def test_an_input_that_is_changed_in_place_is_read_as_it_was():
    counts = torch.tensor([1, 2])
    with tracing(Arithmetic(FLOAT32)), shadowing() as shadows:
        assert shadows.read(counts.add_(10)).value.tolist() == [11, 12]
        assert shadows.read(torch.ones(1, dtype=torch.double).mul_(3)).value == 3


def test_a_step_of_a_decomposition_that_copies_keeps_its_error():
    x = torch.tensor([1.3], dtype=torch.half, requires_grad=True)
    with tracing(Arithmetic(FORMATS["float16"])), shadowing() as shadows:
        [gradient] = torch.autograd.grad(F.silu(x), x)
        assert shadows.read(gradient).errors.min() > 0


@pytest.mark.parametrize("function", [np.fft.fft, np.linalg.inv, np.asarray, lambda x: float((x * x).sum())])
def test_an_unknown_error_is_refused_and_never_taken_as_zero(function):
    with tracing(Arithmetic(FLOAT32)), pytest.raises(NoRule):
        function(Tracked(stored(np.eye(2, dtype=np.float32))))
