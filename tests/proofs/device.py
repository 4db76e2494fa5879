"""Really runs portable.cu's kernels, and mutants of them, on the OpenCL device."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from basalt_cert.devices.opencl import OpenCLRuntime
from basalt_cert.errors import InputError
from basalt_cert.numerics.formats import Array
from basalt_cert.proofs.model import Proof
from basalt_cert.proofs.ptx.prove import prove
from tests.proofs.cases import KERNELS, PORTABLE, Pair

_DIALECT = """
#define __shared__ __local
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define blockDim ((uint2)(get_local_size(0), get_local_size(1)))
#define gridDim ((uint2)(get_num_groups(0), get_num_groups(1)))
#define ORDERED(index, count) (BACKWARDS ? count - (uint2)(1, 1) - index : index)
#define threadIdx ORDERED((uint2)(get_local_id(0), get_local_id(1)), blockDim)
#define blockIdx ORDERED((uint2)(get_group_id(0), get_group_id(1)), gridDim)
#define SOIL(a) for (int j = 0; j < sizeof(a) / 4; j++) ((__local float *)a)[j] = JUNK; __syncthreads();
""" + "".join(f"#define {name}f {name}\n" for name in ("exp", "fmax", "fmin", "fabs", "sqrt", "rsqrt"))
_SECONDS = 3  # Some mutants never end.
_MARGIN = 64  # cells before and after each buffer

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


@dataclass(frozen=True)
class Conditions:
    """What a safe kernel cannot notice. The device runs threads in order, from barrier to barrier."""

    backwards: bool = False
    junk: float = np.nan  # in all memory that is not an input, and round each buffer


@cache
def _build(source: str, conditions: Conditions) -> Any:
    head, body = source.replace('extern "C" __global__', "__kernel").split("\n", 1)
    margins = "".join(f"{name} += {_MARGIN};" for name in re.findall(r"\*(\w+)", head))
    head = re.sub(r"(const )?float \*", r"__global \g<0>", head)
    body = re.sub(r"__shared__ float (\w+).*;", r"\g<0> SOIL(\1)", body)
    defines = f"#define BACKWARDS {int(conditions.backwards)}\n#define JUNK {str(conditions.junk).upper()}\n"
    return _runtime().build(f"{defines}{_DIALECT}{head}{margins}\n{body}")


def run_all(
    pair: Pair, side: str, inputs: dict[str, Array], sources: dict[str, str], conditions: Conditions
) -> dict[str, Array]:
    """Each buffer afterwards, with its margins. `sources` replaces kernels, by their names."""
    runtime, buffers = _runtime(), {}
    for name, buffer in pair.buffers.items():
        cells = inputs.get(name, np.full(buffer["count"], conditions.junk, np.float32))
        buffers[name] = runtime.upload(np.pad(cells, _MARGIN, constant_values=conditions.junk))
    for launch in pair.launches(side):
        kernel, args = launch["kernel"], [buffers[a] if a in buffers else np.int32(a) for a in launch["args"]]
        program = _build(sources.get(kernel) or source_of(kernel), conditions)
        runtime.launch(program, kernel, launch["grid"], launch["block"], args)
    return {name: runtime.download(buffer).view(np.float32) for name, buffer in buffers.items()}


def run(pair: Pair, side: str, inputs: dict[str, Array], sources: dict[str, str] | None = None) -> Array:
    """The output buffer, which starts as NaN."""
    return run_all(pair, side, inputs, sources or {}, Conditions())[list(pair.buffers)[-1]][_MARGIN:-_MARGIN]


def source_for(pair: Pair, sources: dict[str, str]) -> str:
    kernels = [launch["kernel"] for side in ("reference", "candidate") for launch in pair.launches(side)]
    return "".join(sources.get(kernel) or source_of(kernel) for kernel in kernels)


def draws(pair: Pair, seed: int) -> Iterator[dict[str, Array]]:
    """Ordinary, all negative and small values, and halves, which land on the kernels' thresholds."""
    generator = np.random.default_rng(seed)
    counts = {name: buffer["count"] for name, buffer in pair.buffers.items() if buffer["role"] == "input"}
    for shape in (lambda x: x, lambda x: -abs(x), lambda x: x / 300, lambda x: np.round(4 * x) / 2) * 3:
        yield {name: shape(generator.normal(size=count)).astype(np.float32) for name, count in counts.items()}


def agree(a: Array, b: Array, equal_nan: bool = False) -> bool:
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=equal_nan))


@dataclass(frozen=True)
class Mutant:
    family: str
    edit: str
    sources: dict[str, str]  # of the kernel that was changed

    @property
    def pair(self) -> Pair:
        return PORTABLE[self.family]

    def prove(self, folder: Path, kind: str = "equivalence") -> Proof | None:
        """None if it does not compile."""
        try:
            return prove(self.pair.write(folder, source_for(self.pair, self.sources), kind), _SECONDS)
        except InputError as error:
            if "build failed" not in str(error):
                raise
            return None

    def is_unsafe(self) -> bool:
        """Whether real runs show a race, a stray access or a use of unwritten memory."""
        both = Conditions(junk=123.0), Conditions(backwards=True, junk=-77.0)
        for inputs in islice(draws(self.pair, 0), 4):
            runs = [run_all(self.pair, "candidate", inputs, self.sources, each) for each in both]
            for first, second in zip(*(run.values() for run in runs), strict=True):
                untouched = (first == both[0].junk) & (second == both[1].junk)
                if not (untouched[:_MARGIN].all() and untouched[-_MARGIN:].all()):
                    return True
                if not agree(first[~untouched], second[~untouched], equal_nan=True):
                    return True
        return False

    def contradicts(self, proof: Proof) -> bool:
        """Whether a real run shows the verdict to be wrong. Racy and stray kernels are not safe to run."""

        def outputs(inputs: dict[str, Array]) -> tuple[Array, Array]:
            return run(self.pair, "reference", inputs), run(self.pair, "candidate", inputs, self.sources)

        if proof.kind == "safety":
            return self.is_unsafe()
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


def edits(body: str, table: list[tuple[str, list[str]]] = _EDITS) -> Iterator[tuple[str, str]]:
    """Each single edit: what it is, and the text after it."""
    for pattern, replacements in table:
        for m in re.finditer(pattern, body):
            for new in (new for new in replacements if new != m[0]):
                yield f"{m[0]!r} to {new!r} at {m.start()}", body[: m.start()] + new + body[m.end() :]


def mutants(seed: int) -> Iterator[Mutant]:
    """Every single edit of every candidate, shuffled, and dealt from each family in turn."""
    piles = []
    for family, pair in PORTABLE.items():
        pile = []
        for kernel in (launch["kernel"] for launch in pair.launches("candidate")):
            head, body = source_of(kernel).split("\n", 1)
            pile += [Mutant(family, edit, {kernel: f"{head}\n{text}"}) for edit, text in edits(body)]
        random.Random(seed).shuffle(pile)
        piles.append(pile)
    while piles:
        yield from (pile.pop() for pile in piles)
        piles = [pile for pile in piles if pile]
