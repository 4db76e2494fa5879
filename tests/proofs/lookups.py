"""Kernels that load at a random function of an input. Trying every input tells which are safe."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from basalt_cert.proofs.model import Proof
from tests.proofs.cases import given, launch, prove_source, result

_KEYS, _THREADS = 8, 4


@dataclass(frozen=True)
class Lookup:
    index: str  # of `k` and `t`, and the same in C as in Python
    width: int  # floats in the load
    slack: int  # cells after the furthest load

    def indices(self) -> list[int]:
        return [eval(self.index, {"k": k, "t": t}) for k, t in product(range(_KEYS), range(_THREADS))]

    @property
    def is_safe(self) -> bool:
        return self.slack >= 0 and all(at >= 0 and at % self.width == 0 for at in self.indices())

    def prove(self, folder: Path) -> Proof:
        vector = f"float{self.width}"
        source = f"""__global__ void one(const float *x, const int *keys, {vector} *y) {{
            int t = threadIdx.x, k = keys[t];
            y[t] = *(const {vector} *)(x + {self.index});
        }}"""
        buffers = {
            "x": given(max(self.indices()) + self.width + self.slack),
            "keys": given(_THREADS, "int32", min=0, max=_KEYS - 1),
            "y": result(_THREADS * self.width),
        }
        return prove_source(folder, source, buffers, kernel=launch("one", 1, _THREADS))


def _expression(generator: random.Random, depth: int) -> str:
    if not depth:
        return "k"
    operator = generator.choice(["+", "+", "-", "*", "*", "&", "|", "<<", ">>"])
    others = ["1", "2"] if operator in ("<<", ">>") else ["t", "k", "2", "3", "4", "6", "(4 * t)"]
    return f"({_expression(generator, depth - 1)} {operator} {generator.choice(others)})"


def lookups(seed: int) -> Iterator[Lookup]:
    generator = random.Random(seed)
    while True:
        index = _expression(generator, generator.randint(1, 3))
        lookup = Lookup(index, generator.choice([1, 2, 4]), generator.choice([-1, 0, 0, 64]))
        if max(lookup.indices()) > 0:
            yield lookup
