"""What a PyTorch reference leaves open: its random numbers, and the order of an unsorted top-k."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from basalt_cert.numerics.bounded.aten.shadow import is_composite

aten = torch.ops.aten
_FILLING = ("bernoulli_", "normal_", "uniform_", "exponential_", "random_")
_MAKING = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.


class Drawing(_Mode):
    """Notes each draw. Given earlier ones, it hands those out in their place, as constants."""

    def __init__(self, earlier: Sequence[Any] | None = None) -> None:
        super().__init__()
        self._earlier = None if earlier is None else iter(earlier)
        self.ops: list[str] = []
        self.draws: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options, name = options or {}, op.overloadpacket.__name__
        if is_composite(op):
            with self:
                return op.decompose(*args, **options)
        # A draw that depends on a tensor's values is left as it is, and so is refused by its name.
        if name not in (*_FILLING, *_MAKING) or any(map(torch.is_tensor, args[1:])):
            return op(*args, **options)
        if self._earlier is None:
            result = op(*args, **options)
            with _disable_current_modes():
                self.ops.append(str(op.overloadpacket))
                self.draws.append(result.detach().cpu().clone())
            return result
        drawn = next(self._earlier)
        return args[0].copy_(drawn) if name in _FILLING else drawn.clone()


@contextmanager
def seeded() -> Iterator[None]:
    """The caller's own random numbers go on afterwards as if nothing had been drawn."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def draws_of(run: Callable[[], object]) -> Drawing:
    with _disable_current_modes(), seeded(), Drawing() as drawing, torch.no_grad():
        run()
    found: Drawing = drawing
    return found


class Reversing(_Mode):
    """Gives the results of each unsorted top-k in the opposite order."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        result = op(*args, **(options or {}))
        if op is aten.topk.default and args[4:] == (False,):
            return tuple(each.flip(args[2]) for each in result)
        return result
