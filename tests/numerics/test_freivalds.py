import logging

import numpy as np
import pytest
import torch

from basalt_cert import check_matmul, guard
from tests.numerics.products import KINDS, honest_product
from tests.support import ROOT


def product(m=96, k=200, n=80, batch=()):
    dice = np.random.default_rng(1)
    a, b = dice.standard_normal((*batch, m, k), np.float32), dice.standard_normal((k, n), np.float32)
    return a, b, a @ b


def test_a_cell_wrong_by_a_fifth_is_located_in_a_large_product():
    a, b, c = product(4096, 2048, 1024)
    assert check_matmul(a, b, c, seed=0).ok
    for seed in range(8):
        cell, wrong = (511 * seed, 1023 - 100 * seed), c.copy()
        wrong[cell] += 0.2 * (-1) ** seed
        result = check_matmul(a, b, wrong, seed=seed)
        assert (result.ok, result.cells) == (False, [cell])
        assert result.sensitivity < 0.3  # It holds for every cell, so the longest row and column set it.


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_honest_products_are_not_accused(kind, dtype):
    for seed in range(6):
        assert check_matmul(*honest_product(kind, dtype, seed), seed=seed).cells == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_batched_torch_product_names_the_batch_too(dtype):
    a, b = (torch.from_numpy(x).to(dtype) for x in product(batch=(3,))[:2])
    c = a @ b
    c[2, 5, 7] += 50
    assert check_matmul(a, b, c, seed=0).cells == [(2, 5, 7)]


def test_errors_that_cancel_in_a_row_are_both_found():
    a, b, c = product()
    c[4, 1:3] += [1, -1]
    assert check_matmul(a, b, c, seed=0).cells == [(4, 1), (4, 2)]


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_inf_must_be_just_where_they_belong(special):
    a, b, _ = product()
    a[3, 0] = special
    c = a @ b
    assert check_matmul(a, b, c).ok
    c[3, 9], c[8, 2] = 0, special
    assert check_matmul(a, b, c).cells == [(3, 9), (8, 2)]


def test_narrow_inputs_pass_only_when_declared():
    a, b, _ = product(k=16)
    c = a.astype(np.float16).astype(np.float32) @ b
    assert not check_matmul(a, b, c).ok
    assert check_matmul(a, b, c, declares={"input_precision": "tf32"}).ok


def test_arrays_that_do_not_fit_are_refused():
    a, b, c = product()
    tensors = [torch.from_numpy(x) for x in (a, b)]
    for args, cause in [
        ((a, b, c.T), "shapes"),
        ((a, b, c.astype(np.float16)), "one dtype"),
        ((*tensors, c), "one library"),
        ([x.astype(np.int32) for x in (a, b, c)], "int32"),
    ]:
        with pytest.raises(ValueError, match=cause):
            check_matmul(*args)


def test_the_oracle_kind_judges_a_contract(kcert):
    example = (ROOT / "examples/contracts/X-BIG-01.toml").read_text()
    kcert.write("narrower.toml", example.replace("N = [64, 2047]", "N = [64, 127]"))
    options = "--contracts=narrower.toml", "--contract=X-BIG-01", "--no-audit"
    assert kcert.judge("def matmul(a, b): return a @ b", *options).status == 0
    faulty = "def matmul(a, b):\n    c = a @ b\n    c[-1, -1] += len(a) > 1000\n    return c"
    assert kcert.judge(faulty, *options).checks("fail")


class Corrupting(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.addmm.default:
            result[1, 2] += 1
        return result


def train_step():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.GELU(), torch.nn.Linear(48, 8))
    model(torch.randn(32, 64)).sum().backward()
    return model[0].weight.grad


def test_the_guard_checks_both_passes_and_changes_nothing():
    with guard(budget=float("inf")) as counts:
        guarded = train_step()
    assert (counts.checked, counts.faults) == (5, 0)
    assert torch.equal(guarded, train_step())


def test_the_guard_reports_to_a_callback_or_the_log(caplog):
    faults = []
    with Corrupting(), guard(faults.append, budget=float("inf")):
        train_step()
    assert [fault.check.cells for fault in faults] == [[(1, 2)]] * 2
    with Corrupting(), guard(budget=float("inf")), caplog.at_level(logging.ERROR):
        train_step()
    assert "(1, 2)" in caplog.text


def test_the_guard_stops_checking_when_its_budget_is_spent():
    with guard(budget=1e-9) as counts:
        train_step()
    assert (counts.seen, counts.checked) == (5, 1)


def test_its_promise_holds_near_overflow_and_with_badly_scaled_rows():
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    assert not check_matmul(1e18 * a, 1e18 * b, np.full((1024, 1024), np.nan, np.float32)).ok
    a[3] *= 100
    b[:, 7] *= 100
    c = a @ b
    c[3, 7] += 300
    result = check_matmul(a, b, c)
    assert result.cells == [(3, 7)] or result.sensitivity > 300


def test_it_has_no_conclusion_where_zeros_would_pass_and_has_one_where_they_are_right():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 200_000), np.float32)
    blind = check_matmul(a, b.T, np.zeros((8, 8), np.float32))
    assert (blind.ok, blind.cells, check_matmul(a, b.T, a @ b.T).ok) == (False, [], True)
    left, right = np.hstack([a[:, :64], a[:, :64]]), np.vstack([b.T[:64], -b.T[:64]])
    assert check_matmul(left, right, left @ right).ok


@pytest.mark.parametrize(("kind", "has_suspects"), [("normal", False), ("positive", True)])
def test_roundoff_on_a_result_that_cancels_holds_whichever_rows_are_recomputed(kind, has_suspects):
    dice = np.random.default_rng(0)
    a, b = (KINDS[kind](dice, shape).astype(np.float32) for shape in ((400, 64), (64, 50)))
    a, b = np.hstack([a, a]), np.vstack([b, -b])
    c = sum(np.outer(column, row) for column, row in zip(a.T, b, strict=True))  # Alike on every machine.
    results = [check_matmul(a, b, c, seed=seed) for seed in range(200)]
    assert any(result.rows_recomputed for result in results) == has_suspects
    assert all(results)


def test_a_lost_row_inside_the_bound_is_no_conclusion_beside_other_suspects_too():
    a, b, c = product(8, 200_000, 8)
    c[0] = 0
    c[1] += 5
    result = check_matmul(a, b, c, seed=0)
    assert (result.rows_recomputed, result.cells, result.conclusive) == (2, [], False)


def test_zeros_do_not_hold_for_a_small_result_that_is_more_than_roundoff():
    a, b, _ = product(8, 2000, 8)
    a, b = np.hstack([a, a]), np.vstack([b, np.float32(-0.999) * b])
    assert check_matmul(a, b, a @ b, seed=0).ok
    assert not check_matmul(a, b, np.zeros((8, 8), np.float32), seed=0).conclusive


def test_results_that_round_to_zero_hold():
    a, b = ((x * 2.0**-16).astype(np.float16) for x in product()[:2])
    b[0, 0] = np.nan  # So that every row is recomputed.
    result = check_matmul(a, b, a @ b, seed=0)
    assert (result.ok, result.rows_recomputed) == (True, len(a))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bias_that_cancels_the_rounded_product_holds(dtype):
    a, b = (torch.from_numpy(x).to(dtype) for x in product(500, 256, 1)[:2])
    rounded = (a.float() @ b.float()).to(dtype)
    result = check_matmul(a, b, rounded - rounded, bias=-rounded, seed=0)
    assert result.ok and result.rows_recomputed
    assert check_matmul(a, b, rounded, bias=-rounded, seed=0).cells


def test_a_declared_accumulator_may_underflow_where_the_inputs_do_not():
    a, b = (x * np.float32(1e-4) for x in product(64, 64, 32)[:2])
    total = np.zeros((64, 32), np.float16)
    for column, row in zip(a.T, b, strict=True):
        total = (total + np.outer(column, row)).astype(np.float16)
    c, narrow = total.astype(np.float32), {"accumulator": "float16"}
    result = check_matmul(a, b, c, declares=narrow, seed=0)
    assert (result.cells, result.conclusive) == ([], False)  # Most terms were lost, as was declared.
    assert check_matmul(a, b, c, seed=0).cells
    c[3, 7] = 1e-5
    assert check_matmul(a, b, c, declares=narrow, seed=0).cells == [(3, 7)]
