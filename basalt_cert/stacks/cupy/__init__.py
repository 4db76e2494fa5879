"""CuPy, and through it cuBLAS and CUB."""

from basalt_cert.stacks.numpy import NARROWED, STRIDED
from basalt_cert.stacks.plugin import Library, Script

GET_CUPY = "pip install 'cupy-cuda13x[ctk]' (cupy-cuda12x for a CUDA 12 driver, or a card older than Turing)"

LIBRARIES = (
    Library(
        "cupy",
        f"{__name__}.stack",
        maker="Preferred Networks and the CuPy project, over NVIDIA's cuBLAS and CUB",
        needs="cupy",
        install=GET_CUPY,
        backends=("cuda",),
        default_on=("cuda",),
        has_arrays=True,
        script=Script(
            imports="import cupy",
            upload=f"cupy.asarray({NARROWED})",
            view=STRIDED.format("cupy"),
            download="y.get().astype(np.float64)",
            calls=("basalt_cert.stacks.numpy.calls", f"{__name__}.calls"),
        ),
    ),
)
