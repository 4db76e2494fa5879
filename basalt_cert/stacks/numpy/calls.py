"""NumPy's ops. Given CuPy arrays, the same calls dispatch to CuPy's."""

from typing import Any

import numpy as np


def matmul(a: Any, b: Any) -> Any:
    return a @ b


def reduce_sum(x: Any) -> Any:
    return x.sum(axis=-1)


def reduce_max(x: Any) -> Any:
    return x.max(axis=-1)


def variance(x: Any) -> Any:
    return x.var(axis=-1)


def cumsum(x: Any) -> Any:
    return x.cumsum(axis=-1)


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def exp(x: Any) -> Any:
    return np.exp(x)


def cast(x: Any, dtype: str) -> Any:
    import ml_dtypes

    return x.astype(getattr(ml_dtypes, dtype, dtype))


def transpose(x: Any) -> Any:
    return x.T.copy(order="C")


def gather(table: Any, index: Any) -> Any:
    return table[index]


def scatter_add(values: Any, index: Any, rows: int) -> Any:
    sums = np.zeros_like(values, order="C", shape=(rows, values.shape[1]))
    np.add.at(sums, index, values)
    return sums


def bmm(a: Any, b: Any) -> Any:
    return a @ b


def add(a: Any, b: Any) -> Any:
    return a + b


def mul(a: Any, b: Any) -> Any:
    return a * b


def tanh(x: Any) -> Any:
    return np.tanh(x)


def log(x: Any) -> Any:
    return np.log(x)


def argmax(x: Any) -> Any:
    return x.argmax(axis=-1)


def matmul_int8(a: Any, b: Any) -> Any:
    return np.matmul(a, b, dtype=np.int32)
