"""The ops that treat each value on its own."""

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics import primitives
from basalt_cert.numerics.bounded.value import stored, trace
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FORMATS, FP8_DTYPES, Array, storage, wide
from basalt_cert.ops.drafts import Draft, Probe, Probes, Values, probe
from basalt_cert.ops.expected import Expected, Question, expected_of
from basalt_cert.ops.shipped.define import rowwise
from basalt_cert.ops.shipped.row_probes import SELECTIONS, SOFTMAXES, subnormal_exponentials

_EXP: Probes = {
    "minus_inf_runs": SOFTMAXES["minus_inf_runs"],
    "subnormal_results": Probe(subnormal_exponentials),
}
TANH_FORM = "The tanh form of GELU stands in for the exact one."
_GELU: Probes = dict(SELECTIONS)
_CAST: Probes = {"subnormal_inputs": SELECTIONS["subnormal_inputs"]}


@probe("whole_range", _EXP)
def exp_range(draft: Draft) -> Values:
    """Arguments from all over the range in which the result is a normal number."""
    reach = 0.68 * draft.format.min_exponent
    return {"x": draft.draws.uniform(draft.shape("x"), reach, -reach)}


@probe("overflow", _EXP)
def exp_overflow(draft: Draft) -> Values:
    return {"x": np.resize([100.0, -200.0, 1.0, 3000.0, -60000.0], draft.shape("x"))}


@probe("smallest_normals", _GELU, _CAST)
def small_normals(draft: Draft) -> Values:
    tiny = max(draft.format.tiny, FORMATS.get(draft.variant.get("dtype", ""), draft.format).tiny)
    return {"x": tiny * draft.draws.integers(draft.shape("x"), 4, 8)}


@probe("exact.ties", _CAST)
def ties(draft: Draft) -> Values:
    """Values halfway between two numbers of the target format, and their nearest neighbours."""
    shape, target = draft.shape("x"), FORMATS[draft.variant["dtype"]]
    grid = target.round(np.ldexp(draft.draws.uniform(shape, 1, 2), draft.draws.integers(shape, -4, 6)))
    halfway = grid + target.ulp(grid) / 2
    nudged = halfway + draft.format.ulp(halfway) * np.resize([0, 0, 1, -1], shape)
    return {"x": nudged * draft.draws.signs(shape)}


@probe("overflow", _CAST)
def cast_overflow(draft: Draft) -> Values:
    """Values on both sides of the largest number of the target format."""
    shape, largest = draft.shape("x"), FORMATS[draft.variant["dtype"]].largest
    sizes = np.minimum(largest * np.resize([2, 1, 0.5, 1.0001, 1.2, 16], shape), draft.format.largest)
    return {"x": sizes * draft.draws.signs(shape)}


@probe("subnormal_results", _CAST, subnormal=True)
def subnormal_in_the_target(draft: Draft) -> Values:
    shape = draft.shape("x")
    return {
        "x": FORMATS[draft.variant["dtype"]].tiny
        * draft.draws.uniform(shape, 0, 1)
        * draft.draws.signs(shape)
    }


@rowwise(homogeneous={"x": 1}, probes=SELECTIONS)
def relu(x: Any) -> Any:
    return np.maximum(x, 0)


@rowwise("fuses", probes=_GELU, mistakes={TANH_FORM: primitives.gelu_tanh})
def gelu(x: Any) -> Any:
    return primitives.gelu(x)


@rowwise(probes=_EXP)
def exp(x: Any) -> Any:
    return np.exp(x)


def _targets(dtype: str) -> dict[str, dict[str, str]]:
    targets = [dtype] if dtype in FP8_DTYPES else [other for other in DTYPES if other != dtype]
    return {target: {"dtype": target} for target in targets}


def _expect_cast(x: Array, dtype: str) -> Expected:
    """Nearest, ties to even. Past the largest number of an fp8 format, there are two legal answers."""
    how, target, x = trace().how, FORMATS[dtype], wide(x)
    rounded = target.round(x)
    beyond = np.abs(rounded) > target.largest

    def overflowing_to(limit: float) -> Expected:
        exact = expected_of(stored(np.where(beyond, np.copysign(limit, x), rounded), dtype))
        return replace(exact, roundoff=np.where(how.inputs.is_subnormal(x), how.slack(x), 0.0))

    if dtype not in FP8_DTYPES or not beyond.any():
        return overflowing_to(np.inf)
    special = "inf" if target.has_infinity else "nan"
    usual = overflowing_to(float(special))
    # Converters that saturate finite values differ on whether Inf saturates too.
    saturated = replace(overflowing_to(target.largest), unjudged=np.isinf(x))
    return replace(usual, question=Question(f"fp8_overflow.{dtype}", {special: usual, "saturate": saturated}))


@rowwise(
    inputs={"dtype": ["float16"]},
    homogeneous={"x": 1},
    dtypes=DTYPES + FP8_DTYPES,
    formats=dict.fromkeys(FP8_DTYPES, FLOAT32.name),  # Its fp8 checks are of casts from float32 to fp8.
    own_variants=_targets,
    expect=_expect_cast,
    probes=_CAST,
)
def cast(x: Any, dtype: str) -> Any:
    return x.astype(storage(dtype))
