import numpy as np
import pytest

from basalt_cert.diagnose.fingerprint import fingerprint
from tests.zoo.common import cut, flush, loaded


def adding(bits, rounding, order):
    def add(x, y):
        fraction, exponent = np.frexp(x + y)
        return np.ldexp(
            {"nearest": np.rint, "truncating": np.trunc}[rounding](fraction * 2.0**bits), exponent - bits
        )

    def total(terms):
        terms = list(np.moveaxis(terms.astype(np.float64), -1, 0))
        while len(terms) > 1:
            pairs = len(terms) // 2 if order == "pairwise" else 1
            terms = [add(terms[2 * i], terms[2 * i + 1]) for i in range(pairs)] + terms[2 * pairs :]
        return terms[0].astype(np.float32)

    return total


def traits(op, kernel):
    return fingerprint(loaded({op: kernel}), op, [])[f"{op}.float32"]


@pytest.mark.parametrize("op", ["reduce_sum", "matmul"])
@pytest.mark.parametrize("order", ["serial", "pairwise"])
@pytest.mark.parametrize("rounding", ["nearest", "truncating"])
@pytest.mark.parametrize("bits", [8, 11, 24])
def test_an_emulated_sum_is_read_back(op, bits, rounding, order):
    total = adding(bits, rounding, order)
    found = traits(op, total if op == "reduce_sum" else lambda a, b: total(a[:, None] * b.T))
    assert [found[name] for name in ("accumulator_bits", "rounding", "order", "input_bits")] == [
        bits,
        rounding,
        order,
        24,
    ]


@pytest.mark.parametrize(("products", "fused"), [(np.float64, "yes"), (np.float32, "no")])
def test_fma_is_seen(products, fused):
    total = adding(24, "nearest", "serial")
    assert traits("matmul", lambda a, b: total(a.astype(products)[:, None] * b.T))["fma"] == fused


def test_narrow_inputs_flushing_and_batch_dependence_are_seen():
    serial, pairwise = adding(24, "nearest", "serial"), adding(24, "nearest", "pairwise")
    plain = traits("reduce_sum", serial)
    assert (plain["subnormals"], plain["batch_invariant"]) == ("kept", "yes")
    assert traits("reduce_sum", lambda x: serial(cut(x, 11)))["input_bits"] == 11
    assert traits("reduce_sum", lambda x: serial(flush(x)))["subnormals"] == "flushed in inputs"
    assert traits("reduce_sum", lambda x: (serial if len(x) == 1 else pairwise)(x))["batch_invariant"] == "no"


def test_the_worst_error_is_in_ulps():
    def exp(x):
        return np.exp(x.astype(np.float64)).astype(np.float32)

    assert traits("exp", exp)["worst_ulp"] <= 0.5
    assert 14 < traits("exp", lambda x: cut(exp(x), 20))["worst_ulp"] <= 15.5
