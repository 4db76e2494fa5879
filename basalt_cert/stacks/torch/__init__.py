"""PyTorch, on the host or on any accelerator that it reaches."""

from functools import cache
from importlib.metadata import PackageNotFoundError, entry_points, version

from basalt_cert.stacks.plugin import Library, Script


@cache
def _has_accelerators() -> bool:
    try:
        return not version("torch").endswith("+cpu") or bool(entry_points(group="torch.backends"))
    except PackageNotFoundError:
        return True


LIBRARIES = (
    Library(
        "torch",
        f"{__name__}.stack",
        maker="the PyTorch project",
        needs="torch",
        op_set="aten",
        oldest="2.8",
        install="pip install torch",
        backends=("cpu", "cuda", "torch"),
        default_on=("torch",),
        modes=("compile", "high", "medium", "deterministic"),
        slow_modes=("compile",),
        has_arrays=True,
        finder=f"{__name__}.devices",
        has_accelerators=_has_accelerators,
        script=Script(
            imports="import torch",
            upload="torch.from_numpy(flat).to(getattr(torch, dtype)).to(DEVICE)",
            view="buffer.as_strided(values.shape, strides, offset)",
            download="y.detach().cpu().double().numpy()",
            calls=(f"{__name__}.calls",),
            set_threads="torch.set_num_threads",
        ),
    ),
)
