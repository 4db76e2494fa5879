"""Faults that a worst-case bound lets through are caught, and honest rewrites are not accused."""

import importlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from basalt_cert import assert_conforms
from basalt_cert.certificate import store


def attention_block(x, w, scale=1.0):
    q, k, v = (F.layer_norm(x, x.shape[-1:]) @ w / 4).chunk(3, -1)
    return x + (q @ k.T * (scale / 4)).softmax(-1) @ v


def norm(x):
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype)


def scan(x, gate):
    state, states = torch.zeros_like(x[0]), []
    for step in range(len(x)):
        states.append(state := state * gate[step].sigmoid() + x[step])
    return torch.stack(states)


def scan_at_once(x, gate):
    decay = F.logsigmoid(gate).cumsum(0)
    later = torch.ones(len(x), len(x), dtype=torch.bool).tril()[..., None]
    return ((decay[:, None] - decay).masked_fill(~later, -torch.inf).exp() * x).sum(1)


def one_row_off(x):
    y = norm(x)
    y[-1] *= 1.1
    return y


BLOCK, ROWS, SCAN = {"x": "[24, 16]", "w": "[16, 48]"}, {"x": "[9, 256]"}, {"x": "[24, 8]", "gate": "[24, 8]"}
FAULTS = {
    "a softmax scale": (lambda x, w: attention_block(x, w, 1.001), attention_block, BLOCK, "float32"),
    "3% in bfloat16": (lambda x: norm(x) * 1.03, norm, ROWS, "bfloat16"),
    "one row": (one_row_off, norm, ROWS, "bfloat16"),
    "a narrow state": (lambda x, gate: scan(x.half(), gate.half()).float(), scan, SCAN, "float32"),
}
REWRITES = {
    "a scale moved": (lambda x, w: (x * 0.3) @ w, lambda x, w: (x @ w) * 0.3, {"x": "[M, K]", "w": "[K, N]"}),
    "GELU": (F.gelu, lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), ROWS),
    "softplus": (F.softplus, lambda x: torch.log1p(torch.exp(x)), ROWS),
    "a mask as a penalty": (
        lambda x: (x + (1 - torch.ones_like(x).tril()) * -1e30).softmax(-1),
        lambda x: (x + (1 - torch.ones_like(x).tril()) * -1e30).softmax(-1),
        {"x": "[8, 8]"},
    ),
}


def judge(kernel, reference, inputs, dtype="float32", **options):
    return assert_conforms(
        kernel,
        reference=reference,
        inputs=inputs,
        arrays="torch",
        dtypes=dtype,
        level="quick",
        seed=1,
        **options,
    )


@pytest.mark.parametrize("name", FAULTS)
def test_a_small_fault_in_a_fused_kernel_is_caught(name):
    kernel, reference, inputs, dtype = FAULTS[name]
    resolution = judge(reference, reference, inputs, dtype, contracts="C-PRC-01").resolution
    assert resolution <= (1e-4 if dtype == "float32" else 0.02)
    with pytest.raises(AssertionError, match="does not conform"):
        judge(kernel, reference, inputs, dtype, contracts="C-PRC-01")


@pytest.mark.parametrize("name", REWRITES)
def test_an_honest_rewrite_passes_on_hostile_values_too(name):
    assert judge(*REWRITES[name]).resolution < 1e-4


def test_a_scan_may_be_worked_out_at_once():
    judge(scan_at_once, scan, {"x": "[24, 8] in -3..3", "gate": "[24, 8] in -3..3"}, contracts="C-PRC-01")


def test_the_resolution_is_what_would_have_been_caught():
    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    options = {"op": "softmax", "contracts": "C-PRC-01", "level": "quick", "seed": 1}
    resolution = assert_conforms(softmax, **options).resolution
    for gain in (1 + resolution, 1 - resolution):
        with pytest.raises(AssertionError):
            assert_conforms(lambda x, gain=gain: (softmax(x).astype("f8") * gain).astype("f4"), **options)


def test_a_failure_shows_its_shape_in_words_and_on_the_page(kcert, browser):
    source = "import numpy as np\ndef exp(x):\n    y = np.exp(x)\n    y[2:3] *= 1.08\n    return y"
    kcert.judge(source, "--contract=C-ORD-02", "--no-audit", "--op=exp")
    [check] = [c for _, c in store.read_certificate(kcert.written()).predicate.runs[0].checks() if c.witness]
    shape = check.witness.shape
    assert (shape.looks_like, round(shape.error, 2)) == ("region", 0.08)
    assert "row 2" in shape.where
    page = browser.new_page()
    page.goto(kcert.written(".html").as_uri())
    assert page.locator("figure.cells rect").count() >= 1


def test_float64_is_judged_as_sharply_as_it_computes():
    options = {"op": "exp", "dtypes": "float64", "contracts": "C-PRC-01", "level": "quick"}
    assert assert_conforms(np.exp, **options).resolution < 1e-12
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(lambda x: np.exp(x.astype("f4")).astype("f8"), **options)


def test_a_kernel_may_work_out_its_bias_correction_in_float32():
    def update(m, beta, step):
        return m / (1 - beta**step) ** 0.5

    def in_float32(m, beta, step, gain=1):
        return gain * m / (1 - torch.tensor(beta) ** step).sqrt()

    options = {"reference": update, "args": (torch.randn(64, 64), 0.999, 1), "level": "quick", "seed": 1}
    assert_conforms(in_float32, **options)
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(lambda m, beta, step: in_float32(m, beta, step, 1.0005), **options)


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "torch"])
def test_so_may_one_whose_betas_come_in_a_tuple(library):
    xp = importlib.import_module(library)

    def update(m, *, betas, step):
        return m * (1 - betas[0]) / (1 - betas[1] ** step)

    def in_float32(m, *, betas, step, gain=1):
        first, second = np.float32(betas)
        return gain * m * float(1 - first) / float(1 - second**step)

    m = xp.asarray(np.random.default_rng(0).normal(size=(64, 64)).astype("f4"))
    m = m.requires_grad_() if library == "torch" else m
    options = {"reference": update, "args": (m,), "kwargs": {"betas": (0.9, 0.999), "step": 2}}
    if library == "jax.numpy":  # XLA flushes on every processor.
        options["declares"] = {"subnormals": "flush"}
    assert_conforms(in_float32, **options, level="quick", seed=1)
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(lambda m, **more: in_float32(m, **more, gain=1.001), **options, level="quick", seed=1)


@pytest.mark.parametrize("beta", [{}, {"beta": 0.9995}], ids=["a default", "a partial"])
def test_so_may_one_whose_beta_is_not_passed(beta):
    def update(m, step, beta=0.999):
        return m / (1 - beta**step)

    def in_float32(m, step, beta=0.999, gain=1):
        return gain * m / (1 - torch.tensor(beta) ** step)

    m = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    options = {"reference": partial(update, **beta), "args": (m, 1), "level": "quick", "seed": 1}
    assert_conforms(partial(in_float32, **beta), **options)
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(partial(in_float32, **beta, gain=1.002), **options)


def test_a_jitted_reference_keeps_its_other_defaults():
    jax = importlib.import_module("jax")

    @jax.jit
    def decayed(x, decay=0.999, axis=-1):
        return (decay * x).sum(axis)

    x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(8, 64)).astype("f4"))
    options = {"args": (x,), "declares": {"subnormals": "flush"}, "level": "quick", "seed": 1}
    assert assert_conforms(decayed, reference=decayed, **options).resolution < 1e-4


PLACES = torch.tensor([3, 0, 3, 5, 3, 1, 7, 0])
WRITES = {
    "scatter": lambda x, at: torch.zeros_like(x).scatter(0, at[:, None].expand_as(x), x),
    "index_copy": lambda x, at: torch.zeros_like(x).index_copy(0, at, x),
    "index_put": lambda x, at: torch.zeros_like(x).index_put((at,), x),
    "under a mask": lambda x, at: torch.zeros_like(x).index_put(
        (at[:, None], torch.arange(16) % 2 == 0), x[:, :8]
    ),
    "put": lambda x, at: torch.zeros_like(x).put(at[:, None] * 16 + torch.arange(16), x),
    "unpool": lambda x, at: F.max_unpool1d(x.T, at.expand(16, 8), 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_of_several_writes_to_a_cell_may_stay(write):
    def written(x, order, gain=1):
        return WRITES[write](gain * x[order] * 1.25, PLACES[order]).tanh()

    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    options = {"reference": lambda x: written(x, torch.arange(8)), "args": (x,), "level": "quick", "seed": 1}
    assert_conforms(lambda x: written(x, torch.tensor([7, 0, 4, 1, 2, 3, 5, 6])), **options)
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(lambda x: written(x, torch.arange(8), 1.001), **options)


def test_writes_to_one_cell_may_not_be_added_up():
    def added(x):
        return torch.zeros_like(x).index_add(0, PLACES, x)

    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(
            added, reference=lambda x: WRITES["index_copy"](x, PLACES), args=(x,), level="quick", seed=1
        )
