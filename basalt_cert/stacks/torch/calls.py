"""PyTorch's ops."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch.nn import functional
from torch.optim.adamw import adamw as adamw_step


def in_mode(op: Any, mode: str) -> Any:
    if mode in ("high", "medium"):
        torch.set_float32_matmul_precision(mode)
    if mode == "deterministic":
        os.environ.setdefault(
            "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
        )  # Older releases refuse to multiply without.
        torch.use_deterministic_algorithms(True)
    if mode != "compile":
        return op
    # Past its limit Dynamo falls back to eager in silence, and eager would then be what is certified.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20
    return torch.compile(op, dynamic=True, fullgraph=True)


def recorded(op: Any, places: Any, args: Any) -> Any:
    """The arguments at `places` as leaves of a graph, and those results of `op` that depend on them."""
    inputs = [a.detach().requires_grad_() if place in places else a for place, a in enumerate(args)]
    with torch.enable_grad():
        results = op(*inputs)
    several = results if isinstance(results, (tuple, list)) else [results]
    return [inputs[place] for place in places], [y for y in several if y.requires_grad]


def backward(op: Any, places: Any, count: int, *args: Any) -> Any:
    """`op` takes the first `count` arguments, and the rest are its results' gradients."""
    leaves, results = recorded(op, places, args[:count])
    return torch.autograd.grad(results, leaves, args[count:])


def matmul(a: Any, b: Any) -> Any:
    return torch.matmul(a, b)


def matmul_fp8(a: Any, b: Any) -> Any:
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a.contiguous(), b.t().contiguous().t(), one, one, out_dtype=torch.float32)


def linear_gelu(a: Any, b: Any, bias: Any) -> Any:
    return functional.gelu(torch.addmm(bias, a, b))


def conv2d(x: Any, w: Any) -> Any:
    return functional.conv2d(x, w)


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    # Only 4-D tensors take the fused path.
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=mask)[0]


def reduce_sum(x: Any) -> Any:
    return torch.sum(x, dim=-1)


def reduce_max(x: Any) -> Any:
    return torch.amax(x, dim=-1)


def variance(x: Any) -> Any:
    return torch.var(x, dim=-1, correction=0)


def logsumexp(x: Any) -> Any:
    return torch.logsumexp(x, dim=-1)


def cumsum(x: Any) -> Any:
    return torch.cumsum(x, dim=-1)


def softmax(x: Any) -> Any:
    return torch.softmax(x, dim=-1)


def relu(x: Any) -> Any:
    return torch.relu(x)


def gelu(x: Any) -> Any:
    return functional.gelu(x)


def exp(x: Any) -> Any:
    return torch.exp(x)


def layernorm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rmsnorm(x: Any, weight: Any, eps: float) -> Any:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def cast(x: Any, dtype: str) -> Any:
    return x.to(getattr(torch, dtype))


def transpose(x: Any) -> Any:
    return x.t().contiguous()


def gather(table: Any, index: Any) -> Any:
    return table[index]


def scatter_add(values: Any, index: Any, rows: int) -> Any:
    return values.new_zeros(rows, values.shape[1]).index_put_((index,), values, accumulate=True)


def linear(x: Any, w: Any, bias: Any) -> Any:
    return functional.linear(x, w, bias)


def bmm(a: Any, b: Any) -> Any:
    return torch.bmm(a, b)


def sdpa(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    # `is_causal` starts its mask at the first key, which is the same only for as many queries as keys.
    ahead = k.shape[2] - q.shape[2]
    mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(ahead) if causal and ahead else None
    options = {"is_causal": causal and not ahead, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    return functional.scaled_dot_product_attention(q, k, v, mask, **options)


def add(a: Any, b: Any) -> Any:
    return a + b


def mul(a: Any, b: Any) -> Any:
    return a * b


def silu(x: Any) -> Any:
    return functional.silu(x)


def sigmoid(x: Any) -> Any:
    return torch.sigmoid(x)


def tanh(x: Any) -> Any:
    return torch.tanh(x)


def gelu_tanh(x: Any) -> Any:
    return functional.gelu(x, approximate="tanh")


def log(x: Any) -> Any:
    return torch.log(x)


def rsqrt(x: Any) -> Any:
    return torch.rsqrt(x)


def log_softmax(x: Any) -> Any:
    return torch.log_softmax(x, dim=-1)


def cross_entropy(logits: Any, target: Any, ignore_index: int) -> Any:
    return functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")


def argmax(x: Any) -> Any:
    return torch.argmax(x, dim=-1)


def topk(x: Any, k: int) -> Any:
    return tuple(torch.topk(x, k))


def conv(x: Any, w: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    return functional.conv2d(x, w, bias, stride, padding, dilation, groups)


def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return functional.max_pool2d(x, size, stride, padding)


def avg_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return functional.avg_pool2d(x, size, stride, padding)


def groupnorm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    return torch.group_norm(x, groups, weight, bias, eps)


def matmul_int8(a: Any, b: Any) -> Any:
    return torch._int_mm(a.contiguous(), b.t().contiguous().t())


def matmul_int4(x: Any, q: Any, scales: Any) -> Any:
    packed = torch._convert_weight_to_int4pack_for_cpu((q.t() + 8).int().contiguous(), 1)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    return torch._weight_int4pack_mm_for_cpu(x.contiguous(), packed, len(q) // len(scales), scales_and_zeros)


def adamw(
    p: Any, g: Any, m: Any, v: Any, step: int, lr: float, beta1: float, beta2: float, eps: float, decay: float
) -> Any:
    """What `AdamW` runs: its fused kernel, or compiled, its steps. It works in place, so on copies."""
    p, g, m, v = (each.clone(memory_format=torch.contiguous_format) for each in (p, g, m, v))
    settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
    steps = torch.full((), step - 1.0, device=p.device)
    fused = not torch.compiler.is_compiling()
    adamw_step([p], [g], [m], [v], [], [steps], False, fused=fused, **settings, amsgrad=False, maximize=False)
    return p, m, v


@cache
def gloo_ranks(count: int) -> Any:
    """That many ranks of one gloo group, joined over loopback. They are threads, which gloo cannot tell."""
    store, gloo = torch.distributed.HashStore(), torch.distributed.ProcessGroupGloo

    def join(rank: int) -> Any:
        if sys.platform == "linux":  # A thread of gloo's spins on the lock of the one that it has displaced.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, rank, count, options)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(join, range(count)))


def all_reduce(shards: Any) -> Any:
    if shards.is_cuda:
        from torch.cuda import nccl

        copies = [shard.to(f"cuda:{rank}", copy=True).contiguous() for rank, shard in enumerate(shards)]
        nccl.all_reduce(copies)
        return torch.stack([copy.to(shards.device) for copy in copies])
    copies = [shard.clone(memory_format=torch.contiguous_format) for shard in shards]
    for work in [rank.allreduce([copy]) for rank, copy in zip(gloo_ranks(len(copies)), copies, strict=True)]:
        work.wait()
    return torch.stack(copies)
