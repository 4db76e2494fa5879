"""One step of AdamW."""

from typing import Any

import numpy as np

from basalt_cert.ops.shipped.define import shipped
from basalt_cert.ops.shipped.real_sizes import CELLWISE


@shipped(
    {
        # The moments stay finite: with an Inf in one, PyTorch's own formulas disagree.
        **{"p": "[R, N]", "g": "[R, N]", "m": "[R, N] in -4..4", "v": "[R, N] in 0..4"},
        **{"step": [3, 1, 1000], "lr": [0.1, 1e-3], "beta1": [0.9, 0.8], "beta2": [0.999, 0.95]},
        **{"eps": [1e-8, 1e-3], "decay": [0.1, 0.0]},
    },
    {"R": 4, "N": 32},
    long_axis="N",
    rows="R",
    traits="fuses",
    batch="R",
    real_sizes=CELLWISE,
)
def adamw(
    p: Any, g: Any, m: Any, v: Any, step: int, lr: float, beta1: float, beta2: float, eps: float, decay: float
) -> Any:
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (g * g)
    spread = np.sqrt(v) / (1 - beta2**step) ** 0.5 + eps
    return p * (1 - lr * decay) - lr / (1 - beta1**step) * (m / spread), m, v
