"""The catch and false-alarm rates of kcert on the zoo, beside those of the usual tests.

The usual tests compare with the float64 result on normal inputs, at a friendly shape and at a long one.
Run from the repository's root: python -m scripts.campaigns.zoo_rates
"""

from functools import partial

import numpy as np
import torch

from basalt_cert.contract.case import Case
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import wide
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.expected import expect
from basalt_cert.worker.protocol import Call
from tests.zoo.causes import PLANTED, named_cause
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
    op, stack = shipped_ops()[specimen.op], stack_of(specimen)
    sizes = op.fit(op.friendly | ({op.roles[0]["K"]: LONG} if long else {}))
    for dtype in (dtype for dtype in specimen.dtypes if stack.offers(op.name, dtype)):
        case = Case("USUAL", op, dtype, sizes, next(iter(op.variants(dtype))), "dense", "normal")
        args = case.inputs()
        results = stack.call(Call(op.name, args)).results
        expected = expect(op, Arithmetic(case.input_format), args)
        pairs = zip(results, expected, strict=False)
        if not results or not all(agrees(wide(y.array()), each.value, each.dtypes[0]) for y, each in pairs):
            return True
    return False


def main():
    judges = {"kcert, standard level": kcert_rejects}
    for name, agrees in (("allclose at 1e-2", allclose), ("torch.testing.assert_close", assert_close)):
        judges |= {
            f"{name}, {shape}": partial(usual_rejects, agrees, shape == "long")
            for shape in ("friendly", "long")
        }
    print(f"{'':40}{'faulty caught':>15}{'honest accused':>16}")
    for name, rejects in judges.items():
        caught, accused = (f"{sum(map(rejects, zoo))} of {len(zoo)}" for zoo in (FAULTY, HONEST))
        print(f"{name:40}{caught:>15}{accused:>16}", flush=True)

    named = {specimen.name: cause for specimen in FAULTY if (cause := named_cause(specimen))}
    right = sum(cause == PLANTED.get(name) for name, cause in named.items())
    print(f"A cause is named for {len(named)} of {len(FAULTY)}, and is the planted one for {right}.")


if __name__ == "__main__":
    main()
