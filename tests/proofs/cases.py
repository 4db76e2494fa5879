"""Proof files for the kernels in `kernels/`, shared by the tests and the scripts."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from basalt_cert.proofs.model import Proof
from basalt_cert.proofs.ptx.prove import prove

KERNELS = Path(__file__).with_name("kernels")


def given(count: int, dtype: str = "float32", **more: Any) -> dict[str, Any]:
    return {"dtype": dtype, "count": count, "role": "input", **more}


def result(count: int, dtype: str = "float32", role: str = "output") -> dict[str, Any]:
    return {"dtype": dtype, "count": count, "role": role}


def launch(kernel: str, grid: Any = 1, block: Any = 1, **more: Any) -> dict[str, Any]:
    grid, block = ([size] if isinstance(size, int | str) else list(size) for size in (grid, block))
    return {"kernel": kernel, "grid": grid, "block": block, **more}


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def write_proof(folder: Path, source: str, buffers: dict[str, Any], ranges: Any = None, **sides: Any) -> Path:
    """A side is a launch or a list of them. By default each takes the buffers in order, from `source`."""
    (folder / "k.cu").write_text(source)
    common = {"file": "k.cu", "args": list(buffers)}
    table = {"kind": "safety" if "kernel" in sides else "equivalence", "buffers": buffers}
    if ranges:
        table["ranges"] = {
            name: dict(zip(("min", "max", "step"), ends, strict=False)) for name, ends in ranges.items()
        }
    for side, given in sides.items():
        table[side] = [common | each for each in given] if isinstance(given, list) else common | given
        if "python" in given:
            table[side] = given
    (folder / "proof.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in table.items()))
    return folder / "proof.toml"


def prove_source(folder: Path, source: str, buffers: dict[str, Any], **sides: Any) -> Proof:
    return prove(write_proof(folder, source, buffers, **sides), 100)


def outcome(proof: Proof) -> str:
    """Such as `proved` or `refuted race`."""
    return " ".join([proof.verdict, *(finding.kind for finding in proof.findings[:1])])


def edited(source: str, old: str, new: str) -> str:
    """With the last `old` changed, since candidates come after their references."""
    before, found, after = source.rpartition(old)
    assert found, old
    return before + new + after


@dataclass(frozen=True)
class Pair:
    """Both kernels take the buffers in order, and then `scalars`."""

    buffers: dict[str, dict[str, Any]]
    scalars: tuple[float, ...]
    reference: dict[str, Any]
    candidate: dict[str, Any] | list[dict[str, Any]]

    def launches(self, side: str) -> list[dict[str, Any]]:
        given = getattr(self, side)
        return [
            {"args": [*self.buffers, *self.scalars]} | each
            for each in (given if isinstance(given, list) else [given])
        ]

    def write(self, folder: Path, source: str | None = None, kind: str = "equivalence") -> Path:
        """With no `source`, the kernels are those of portable.cu. Safety is that of the candidate."""
        source = (KERNELS / "portable.cu").read_text() if source is None else source
        keys = (
            {"kernel": "candidate"}
            if kind == "safety"
            else {side: side for side in ("reference", "candidate")}
        )
        sides = {key: many if len(many := self.launches(side)) > 1 else many[0] for key, side in keys.items()}
        return write_proof(folder, source, self.buffers, **sides)

    def prove(self, folder: Path, source: str | None = None, seconds: float = 100) -> Proof:
        return prove(self.write(folder, source), seconds)

    def against(self, kernel: str, *extents: Any, **more: Any) -> "Pair":
        return replace(self, candidate=launch(kernel, *extents, **more))


def reduction(n: int, block: int) -> Pair:
    return Pair({"x": given(n), "y": result(1)}, (n,), launch("sum_serial"), launch("sum_tree", 1, block))


def matmul(n: int, tile: int) -> Pair:
    extents = [-(-n // tile)] * 2, [tile] * 2
    buffers = {"a": given(n * n), "b": given(n * n), "c": result(n * n)}
    return Pair(buffers, (n,), launch("matmul_naive", *extents), launch("matmul_tiled", *extents))


def softmax(rows: int, n: int, block: int) -> Pair:
    buffers = {"x": given(rows * n), "y": result(rows * n)}
    return Pair(buffers, (n,), launch("softmax_plain", rows), launch("softmax_online", rows, block))


def attention(heads: int, n: int) -> Pair:
    buffers = dict.fromkeys("qkv", given(heads * n * 4)) | {"o": result(heads * n * 4)}
    return Pair(buffers, (n,), launch("attention_plain", heads, n), launch("attention_flash", heads, n))


def transpose(rows: int, columns: int) -> Pair:
    tiled = launch("transpose_tiled", [-(-columns // 4), -(-rows // 4)], [4, 4])
    buffers = {"x": given(rows * columns), "y": result(rows * columns)}
    return Pair(buffers, (rows, columns), launch("transpose_naive", 1, 4), tiled)


def layernorm(rows: int, n: int) -> Pair:
    buffers = {"x": given(rows * n), "y": result(rows * n)}
    return Pair(buffers, (n,), launch("layernorm_two_pass", rows), launch("layernorm_one_pass", rows, 4))


def shrink(n: int) -> Pair:
    return Pair(
        {"x": given(n), "y": result(n)}, (n,), launch("shrink_select"), launch("shrink_branch", 1, n + 2)
    )


def two_passes(n: int) -> Pair:
    blocks = -(-n // 4)
    buffers = {"x": given(n), "part": result(blocks, role="scratch"), "y": result(1)}
    passes = [
        launch("sum_blocks", blocks, 4, args=["x", "part", n]),
        launch("sum_parts", args=["part", "y", n]),
    ]
    return Pair(buffers, (), launch("sum_serial", args=["x", "y", n]), passes)


# Small, and ragged where the kernel allows it.
PORTABLE = {
    "reduction": reduction(21, 8),
    "matmul": matmul(6, 4),
    "softmax": softmax(2, 6, 4),
    "attention": attention(2, 4),
    "transpose": transpose(6, 7),
    "layernorm": layernorm(2, 6),
    "shrink": shrink(6),
    "two passes": two_passes(30),
    "matmul in like blocks": matmul(8, 2),
}

# For the kernels in hopper.cu.
HOPPER = {
    "wmma": Pair(
        {"a": given(256, "float16"), "b": given(256, "float16"), "c": result(256)},
        (),
        launch("product", 1, [16, 16]),
        launch("product_wmma", 1, 32),
    ),
    "swaps": Pair(
        {"x": given(8), "y": result(1, role="inout")}, (), launch("largest"), launch("largest_by_swaps", 2, 4)
    ),
    "stages": Pair(
        {"x": given(128), "y": result(128)},
        (),
        launch("reversed", 4, 32),
        launch(
            "reversed_in_stages",
            1,
            64,
            args=[{"tensor": "x", "shape": [4, 32], "box": [1, 32]}, "y"],
            arch="sm_90",
        ),
    ),
}
