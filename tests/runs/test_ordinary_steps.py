"""What ordinary models do passes, and a fault planted in it is named."""

import pytest

from tests.runs.programs import PLANTED, run_program, wrong_ops

ORDINARY_STEPS = {
    "gradients clipped in bfloat16": """
x = torch.randn(40).bfloat16().requires_grad_()
x.grad = torch.randn(40).bfloat16()
torch.nn.utils.clip_grad_norm_([x], 0.1)
torch.optim.Adam([x], amsgrad=True, foreach=True).step()
""",
    "a position bucket of T5": "torch.zeros(1, 1).log().long(), torch.rand(9).mul(9).long()",
    "layers with kernels of their own": """
lstm, bags = torch.nn.LSTM(8, 6, bidirectional=True), torch.nn.EmbeddingBag(20, 8)
torch.nn.init.orthogonal_(lstm.weight_hh_l0)
scores = lstm(bags(torch.randint(20, (18, 5))).view(9, 2, 8))[0].log_softmax(-1)
torch.nn.functional.ctc_loss(scores, torch.randint(1, 12, (2, 3)), [9, 8], [3, 2]).backward()
""",
    "a scaled loss, which overflows once": """
net, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**16, growth_interval=2)
optimiser = torch.optim.SGD(net.parameters())
for size in (1, 100, 1, 1):
    optimiser.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = net(size * torch.randn(3, 4)).float().mean()
    scaler.scale(loss).backward(), scaler.step(optimiser), scaler.update()
""",
    "float16 with small gradients": """
x = torch.randn(2, 8, 64, 4).half().requires_grad_()
torch.nn.functional.glu(3 * x, 1).backward(torch.randn(2, 4, 64, 4).half())
torch.nn.functional.avg_pool2d(x, 3, 1, 1).backward((1e-7 * torch.randn(x.shape)).half())
torch.full((3,), 1e-7).half().masked_fill_(torch.tensor([True, False, False]), 0)
torch._weight_norm(x.detach(), torch.ones(2, 1, 1, 1).half())
""",
    "a compiled loss of padded attention whose heads are joined": """
sees = torch.ones(9, 9).tril().bool()
sees[:, :3] = False
def attend(x):
    heads = x.view(2, 9, 4, 8).transpose(1, 2)
    heads = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, sees)
    return heads.transpose(1, 2).view(2, 9, 32).square().mean()
x = torch.randn(2, 9, 32, requires_grad=True)
torch.compile(attend, backend="aot_eager")(x).backward()
""",
    "a traced module": "torch.jit.trace(torch.nn.Linear(4, 4), torch.randn(2, 4))(torch.randn(2, 4))",
    "a norm whose two samples cancel": """
for _ in range(40):
    row, norm = torch.randn(16), torch.nn.LayerNorm(16)
    norm(torch.randn(2, 64, 16)).backward(torch.stack([row, -0.999 * row])[:, None].repeat(1, 64, 1))
""",
}


@pytest.mark.parametrize("steps", ORDINARY_STEPS.values(), ids=ORDINARY_STEPS)
def test_what_ordinary_models_do_passes(kcert, steps):
    result = run_program(kcert, f"import torch\ntorch.manual_seed(0)\n{steps}")
    assert (result.status, "leaked" in result.err) == (0, False)


WRONG_KERNELS = {
    "glu_backward": ("lambda dy, x, dim: x.float()", "float16"),
    "_foreach_norm.Scalar": ("lambda xs, *_, **__: [1.05 * x.norm() for x in xs]", "gradients clipped"),
    "_amp_update_scale_": ("lambda scale, *_: scale", "a scaled loss"),
    "_amp_foreach_non_finite_check_and_unscale_": (
        "lambda gs, found, inverse: [g.mul_(inverse) for g in gs] and None",
        "a scaled loss",
    ),
    "mkldnn_rnn_layer": (
        "lambda *args: stock(*args[:7], False, *args[8:])",
        "layers",
    ),
}


@pytest.mark.parametrize("op", WRONG_KERNELS)
def test_a_fault_in_those_steps_is_named(kcert, op):
    kernel, start = WRONG_KERNELS[op]
    [steps] = (steps for name, steps in ORDINARY_STEPS.items() if name.startswith(start))
    source = f"""
import torch
from functools import partial
keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
stock = partial(torch.library.get_kernel("aten::mkldnn_rnn_layer", "CPU").call_boxed, keys)
{PLANTED.format(op, kernel)}
torch.manual_seed(0)
{steps}"""
    assert f"aten.{op.partition('.')[0]}" in wrong_ops(run_program(kcert, source))
