from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basalt_cert.contract.case import parse_case
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.numerics.formats import is_real, wide
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.covering import cover
from basalt_cert.ops.domain import parse_domain
from basalt_cert.ops.shipped.real_sizes import HEAD_SIZES, ROWS
from basalt_cert.stacks.model import Form

CONTRACTS = {contract.id: contract for contract in shipped_contracts()}


def planned(contract, op, **choices):
    return cases_of(CONTRACTS[contract], shipped_ops()[op], "float16", Choices("standard", 1, **choices))


def pairs_in(rows):
    return {pair for row in rows for pair in combinations(enumerate(row), 2)}


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5))
def test_a_covering_array_has_every_pair(counts):
    assert pairs_in(cover(counts)) == pairs_in(product(*map(range, counts)))


def test_a_covering_array_leaves_out_only_the_pairs_that_cost_too_much():
    rows = cover([4, 4, 3], lambda row: 10 ** (row[0] + row[1]), usual=10, most=10**4)
    assert {row[:2] for row in rows} == {(a, b) for a, b in product(range(4), repeat=2) if a + b <= 4}


def test_every_count_of_queries_meets_every_head_size():
    reached = {(case.sizes["S"], case.sizes["D"]) for case in planned("C-CMP-03", "attention")}
    assert reached >= set(product(ROWS, HEAD_SIZES))


@pytest.mark.parametrize("contract", ["C-PRC-01", "C-CMP-03", "C-EXC-01"])
def test_cases_move_inside_a_domain_and_stay_as_many(contract):
    form = Form.of(shipped_ops()["sdpa"])
    said = {"D": [64, 128], "S": {"multiple_of": 128, "max": 8192}, "T": "S", "causal": [True]}
    inside = planned(
        contract, "sdpa", domain=parse_domain(said | {"layouts": ["dense"]}, form.axes, form.parameters)
    )
    assert len(inside) >= 0.95 * len(planned(contract, "sdpa"))
    assert {
        (c.sizes["S"] % 128, c.sizes["T"] - c.sizes["S"], c.parameters["causal"], c.layout) for c in inside
    } == {(0, 0, True, "dense")}
    assert {case.sizes["D"] for case in inside} == {64, 128}
    assert len({case.sizes["S"] for case in inside}) > 1


def test_a_shape_that_is_asked_for_meets_every_probe():
    shape = {"H": 8, "S": 4, "T": 4096, "D": 128}
    cases = planned("C-PRC-02", "attention", shapes=(shape,))
    assert {case.probe for case in cases if case.sizes == shape} >= {"far_logits", "masked_giants"}


@pytest.mark.parametrize("contract", CONTRACTS.values(), ids=CONTRACTS)
def test_an_id_gives_its_case_back_and_inputs_fit_the_signature(contract):
    for op, dtype in checks_of(contract, shipped_ops()):
        for case in cases_of(contract, op, dtype, Choices("quick", 3))[::7]:
            assert parse_case(case.id, shipped_ops()).id == case.id
            for operand, arg in zip(op.operands, case.inputs(), strict=True):
                if operand.limits and not case.probe.startswith("index"):
                    low, high = (limit(case.sizes) for limit in operand.limits)
                    assert low <= arg.min() <= arg.max() <= high, case.id


def values_of(probe, op):
    cases = [case for contract in CONTRACTS for case in planned(contract, op) if case.probe == probe]
    return [wide(arg) for case in cases for arg in case.inputs()[:1] if is_real(arg)]


def test_the_probes_give_the_values_that_models_produce():
    assert any(x.max() < -50_000 for x in values_of("extreme_logits", "softmax"))
    assert any(
        x.shape[1] > 24_000 and np.isneginf(x[:, :4096]).all(1).any()
        for x in values_of("minus_inf_runs", "softmax")
    )
    assert any((~x.any(axis=1)).any() and x.any() for x in values_of("zero_blocks", "quantize_fp8"))
    assert any(np.abs(x).max() > 100 * np.median(np.abs(x)) for x in values_of("outliers", "rmsnorm"))
    assert any((x == x.max(1, keepdims=True)).sum(1).min() > 8 for x in values_of("ties", "topk"))
    assert any(
        ((np.exp(x[x < 12]) > 63_000) & (np.exp(x[x < 12]) < 65_504)).any() for x in values_of("edges", "exp")
    )
