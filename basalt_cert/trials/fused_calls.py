"""PyTorch's fused calls as their steps, where it does not decompose them itself.

Arguments arrive by the names in the op's schema, which differ from one attention kernel to the next.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from basalt_cert.numerics.bounded.aten.composed import grouped_product
from basalt_cert.trials import optimiser_calls


def _hiding(mask: Any) -> Any:
    """Models hide a key by adding the lowest number of the dtype, which stands for -Inf."""
    if mask is None or not mask.is_floating_point():
        return mask
    return mask.masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -torch.inf)


def _attention(query: Any, key: Any, value: Any, **how: Any) -> Any:
    given, repeats = how.get("attn_mask", how.get("attn_bias")), query.shape[-3] // key.shape[-3]
    mask, is_padding = _hiding(given), None
    if given is not None and how.get("zeroes_padding"):
        is_padding = (given == -torch.inf).all(-1, keepdim=True)
        mask = mask.masked_fill(is_padding, 0)
    key, value = (each.repeat_interleave(repeats, -3) if repeats > 1 else each for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if how.get("scale") is None else how["scale"])
    scores = scores if mask is None else scores + mask
    if how.get("is_causal"):
        first_hidden = 1 + (key.shape[-2] - query.shape[-2] if how.get("is_lower_right") else 0)
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(first_hidden)
        scores = scores.masked_fill(hidden, -torch.inf)
    attended = functional.dropout(scores.softmax(-1), how.get("dropout_p", 0.0)) @ value
    return attended if is_padding is None else attended.masked_fill(is_padding, 0)


def _attention_gradients(query: Any, key: Any, value: Any, **how: Any) -> Any:
    """From the inputs alone. What the forward pass has saved for it is the kernel's own affair."""
    leaves = [each.detach().requires_grad_() for each in (query, key, value)]
    with torch.enable_grad():
        return torch.autograd.grad(
            _attention(*leaves, **how), leaves, how.get("grad_out", how.get("grad_out_"))
        )


def _with_backward(kind: str, **how: bool) -> dict[str, Callable[..., Any]]:
    name = f"_scaled_dot_product_{kind}"
    return {name: partial(_attention, **how), f"{name}_backward": partial(_attention_gradients, **how)}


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


def _glu_gradient(grad_output: Any, self: Any, dim: int) -> Any:
    """Its steps show how `1 - gate` cancels."""
    values, logits = self.chunk(2, dim)
    gate = logits.sigmoid()
    return torch.cat([gate * grad_output, (1 - gate) * gate * values * grad_output], dim)


def _lstm(x: Any, h: Any, c: Any, weights: Sequence[Any], reverse: bool, has_biases: bool) -> list[Any]:
    """One layer in one direction, with time as the first axis."""
    inputs, outputs = x @ weights[0].T, []
    inputs = inputs + weights[2] + weights[3] if has_biases else inputs
    for step in inputs.flip(0) if reverse else inputs:
        admit, keep, new, emit = (step + h @ weights[1].T).chunk(4, -1)
        c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
        h = emit.sigmoid() * c.tanh()
        outputs.append(h)
    return [torch.stack(outputs[::-1] if reverse else outputs), h, c]


def _lstm_layer(input: Any, hx_: Any, cx_: Any, reverse: bool, has_biases: bool, **given: Any) -> Any:
    return _lstm(input, hx_, cx_, [given[f"weight{n}"] for n in range(4)], reverse, has_biases)


def _lstm_layer_gradients(reverse: bool, has_biases: bool, **given: Any) -> Any:
    names = ("input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")
    x, *weights, h, c = leaves = [given[name].detach().requires_grad_() for name in names]
    with torch.enable_grad():
        results = _lstm(x, h, c, weights, reverse, has_biases)
        pairs = zip(results, (given[name] for name in ("grad_output", "grad_hy", "grad_cy")), strict=True)
        used, gradients = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return torch.autograd.grad(used, leaves, gradients, allow_unused=True)


STEPS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_fused_attention_overrideable": _attention,
    **_with_backward("efficient_attention"),
    **_with_backward("cudnn_attention"),
    # This one gives 0 for a query that sees no key, as one in the padding does.
    **_with_backward("flash_attention_for_cpu", zeroes_padding=True),
    # On a card, this one kernel ends its causal mask at the lower right.
    **_with_backward("flash_attention", is_lower_right=True),
    "_native_multi_head_attention": _self_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "glu_backward": _glu_gradient,
    "mkldnn_rnn_layer": _lstm_layer,
    "mkldnn_rnn_layer_backward": _lstm_layer_gradients,
    "_fused_rms_norm": _rms_norm,
    "_grouped_mm": grouped_product,  # which has no kernel in float64
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
    **optimiser_calls.STEPS,
}
