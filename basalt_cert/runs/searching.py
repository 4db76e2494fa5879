"""Which stacks take the two wider searches: a library's own ops, and generated programs."""

from collections.abc import Sequence

from basalt_cert.errors import InputError
from basalt_cert.runs.subjects import Subject
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import FILE, StackSpec

FUSION = "C-CMP-01"  # the contract under which programs are judged
_COMPILERS = ("torch:compile", "jax", "onnxruntime", "openvino", "openvino:accuracy")


def op_set_of(subject: Subject) -> str:
    return "" if subject.spec.kind == FILE else libraries()[subject.spec.kind].op_set


def compiles_graphs(spec: StackSpec) -> bool:
    return spec.name in _COMPILERS


def require_takers(subjects: Sequence[Subject], patterns: Sequence[str], programs: int) -> None:
    for op_set in {each.lower().partition(".")[0] for each in patterns} - set(map(op_set_of, subjects)):
        if takers := [name for name, library in libraries().items() if library.op_set == op_set != ""]:
            raise InputError(f"--op {op_set}.… needs --stack {' or '.join(takers)}")
    if programs and not any(compiles_graphs(subject.spec) for subject in subjects):
        raise InputError(f"--programs needs a stack that compiles graphs: {', '.join(_COMPILERS[:4])}")
