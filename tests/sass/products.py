"""A kernel for each shape and type of matrix product, whose latencies all differ."""

from dataclasses import dataclass

_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "s8": 8, "s4": 4, "b1": 1, "e4m3": 8, "e2m1": 4}
_SPARSE = "sp::ordered_metadata."


@dataclass(frozen=True)
class Product:
    since: int
    shape: tuple[int, int, int]
    element: str
    total: str
    sparse: bool = False
    scaling: str = ""  # Its kind. Only sm_120a and sm_121a have these.


PRODUCTS = [
    Product(75, (16, 8, 8), "f16", "f32"),
    Product(75, (16, 8, 8), "f16", "f16"),
    Product(75, (8, 8, 16), "s8", "s32"),
    Product(75, (8, 8, 32), "s4", "s32"),
    Product(75, (8, 8, 128), "b1", "s32"),
    *(
        Product(since, (16, 8, depth * (2 if sparse else 1)), element, total, sparse)
        for since, element, total, depths in [
            (80, "bf16", "f32", (8, 16)),
            (80, "f16", "f16", (8, 16)),
            (80, "tf32", "f32", (4, 8)),
            (80, "s8", "s32", (16, 32)),
            (80, "s4", "s32", (32, 64)),
            (89, "e4m3", "f32", (32,)),
        ]
        for depth in depths
        for sparse in (False, True)
    ),
    Product(80, (16, 8, 128), "b1", "s32"),
    Product(80, (16, 8, 256), "b1", "s32"),
    Product(89, (16, 8, 16), "e4m3", "f32"),
    Product(89, (16, 8, 16), "e4m3", "f16"),
    Product(89, (16, 8, 32), "e4m3", "f16"),
    Product(120, (16, 8, 32), "e4m3", "f32", False, "mxf8f6f4"),
    Product(120, (16, 8, 64), "e4m3", "f32", True, "mxf8f6f4"),
    Product(120, (16, 8, 64), "e2m1", "f32", False, "mxf4"),
    Product(120, (16, 8, 128), "e2m1", "f32", True, "mxf4"),
]


def products_source(arch: int) -> str:
    return "".join(_kernel(f"product{n}", p) for n, p in enumerate(PRODUCTS) if p.since <= arch)


def _registers(first: int, bits: int) -> str:
    return "{" + ",".join(f"%{first + n}" for n in range(max(1, bits // 1024))) + "}"


def _instruction(product: Product) -> str:
    (m, n, k), element, total = product.shape, product.element, product.total
    result = _registers(0, m * n * int(total[1:]))
    left = _registers(4, m * k * _BITS[element] // (2 if product.sparse else 1))
    operands = [result, left, _registers(8, n * k * _BITS[element]), result, *["%12, 0"] * product.sparse]
    kind = suffix = ""
    if product.scaling:
        kind, suffix = f"kind::{product.scaling}.block_scale.", ".ue8m0"
        operands.append("%13, {0, 0}, %14, {0, 0}")
    elif element == "b1":
        suffix = ".xor.popc" if product.since == 75 else ".and.popc"
    name = f"mma.{_SPARSE * product.sparse}sync.aligned.m{m}n{n}k{k}.row.col.{kind}"
    return f"{name}{total}.{element}.{element}.{total}{suffix} {', '.join(operands)};"


def _kernel(name: str, product: Product) -> str:
    """The result feeds, in turn, an accumulator, arithmetic, a factor, logic, a bit count and a store."""
    inputs = ", ".join(f'"r"(a[{n}])' for n in range(11))
    return f"""extern "C" __global__ void {name}(unsigned* y, const unsigned* x) {{
    unsigned d[4], a[11];
    for (int i = 0; i < 4; ++i) d[i] = y[threadIdx.x + 32 * i];
    for (int i = 0; i < 11; ++i) a[i] = x[threadIdx.x + 32 * i];
    _Pragma("unroll") for (int i = 0; i < 7; ++i) {{
        asm volatile("{_instruction(product)}" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : {inputs});
        if (i == 1) d[0] *= d[1];
        if (i == 2) a[0] = d[0];
        if (i == 3) a[0] ^= d[1];
        if (i == 4) a[0] = __popc(d[0]);
    }}
    y[threadIdx.x] = d[0];
}}
"""
