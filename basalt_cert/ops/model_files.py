"""Files in KernelBench's convention: a class `Model`, `get_inputs()` and `get_init_inputs()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from basalt_cert.errors import InputError, describe
from basalt_cert.user_files import UserFile, advice_for, place_in

WEIGHTS = ("varied", "initial")
_STATISTICS = ("running_mean", "running_var")


def require_convention(file: UserFile) -> None:
    for name, what in (
        ("Model", "a torch.nn.Module"),
        ("get_inputs", "which returns its arguments as a list"),
    ):
        if not callable(file.names.get(name)):
            raise InputError(f"{file.path}, line 1: lacks {name}, {what}")


@contextmanager
def blaming(file: UserFile, what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{place_in(file.path, error)}: {what} raised {describe(error)}{advice_for(error)}"
        ) from error


def built(problem: UserFile, solution: UserFile | None = None) -> Any:
    """`Model`, or the solution's `ModelNew`. One seed gives both the same initial weights."""
    with blaming(problem, "get_init_inputs"):
        torch.manual_seed(0)
        arguments = problem.names.get("get_init_inputs", list)()
    file, name = (solution, "ModelNew") if solution else (problem, "Model")
    with blaming(file, name):
        torch.manual_seed(0)
        model = file.names[name](*arguments)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{file.path}: {name} is not a torch.nn.Module")
    return model


def inputs_of(file: UserFile) -> list[Any]:
    with blaming(file, "get_inputs"):
        torch.manual_seed(0)
        given = file.names["get_inputs"]()
    return list(given) if isinstance(given, list | tuple) else [given]


def weights_of(model: Any) -> dict[str, Any]:
    """Other buffers, such as a causal mask, are a part of the code."""
    buffers = {name: each for name, each in model.named_buffers() if name.endswith(_STATISTICS)}
    return {
        name: w for name, w in (dict(model.named_parameters()) | buffers).items() if w.is_floating_point()
    }


def vary_weights(model: Any) -> None:
    """A new layer's ones and zeros would hide a kernel that ignores them. Its other weights are random."""
    generator = torch.Generator().manual_seed(1)
    for weight in weights_of(model).values():
        if weight.numel() and (weight == (first := weight.flatten()[0].item())).all():
            change = torch.rand(weight.shape, generator=generator) - 0.5
            weight.data.copy_(first * (1 + change) if first else change)


def has_dropout(model: Any) -> bool:
    """Such a model is judged in evaluation mode, since in training mode it has no one right result."""
    return any(isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p for each in model.modules())
