"""What a stack may declare about itself, and the model of its arithmetic that follows."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property

import msgspec
import numpy as np

from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.formats import FLOAT32, FORMATS, Array, Format, format_name, gamma

CHOICES = {
    "accumulator": tuple(FORMATS),
    "input_precision": ("float32", "tf32", "float16", "bfloat16"),
    "result_precision": ("float32", "float16", "bfloat16"),
    "subnormals": ("preserve", "flush"),
    "determinism": ("run_to_run", "bitwise", "none"),
    "algorithm": ("direct", "transform"),
    "nan": ("propagate", "mask", "raise"),
    "out_of_bounds": ("raise", "clamp", "wrap", "zero", "nan", "drop", "undefined"),
    "fp8_overflow": ("saturate", "nan", "inf"),
    "masked_row": ("zero", "nan", "mean"),
}
DECLARABLE_FUNCTIONS = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sigmoid",
    "tanh",
    "erf",
    "sin",
    "cos",
    "sqrt",
    "rsqrt",
    "reciprocal",  # and with it every division
)


@dataclass(frozen=True)
class Behaviour:
    """The declarations in force for one op and dtype."""

    accumulator: str = "float32"
    input_precision: str = "float32"
    subnormals: str = "preserve"
    determinism: str = "run_to_run"
    algorithm: str = "direct"
    nan: str = "propagate"
    out_of_bounds: str = "raise"
    fp8_overflow: str | None = None
    masked_row: str | None = None
    overwrites: str = ""  # the inputs that it may write to, with commas between
    result_precision: str = "float32"
    ulps: str = ""  # the accuracy of math functions in float32, as "exp=116,log=4030"

    @cached_property
    def weaker(self) -> list[str]:
        """The keys whose values are weaker than the default."""
        strict = self.strict
        return [key.name for key in fields(self) if getattr(self, key.name) != getattr(strict, key.name)]

    @cached_property
    def strict(self) -> "Behaviour":
        """The same, less every declaration that is weaker than the default."""
        return Behaviour(
            determinism="bitwise" if self.determinism == "bitwise" else "run_to_run",
            fp8_overflow=self.fp8_overflow,
            masked_row=self.masked_row,
        )


class Declaration(msgspec.Struct, frozen=True, omit_defaults=True):
    """One declared value, with where it was declared. No ops or dtypes means all of them."""

    key: str
    value: str
    source: str
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    sizes: dict[str, int] = {}  # it holds only where these axes have these sizes

    def covers(self, op: str, dtype: str) -> bool:
        is_named = not self.ops or any(fnmatchcase(op, pattern) for pattern in self.ops)
        return is_named and (not self.dtypes or dtype in self.dtypes)


def declared_value(key: str, value: object) -> str:
    """The proper spelling of `value`, if `key` may take it."""
    if key == "overwrites":
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if key == "ulps":
        return ",".join(f"{name}={ulps}" for name, ulps in _parsed_ulps(value).items())
    if key not in CHOICES:
        raise InputError(unknown("declaration", key, [*CHOICES, "overwrites", "ulps"]))
    if key in ("accumulator", "input_precision"):
        return format_name(str(value), CHOICES[key])
    if str(value).lower() not in CHOICES[key]:
        raise InputError(unknown(f"value of {key}", str(value), CHOICES[key]))
    return str(value).lower()


def _parsed_ulps(value: object) -> dict[str, int]:
    pairs = (
        value.items() if isinstance(value, dict) else (p.partition("=")[::2] for p in str(value).split(","))
    )
    found = {}
    for name, ulps in ((str(name).strip().lower(), str(ulps).strip()) for name, ulps in pairs):
        if name not in DECLARABLE_FUNCTIONS:
            raise InputError(unknown("function", name, DECLARABLE_FUNCTIONS))
        if not (ulps.isdecimal() and len(ulps) < 6):
            raise InputError(f"ulps: {name} needs a whole number below 100,000, not {ulps!r}")
        found[name] = int(ulps)
    return found


def behaviour_of(declarations: Iterable[Declaration], op: str, dtype: str) -> Behaviour:
    """The more specific declaration wins, and of two equally specific ones the later."""
    in_force = sorted(
        (d for d in declarations if d.covers(op, dtype)), key=lambda d: (bool(d.ops), bool(d.dtypes))
    )
    return replace(Behaviour(), **{d.key: d.value for d in in_force})


@dataclass(frozen=True)
class Arithmetic:
    """How much an honest kernel may round, given the format of its inputs and its declarations."""

    inputs: Format
    behaviour: Behaviour = Behaviour()

    @cached_property
    def working(self) -> Format:
        """The widest format that a kernel is asked to compute in."""
        return max(self.inputs, FLOAT32, key=lambda f: f.bits)

    @cached_property
    def accumulator(self) -> Format:
        return self._declared(self.behaviour.accumulator)

    @cached_property
    def results(self) -> Format:
        return self._declared(self.behaviour.result_precision)

    def _declared(self, name: str) -> Format:
        """The default of each declaration, float32, stands for no narrowing at all."""
        return FORMATS[name] if FORMATS[name].bits < FLOAT32.bits else self.working

    @cached_property
    def operands(self) -> Format:
        """The precision at which inputs enter the arithmetic."""
        return min(self.inputs, self._declared(self.behaviour.input_precision), key=lambda f: f.bits)

    @cached_property
    def flushes(self) -> bool:
        return self.behaviour.subnormals == "flush"

    @cached_property
    def step(self) -> float:
        """Relative error of one elementwise step, which may be rounded to the inputs' own format."""
        narrowed = 2 * self.operands.u if self.operands != self.inputs else 0
        return max(self.inputs.u, self.accumulator.u, narrowed)

    @cached_property
    def floor(self) -> float:
        """Absolute error of one elementwise step that underflows."""
        return max(self.underflow(self.inputs), self.underflow(self.accumulator))

    def underflow(self, into: Format) -> float:
        """Absolute error of a rounding that underflows in that format."""
        return into.tiny if self.flushes else into.least

    def summing(self, additions: float) -> float:
        """Relative error of that many additions. Matrix units truncate, so narrow inputs are charged 2u."""
        return gamma(additions, self.accumulator.u * (1 if self.operands == self.working else 2))

    def function(self, ulps_float32: int, ulps_half: int, *names: str) -> float:
        """Relative error of a math function: by OpenCL's limits, or as declared for any of those names."""
        usual = 2 * self.inputs.u * (ulps_float32 if self.inputs == self.working else ulps_half)
        return max(usual, self.declared_error(*names)) if names else usual

    def declared_error(self, *names: str) -> float:
        """Relative, of the least accurate of those functions, or of all."""
        if not self.behaviour.ulps:
            return 0.0
        declared = _parsed_ulps(self.behaviour.ulps)
        return 2 * FLOAT32.u * max((declared.get(name, 0) for name in names or declared), default=0)

    def slack(self, x: Array) -> Array:
        """How far the declarations let each input move before it is used."""
        moved = np.zeros(x.shape)
        if self.operands != self.inputs:
            moved = np.where(np.isfinite(x) & (self.operands.round(x) != x), self.operands.ulp(x), 0)
        if self.flushes:
            moved = np.where(self.inputs.is_subnormal(x), np.maximum(np.abs(x), moved), moved)
        return moved
