"""`check_matmul`: is c the product of a and b?"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.declarations import Arithmetic, Behaviour, declared_value
from basalt_cert.numerics.formats import DTYPES, FORMATS
from basalt_cert.numerics.freivalds.arrays import library_of
from basalt_cert.numerics.freivalds.recompute import recomputed_blocks, widest_bound
from basalt_cert.numerics.freivalds.screen import MISS_PROBABILITY, Product, Screened, screen

MAX_CELLS = 100_000
DECLARABLE = ("accumulator", "input_precision", "subnormals")


@dataclass(frozen=True)
class MatmulCheck:
    """True if no cell was found wrong, and that means something."""

    cells: list[tuple[int, ...]]  # (row, column) of each wrong cell, after its batch indices if any
    sensitivity: float  # a cell that is wrong by less may pass
    miss_probability: float  # that a row with a cell wrong by more than that passes
    rows_recomputed: int
    truncated: bool  # the search stopped at MAX_CELLS
    conclusive: bool = True  # False where the bound is too wide to tell the result from a wrong one

    @property
    def ok(self) -> bool:
        return self.conclusive and not self.cells

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return (
                f"The product holds. An error above {self.sensitivity:.2g} is missed with probability "
                f"at most {self.miss_probability:.1e}."
            )
        if not self.cells:
            return "No conclusion: the result is far off, but an honest kernel's error may be as large."
        count = f"{'at least ' * self.truncated}{len(self.cells):,}"
        return f"The product is wrong. Cells outside the bound: {count}, the first at {self.cells[0]}."


def check_matmul(
    a: Any,
    b: Any,
    c: Any,
    *,
    bias: Any = None,
    declares: Mapping[str, str] | None = None,
    seed: int | None = None,
) -> MatmulCheck:
    """Check that `c` is `a @ b + bias`, for a small share of what the product cost.

    The arrays are NumPy's, CuPy's or PyTorch's, on one device, and all float32, float16 or bfloat16; leading
    axes are batches. `declares` may weaken `accumulator`, `input_precision` or `subnormals`, as in a stack
    file. A cell is named only after it has been recomputed in float64 and found outside the derived bound.
    Arrays that do not fit together raise ValueError.
    """
    product = _product(
        {"a": a, "b": b, "c": c} | ({} if bias is None else {"bias": bias}), declared(declares)
    )
    if not math.prod(product.c.shape):
        return MatmulCheck([], 0.0, 0.0, 0, False)
    cells: list[tuple[int, ...]] = []
    is_telling, passed = True, 0.0
    with product.library.working_on(product.c):
        if product.b.shape[-2]:
            screened = screen(product, np.random.default_rng(seed))
        else:
            screened = Screened(np.ones(product.c.shape[:-1], bool), 0.0)
        for block in recomputed_blocks(product, screened.suspects):
            is_telling &= block.is_telling
            passed = max(passed, block.widest_pass)
            cells += map(tuple, block.wrong[: MAX_CELLS - len(cells)].astype(int).tolist())
            if len(cells) == MAX_CELLS:
                break
        sensitivity = max(screened.sensitivity, widest_bound(product), passed)
    recomputed = int(screened.suspects.sum())
    return MatmulCheck(
        sorted(cells),
        sensitivity,
        MISS_PROBABILITY,
        recomputed,
        len(cells) == MAX_CELLS,
        is_telling or bool(cells),
    )


def declared(declares: Mapping[str, str] | None) -> Behaviour:
    try:
        values = {key: declared_value(key, value) for key, value in (declares or {}).items()}
    except InputError as error:
        raise ValueError(f"declares: {error}") from None
    if other := sorted(values.keys() - DECLARABLE):
        raise ValueError(f"declares: {other[0]!r} has no bearing here; only {', '.join(DECLARABLE)} have")
    return Behaviour(**values)


def _product(given: dict[str, Any], behaviour: Behaviour) -> Product:
    libraries = {name: library_of(x, name) for name, x in given.items()}
    _require_one("library", {name: each.name for name, each in libraries.items()})
    library = libraries["c"]
    arrays = {name: library.plain(x) for name, x in given.items()}
    _require_one("device", {name: library.device(x) for name, x in arrays.items()})
    dtype = _require_one("dtype", {name: library.dtype(x) for name, x in arrays.items()})
    if dtype not in DTYPES:
        raise ValueError(f"the dtype is {dtype}; check_matmul takes {', '.join(DTYPES)}")
    _require_shapes({name: tuple(x.shape) for name, x in arrays.items()})
    if "bias" in arrays:
        shape = arrays["bias"].shape
        rows = shape[-2] if len(shape) > 1 else 1
        arrays["bias"] = library.xp.broadcast_to(arrays["bias"], (*shape[:-2], rows, arrays["c"].shape[-1]))
    return Product(library, Arithmetic(FORMATS[dtype], behaviour), **arrays)


def _require_one(what: str, found: Mapping[str, str]) -> str:
    if len(set(found.values())) > 1:
        each = ", ".join(f"{name} has {value}" for name, value in found.items())
        raise ValueError(f"the arrays must have one {what}, but {each}")
    return found["c"]


def _require_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    a, b, c = (shapes[name] for name in "abc")
    try:
        fits = min(len(a), len(b)) >= 2 and a[-1] == b[-2]
        fits = fits and c == (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
        fits = fits and c == np.broadcast_shapes(c, shapes.get("bias", ()))
    except ValueError:
        fits = False
    if not fits:
        each = ", ".join(f"{name} is {shape}" for name, shape in shapes.items())
        raise ValueError(f"the shapes must be [..., M, K] @ [..., K, N] = [..., M, N], but {each}")
