"""Draws a program, and writes it as source for a library. The source needs nothing but that library."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FLOAT32, Array
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import Kind, Operand
from basalt_cert.trials.generated.steps import STEPS, Shape
from basalt_cert.trials.limits import Standard
from basalt_cert.trials.trial import Attempt, Trial, digest_of

_NUMPY = """import numpy as np


def windows(x, size):
    rows, columns = (np.add.outer(range(length - size + 1), range(size)) for length in x.shape[2:])
    return x[:, :, rows.astype(int)[:, None, :, None], columns.astype(int)[None, :, None, :]]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def reference({names}):
{body}
    return x
"""
_RUNS = {
    "torch": """import torch
from torch.nn import functional as F


def program({names}):
{body}
    return x


def run(*arrays):
    torch.compiler.reset()
    return torch.compile(program, fullgraph=True)(*(torch.from_numpy(a).to({device!r}) for a in arrays)).cpu()
""",
    "jax": """import jax


def program({names}):
    from jax import numpy as np

{body}
    return x


def run(*arrays):
    kind, _, index = {device!r}.partition(":")
    return jax.jit(program)(*jax.device_put(arrays, jax.local_devices(backend=kind)[int(index or 0)]))
""",
}
_ONNX = """import onnx

PROGRAM = \"""<ir_version: 10, opset_import: ["" : 18]>
program (float{shape} x0) => (float[a, b, c, d] {result}) {{
{body}
}}\"""


def model_of(weights):
    model = onnx.parser.parse_model(PROGRAM)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, {weights}))
    return model.SerializeToString()


def run(x, *weights):
{run}
"""
_ONNX_RUNS = {
    "onnxruntime": """    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    providers = [each for each in ort.get_available_providers() if each.lower().startswith({kind!r})]
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(model_of(weights), options, providers).run(None, {{"x0": x}})[0]""",
    "openvino": """    import sys

    sys.modules["openvino_telemetry"] = None  # so that it reports nothing
    import openvino as ov

    core, hints = ov.Core(), {{"EXECUTION_MODE_HINT": "ACCURACY"}}
    return core.compile_model(core.read_model(model_of(weights), b""), {kind!r}.upper(), hints)(x)[0]""",
}
_MAIN = """

if __name__ == "__main__":
    arrays = [np.array(each, np.float32) for each in {arrays}]
    found, expected = np.asarray(run(*arrays)), reference(*(each.astype(np.float64) for each in arrays))
    assert found.shape == expected.shape, (found.shape, expected.shape)
    cell = {cell}
    assert abs(found[cell] - expected[cell]) <= {bound!r}, (found[cell], expected[cell])
"""
Step = tuple[str, int]  # an op, and its small number


@dataclass(frozen=True)
class Program:
    id: str
    seed: int
    shape: Shape
    steps: tuple[Step, ...]
    given: tuple[Array, ...] = field(default=(), compare=False)  # in place of drawn arguments
    is_everyday: bool = True

    @cached_property
    def _shapes(self) -> list[Shape]:
        """Of the input, and after each step."""
        if not self.steps:
            return [self.shape]
        shapes = Program(self.id, self.seed, self.shape, self.steps[:-1])._shapes
        (name, k), x = self.steps[-1], np.zeros(shapes[-1], np.float32)
        weight = STEPS[name].weight
        w = np.zeros(weight(x.shape, k), np.float32) if weight else None
        line = STEPS[name].numpy.format(*x.shape, k=k)
        names = _executed(_NUMPY.format(names="x, y, w", body=f"    x = {line}"))
        return [*shapes, names["reference"](x, x, w).shape]

    @property
    def is_valid(self) -> bool:
        return all(min(shape[2:]) > 1 and np.prod(shape) <= 1 << 14 for shape in self._shapes)

    @cached_property
    def _weights(self) -> dict[str, Shape]:
        return {
            f"w{place}": weight(self._shapes[place], k)
            for place, (name, k) in enumerate(self.steps)
            if (weight := STEPS[name].weight)
        }

    @cached_property
    def args(self) -> tuple[Array, ...]:
        """Sixteenths, so that a script can list them."""
        if self.given:
            return self.given
        shapes, draws = [self.shape, *self._weights.values()], Draws(f"{self.id}/values")
        values = [draws.normal(shape) / (2 if place else 1) for place, shape in enumerate(shapes)]
        return tuple(np.asarray((np.floor(each * 16) + 0.5) / 16, np.float32) for each in values)

    def _earlier(self, place: int) -> int:
        return max((n for n in range(place) if self._shapes[n] == self._shapes[place]), default=place)

    def _in_python(self, library: str) -> dict[str, str]:
        lines = []
        for place, (name, k) in enumerate(self.steps):
            text = getattr(STEPS[name], library) or STEPS[name].numpy
            text = re.sub(r"\by\b", f"x{self._earlier(place)}", text.format(*self._shapes[place], k=k))
            text = re.sub(r"\bw\b", f"w{place}", text)
            lines += [f"x{place} = x", *f"x = {text}".split("; ")]
        used = [
            line
            for line in lines
            if not re.fullmatch(r"x\d+ = x", line) or "".join(lines).count(line[:-4]) > 1
        ]
        return {"names": ", ".join(["x", *self._weights]), "body": "\n".join(f"    {line}" for line in used)}

    def _in_onnx(self) -> str:
        lines = []
        for place, (name, k) in enumerate(self.steps):
            text = STEPS[name].onnx.format(*self._shapes[place], k=k).replace("x = ", "next = ")
            names = {
                "x": f"x{place}",
                "next": f"x{place + 1}",
                "y": f"x{self._earlier(place)}",
                "w": f"w{place}",
            }
            for old, new in names.items():
                text = re.sub(rf"\b{old}\b", new, text)
            lines += re.sub(r"\b_(\w)\b", rf"s{place}_\1", text).split("; ")
        return "\n".join(f"    {line}" for line in lines)

    def source(self, library: str, device: str) -> str:
        """It defines `run`. The reference is not in it."""
        if library in _RUNS:
            return _RUNS[library].format(device=device, **self._in_python(library))
        run = _ONNX_RUNS[library].format(kind=device.partition(":")[0])
        parts = {"shape": list(self.shape), "result": f"x{len(self.steps)}", "weights": list(self._weights)}
        return _ONNX.format(body=self._in_onnx(), run=run, **parts)

    def script(self, library: str, device: str, cell: tuple[int, ...], bound: float) -> str:
        main = _MAIN.format(arrays=[each.tolist() for each in self.args], cell=cell, bound=bound)
        return f"{_NUMPY.format(**self._in_python('numpy'))}\n\n{self.source(library, device)}{main}"

    @cached_property
    def _op(self) -> Op:
        return Op(
            "program",
            tuple(Operand(name, Kind.REAL) for name in ("x", *self._weights)),
            _executed(_NUMPY.format(**self._in_python("numpy")))["reference"],
            friendly={},
            roles=(),
            traits=frozenset([Trait.FUSES]),
            is_users=True,
            by_replays=True,
        )

    def standard(self, behaviour: Behaviour) -> Standard:
        return Standard(self._op, Arithmetic(FLOAT32, behaviour), inputs=Inputs.REAL)

    @np.errstate(all="ignore")
    def trial(self) -> Trial:
        expected = self.standard(Behaviour()).expectation(self.args)
        return Trial(
            (Attempt(self.args),), (expected,), not expected.lets_zeros_through(), digest=digest_of(self.args)
        )

    def with_steps(self, steps: Sequence[Step]) -> "Program":
        return Program(self.id, self.seed, self.shape, tuple(steps))

    def from_step(self, first: int) -> "Program":
        """Its input is what the steps before that one give."""
        head = self.with_steps(self.steps[:first])
        used = 1 + len(head._weights)
        x = np.array(head._op.reference(*self.args[:used]), np.float32, order="C")
        return Program(self.id, self.seed, x.shape, self.steps[first:], (x, *self.args[used:]))


def _executed(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(source, names)
    return names


def drawn_program(id: str, seed: int) -> Program:
    """Of 2 to 10 ops. Three times in four, the next is one that compilers fuse with the last."""
    draws = Draws(id)

    def pick(items: Sequence[Any]) -> Any:
        return items[int(draws.integers((1,), 0, len(items))[0])]

    program = Program(id, seed, (pick([1, 2]), pick([2, 3, 4, 16]), pick([5, 8, 17]), pick([6, 8, 17])), ())
    length = pick(range(2, 11))
    while len(program.steps) < length:
        fused = [
            name for name, step in STEPS.items() for last, _ in program.steps[-1:] if last in step.follows
        ]
        name = pick(fused if fused and pick(range(4)) else list(STEPS))
        if (longer := program.with_steps([*program.steps, (name, pick([1, 2]))])).is_valid:
            program = longer
    return program
