"""Correct kernels of our own, their seeded mutants, and plain enumeration to judge the prover by."""

import ast
import itertools
import json
import math
import random
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from basalt_cert.proofs.model import Proof
from basalt_cert.proofs.nki.concrete import Concrete
from basalt_cert.proofs.nki.prove import prove
from basalt_cert.proofs.nki.search import run_concretely
from basalt_cert.proofs.nki.spec import read_spec
from basalt_cert.proofs.nki.stops import Exhausted, Undecided, Unmodelled, Violation

KERNELS = Path(__file__).parent / "kernels"
OLDER, NEWER = "neuronxcc.nki", "nki"
FIRST_LINE = 6
MILLION = 2**20
MATRICES = ["bfloat16[K, M]", "bfloat16[K, N]"]
MATRIX = ["float32[R, C]"]

Ranges = dict[str, tuple[int, ...]]


class Subject(NamedTuple):
    kernel: str
    args: list[Any]
    small: Ranges
    large: Ranges | None  # None where the proof needs enumeration
    extra: str = ""  # further lines of the proof file


SUBJECTS = [
    Subject(
        "matmul.py:tiled",
        MATRICES,
        {"M": (128, 384, 128), "N": (512, 1024, 512), "K": (128, 384, 128)},
        {"M": (128, MILLION, 128), "N": (512, MILLION, 512), "K": (128, MILLION, 128)},
    ),
    Subject(
        "matmul.py:ragged",
        MATRICES,
        {"M": (127, 129), "N": (511, 513), "K": (1, 257, 128)},
        {"M": (1, MILLION), "N": (1, MILLION), "K": (1, MILLION)},
    ),
    Subject("rows.py:softmax", MATRIX, {"R": (1, 257, 32), "C": (1, 3)}, {"R": (1, MILLION), "C": (1, 4096)}),
    Subject(
        "rows.py:row_sums",
        MATRIX,
        {"R": (127, 129), "C": (1, 129, 32)},
        {"R": (1, MILLION), "C": (1, MILLION)},
    ),
    Subject(
        "rows.py:masked_matmul",
        MATRICES,
        {"M": (15, 17), "N": (1, 2), "K": (31, 33)},
        {"M": (1, MILLION), "N": (1, 512), "K": (1, MILLION)},
    ),
    Subject(
        "rows.py:window_max",
        [*MATRIX, "size"],
        {"R": (1, 2), "C": (4, 9), "size": (1, 4)},
        {"R": (1, 128), "C": (64, 8192), "size": (1, 64)},
    ),
    Subject("rows.py:interleave", MATRIX, {"R": (1, 3), "C": (1, 6)}, {"R": (1, 128), "C": (1, 8192)}),
    Subject(
        "rows.py:launched",
        MATRIX,
        {"R": (4, 16, 4), "C": (8, 24, 8)},
        {"R": (4, MILLION, 4), "C": (8, MILLION, 8)},
    ),
    Subject(
        "loops.py:running_max", MATRIX, {"R": (1, 2), "C": (4, 32, 4)}, {"R": (1, 128), "C": (1, MILLION)}
    ),
    Subject(
        "loops.py:prefetched", MATRIX, {"R": (1, 2), "C": (4, 20, 4)}, {"R": (1, 128), "C": (4, 32768, 4)}
    ),
    Subject(
        "loops.py:flattened",
        MATRIX,
        {"R": (4, 12, 4), "C": (8, 24, 8)},
        {},  # A symbolic divisor defeats the solver; test_search.py holds it to an honest answer.
    ),
    Subject(
        "loops.py:with_tail",
        ["float32[R, 4]", "size"],
        {"R": (1, 9), "size": (1, 4)},
        {"R": (1, MILLION), "size": (1, 128)},
    ),
    Subject("loops.py:triangle", ["float32[R, R]"], {"R": (4, 20, 4)}, {"R": (4, MILLION, 4)}),
    Subject("loops.py:double_buffered", ["float32[R, 24]"], {"R": (1, 5)}, {"R": (1, MILLION)}),
    Subject("loops.py:halving", ["float32[R, 4]"], {"R": (1, 12)}, None),
    Subject(
        "hardware.py:with_objects",
        [*MATRIX, "Options(4, Finish.DOUBLED)"],
        {"R": (127, 129), "C": (3, 9, 3)},
        {"R": (1, MILLION), "C": (1, MILLION)},
    ),
    Subject(
        "hardware.py:quadrants", MATRIX, {"R": (32, 128, 32), "C": (1, 2)}, {"R": (1, 128), "C": (1, 8192)}
    ),
    Subject(
        "hardware.py:banks", MATRIX, {"R": (1, 2), "C": (512, 1536, 512)}, {"R": (1, 128), "C": (512, 4096)}
    ),
    Subject("hardware.py:placed", MATRIX, {"R": (1, 2), "C": (1, 4)}, {"R": (1, MILLION), "C": (1, 16384)}),
    Subject("hardware.py:packed", MATRIX, {"R": (1, 2), "C": (1, 3)}, {}),
    Subject(
        "hardware.py:running_sum", MATRIX, {"R": (1, 2), "C": (4, 12, 4)}, {"R": (1, 128), "C": (4, 8192)}
    ),
    Subject("hardware.py:halves", MATRIX, {"R": (2, 4), "C": (1, 2)}, None, 'target = "trn2"\ngrid = [2]'),
]


def proof_file(folder: Path, kernel: str, args: list[Any], ranges: Ranges, extra: str = "") -> Path:
    lines = ['kind = "nki"', f"kernel = {json.dumps(kernel)}", f"args = {json.dumps(args)}", extra]
    for name, limits in ranges.items():
        lines += [
            f"ranges.{name}.{key} = {n}" for key, n in zip(("min", "max", "step"), limits, strict=False)
        ]
    path = folder / "proof.toml"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def snippet(folder: Path, package: str, body: str, args: list[Any], ranges: Ranges, extra: str = "") -> Path:
    """A kernel around `body`, whose first line is line `FIRST_LINE`. It returns `out`, shaped like `x`."""
    head = [
        "import functools, itertools, math, numpy as np",
        f"import {package} as nki, {package}.isa as nisa, {package}.language as nl",
        "@nki.jit",
        "def kernel(x, n=0):",
        "    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)",
    ]
    lines = [*head, textwrap.indent(textwrap.dedent(body).strip(), "    "), "    return out"]
    (folder / "k.py").write_text("\n".join(lines), encoding="utf-8")
    return proof_file(folder, "k.py:kernel", args, ranges, extra)


class Answer(NamedTuple):
    verdict: str
    smallest: dict[str, int] | None = None


def by_prover(path: Path) -> Answer:
    return answer(prove(path, 60))


def answer(proof: Proof) -> Answer:
    return Answer(proof.verdict, proof.findings[0].witness if proof.verdict == "refuted" else None)


def by_enumeration(path: Path) -> Answer:
    """Every input in turn, with no solver and no summary of a loop."""
    spec, verdict = read_spec(path), "unknown"
    for values in itertools.product(*spec.ranges.values()):
        point = dict(zip(spec.ranges, values, strict=True))
        try:
            stop = run_concretely(spec, point, Concrete(spec.limits, math.inf))
        except Unmodelled:
            return Answer("refused")
        except (Exhausted, Undecided):
            return Answer("unknown")
        if isinstance(stop, Violation):
            return Answer("refuted", point)
        if stop is None:
            verdict = "proved"
    return Answer(verdict)


_OTHER_OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.BitAnd: [ast.BitOr],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.Eq],
    ast.Eq: [ast.NotEq, ast.GtE],
}
_OTHER_NAMES = {"zeros": "ndarray", "ceil": "floor", "sbuf": "psum", "psum": "sbuf", "min": "max"}
_OTHER_NAMES |= {"vector": "gpsimd", "gpsimd": "tensor", "reset": "idle", "uint16": "uint8", "start": "size"}


def _variants(node: ast.AST) -> Iterator[str]:
    """Slips that a programmer could make in `node`."""
    text = ast.unparse(node)
    match node:
        case ast.Constant(int(number)):
            yield from (str(n) for n in {number + 1, number - 1, number * 2} - {number})
        case ast.BinOp(left, op, right):
            yield from (f"({text} + 1)", f"({text} - 1)", f"({ast.unparse(left)})")
            for other in _OTHER_OPERATORS.get(type(op), []):
                yield f"({ast.unparse(ast.BinOp(left, other(), right))})"
        case ast.Compare(left, [op], rights):
            for other in _OTHER_OPERATORS.get(type(op), []):
                yield ast.unparse(ast.Compare(left, [other()], rights))
        case ast.Call(function, args, keywords) if keywords and keywords[-1].arg == "mask":
            yield ast.unparse(ast.Call(function, args, keywords[:-1]))
        case ast.Attribute(owner, name) if name in _OTHER_NAMES:
            yield f"{ast.unparse(owner)}.{_OTHER_NAMES[name]}"
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Assign([ast.Subscript()]) | ast.Assert():
            yield "pass"


class Mutant(NamedTuple):
    subject: Subject
    file: str
    text: str
    change: str


def _reached(kernel: str) -> Iterator[tuple[str, ast.stmt]]:
    """The kernel, and the functions and classes that it names, each with its file."""
    file, name = kernel.split(":")
    defined = {
        node.name: (source, node)
        for source in ("tiling.py", file)
        for node in ast.parse((KERNELS / source).read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    named = {node.id for node in ast.walk(defined[name][1]) if isinstance(node, ast.Name)} & set(defined)
    return (defined[each] for each in sorted({name, *named}))


def mutants(seed: int, part: str = "") -> Iterator[Mutant]:
    """All mutants of the kernels with `part` in their names, each once, in a seeded order."""
    found = [
        (subject, file, node, variant)
        for subject in SUBJECTS
        if part in subject.kernel
        for file, definition in _reached(subject.kernel)
        for node in ast.walk(definition)
        if isinstance(node, ast.expr | ast.stmt) and node.lineno == node.end_lineno
        for variant in _variants(node)
    ]
    random.Random(seed).shuffle(found)
    for subject, file, node, variant in found:
        lines = (KERNELS / file).read_text(encoding="utf-8").splitlines()
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + variant + line[node.end_col_offset :]
        yield Mutant(subject, file, "\n".join(lines), f"{subject.kernel}: {lines[node.lineno - 1].strip()}")


def write_mutant(folder: Path, mutant: Mutant) -> Path:
    for original in KERNELS.glob("*.py"):
        shutil.copy(original, folder)
    (folder / mutant.file).write_text(mutant.text, encoding="utf-8")
    subject = mutant.subject
    return proof_file(folder, subject.kernel, subject.args, subject.small, subject.extra)
