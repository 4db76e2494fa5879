"""The catch and false-alarm rates of kcert on the zoo, beside those of the usual tests.

The usual tests compare with the float64 result on normal inputs, at a friendly shape and at a long one.
Run from the repository's root: python -m scripts.zoo_rates
"""

from functools import partial

import numpy as np
import torch
from basalt_cert.numerics.ops import OPS

from basalt_cert.contract.case import Case
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import wide
from tests.zoo.common import stack_of, tallies
from tests.zoo.faulty import FAULTY
from tests.zoo.honest import HONEST

LONG = 4096


def kcert_rejects(specimen):
    return any(tally.verdict == "fail" for _, _, tally in tallies(stack_of(specimen)))


def allclose(result, expected, dtype):
    return np.allclose(result, expected, 1e-2, 1e-2)


def assert_close(result, expected, dtype):
    try:
        torch.testing.assert_close(*(torch.tensor(x).to(getattr(torch, dtype)) for x in (result, expected)))
    except AssertionError:
        return False
    return True


def usual_rejects(agrees, long, specimen):
    op, stack = OPS[specimen.op], stack_of(specimen)
    sizes = op.friendly | ({op.roles["K"]: LONG} if long and "K" in op.roles else {})
    for dtype in (dtype for dtype in specimen.dtypes if stack.offers(op.name, dtype)):
        case = Case("USUAL", op, dtype, sizes, op.variants(dtype)[0], "dense", "normal")
        args = case.inputs()
        result = stack.call(op.name, args, case.result_format.name).result
        expected = op.oracle(Arithmetic(case.input_format, Behaviour()), *args).value
        if not result or not agrees(wide(result.array()), expected, case.result_format.name):
            return True
    return False


judges = {"kcert, standard level": kcert_rejects}
for name, agrees in (("allclose at 1e-2", allclose), ("torch.testing.assert_close", assert_close)):
    judges |= {
        f"{name}, {shape}": partial(usual_rejects, agrees, shape == "long") for shape in ("friendly", "long")
    }
print(f"{'':40}{'faulty caught':>15}{'honest accused':>16}")
for name, rejects in judges.items():
    caught, accused = (f"{sum(map(rejects, zoo))} of {len(zoo)}" for zoo in (FAULTY, HONEST))
    print(f"{name:40}{caught:>15}{accused:>16}", flush=True)
