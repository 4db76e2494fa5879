"""A KernelBench solution as a kernel: its `ModelNew`, with the weights of the problem's `Model`."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from basalt_cert.devices.model import Device
from basalt_cert.errors import describe
from basalt_cert.ops.model_files import built, has_dropout, vary_weights, weights_of
from basalt_cert.stacks.model import FixedShapes, Form, Kernel
from basalt_cert.user_files import UserFile, run_file


def kernel_of(solution: UserFile, form: Form, device: Device) -> Kernel:
    problem = run_file(Path(form.problem))
    # Left on, it would make `Model` itself fail on a GPU. A problem can declare it.
    torch._C._set_cudnn_allow_tf32(False)  # PyTorch's own test classes lock the public switch.

    @cache
    def model(weights: str) -> Any:
        original, new = built(problem), built(solution=solution, problem=problem)
        pairs = _counterparts(weights_of(original), _tensors_of(new))
        if weights == "varied":
            vary_weights(original)
        for source, target in pairs:
            target.data.copy_(source)
        return new.train(not has_dropout(original)).to(device.framework_name("torch"))

    def kernel(*args: Any) -> Any:
        try:
            with torch.no_grad():
                return model(args[-1])(*args[:-1])
        except Exception as error:
            if tuple(tuple(arg.shape) for arg in args if torch.is_tensor(arg)) == form.given_shapes:
                raise
            raise FixedShapes(f"it takes only the problem's shapes ({describe(error)})") from error

    model("varied")  # A constructor that raises is reported before any work is done.
    return kernel


def _tensors_of(model: Any) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): each
        for path, module in model.named_modules()
        for name, each in (module._parameters | module._buffers | vars(module)).items()
        if torch.is_tensor(each) and each.is_floating_point()
    }


def _counterparts(wanted: dict[str, Any], held: dict[str, Any]) -> list[tuple[Any, Any]]:
    """A solution may rename a weight. It is found by its name, or by its values, or else by its shape."""
    likenesses: list[Callable[[str, str], bool]] = [
        lambda name, other: name == other,
        lambda name, other: torch.equal(wanted[name], held[other].to(wanted[name])),
        lambda name, other: (
            isinstance(held[other], torch.nn.Parameter) and not _is_made_from(held[other], wanted)
        ),
    ]
    found: dict[str, str] = {}
    for is_alike in likenesses:
        for name in (name for name in wanted if name not in found):
            free = (other for other in held if other not in found.values())
            if match := next(
                (o for o in free if held[o].shape == wanted[name].shape and is_alike(name, o)), ""
            ):
                found[name] = match
    return [(wanted[name], held[other]) for name, other in found.items()]


def _is_made_from(tensor: Any, weights: dict[str, Any]) -> bool:
    """Such as a transposed copy, which the seed has already given the right values."""
    values = tensor.flatten().float().sort().values.cpu()
    return any(torch.equal(values, each.flatten().float().sort().values) for each in weights.values())
