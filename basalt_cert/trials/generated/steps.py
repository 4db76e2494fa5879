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
        follows=("pad", "pad_with_ones", "relu", "conv"),
    ),
    "avg_pool": Spelling(
        f"{_WINDOWS}.mean((4, 5))",
        "F.avg_pool2d(x, 2, {k})",
        f"x = AveragePool {_POOL}",
        _REDUCE_WINDOW.format("0.0", "add") + " / 4",
        follows=("pad", "pad_with_ones"),
    ),
    "conv": Spelling(
        "np.einsum('bcyxij,ocij->boyx', windows(x, {k}), w)",
        "F.conv2d(x, w)",
        "x = Conv (x, w)",
        "jax.lax.conv(x, w, (1, 1), 'VALID')",
        lambda shape, k: (4, shape[1], k, k),
        follows=("pad", "pad_with_ones", "scale_channels"),
    ),
    "matmul": Spelling(
        "x @ w",
        "x @ w",
        "x = MatMul (x, w)",
        "",
        lambda shape, k: (shape[3], 4 + k),
        ("permute", "scale", "softmax"),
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
        follows=("scores", "bias"),
    ),
    "scale": Spelling(
        "x * -0.3",
        "x * -0.3",
        "_c = Constant <value_float = -0.3> (); x = Mul (x, _c)",
        follows=("matmul", "max_pool"),
    ),
    "scale_channels": Spelling(
        "x * w", "x * w", "x = Mul (x, w)", "", lambda shape, k: (shape[1], 1, 1), ("conv",)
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
}
