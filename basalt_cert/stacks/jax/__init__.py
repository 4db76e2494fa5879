"""JAX, on the host or on any accelerator that it reaches."""

from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

from basalt_cert.stacks.numpy import NARROWED, STRIDED
from basalt_cert.stacks.plugin import Library, Script


@cache
def _has_accelerators() -> bool:
    return bool(find_spec("jax_plugins") or find_spec("libtpu") or entry_points(group="jax_plugins"))


LIBRARIES = (
    Library(
        "jax",
        f"{__name__}.stack",
        maker="Google and the JAX project",
        needs="jax",
        oldest="0.5",
        install="pip install jax",
        backends=("cpu", "cuda", "jax"),
        default_on=("jax",),
        modes=("eager",),
        has_arrays=True,
        finder=f"{__name__}.devices",
        has_accelerators=_has_accelerators,
        script=Script(
            imports='import jax\n\njax.config.update("jax_num_cpu_devices", 8)',
            upload=NARROWED,
            view=f'jax.device_put({STRIDED.format("np")}, jax.devices(DEVICE.partition(":")[0])[0])',
            download="np.array(y, np.float64)",
            calls=(f"{__name__}.calls",),
        ),
    ),
)
