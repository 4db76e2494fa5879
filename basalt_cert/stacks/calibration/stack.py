"""The calibration kernels of the host as stacks, so that they are judged by the same code as any other."""

from basalt_cert.contract.faults import FAULTS
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, OPTIONAL_DTYPES
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.expected import good_kernel
from basalt_cert.stacks.calibration import bad, derived
from basalt_cert.stacks.model import Stack, StackSpec
from basalt_cert.stacks.numpy.stack import NumpyMemory


def host_stack(spec: StackSpec, catalogue: Catalogue) -> Stack:
    """`spec.kind` is the role, and the `mode` of a Bad one is its fault."""
    if spec.mode in FAULTS:
        op = FAULTS[spec.mode].op
        schedules = {op: bad.SCHEDULES.get(spec.mode, ())}
        return Stack(NumpyMemory(), {op: bad.bad_kernel(spec.mode)}, DTYPES, schedules=schedules)
    spoil = derived.baseline if spec.kind == "baseline" else derived.DERIVED.get(spec.mode, lambda good: good)
    return Stack(
        NumpyMemory(),
        {name: spoil(good_kernel(op)) for name, op in catalogue.items()},
        DTYPES + OPTIONAL_DTYPES + FP8_DTYPES,
    )
