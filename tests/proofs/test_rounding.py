"""Results that are equal over the reals, but that rounding decides."""

import pytest

from tests.proofs.cases import given, launch, outcome, prove_source, result

COUNT = "__half c = 0; for (int j = 0; j < n; j++) c = __hadd(c, __float2half(1));"
COUNT_SOME = "__half c = 0; for (int j = 0; j < n; j++) c = __hadd(c, __float2half(a > 0));"
CASES = [
    ("int", "a / d", "a * (1 / d)", "unknown rounding"),
    ("int", "a / d", "__fdividef(a, d)", "unknown rounding"),
    ("int", "(a + b) + d > 0", "a + (b + d) > 0", "unknown rounding"),
    ("int", "__float_as_int(-a)", "__float_as_int(0 - a)", "unknown rounding"),
    ("int", "a * d + b", "b + d * a", "proved"),
    ("int", "a * 2", "a + a", "proved"),
    ("int", "fmaxf(fmaxf(a, b), d) * d", "fmaxf(a, fmaxf(b, d)) * d", "proved"),
    ("int", "3", "__fdividef(3 * d, d)", "refused not_modelled"),
    ("int", "n", f"{COUNT} *y = __half2float(c);", "refuted output_differs"),
    ("float", "floorf(a / d)", "floorf(a * (1 / d))", "unknown rounding"),
    ("float", "a / d >= 1 ? a : b", "a * (1 / d) >= 1 ? a : b", "unknown rounding"),
    ("float", "__fadd_rd(a, b)", "__fadd_ru(a, b)", "unknown rounding"),
    ("float", "n", f"{COUNT} *y = __half2float(c);", "unknown rounding"),
    ("float", "a > 0 ? n : 0", f"{COUNT_SOME} *y = __half2float(c);", "unknown rounding"),
    ("float", "copysignf(b, a)", "a < 0 ? -fabsf(b) : fabsf(b)", "unknown rounding"),
    ("float", "copysignf(1, -a)", "copysignf(1, 0 - a)", "unknown rounding"),
    ("float", "fabsf(a)", "copysignf(a, __fmul_rn(d - 41, -n))", "refuted output_differs"),
    ("float", "a", "copysignf(fabsf(a), a)", "proved"),
    ("float", "fmaxf(a / d + b, 0)", "float v = b + a * (1 / d); *y = v > 0 ? v : 0;", "proved"),
    ("float", "fmaxf(a / d + b, 0)", "float v = b + a * (1 / d); *y = v * (v > 0);", "proved"),
]


@pytest.mark.parametrize(("type_", "reference", "candidate", "expected"), CASES)
def test_verdicts(type_, reference, candidate, expected, tmp_path):
    source = "#include <cuda_fp16.h>\n" * ("half" in candidate)
    for name, body in (("one", reference), ("two", candidate)):
        source += f"""__global__ void {name}(const float *x, {type_} *y, float d, int n) {{
            float a = x[0], b = x[1];
            {body if ";" in body else f"*y = {body};"}
        }}"""
    sides = {
        side: launch(name, args=["x", "y", 41.0, 2500])
        for side, name in (("reference", "one"), ("candidate", "two"))
    }
    proof = prove_source(tmp_path, source, {"x": given(2), "y": result(1, f"{type_}32")}, **sides)
    assert outcome(proof) == expected, proof.summary
