"""Judges PyTorch's own test samples of each op as a model's calls are judged, gradients included.

Run from the repository's root: python -m scripts.op_samples [PATTERN...]

The samples come with PyTorch. Each accusation is listed: it is a fault either of PyTorch or of a rule.
"""

import argparse
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from basalt_cert.judge.program_calls import judge_call
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.watching.calls import Watcher, Watching


def needing_gradients(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.requires_grad]


def calls_of(op: Any, dtype: Any, most: int) -> Iterator[Recorded]:
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(islice(op.sample_inputs_func(op, "cpu", dtype, differentiable), 20 * most))
    for sample in samples[:: -(-len(samples) // most) or 1]:
        calls: list[Recorded] = []
        with suppress(RuntimeError, AssertionError), Watching(Watcher(calls.append)):  # A few need a GPU.
            results = needing_gradients(op(sample.input, *sample.args, **sample.kwargs))
            if results and (leaves := needing_gradients((sample.input, sample.args, sample.kwargs))):
                torch.autograd.grad(results, leaves, list(map(torch.randn_like, results)), allow_unused=True)
        yield from (call for call in calls if (call.results or call.obstacle) and not call.is_draw)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the names of PyTorch's ops")
    parser.add_argument("--most", type=int, default=12, help="samples of each op in each dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if any(fnmatchcase(op.name, pattern) for pattern in options.patterns)]
    counts, reasons = Counter[str](), defaultdict[str, set[str]](set)
    for op in ops:
        for dtype in (torch.float32, torch.bfloat16):
            for call in calls_of(op, dtype, options.most) if op.supports_dtype(dtype, "cpu") else ():
                judged = judge_call(ProgramCall(op.name, call), Behaviour())
                if reason := judged.reason:
                    counts["not judged"] += 1
                    reasons[f"{call.op}: {reason}"].add(op.name)
                    continue
                counts["accused" if judged.assessment.finding else "passed"] += 1
                if judged.assessment.finding:
                    excess = f"{judged.assessment.worst_ratio:.3g} times its bound"
                    print(
                        f"ACCUSED {op.name}: {call.op} {call.dtype} {call.shapes}: {excess}",
                        flush=True,
                    )
    for reason, names in sorted(reasons.items()):
        print(f"{reason} [{', '.join(sorted(names)[:3])}]")
    whole = len({op.name for op in ops}.difference(*reasons.values()))
    print(f"{counts.total():,} calls: {', '.join(f'{count:,} {name}' for name, count in counts.items())}")
    print(f"Every call was judged for {whole} of {len({op.name for op in ops})} ops.")


if __name__ == "__main__":
    main()
