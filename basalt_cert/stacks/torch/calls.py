"""PyTorch's ops."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch.nn import functional


def in_mode(op: Any, mode: str) -> Any:
    if mode in ("high", "medium"):
        torch.set_float32_matmul_precision(mode)
    if mode == "deterministic":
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


@cache
def gloo_ranks(count: int) -> Any:
    """That many ranks of one gloo group, joined over loopback. They are threads, which gloo cannot tell."""
    store, gloo = torch.distributed.HashStore(), torch.distributed.ProcessGroupGloo

    def join(rank: int) -> Any:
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
