"""NumPy, on the host."""

from basalt_cert.stacks.plugin import Library, Script

NARROWED = (
    'flat.astype(getattr(__import__("ml_dtypes"), dtype) if "bfloat" in dtype or "_e" in dtype else dtype)'
)
STRIDED = (
    "{}.lib.stride_tricks.as_strided(buffer[offset:], values.shape, [s * buffer.itemsize for s in strides])"
)

LIBRARIES = (
    Library(
        "numpy",
        f"{__name__}.stack",
        maker="the NumPy project",
        needs="numpy",
        install="pip install numpy",
        default_on=("cpu",),
        has_arrays=True,
        script=Script(
            imports="",
            upload=NARROWED,
            view=STRIDED.format("np"),
            download="np.array(y, np.float64)",
            calls=(f"{__name__}.calls",),
            set_threads='__import__("threadpoolctl").threadpool_limits',
        ),
    ),
)
