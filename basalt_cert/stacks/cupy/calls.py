"""The ops that CuPy has and NumPy does not."""

from typing import Any

from cupyx.scipy import special


def softmax(x: Any) -> Any:
    return special.softmax(x, axis=-1)


def logsumexp(x: Any) -> Any:
    return special.logsumexp(x, axis=-1)
