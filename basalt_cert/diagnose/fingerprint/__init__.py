"""Measures from outside how a stack computes. Nothing here is judged: it says why two machines differ."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.diagnose.fingerprint.adder import Adder, Unanswered, answer
from basalt_cert.diagnose.fingerprint.sums import sum_traits
from basalt_cert.errors import DeviceError
from basalt_cert.judge.results import Check, Traits
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import DTYPES, storage, wide
from basalt_cert.trials.limits import Standard
from basalt_cert.worker.remote import RemoteStack

SUMS = ("matmul", "reduce_sum")
FUNCTIONS = ("exp", "gelu", "softmax", "logsumexp", "rmsnorm")
_LONGEST_SUM, _SMALL_TERM = 1 << 25, 2.0**-12


def fingerprint(
    stack: RemoteStack, op: str, checks: Sequence[Check], thorough: bool = False
) -> dict[str, Traits]:
    """The traits of one op by dtype, with the policies that its `checks` saw."""
    traits: dict[str, Traits] = {}
    for check in checks:
        traits.setdefault(f"{op}.{check.dtype}", {}).update(check.observed)
    # A kernel that has crashed or hung has cost enough.
    for dtype in sorted({*DTYPES} - {check.dtype for check in checks if check.verdict == "error"}):
        with suppress(DeviceError, Unanswered), np.errstate(all="ignore"):
            found = traits.setdefault(f"{op}.{dtype}", {})
            if stack.domain(op):  # Its shapes may lie outside.
                continue
            if op in SUMS and stack.offers(op, dtype):
                found.update(sum_traits(Adder(stack, op, dtype)))
                if thorough and op == "reduce_sum":
                    found["reach"] = _reach(stack, op, dtype)
            elif op in FUNCTIONS and stack.offers(op, dtype):
                found["worst_ulp"] = _worst_ulp(stack, op, dtype)
    return {kernel: found for kernel, found in sorted(traits.items()) if found}


def _reach(stack: RemoteStack, op: str, dtype: str) -> str:
    """How many equal terms it adds before the sum stops growing. No worst-case bound forbids that."""
    terms = np.full((1, _LONGEST_SUM), _SMALL_TERM, storage(dtype))
    added = float(answer(stack, op, (terms,), (1,))[0]) / _SMALL_TERM
    return f"over {_LONGEST_SUM:,} terms" if added == _LONGEST_SUM else f"{added:,.0f} terms"


def _worst_ulp(stack: RemoteStack, op: str, dtype: str) -> float | str:
    case = Case("FINGERPRINT", stack.catalogue[op], dtype, {"R": 34, "N": 100}, "", "dense", "moderate")
    args = case.inputs()
    expected = Standard(case.op, Arithmetic(case.input_format)).expect(args)[0].value
    worst = float(
        np.max(
            np.abs(wide(answer(stack, op, args, expected.shape)) - expected) / case.input_format.ulp(expected)
        )
    )
    return float(f"{worst:.3g}") if np.isfinite(worst) else "not a number"
