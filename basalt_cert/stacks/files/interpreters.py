"""Tells whether a user's kernels were interpreted, and so never compiled for any device."""

import sys

TRITON_INTERPRETER = "Triton's interpreter"


def interpreters() -> dict[str, str]:
    """With their versions. Triton itself is asked, since a file may set TRITON_INTERPRET as it loads."""
    triton = sys.modules.get("triton")
    if not triton or "triton.runtime.interpreter" not in sys.modules:
        return {}
    is_interpreted = type(triton.jit(interpreters)).__name__ == "InterpretedFunction"
    return {TRITON_INTERPRETER: str(triton.__version__)} if is_interpreted else {}
