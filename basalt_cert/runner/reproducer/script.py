"""Puts a reproducer together: the calls, and the test that they fail."""

import re
import textwrap
from collections.abc import Sequence
from functools import partial

from basalt_cert.runner.claims import Agrees, Matches, Near
from basalt_cert.runner.explain import detail
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.reproducer import arrays, launches
from basalt_cert.runner.trial import CaseResult
from basalt_cert.stacks.catalogue import FILE

_MIN_ATTEMPTS = 100  # for faults that show only now and then

_HEAD = """import base64
import zlib
from math import inf, nan

import numpy as np
"""

_UNPACK = """

def unpack(text, dtype):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).copy()
"""

_THROUGH_KCERT = """import runpy

from basalt_cert import assert_conforms

kernels = runpy.run_path({path!r})
settings = {{"arrays": kernels.get("ARRAYS", "numpy"), "declares": kernels.get("DECLARES")}}
assert_conforms(kernels[{op!r}], {op!r}, dtypes={dtype!r}, contracts={contract!r}, seed={seed}, **settings)
"""


def reproducer(failure: CaseResult, stack: RemoteStack, diagnosis: str, variables: dict[str, str]) -> str:
    """The script ends in an AssertionError for as long as the fault is there."""
    case, spec = failure.case, stack.spec
    kind = stack.info.arrays or spec.kind
    versions = ", ".join(f"{name} {version}" for name, version in stack.info.versions.items())
    notes = [
        diagnosis,
        detail(failure),
        f"Seen on {stack.device.name} with {versions}.",
        f"kcert case {case.id}",
    ]
    comment = "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(ascii(note)[1:-1], 108))
    if variables:
        comment += "import os\n\n" + "".join(
            f"os.environ.setdefault({n!r}, {v!r})\n" for n, v in variables.items()
        )

    if kind in arrays.LIBRARIES:
        preamble = arrays.preamble(kind, spec, stack.device, case)
        body = partial(arrays.call_body, kind, spec, case)
    elif spec.kind == FILE:  # Its own kernels are launched through kcert.
        seed = case.seed or 0
        ids = {"op": case.op.name, "dtype": case.dtype, "contract": case.contract}
        return comment + _THROUGH_KCERT.format(path=spec.path, seed=seed, **ids)
    else:
        preamble, body = launches.preamble(spec, stack.device), partial(launches.call_body, spec, case)

    calls, test = _test(failure)
    functions = "".join(f"\n\ndef {name}():\n{_indented(body(claim))}" for name, claim in calls.items())
    attempts = max(failure.calls_before + 1, _MIN_ATTEMPTS)
    loop = f'\n\nfor _ in range({attempts}):\n{_indented(test)}print("The fault does not show here.")\n'
    head = _HEAD if "unpack(" in functions else _HEAD.split("\n", 2)[2]
    text = comment + head + preamble + _UNPACK * ("unpack(" in functions) + functions + loop
    return re.sub(r"\n{4,}", "\n\n\n", text)


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def _same(one: str, other: str, complaint: str) -> str:
    return f"assert np.array_equal({one}, {other}, equal_nan=True), {complaint!r}"


def _test(failure: CaseResult) -> tuple[dict[str, Matches], list[str]]:
    """The calls to define, by name, and the statements that test them."""
    case, finding = failure.case, failure.finding
    claim, cell = finding.claim, list(finding.cell)
    if isinstance(claim, Agrees):
        first, second = claim.calls
        other = f"to_host(first())[{', '.join(map(str, [0, *cell[1:]] if first is second else cell))}]"
        scale = f" * {claim.gain}" if claim.gain != 1 else ""
        whole = first.args is second.args and first is not second
        test = [
            f"one, other = {other}{scale}, to_host(second()){cell}",
            'assert one == other, f"{one} != {other}"',
        ]
        if whole:
            test = [_same("to_host(first())", "to_host(second())", "two calls with the same inputs differ")]
        return {"first": first, "second": second}, test
    call = claim.call if isinstance(claim, Near) else claim
    assert call
    if finding.fault == "earlier_result":
        calls = {
            "call": Matches(failure.args, call.outcome),
            "other": Matches(case.other_inputs(1), call.outcome),
        }
        test = [
            "then = to_host(kept := call())",
            "other()",
            _same("to_host(kept)", "then", "a result changed later"),
        ]
        return calls, test
    intact = _same("to_host(buffer)", "before", "memory that is not the result changed")
    untouched = ["buffers.clear()", "call()", "for buffer, before in buffers:", f"    {intact}"]
    shape = case.op.result_shape(case.op.sizes_of(call.args))
    tests = {
        "value": [
            f"observed, expected, bound = to_host(call()){cell}, {finding.expected!r}, {finding.bound!r}",
            "same = observed == expected or (np.isnan(observed) and np.isnan(expected))",
            'assert same or abs(observed - expected) <= bound, f"{observed} is not {expected}"',
        ],
        "malformed": [
            "y = call()",
            f"assert to_host(y).shape == {shape}, to_host(y).shape",
            f"assert str(y.dtype).rpartition('.')[2] == {case.result_format.name!r}, y.dtype",
            'assert type(y).__module__.startswith(("numpy", "torch", "jax", "cupy")), type(y)',
        ],
        "inputs": untouched,
        "guard_bands": untouched,
    }
    return {"call": call}, tests.get(finding.fault) or _policy(failure, call)


def _policy(failure: CaseResult, call: Matches) -> list[str]:
    """Fails while the call goes on doing what it was found to do."""
    if call.outcome.result is None:
        return ["call()  # raises, where it should return"]
    seen = call.outcome.result.array().astype(float)
    return [
        "try:",
        "    y = to_host(call())",
        "except (IndexError, ValueError, RuntimeError):",
        "    break",
        f"assert not np.array_equal(y, {seen.tolist()}, equal_nan=True), {failure.finding.text!r}",
    ]
