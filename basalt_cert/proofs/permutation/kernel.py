"""Movers written in CUDA or PTX. An output cell that is an input's very term was only ever copied."""

import math
from pathlib import Path

import numpy as np

from basalt_cert.numerics.formats import Array, bits_of
from basalt_cert.proofs.permutation.patterns import bit_patterns, moved
from basalt_cert.proofs.permutation.spec import Shape, sizes
from basalt_cert.proofs.permutation.tokens import OTHER, ZERO
from basalt_cert.proofs.permutation.verdicts import Outcome, wrong_source, wrong_value
from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.judge import Judge
from basalt_cert.proofs.ptx.numbers import decode
from basalt_cert.proofs.ptx.prove import run
from basalt_cert.proofs.ptx.reading import with_arguments
from basalt_cert.proofs.ptx.sources import Sources
from basalt_cert.proofs.ptx.spec import Buffer, Launch
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused
from basalt_cert.proofs.ptx.terms import FLOATS, Input, Term, workspace


def judge(
    path: Path,
    digests: dict[str, str],
    launch: Launch,
    expected: Array,
    shape: Shape,
    dtype: str,
    random: np.random.Generator,
    deadline: Deadline,
) -> Outcome:
    buffers = {
        "input": Buffer(dtype, math.prod(shape), "input"),
        "output": Buffer(dtype, expected.size, "output"),
    }
    with workspace():
        inspector = Judge(buffers, deadline)
        try:
            launches = {"candidate": with_arguments(launch, buffers, sizes(shape), "candidate")}
            execution = run(Sources(path, digests), launches, buffers, "candidate", deadline)
            inspector.inspect(execution)
        except (Refused, LimitReached) as stop:
            inspector.note_stop(stop)
        if inspector.findings:
            return Outcome(inspector.verdict, inspector.findings)
        terms = [execution.result("output", index) for index in range(expected.size)]
        found = np.array([_source(term) for term in terms]).reshape(expected.shape)
        if (misplaced := (found != expected) & (found != OTHER)).any():
            return wrong_source(expected, found, shape, misplaced)
        computed = {index: term for index, term in enumerate(terms) if found.flat[index] == OTHER}
        if not computed:
            return Outcome("proved")
        for values in bit_patterns(shape, dtype, random):
            wanted = moved(values, expected)
            got = _evaluated(computed, values, wanted)
            if (wrong := bits_of(got) != bits_of(wanted)).any():
                return wrong_value(expected, wanted, got, wrong, shape)
    return Outcome("tested", why_not_proved=f"{launch.kernel} computes with the values, or selects by them")


def _source(term: Term) -> int:
    if term.op == "var" and isinstance(term.data, Input):
        return term.data.cell
    return ZERO if term.op == "const" and term.data == 0 else OTHER


def _evaluated(terms: dict[int, Term], values: Array, wanted: Array) -> Array:
    """`wanted`, but with the terms' values in the cells where they are other numbers."""
    given, got = bits_of(values).ravel(), wanted.copy()
    evaluator = Evaluator(lambda v: int(given[v.data.cell]) if isinstance(v.data, Input) else 0, rounded=True)
    for index, term in terms.items():
        pair = evaluator.bits(term), int(bits_of(wanted).flat[index])
        # The evaluator knows neither the sign of a computed zero nor the payload of a computed NaN.
        if term.kind not in FLOATS or len({str(decode(bits, term.kind)) for bits in pair}) == 2:
            bits_of(got).flat[index] = pair[0]
    return got
