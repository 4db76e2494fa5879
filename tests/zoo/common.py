"""Plain float32 kernels to build on, and the means to judge a specimen."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.devices.host import host_device
from basalt_cert.diagnose.explain import detail
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.files.settings import own_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.worker.process import InProcess
from basalt_cert.worker.remote import CALL_SECONDS
from basalt_cert.worker.serve import Kernels

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
ALL_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Specimen:
    name: str
    op: str
    make: Callable  # gives a fresh kernel, since some remember their calls
    dtypes: tuple = ("float32",)
    breaks: str = ""  # the contract that must catch it
    settings: dict = field(default_factory=dict)


def loaded(names, catalogue=None):
    """Those kernels as a stack in this process, by the code that loads a stack file."""
    catalogue = catalogue or shipped_ops()
    names = {"OFFERS": [name for name in names if name in catalogue], **names}
    worker = InProcess(Kernels(lambda _, device, forms: own_stack(names, device, forms, "test")).answer)
    return open_stack(worker, Subject(StackSpec(FILE), host_device()), catalogue, CALL_SECONDS)


def stack_of(specimen):
    return loaded({specimen.op: specimen.make(), "DTYPES": specimen.dtypes, **specimen.settings})


def tallies(stack, level="standard", seed=1, only=None):
    """Each check in the order of a run. A check stops at its first failure."""
    for contract in shipped_contracts():
        for op, dtype in checks_of(contract, stack.catalogue) if only in (None, contract.id) else ():
            if stack.offers(op.name, dtype):
                cases = cases_of(contract, op, dtype, Choices(level, seed, stack.domain(op.name)))
                yield (
                    contract.id,
                    (op.name, dtype),
                    tally_cases(CaseRunner(contract, stack), cases, stop_early=True),
                )


def complaints(checks):
    """A check with no sharp case asks nothing of a kernel, and so is no complaint."""
    return [
        f"{found.case.id}: {found.error or detail(found)}"
        for _, _, tally in checks
        if (found := tally.failure or tally.error)
    ]


def widened(kernel, to=F32):
    """Compute in float32 and round once, as most real kernels do."""

    @functools.wraps(kernel)
    def wrapper(*args, **options):
        dtype = args[0].dtype
        wide = [a.astype(to) if isinstance(a, np.ndarray) and a.dtype == dtype else a for a in args]
        result = kernel(*wide, **options)
        return tuple(r.astype(dtype) for r in result) if isinstance(result, tuple) else result.astype(dtype)

    return wrapper


def through(x, dtype):
    return x.astype(dtype).astype(x.dtype)


def cut(x, bits):
    """Keeps that many significant bits, towards zero."""
    return (
        np.ascontiguousarray(x, F32).view(np.uint32) & np.uint32(0xFFFFFFFF << (24 - bits) & 0xFFFFFFFF)
    ).view(F32)


def flush(x, below=2.0**-126):
    return np.where(np.abs(x) < below, 0, x).astype(x.dtype)


def blocks(x, size):
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


def mean(x):
    return x.mean(axis=-1, keepdims=True)


def dot(a, b):
    return a @ b if np.isfinite(a).all() and np.isfinite(b).all() else np.einsum("...ik,...kj->...ij", a, b)


def erf(x):
    return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)


def gelu(x):
    return x * (1 + erf(x * x.dtype.type(0.5**0.5))) / 2


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def scores(q, k, mask, hidden=-np.inf):
    s = dot(q, k.swapaxes(1, 2)) / q.dtype.type(math.sqrt(q.shape[-1]))
    return s if mask is None else np.where(mask, s, hidden).astype(q.dtype)


def unit(x, eps):
    return x / np.sqrt(mean(x * x) + eps)


def conv2d(x, w):
    return np.einsum("bcyxij,ocij->boyx", sliding_window_view(x, w.shape[2:], axis=(2, 3)), w)


def scatter_add(values, index, rows):
    sums = np.zeros((rows, values.shape[1]), values.dtype)
    np.add.at(sums, index, values)
    return sums


def to_all(total, shards):
    return np.tile(total, (len(shards), 1))


def named(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))
