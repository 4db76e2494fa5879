"""JAX's ops. It ships no norm with a weight; those are Flax's."""

from functools import cache
from typing import Any

import jax
from jax import numpy as jnp


def in_mode(op: Any, mode: str) -> Any:
    """Under jit, whatever is not an array is static."""

    @cache
    def compiled(static: Any) -> Any:
        return jax.jit(op, static_argnums=static)

    def call(*args: Any) -> Any:
        return compiled(tuple(n for n, arg in enumerate(args) if isinstance(arg, (int, float, str))))(*args)

    return op if mode == "eager" else call


def recorded(op: Any, places: Any, args: Any) -> Any:
    """A function from the results' gradients to those of the arguments at `places`."""

    def real_results(*leaves: Any) -> Any:
        given = dict(zip(places, leaves, strict=True))
        results = jax.tree.leaves(op(*(given.get(place, arg) for place, arg in enumerate(args))))
        return tuple(y for y in results if jnp.issubdtype(y.dtype, jnp.floating))

    return jax.vjp(real_results, *(args[place] for place in places))[1]


def backward(op: Any, places: Any, count: int, *args: Any) -> Any:
    """`op` takes the first `count` arguments, and the rest are its results' gradients."""
    return recorded(op, places, args[:count])(args[count:])


def matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b)


def matmul_fp8(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _scaled_product(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    a, b = (jax.lax.bitcast_convert_type(x, jnp.float4_e2m1fn).reshape(len(x), -1) for x in (a, b))
    along_rows = (((1,), (1,)), ((), ()))
    scales = {"lhs_scale": a_scales, "rhs_scale": b_scales}
    return jax.lax.scaled_dot(
        a, b, **scales, dimension_numbers=along_rows, preferred_element_type=jnp.float32
    )


def matmul_mxfp4(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    return _scaled_product(a, b, a_scales.astype(jnp.float8_e8m0fnu), b_scales.astype(jnp.float8_e8m0fnu))


def matmul_nvfp4(a: Any, b: Any, a_scales: Any, b_scales: Any, alpha: float) -> Any:
    return _scaled_product(a, b, a_scales, b_scales) * alpha


def linear_gelu(a: Any, b: Any, bias: Any) -> Any:
    return jax.nn.gelu(a @ b + bias, approximate=False)


def conv2d(x: Any, w: Any) -> Any:
    return jax.lax.conv(x, w, window_strides=(1, 1), padding="VALID")


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    q, k, v = (t.swapaxes(0, 1)[None] for t in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=None if mask is None else mask[None, None])[0].swapaxes(
        0, 1
    )


def sdpa(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    # `is_causal` starts its mask at the first key, which is the same only for as many queries as keys.
    ahead = k.shape[2] - q.shape[2]
    mask = jnp.tri(q.shape[2], k.shape[2], ahead, bool)[None, None] if causal and ahead else None
    q, k, v = (t.swapaxes(1, 2) for t in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=causal and not ahead)
    return y.swapaxes(1, 2)


def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    around = ((0, 0), (0, 0), (padding, padding), (padding, padding))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, size, size), (1, 1, stride, stride), around)


def reduce_sum(x: Any) -> Any:
    return jnp.sum(x, axis=-1)


def reduce_max(x: Any) -> Any:
    return jnp.max(x, axis=-1)


def variance(x: Any) -> Any:
    return jnp.var(x, axis=-1)


def logsumexp(x: Any) -> Any:
    return jax.nn.logsumexp(x, axis=-1)


def cumsum(x: Any) -> Any:
    return jnp.cumsum(x, axis=-1)


def softmax(x: Any) -> Any:
    return jax.nn.softmax(x, axis=-1)


def relu(x: Any) -> Any:
    return jax.nn.relu(x)


def gelu(x: Any) -> Any:
    return jax.nn.gelu(x, approximate=False)


def exp(x: Any) -> Any:
    return jnp.exp(x)


def cast(x: Any, dtype: str) -> Any:
    return x.astype(getattr(jnp, dtype))


def transpose(x: Any) -> Any:
    return jnp.transpose(x)


def gather(table: Any, index: Any) -> Any:
    return table[index]


def scatter_add(values: Any, index: Any, rows: int) -> Any:
    return jnp.zeros((rows, values.shape[1]), values.dtype).at[index].add(values)


def bmm(a: Any, b: Any) -> Any:
    return jax.lax.batch_matmul(a, b)


def add(a: Any, b: Any) -> Any:
    return jnp.add(a, b)


def mul(a: Any, b: Any) -> Any:
    return jnp.multiply(a, b)


def silu(x: Any) -> Any:
    return jax.nn.silu(x)


def sigmoid(x: Any) -> Any:
    return jax.nn.sigmoid(x)


def tanh(x: Any) -> Any:
    return jnp.tanh(x)


def gelu_tanh(x: Any) -> Any:
    return jax.nn.gelu(x, approximate=True)


def log(x: Any) -> Any:
    return jnp.log(x)


def rsqrt(x: Any) -> Any:
    return jax.lax.rsqrt(x)


def log_softmax(x: Any) -> Any:
    return jax.nn.log_softmax(x, axis=-1)


def argmax(x: Any) -> Any:
    return jnp.argmax(x, axis=-1)


def topk(x: Any, k: int) -> Any:
    return tuple(jax.lax.top_k(x, k))


def matmul_int8(a: Any, b: Any) -> Any:
    return jax.lax.dot(a, b, preferred_element_type=jnp.int32)


@cache
def psum_over(platform: str, ranks: int) -> Any:
    mesh = jax.sharding.Mesh(jax.local_devices(backend=platform)[:ranks], ("rank",))
    rows = jax.sharding.PartitionSpec("rank")
    psum = jax.shard_map(lambda shard: jax.lax.psum(shard, "rank"), mesh=mesh, in_specs=rows, out_specs=rows)
    return jax.jit(psum), jax.sharding.NamedSharding(mesh, rows)


def all_reduce(shards: Any) -> Any:
    psum, one_row_each = psum_over(shards.device.platform, len(shards))
    return jax.device_put(psum(jax.device_put(shards, one_row_each)), shards.device)
