"""PyTorch's fused calls as their steps, where it does not decompose them itself.

Arguments arrive by the names in the op's schema, which differ from one attention kernel to the next.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from basalt_cert.numerics.bounded.aten.composed import grouped_product


def _hiding(mask: Any) -> Any:
    """Models hide a key by adding the lowest number of the dtype, which stands for -Inf."""
    if mask is None or not mask.is_floating_point():
        return mask
    return mask.masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -torch.inf)


def _attention(query: Any, key: Any, value: Any, **how: Any) -> Any:
    mask, repeats = _hiding(how.get("attn_mask", how.get("attn_bias"))), query.shape[-3] // key.shape[-3]
    key, value = (each.repeat_interleave(repeats, -3) if repeats > 1 else each for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if how.get("scale") is None else how["scale"])
    scores = scores if mask is None else scores + mask
    if how.get("is_causal"):
        first_hidden = 1 + (key.shape[-2] - query.shape[-2] if how.get("is_lower_right") else 0)
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(first_hidden)
        scores = scores.masked_fill(hidden, -torch.inf)
    return functional.dropout(scores.softmax(-1), how.get("dropout_p", 0.0)) @ value


def _attention_gradients(query: Any, key: Any, value: Any, **how: Any) -> Any:
    """From the inputs alone. What the forward pass has saved for it is the kernel's own affair."""
    leaves = [each.detach().requires_grad_() for each in (query, key, value)]
    with torch.enable_grad():
        return torch.autograd.grad(
            _attention(*leaves, **how), leaves, how.get("grad_out", how.get("grad_out_"))
        )


def _self_attention(
    query: Any, key: Any, value: Any, num_head: int, mask: Any = None, mask_type: Any = None, **weights: Any
) -> Any:
    projections = zip(
        (query, key, value), weights["qkv_weight"].chunk(3), weights["qkv_bias"].chunk(3), strict=True
    )
    heads = [functional.linear(*each).unflatten(-1, (num_head, -1)).transpose(1, 2) for each in projections]
    if mask is not None:  # Whatever is not zero hides. Type 1 is a mask of each sequence's padding.
        hides = (mask[:, None, None] if mask_type == 1 else mask) != 0
        mask = torch.zeros(hides.shape, dtype=query.dtype).masked_fill(hides, -torch.inf)
    joined = _attention(*heads, attn_mask=mask).transpose(1, 2).flatten(2)
    return functional.linear(joined, weights["proj_weight"], weights["proj_bias"])


def _encoder_layer(
    src: Any, num_heads: int, use_gelu: bool, norm_first: bool, eps: float, **weights: Any
) -> Any:
    def layer(kind: str, number: int) -> tuple[Any, Any]:
        return weights[f"{kind}_weight_{number}"], weights[f"{kind}_bias_{number}"]

    def feed_forward(x: Any) -> Any:
        hidden = (functional.gelu if use_gelu else functional.relu)(functional.linear(x, *layer("ffn", 1)))
        return functional.linear(hidden, *layer("ffn", 2))

    def attend(x: Any) -> Any:
        return _self_attention(x, x, x, num_heads, **weights)

    def norm(x: Any, number: int) -> Any:
        return functional.layer_norm(x, x.shape[-1:], *layer("norm", number), eps)

    for number, block in enumerate((attend, feed_forward), start=1):
        src = src + block(norm(src, number)) if norm_first else norm(src + block(src), number)
    return src


def _batch_norm(input: Any, weight: Any, bias: Any, training: bool, epsilon: float, **saved: Any) -> Any:
    statistics = saved["running_mean"], saved["running_var"]
    return torch.native_batch_norm(input, weight, bias, *statistics, training, 0.0, epsilon)[0]


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return functional.rms_norm(input, normalized_shape, weight, eps)


def _for_each(name: str, **given: Any) -> list[Any]:
    """An optimiser's op on lists, as the like op on each tensor, which has an error rule."""
    count = max(len(arg) for arg in given.values() if isinstance(arg, list))
    results = []
    for place in range(count):
        own = {
            key: arg[place] if isinstance(arg, list) or key == "scalars" else arg
            for key, arg in given.items()
        }
        results.append(_for_one(name, own))
    return results


def _for_one(name: str, own: dict[str, Any]) -> Any:
    if name == "norm":
        return torch.linalg.vector_norm(own["self"], own.get("ord", 2), dtype=own.get("dtype"))
    options = {key: own.pop(key) for key in ("alpha", "value") if key in own}
    if name.startswith("addc") and "scalars" in own:
        options["value"] = own.pop("scalars")
    first, *others = own.values()
    return getattr(first, name)(*others, **options) if torch.is_tensor(first) else first ** others[0]


_ON_LISTS = """add sub mul div addcmul addcdiv lerp pow neg abs sign sqrt rsqrt reciprocal exp log max norm
    clamp_min clamp_max"""
_ATTENTIONS = ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
STEPS: dict[str, Callable[..., Any]] = {
    **{f"_scaled_dot_product_{kind}": _attention for kind in (*_ATTENTIONS, "fused_attention_overrideable")},
    **{f"_scaled_dot_product_{kind}_backward": _attention_gradients for kind in _ATTENTIONS},
    # On a card, this one kernel ends its causal mask at the lower right.
    "_scaled_dot_product_flash_attention": partial(_attention, is_lower_right=True),
    "_scaled_dot_product_flash_attention_backward": partial(_attention_gradients, is_lower_right=True),
    "_native_multi_head_attention": _self_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    **{f"_foreach_{op}{end}": partial(_for_each, op + end) for op in _ON_LISTS.split() for end in ("", "_")},
    "_foreach_maximum_": partial(_for_each, "clamp_min_"),
    "_foreach_copy_": partial(_for_each, "copy_"),
    "_fused_rms_norm": _rms_norm,
    "_grouped_mm": grouped_product,  # which has no kernel in float64
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
}
