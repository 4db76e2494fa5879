"""The ops that CuPy has and NumPy does not."""

from typing import Any

import cupyx
from cupyx.scipy import special


def softmax(x: Any) -> Any:
    return special.softmax(x, axis=-1)


def logsumexp(x: Any) -> Any:
    return special.logsumexp(x, axis=-1)


def log_softmax(x: Any) -> Any:
    return special.log_softmax(x, axis=-1)


def sigmoid(x: Any) -> Any:
    return special.expit(x)


def rsqrt(x: Any) -> Any:
    return cupyx.rsqrt(x)
