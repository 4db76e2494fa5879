"""Really runs portable.cu's kernels, and mutants of them, on the OpenCL device."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from basalt_cert.devices.opencl import OpenCLRuntime
from basalt_cert.errors import InputError
from basalt_cert.numerics.formats import Array
from basalt_cert.proofs.model import Proof
from tests.proofs.cases import KERNELS, PORTABLE, Pair

_DIALECT = """
#define __shared__ __local
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define blockDim ((uint2)(get_local_size(0), get_local_size(1)))
#define threadIdx ((uint2)(get_local_id(0), get_local_id(1)))
#define blockIdx ((uint2)(get_group_id(0), get_group_id(1)))
""" + "".join(f"#define {name}f {name}\n" for name in ("exp", "fmax", "fmin", "fabs", "sqrt", "rsqrt"))

_EDITS = [
    (r" \+ ", [" - ", " * "]),
    (r" - ", [" + "]),
    (r"(?<!float) \* ", [" + "]),
    (r" / ", [" * "]),
    (r" \+= ", [" = ", " -= "]),
    (r" < ", [" <= ", " != "]),
    (r" > ", [" >= ", " < "]),
    (r" >= ", [" > "]),
    (r" && ", [" || "]),
    (r" \|\| ", [" && "]),
    (r"(?<=[ \[])0\b(?!\.)", ["1"]),
    (r"(?<=[ \[])[248]\b(?!\.)", ["1", "3", "16"]),
    (r"\d\.\df", ["1.0f", "0.001f", "0.5001f"]),
    (r"1e-5f", ["1e-4f", "0.0f"]),
    (r"-INFINITY", ["0.0f", "-2.0f"]),
    (r"fmaxf", ["fminf"]),
    (r"__syncthreads\(\);", [""]),
    (r"\.x\b", [".y"]),
    (r"\.y\b", [".x"]),
    (r"\brow\b(?! =)", ["0"]),
    (r"\b(top|next)\b(?! =)", ["top", "next", "0.0f"]),
    (r"\b(?<!int )n\b", ["(n - 1)", "(n + 1)"]),
]


def source_of(kernel: str) -> str:
    found = re.search(
        rf'extern "C" __global__ void {kernel}\(.*?\n}}\n', (KERNELS / "portable.cu").read_text(), re.S
    )
    assert found, kernel
    return found[0]


@cache
def _runtime() -> OpenCLRuntime:
    return OpenCLRuntime(0)


@cache
def _build(source: str) -> Any:
    kernel = re.sub(
        r"(const )?float \*", r"__global \g<0>", source.replace('extern "C" __global__', "__kernel")
    )
    return _runtime().build(_DIALECT + kernel)


def run(pair: Pair, side: str, inputs: dict[str, Array], source: str | None = None) -> Array:
    """The output buffer, which starts as NaN."""
    launch, runtime = getattr(pair, side), _runtime()
    program = _build(source or source_of(launch["kernel"]))
    hosts = [inputs.get(name, np.full(b["count"], np.nan, np.float32)) for name, b in pair.buffers.items()]
    buffers = [runtime.upload(host) for host in hosts]
    sizes = launch["grid"], launch["block"]
    runtime.launch(program, launch["kernel"], *sizes, [*buffers, *map(np.int32, pair.scalars)])
    return runtime.download(buffers[-1]).view(np.float32)


def draws(pair: Pair, seed: int) -> Iterator[dict[str, Array]]:
    """Ordinary, all negative and small values, and halves, which land on the kernels' thresholds."""
    generator = np.random.default_rng(seed)
    counts = {name: buffer["count"] for name, buffer in pair.buffers.items() if buffer["role"] == "input"}
    for shape in (lambda x: x, lambda x: -abs(x), lambda x: x / 300, lambda x: np.round(4 * x) / 2) * 3:
        yield {name: shape(generator.normal(size=count)).astype(np.float32) for name, count in counts.items()}


def agree(a: Array, b: Array) -> bool:
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-5))


@dataclass(frozen=True)
class Mutant:
    family: str
    edit: str
    source: str

    @property
    def pair(self) -> Pair:
        return PORTABLE[self.family]

    def prove(self, folder: Path) -> Proof | None:
        """None if it does not compile."""
        try:
            return self.pair.prove(folder, source_of(self.pair.reference["kernel"]) + self.source, seconds=20)
        except InputError as error:
            if "build failed" not in str(error):
                raise
            return None

    def contradicts(self, proof: Proof) -> bool:
        """Whether a real run shows the verdict to be wrong. Racy and stray kernels are not safe to run."""

        def outputs(inputs: dict[str, Array]) -> tuple[Array, Array]:
            return run(self.pair, "reference", inputs), run(self.pair, "candidate", inputs, self.source)

        if proof.verdict == "proved":
            return not all(agree(*outputs(inputs)) for inputs in draws(self.pair, 0))
        witness = proof.findings[0].witness
        inputs = next(draws(self.pair, 0))
        for name, cells in witness["inputs"].items():
            inputs[name][list(map(int, cells))] = list(cells.values())
        expected, got = (output[witness["index"]] for output in outputs(inputs))
        claimed = [float(witness[side]) for side in ("reference", "candidate")]
        return expected == got or not np.allclose(
            [expected, got], claimed, rtol=1e-3, atol=1e-5, equal_nan=True
        )


def can_be_checked(proof: Proof) -> bool:
    return proof.verdict == "proved" or proof.findings[0].kind == "output_differs"


def mutants(seed: int) -> Iterator[Mutant]:
    """Every single edit of every candidate, shuffled, and dealt from each family in turn."""
    piles = []
    for family, pair in PORTABLE.items():
        head, body = source_of(pair.candidate["kernel"]).split("\n", 1)
        pile = [
            Mutant(
                family,
                f"{m[0]!r} to {new!r} at {m.start()}",
                f"{head}\n{body[: m.start()]}{new}{body[m.end() :]}",
            )
            for pattern, replacements in _EDITS
            for m in re.finditer(pattern, body)
            for new in replacements
            if new != m[0]
        ]
        random.Random(seed).shuffle(pile)
        piles.append(pile)
    while piles:
        yield from (pile.pop() for pile in piles)
        piles = [pile for pile in piles if pile]
