"""Narrows a compiled graph whose results are far off to the fewest ops that still are, and writes a script.

A plain comparison with the eager results is enough to steer by. The verdict is the judge's alone.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._python_dispatch import _disable_current_modes

from basalt_cert.trials.shrinking import fewest
from basalt_cert.worker.watching.evidence import tensors_in

_MOST_COMPILES = 24
_SCRIPT = """\
# torch.compile gives another result than eager PyTorch {version} for: {ops}.
import torch
from torch import device
from math import inf, nan
{code}

{differ}

torch.manual_seed(0)
inputs = [
{inputs}
]
compiled = torch.compile(forward, backend={backend!r})  # or your own back end
assert not differ(forward(None, *inputs), compiled(None, *inputs)), "the compiled result is wrong"
"""


def differ(eager: Any, compiled: Any) -> bool:
    for a, b in zip(eager, compiled, strict=True):
        if torch.is_tensor(a) and a.numel():
            share = 1e-3 if a.element_size() > 2 else 0.1
            a, b = a.detach().double(), b.detach().double()
            atol = share * float(a.nan_to_num(0, 0, 0).abs().max())
            if a.shape != b.shape or not torch.allclose(b, a, 0, atol, equal_nan=True):
                return True
    return False


def _part(whole: GraphModule, nodes: Sequence[Node]) -> tuple[GraphModule, list[Node]]:
    """Those nodes as a graph of their own, and the nodes whose values it takes."""
    graph, inside = Graph(), set(nodes)
    taken = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
    copies = {each: graph.placeholder(f"x{place}") for place, each in enumerate(taken)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta, copies[node].type = {}, None
    graph.output([copies[node] for node in nodes if not node.users.keys() <= inside or not node.users])
    return GraphModule(whole, graph), taken


def narrowed(whole: GraphModule, args: Sequence[Any], backend: Any) -> tuple[tuple[str, ...], str]:
    """The names of the ops, and the script. None of the program's values is in either."""
    run = Interpreter(whole, garbage_collect_values=False)

    def fails(nodes: list[Node]) -> bool:
        with suppress(Exception):  # A back end may refuse a part, which then shows nothing.
            part, taken = _part(whole, nodes)
            given = [run.env[each] for each in taken]
            eager, inputs = part(*map(_copy, given)), list(map(_copy, given))
            return differ(tensors_in(eager), tensors_in(backend(part, inputs)(*inputs)))
        return False

    with _disable_current_modes(), torch.no_grad(), torch.random.fork_rng():
        run.run(*map(_copy, args))
        nodes = fewest([n for n in whole.graph.nodes if n.op.startswith("call")], fails, _MOST_COMPILES)
        part, taken = _part(whole, nodes)
        ops = tuple(getattr(node.target, "__name__", str(node.target)) for node in nodes)
        name = getattr(backend, "compiler_name", "")
        return ops, _SCRIPT.format(
            version=torch.__version__,
            ops=", ".join(ops),
            code=part.code.rstrip(),
            differ=inspect.getsource(differ).replace(": Any", ""),
            inputs="\n".join(f"    {_like(run.env[each])}," for each in taken),
            backend=name if name in torch.compiler.list_backends(()) else "inductor",
        )


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _like(value: Any) -> str:
    """Code that makes random values of the same kind, and of about the same size."""
    if not torch.is_tensor(value):
        return f"[{', '.join(map(_like, value))}]" if isinstance(value, list | tuple) else repr(value)
    shape, place = list(value.shape), f"{str(value.device)!r}, {value.dtype}"
    largest = float(value.double().nan_to_num(0, 0, 0).abs().max()) if value.numel() else 0.0
    if not value.is_floating_point():
        return f"torch.randint({int(largest) + 1}, {shape}).to({place})"
    draw = "torch.randn" if (value < 0).any() else "torch.rand"
    return f"({draw}({shape}) * {largest / 3:.0e}).to({place})"
