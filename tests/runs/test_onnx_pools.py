import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

from basalt_cert.trials.onnx_pools import pooled


@given(
    st.integers(4, 9), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.booleans(), st.booleans()
)
def test_they_agree_with_pytorchs(side, size, stride, pad, ceil, counts_pads):
    assume(2 * pad <= size)
    x = np.random.default_rng(side).normal(size=(2, 1, side, side + 1))
    attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4, "ceil_mode": ceil}
    [largest, places], [mean] = (
        pooled(op, attributes | {"count_include_pad": counts_pads}, 22, x)
        for op in ("MaxPool", "AveragePool")
    )
    np.testing.assert_array_equal(largest, F.max_pool2d(torch.tensor(x), size, stride, pad, ceil_mode=ceil))
    np.testing.assert_array_equal(largest, x.flat[places])
    np.testing.assert_allclose(mean, F.avg_pool2d(torch.tensor(x), size, stride, pad, ceil, counts_pads))
