"""Puts a reproducer together: the calls, and the test that they fail."""

import re
import textwrap
from collections.abc import Sequence
from functools import partial

from basalt_cert.diagnose.explain import detail
from basalt_cert.diagnose.reproducer import arrays, launches
from basalt_cert.diagnose.reproducer.source import path_literal
from basalt_cert.errors import InputError
from basalt_cert.judge.cases import CaseResult
from basalt_cert.judge.findings import CompletedCall, Fault
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.privacy import scrub
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import FILE
from basalt_cert.trials.limits import Standard
from basalt_cert.trials.trial import Attempt
from basalt_cert.worker.remote import RemoteStack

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
from pathlib import Path

from basalt_cert import assert_conforms

kernels = runpy.run_path({path})
settings = {{"arrays": kernels.get("ARRAYS", "numpy"), "declares": kernels.get("DECLARES")}}
assert_conforms(kernels[{op!r}], {op!r}, dtypes={dtype!r}, contracts={contract!r}, seed={seed}, **settings)
"""


def reproducer(failure: CaseResult, stack: RemoteStack, diagnosis: str, variables: dict[str, str]) -> str:
    """The script ends in an AssertionError for as long as the fault is there."""
    case, spec = failure.case, stack.spec
    if case.op.problem:
        raise InputError("there is no script for a ModelNew; `replay` without --script runs the case")
    library = libraries()[stack.info.arrays or spec.kind]
    versions = ", ".join(f"{name} {version}" for name, version in stack.info.versions.items())
    notes = [
        diagnosis,
        detail(failure),
        f"Seen on {stack.device.name} with {versions}.",
        f"kcert case {case.id}",
    ]
    comment = "".join(
        f"# {line}\n" for note in notes for line in textwrap.wrap(ascii(scrub(note))[1:-1], 108)
    )
    if variables:
        comment += "import os\n\n" + "".join(
            f"os.environ.setdefault({n!r}, {v!r})\n" for n, v in variables.items()
        )

    if library.script:
        preamble = arrays.preamble(library, library.script, spec, stack.device, case)
        body = partial(arrays.call_body, library.script, spec, case)
    elif spec.kind == FILE:  # Its own kernels are launched through kcert.
        seed = case.seed or 0
        ids = {"op": case.op.name, "dtype": case.dtype, "contract": case.contract}
        return comment + _THROUGH_KCERT.format(path=path_literal(spec.path), seed=seed, **ids)
    elif stack.device.backend not in ("cuda", "opencl"):
        raise InputError(
            f"the plug-in {library.name} writes no scripts; `replay` without --script runs the case"
        )
    else:
        preamble, body = launches.preamble(spec, stack.device), partial(launches.call_body, spec, case)

    calls, test = _test(failure)
    functions = "".join(f"\n\ndef {name}():\n{_indented(body(attempt))}" for name, attempt in calls.items())
    attempts = max(failure.calls_before + 1, _MIN_ATTEMPTS)
    loop = f'\n\nfor _ in range({attempts}):\n{_indented(test)}print("The fault does not show here.")\n'
    head = _HEAD if "unpack(" in functions else _HEAD.split("\n", 2)[2]
    text = comment + head + preamble + _UNPACK * ("unpack(" in functions) + functions + loop
    return re.sub(r"\n{4,}", "\n\n\n", text)


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def _same(one: str, other: str, complaint: str) -> str:
    return f"assert np.array_equal({one}, {other}, equal_nan=True), {complaint!r}"


def _test(failure: CaseResult) -> tuple[dict[str, Attempt], list[str]]:
    """The calls to define, by name, and the statements that test them."""
    case, finding = failure.case, failure.finding
    call, cell, place = finding.call, list(finding.cell) or "[()]", finding.result
    assert call
    if finding.first:
        return {"first": finding.first.attempt, "second": call.attempt}, _agreement(
            failure, finding.first, call
        )
    if finding.fault == Fault.EARLIER_RESULT:
        calls = {"call": Attempt(failure.calls[0].attempt.args), "other": Attempt(case.other_inputs(1))}
        kept = "then = to_host(kept := call()[0])"
        return calls, [kept, "other()", _same("to_host(kept)", "then", "a result changed later")]

    intact = _same("to_host(buffer)", "before", "memory that is not the result changed")
    untouched = ["buffers.clear()", "call()", "for buffer, before in buffers:", f"    {intact}"]
    tests = {
        Fault.VALUE: [
            f"observed = to_host(call()[{place}]){cell}",
            f"expected, bound = {finding.expected!r}, {finding.bound!r}",
            "same = observed == expected or (np.isnan(observed) and np.isnan(expected))",
            'assert same or abs(observed - expected) <= bound, f"{observed} is not {expected}"',
        ],
        Fault.INPUTS: untouched,
        Fault.GUARD_BANDS: untouched,
    }
    otherwise = _well_formed if finding.fault == Fault.MALFORMED else _policy
    return {"call": call.attempt}, tests.get(finding.fault) or otherwise(failure, call)


def _agreement(failure: CaseResult, first: CompletedCall, second: CompletedCall) -> list[str]:
    place, cell, agreement = failure.finding.result, list(failure.finding.cell), second.attempt.agreement
    one, other = f"to_host(first()[{place}])", f"to_host(second()[{place}])"
    if first is not second and first.attempt.args is second.attempt.args:
        return [_same(one, other, "two calls with the same inputs differ")]
    scale = f" * {agreement.gain}" if agreement and agreement.gain != 1 else ""
    picked = f"{one}{[0, *cell[1:]] if first is second else cell}{scale}, {other}{cell}"
    return [f"one, other = {picked}", 'assert one == other, f"{one} != {other}"']


def _well_formed(failure: CaseResult, call: CompletedCall) -> list[str]:
    expected = Standard(failure.case.op, Arithmetic(failure.case.input_format)).expect(call.attempt.args)
    forms = [(each.value.shape, each.dtypes[0]) for each in expected]
    return [
        "forms = [(to_host(y).shape, str(y.dtype).rpartition('.')[2]) for y in call()]",
        f"assert forms == {forms}, forms",
        'assert all(type(y).__module__.startswith(("numpy", "torch", "jax", "cupy")) for y in call())',
    ]


def _policy(failure: CaseResult, call: CompletedCall) -> list[str]:
    """Fails while the call goes on doing what it was found to do."""
    if not call.outcome.results:
        return ["call()  # raises, where it should return"]
    seen = call.outcome.results[0].array().astype(float)
    return [
        "try:",
        "    y = to_host(call()[0])",
        "except (IndexError, ValueError, RuntimeError):",
        "    break",
        f"assert not np.array_equal(y, {seen.tolist()}, equal_nan=True), {failure.finding.text!r}",
    ]
