"""Kernels that are judged on an example of their arguments."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from basalt_cert import assert_conforms
from basalt_cert.numerics.draws import Draws
from basalt_cert.ops.examples.values import Nature, nature_of, new_values


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


X = normal(8, 32)


def judge(kernel, reference, args, kwargs=None, **options):
    return assert_conforms(
        kernel, reference=reference, args=args, kwargs=kwargs, level="quick", seed=1, **options
    )


def failure_of(*args, **options):
    with pytest.raises(AssertionError, match="does not conform") as failure:
        judge(*args, **options)
    return str(failure.value)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


FORMS = {
    "a dict and a None": (lambda x: {"y": x * 2, "none": None, "top": x.amax(-1)}, (X,), {}),
    "keywords and a dtype": (lambda x, bias=None, *, to: x.to(to) * 3, (X,), {"to": torch.float16}),
    "a list of tensors": (lambda xs, n: torch.stack(xs).sum(0)[: n[0]], ([X, X + 1], [3, 5]), {}),
    "a dataclass": (lambda batch: batch.x * batch.scale, (Batch(X, 0.3),), {}),
    "bits": (lambda x: (x.abs().amax(-1).view(torch.int32) >> 23) & 255, (X,), {}),
    "one tensor twice": (lambda a, b: a @ b.T, (X, X), {}),
    "a broadcast tensor": (lambda x, row: x + row, (X, X[:1].expand(8, 32)), {}),
    "dropout": (lambda x: F.dropout(x, 0.25), (X,), {}),
    "float64": (lambda x: x.softmax(-1), (X.double(),), {}),
    "NumPy": (lambda x, w: np.tanh(x @ w.T), (X.numpy(), X.numpy() / 8), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_reference_conforms_to_itself(name):
    reference, args, kwargs = FORMS[name]
    assert judge(reference, reference, args, kwargs).resolution < 0.01


def test_the_result_says_how_sharp_it_was_and_what_did_not_apply():
    result = judge(lambda x: x.softmax(-1), lambda x: x.softmax(-1), (X,))
    assert result.resolution <= 1e-4
    assert "would have been caught" in repr(result)
    assert "other shapes" in repr(result)
    assert any(name.startswith("C-ORD-03") for name in result.not_applied)


def test_an_unsorted_topk_may_come_in_any_order_but_not_with_other_experts():
    def route(x):
        return torch.topk(x.softmax(-1), 3, sorted=False)

    def backwards(x):
        return tuple(each.flip(-1) for each in torch.topk(x.softmax(-1), 3))

    judge(backwards, route, (X,), contracts="C-PRC-01")
    failure_of(lambda x: [each[:, 1:] for each in x.softmax(-1).topk(4)], route, (X,), contracts="C-PRC-01")


def step(state, x):
    state.copy_(state * 0.9 + x)
    return state.sum(-1)


@pytest.mark.parametrize(
    "how", [{"args": (torch.zeros(8, 32), X)}, {"inputs": {"state": "[R, N]", "x": "[R, N]"}}]
)
def test_what_is_written_in_place_is_a_result(how):
    options = {"reference": step, "arrays": "torch", "level": "quick", **how}
    assert_conforms(step, **options)
    with pytest.raises(AssertionError, match=r"state\[.*expected"):
        assert_conforms(lambda state, x: (state * 0.9 + x).sum(-1), contracts="C-PRC-01", **options)
    assert not any(each.any() for each in how.get("args", ())[:1])


def test_a_function_that_only_writes_keeps_its_distinct_slots():
    def write(cache, new, slots):
        cache[slots] = new

    def backwards(cache, new, slots):
        for place in reversed(range(len(slots))):
            cache[slots[place]] = new[place]

    def spoiling(cache, new, slots):
        cache.zero_()[slots] = new

    args = torch.zeros(20, 32), X, torch.tensor([7, 2, 19, 0, 4, 11, 5, 3])
    judge(backwards, write, args)
    failure_of(spoiling, write, args, contracts="C-PRC-01")


def test_a_function_for_args_finds_a_shape_that_the_first_example_lacks():
    def make(rng):
        return (torch.from_numpy(rng.standard_normal((4, int(rng.integers(1, 200))), "float32")),)

    def kernel(x):
        return (
            x.sum(-1)
            if x.shape[1] % 2 == make(np.random.default_rng(0))[0].shape[1] % 2
            else x[:, 1:].sum(-1)
        )

    assert "default_rng" in failure_of(kernel, lambda x: x.sum(-1), make, contracts="C-PRC-01")


def test_a_weight_of_ones_is_varied_and_a_variance_stays_positive():
    def reference(x, weight, variance):
        return x * weight / variance.sqrt()

    args = X, torch.ones(32), normal(32).abs()
    judge(lambda x, weight, variance: x * weight * variance.abs().rsqrt(), reference, args)
    failure_of(lambda x, weight, variance: x / variance.sqrt(), reference, args, contracts="C-PRC-01")


def test_a_modules_weights_get_their_gradients_judged():
    class NoBiasGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, bias: bias.clone())
        backward = staticmethod(lambda context, dy: dy * 0.5)

    def reference(layer, x):
        return layer(x)

    layer, options = nn.Linear(32, 4), {"contracts": "C-PRC-01"}
    judge(lambda layer, x: x @ layer.weight.T + layer.bias, reference, (layer, X), **options)
    halved = failure_of(
        lambda m, x: x @ m.weight.T + NoBiasGradient.apply(m.bias), reference, (layer, X), **options
    )
    assert "dlayer_bias" in halved
    assert "cuts it" in failure_of(lambda m, x: m(x).detach(), reference, (layer, X), **options)
    assert layer.weight.grad is None


def test_a_kernel_gets_the_examples_strides():
    def kernel(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    failure_of(kernel, lambda x: x * 2, (X.T,), contracts="C-PRC-01")


def test_other_draws_are_refused_by_name_and_the_callers_own_go_on():
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"is random: it calls aten\.randn_like"):
        judge(lambda x: x + torch.rand_like(x), lambda x: x + torch.randn_like(x), (X,))
    assert torch.equal(before, torch.get_rng_state())


def test_a_witness_shows_where_the_nan_was_put():
    assert "= NaN" in failure_of(lambda x: x.nan_to_num() * 2, lambda x: x * 2, (X,), contracts="C-EXC-01")


def test_a_reference_in_jax():
    import jax
    import jax.numpy as jnp

    def attention(q, k, scale=0.2):
        scores = jnp.where(jnp.tri(len(q), dtype=bool), jnp.einsum("sd,td->st", q, k) * scale, -jnp.inf)
        return jax.nn.gelu(jax.nn.softmax(scores) @ k).at[0].set(q[0])

    args, options = (
        (jnp.asarray(X.numpy()), jnp.asarray(normal(8, 33).numpy()[:, 1:])),
        {"contracts": "C-PRC-01"},
    )
    assert judge(jax.jit(attention), attention, args, **options).resolution < 1e-3
    failure_of(lambda q, k: attention(q, k, 0.201), attention, args, **options)


def test_new_values_keep_what_the_example_shows():
    angles = normal(6, 8).numpy()
    kept = [
        np.cumsum(-np.abs(X.numpy()), 1),
        X.softmax(-1).numpy(),
        F.normalize(X).numpy(),
        (X > 0).float().numpy(),
    ]
    assert set(map(nature_of, kept)) == {Nature.KEPT}
    table = np.triu(np.cos(np.concatenate([angles, angles], 1)), -5)
    for example in (table, np.triu(X.numpy())):
        new = new_values(example, nature_of(example), Draws("test"))
        assert not np.array_equal(new, example)
        assert np.array_equal(new == 0, example == 0)
        assert example.min() <= new.min() <= new.max() <= example.max()
    assert np.array_equal(*np.split(new_values(table, nature_of(table), Draws("test")), 2, 1))


def test_an_ops_file_takes_examples_too(kcert):
    kcert.write(
        "ops.py",
        """
        import numpy as np
        from basalt_cert import op

        @op(args=(np.random.default_rng(0).standard_normal((4, 16), "float32"),), kwargs={"gain": 1.5})
        def scaled(x, *, gain):
            return {"y": np.tanh(x) * gain}
        """,
    )
    source = "import numpy as np\ndef scaled(x, *, gain): return {'y': np.tanh(x) * gain * %s}"
    assert kcert.judge(source % "1", "--ops=ops.py", "--no-audit", "--contract=C-PRC-01").status == 0
    assert kcert.judge(source % "1.001", "--ops=ops.py", "--no-audit", "--contract=C-PRC-01").status == 1


def test_each_configuration_of_an_autotuned_kernel_is_tried(kcert):
    pytest.importorskip("triton")
    source = """
        import torch, triton, triton.language as tl
        ARRAYS = "torch"

        @triton.autotune([triton.Config({"BLOCK": size}) for size in (2048, 256)], key=[])
        @triton.jit
        def negate(x, y, count, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            tl.store(y + at, tl.maximum(tl.load(x + at, at < count), 0), at < count)

        def relu(x):
            y = torch.zeros(x.shape)
            negate[(1,)](x.contiguous(), y, x.numel())
            return y
    """
    ran = kcert.judge(source, "--contract=C-CMP-02", "--no-audit", TRITON_INTERPRET="1")
    [check] = ran.checks("fail").values()
    assert "negate(BLOCK=256" in check["witness"]["detail"]
