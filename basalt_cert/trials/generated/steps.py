"""Each op that a generated program may have, as NumPy, PyTorch, JAX and ONNX spell it.

A step turns `x`, which has four axes, into the next `x`. `w` is its weight, `k` a small number of its own,
and `y` the latest earlier `x` of that shape. In ONNX's text, names that start with `_` are the step's own.
"""

from collections.abc import Callable
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Spelling:
    numpy: str
    torch: str
    onnx: str
    jax: str = ""  # where it is not NumPy's
    weight: Callable[[Shape, int], Shape] | None = None
    follows: tuple[str, ...] = ()  # the ops after which compilers fuse or fold it


_BORDER = "[(0, 0), (0, 0), ({k}, 1), (1, {k})]"
_PADS = "_p = Constant <value_ints = [0, 0, {k}, 1, 0, 0, 1, {k}]> ()"
_WINDOWS = "windows(x, 2)[:, :, ::{k}, ::{k}]"
_POOL = "<kernel_shape = [2, 2], strides = [{k}, {k}]> (x)"
_REDUCE_WINDOW = "jax.lax.reduce_window(x, {0}, jax.lax.{1}, (1, 1, 2, 2), (1, 1, {{k}}, {{k}}), 'VALID')"
_LAST = "_a = Constant <value_ints = [-1]> ()"
_RIM = "[(0, 0), (0, 0), (1, 1), (1, 1)]"
_BOX_SUM = "jax.lax.reduce_window({}, 0.0, jax.lax.add, (1, 1, 3, 3), (1, 1, 1, 1), 'SAME')"
_LINEAR = (
    "_m = MatMul (_t, w); _0 = Constant <value_int = 0> (); _b = Gather (w, _0); _g = Add (_m, _b); "
    "_u = Constant <value_ints = [{0}, {1}, {2}, {3}]> (); x = Reshape (_g, _u)"
)
_PADDED, _CONVOLVED = ("pad", "pad_with_ones", "pad_by_reflection", "crop"), ("conv", "padded_conv")
STEPS = {
    "pad": Spelling(f"np.pad(x, {_BORDER})", "F.pad(x, (1, {k}, {k}, 1))", f"{_PADS}; x = Pad (x, _p)"),
    "pad_with_ones": Spelling(
        f"np.pad(x, {_BORDER}, constant_values=1)",
        "F.pad(x, (1, {k}, {k}, 1), value=1)",
        f"{_PADS}; _v = Constant <value_float = 1.0> (); x = Pad (x, _p, _v)",
    ),
    "max_pool": Spelling(
        f"{_WINDOWS}.max((4, 5))",
        "F.max_pool2d(x, 2, {k})",
        f"x = MaxPool {_POOL}",
        _REDUCE_WINDOW.format("-np.inf", "max"),
        follows=(*_PADDED, "relu", "conv", "scale"),
    ),
    "avg_pool": Spelling(
        f"{_WINDOWS}.mean((4, 5))",
        "F.avg_pool2d(x, 2, {k})",
        f"x = AveragePool {_POOL}",
        _REDUCE_WINDOW.format("0.0", "add") + " / 4",
        follows=_PADDED,
    ),
    "conv": Spelling(
        "np.einsum('bcyxij,ocij->boyx', windows(x, {k}), w)",
        "F.conv2d(x, w)",
        "x = Conv (x, w)",
        "jax.lax.conv(x, w, (1, 1), 'VALID')",
        lambda shape, k: (4, shape[1], k, k),
        follows=(*_PADDED, "scale_channels"),
    ),
    "matmul": Spelling(
        "x @ w",
        "x @ w",
        "x = MatMul (x, w)",
        "",
        lambda shape, k: (shape[3], 4 + k),
        ("permute", "swap", "scale", "softmax", "softmax_of_channels"),
    ),
    "scores": Spelling(
        "x @ np.swapaxes(x, 2, 3) / 4",
        "x @ x.transpose(2, 3) / 4",
        "_t = Transpose <perm = [0, 1, 3, 2]> (x); _s = MatMul (x, _t); "
        "_c = Constant <value_float = 4.0> (); x = Div (_s, _c)",
    ),
    "softmax": Spelling(
        "softmax(x)",
        "x.softmax(-1)",
        "x = Softmax <axis = -1> (x)",
        "jax.nn.softmax(x)",
        follows=("scores", "bias", "causal_mask"),
    ),
    "scale": Spelling(
        "x * -0.3",
        "x * -0.3",
        "_c = Constant <value_float = -0.3> (); x = Mul (x, _c)",
        follows=("matmul", "max_pool"),
    ),
    "scale_channels": Spelling(
        "x * w", "x * w", "x = Mul (x, w)", "", lambda shape, k: (shape[1], 1, 1), _CONVOLVED
    ),
    "bias": Spelling(
        "x + w", "x + w", "x = Add (x, w)", "", lambda shape, k: shape[3:], ("matmul", "conv", "scores")
    ),
    "residual": Spelling("x + y", "x + y", "x = Add (x, y)", follows=("relu", "bias", "centre")),
    "relu": Spelling("np.maximum(x, 0)", "x.relu()", "x = Relu (x)", follows=("conv", "bias", "clip")),
    "clip": Spelling(
        "np.clip(x, -0.5, {k})",
        "x.clamp(-0.5, {k})",
        "_l = Constant <value_float = -0.5> (); _h = Constant <value_float = {k}.0> (); x = Clip (x, _l, _h)",
        follows=("relu", "conv"),
    ),
    "tanh": Spelling("np.tanh(x)", "x.tanh()", "x = Tanh (x)"),
    "permute": Spelling(
        "np.transpose(x, (0, 3, 1, 2))", "x.permute(0, 3, 1, 2)", "x = Transpose <perm = [0, 3, 1, 2]> (x)"
    ),
    "reshape": Spelling(
        "x.reshape({0}, {1}, {3}, {2})",
        "x.reshape({0}, {1}, {3}, {2})",
        "_s = Constant <value_ints = [{0}, {1}, {3}, {2}]> (); x = Reshape (x, _s)",
        follows=("permute",),
    ),
    "sum_of_products": Spelling(
        "x + (x * y).sum(-1, keepdims=True) / 8",
        "x + (x * y).sum(-1, keepdim=True) / 8",
        f"{_LAST}; _m = Mul (x, y); _s = ReduceSum (_m, _a); _c = Constant <value_float = 8.0> (); "
        "_d = Div (_s, _c); x = Add (x, _d)",
        follows=("permute", "reshape"),
    ),
    "centre": Spelling(
        "x - x.mean(-1, keepdims=True)",
        "x - x.mean(-1, keepdim=True)",
        f"{_LAST}; _m = ReduceMean (x, _a); x = Sub (x, _m)",
    ),
    "through_half": Spelling(
        "x.astype(np.float16).astype(np.float32)",
        "x.half().float()",
        "_h = Cast <to = 10> (x); x = Cast <to = 1> (_h)",
    ),
    "shift_in_place": Spelling(
        "np.concatenate([x[..., :1], x[..., :-1]], -1)",
        "x.clone(); x[..., 1:] = x[..., :-1].clone()",
        f"{_LAST}; _0 = Constant <value_ints = [0]> (); _1 = Constant <value_ints = [1]> (); "
        "_f = Slice (x, _0, _1, _a); _r = Slice (x, _0, _a, _a); x = Concat <axis = -1> (_f, _r)",
        "x.at[..., 1:].set(x[..., :-1])",
        follows=("permute", "relu"),
    ),
    "pad_by_reflection": Spelling(
        "np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 0)], 'reflect')",
        "F.pad(x, (1, 0, 1, 1), 'reflect')",
        '_p = Constant <value_ints = [0, 0, 1, 1, 0, 0, 1, 0]> (); x = Pad <mode = "reflect"> (x, _p)',
    ),
    "crop": Spelling(
        "x[..., 1:]",
        "F.pad(x, (-1, 0))",
        "_p = Constant <value_ints = [0, 0, 0, -1, 0, 0, 0, 0]> (); x = Pad (x, _p)",
        follows=("pad", "conv"),
    ),
    "ceil_max_pool": Spelling(
        "windows(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], 'edge'), 2)[:, :, ::2, ::2].max((4, 5))",
        "F.max_pool2d(x, 2, 2, ceil_mode=True)",
        "x = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)",
        "jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), 'SAME')",
        follows=_PADDED,
    ),
    "ceil_avg_pool": Spelling(
        "windows(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], 'edge'), 2)[:, :, ::2, ::2].mean((4, 5))",
        "F.avg_pool2d(x, 2, 2, ceil_mode=True)",
        "x = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)",
        "jax.lax.reduce_window(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], 'edge'), 0.0, jax.lax.add, "
        "(1, 1, 2, 2), (1, 1, 2, 2), 'VALID') / 4",
        follows=_PADDED,
    ),
    "padded_avg_pool": Spelling(
        f"windows(np.pad(x, {_RIM}), 3).sum((4, 5)) "
        f"/ windows(np.pad(np.ones(x.shape), {_RIM}), 3).sum((4, 5))",
        "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)",
        "x = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)",
        f"{_BOX_SUM.format('x')} / {_BOX_SUM.format('np.ones_like(x)')}",
        follows=_PADDED,
    ),
    "padded_conv": Spelling(
        f"np.einsum('bcyxij,ocij->boyx', windows(np.pad(x, {_RIM}), 3)[:, :, ::{{k}}, ::{{k}}], w)",
        "F.conv2d(x, w, stride={k}, padding=1)",
        "x = Conv <pads = [1, 1, 1, 1], strides = [{k}, {k}]> (x, w)",
        "jax.lax.conv(x, w, ({k}, {k}), [(1, 1), (1, 1)])",
        lambda shape, k: (16, shape[1], 3, 3),
        follows=(*_PADDED, "scale_channels", "shift_channels", "batch_norm"),
    ),
    "depthwise_conv": Spelling(
        "np.einsum('bcyxij,cij->bcyx', windows(x, {k}), w[:, 0])",
        "F.conv2d(x, w, groups={1})",
        "x = Conv <group = {1}> (x, w)",
        "jax.lax.conv_general_dilated(x, w, (1, 1), 'VALID', feature_group_count={1})",
        lambda shape, k: (shape[1], 1, k, k),
        follows=(*_PADDED, *_CONVOLVED),
    ),
    "batch_norm": Spelling(
        "(x - w[:, None, None]) / np.sqrt(w * w + 0.5)[:, None, None] * w[:, None, None] + w[:, None, None]",
        "F.batch_norm(x, w, w * w, w, w, eps=0.5)",
        "_v = Mul (w, w); x = BatchNormalization <epsilon = 0.5> (x, w, w, w, _v)",
        weight=lambda shape, k: shape[1:2],
        follows=(*_CONVOLVED, "matmul"),
    ),
    "shift_channels": Spelling(
        "w - x", "w - x", "x = Sub (w, x)", "", lambda shape, k: (shape[1], 1, 1), _CONVOLVED
    ),
    "normalise": Spelling(
        "x / np.sqrt((x * x).mean(-{k}, keepdims=True) + 0.01) * w",
        "x / ((x * x).mean(-{k}, keepdim=True) + 0.01).sqrt() * w",
        "_a = Constant <value_ints = [-{k}]> (); _2 = Constant <value_float = 2.0> (); _p = Pow (x, _2); "
        "_m = ReduceMean (_p, _a); _e = Constant <value_float = 0.01> (); _v = Add (_m, _e); "
        "_s = Sqrt (_v); _d = Div (x, _s); x = Mul (_d, w)",
        weight=lambda shape, k: shape[3:],
        follows=("centre", "residual"),
    ),
    "softmax_of_channels": Spelling(
        "np.moveaxis(softmax(np.moveaxis(x, {k}, -1)), -1, {k})",
        "x.softmax({k})",
        "x = Softmax <axis = {k}> (x)",
        "jax.nn.softmax(x, {k})",
        follows=("scores", "permute", "scale"),
    ),
    "causal_mask": Spelling(
        "np.where(np.tri({2}, {3}, {k} - 1, dtype=bool), x, -30)",
        "x.masked_fill(x.new_ones({2}, {3}).tril({k} - 1) == 0, -30)",
        "_s = Constant <value_ints = [{2}, {3}]> (); _o = ConstantOfShape <value = bool[1] {{1}}> (_s); "
        "_1 = Constant <value_int = 1> (); _k = Constant <value_int = {k}> (); _d = Sub (_k, _1); "
        "_m = Trilu <upper = 0> (_o, _d); _n = Not (_m); _c = Constant <value_float = -30.0> (); "
        "x = Where (_n, _c, x)",
        follows=("scores",),
    ),
    "silu": Spelling(
        "x / (1 + np.exp(-x))",
        "x * x.sigmoid()",
        "_s = Sigmoid (x); x = Mul (x, _s)",
        follows=(*_CONVOLVED, "matmul", "bias"),
    ),
    "leaky_relu": Spelling(
        "np.maximum(x, 0) + 0.1 * np.minimum(x, 0)",
        "F.leaky_relu(x, 0.1)",
        "x = LeakyRelu <alpha = 0.1> (x)",
        follows=(*_CONVOLVED, "bias", "batch_norm"),
    ),
    "abs": Spelling("np.abs(x)", "x.abs()", "x = Abs (x)", follows=("scale",)),
    "less_the_maximum": Spelling(
        "x - x.max({k}, keepdims=True)",
        "x - x.amax({k}, keepdim=True)",
        "_a = Constant <value_ints = [{k}]> (); _m = ReduceMax (x, _a); x = Sub (x, _m)",
        follows=("permute", "scale", "swap"),
    ),
    "cumsum": Spelling(
        "np.cumsum(x, -{k})",
        "x.cumsum(-{k})",
        "_a = Constant <value_int = -{k}> (); x = CumSum (x, _a)",
        follows=("flip", "permute"),
    ),
    "swap": Spelling(
        "np.swapaxes(x, 2, 3)", "x.transpose(2, 3).contiguous()", "x = Transpose <perm = [0, 1, 3, 2]> (x)"
    ),
    "flip": Spelling(
        "np.flip(x, -{k})",
        "x.flip(-{k})",
        "_a = Constant <value_ints = [-{k}]> (); _b = Constant <value_ints = [-1]> (); "
        "_e = Constant <value_ints = [-99999]> (); x = Slice (x, _b, _e, _a, _b)",
    ),
    "every_other": Spelling(
        "x[..., {k} - 1 :: 2]",
        "x[..., {k} - 1 :: 2]",
        f"{_LAST}; _1 = Constant <value_ints = [1]> (); _k = Constant <value_ints = [{{k}}]> (); "
        "_b = Sub (_k, _1); _e = Constant <value_ints = [99999]> (); _s = Constant <value_ints = [2]> (); "
        "x = Slice (x, _b, _e, _a, _s)",
        follows=("flip", "concat", "reshape"),
    ),
    "concat": Spelling(
        "np.concatenate([x, y], {k})",
        "torch.cat([x, y], {k})",
        "x = Concat <axis = {k}> (x, y)",
        follows=("permute", "relu", *_CONVOLVED),
    ),
    "upsample": Spelling(
        "x.repeat(2, 3)",
        "F.interpolate(x, scale_factor=(1, 2))",
        "_s = Constant <value_floats = [1.0, 1.0, 1.0, 2.0]> (); x = Resize (x, , _s)",
        follows=("permute", *_CONVOLVED),
    ),
    # Runtimes fuse only a product of two axes with its bias, and fold a transpose into it.
    "linear": Spelling(
        "(x.reshape(-1, {3}) @ w + w[0]).reshape({0}, {1}, {2}, {3})",
        "(x.reshape(-1, {3}).permute(0, 1) @ w + w[0]).reshape({0}, {1}, {2}, {3})",
        "_s = Constant <value_ints = [-1, {3}]> (); _r = Reshape (x, _s); "
        f"_t = Transpose <perm = [0, 1]> (_r); {_LINEAR}",
        weight=lambda shape, k: (shape[3], shape[3]),
    ),
    "linear_of_transpose": Spelling(
        "(x.reshape({3}, -1).T @ w + w[0]).reshape({0}, {1}, {2}, {3})",
        "(x.reshape({3}, -1).T @ w + w[0]).reshape({0}, {1}, {2}, {3})",
        "_s = Constant <value_ints = [{3}, -1]> (); _r = Reshape (x, _s); "
        f"_t = Transpose <perm = [1, 0]> (_r); {_LINEAR}",
        weight=lambda shape, k: (shape[3], shape[3]),
    ),
    "through_integers": Spelling(
        "(x * 3).astype(np.int32).astype(np.float32)",
        "(x * 3).int().float()",
        "_c = Constant <value_float = 3.0> (); _m = Mul (x, _c); _i = Cast <to = 6> (_m); "
        "x = Cast <to = 1> (_i)",
    ),
    "add_to_a_view": Spelling(
        "np.concatenate([x[:, :, :1] + x[:, :, -1:], x[:, :, 1:]], 2)",
        "x.clone(); x.transpose(2, 3)[..., 0].add_(x[:, :, -1])",
        "_a = Constant <value_ints = [2]> (); _0 = Constant <value_ints = [0]> (); "
        "_1 = Constant <value_ints = [1]> (); _l = Constant <value_ints = [-1]> (); "
        "_e = Constant <value_ints = [99999]> (); _f = Slice (x, _0, _1, _a); _g = Slice (x, _l, _e, _a); "
        "_r = Slice (x, _1, _e, _a); _s = Add (_f, _g); x = Concat <axis = 2> (_s, _r)",
        "x.at[:, :, 0].add(x[:, :, -1])",
        follows=("permute", "flip", "shift_in_place"),
    ),
}
