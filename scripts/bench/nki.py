"""Times the NKI prover on the tiled matmul of the tests and, given a checkout, on AWS's sample kernels.

    python scripts/bench/nki.py [NKI_SAMPLES_FOLDER [NAME_PART]]

The folder is your own checkout of aws-neuron/nki-samples; docs/nki.md names the commit.
"""

import json
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from basalt_cert.proofs.nki.prove import prove

OWN_KERNELS = Path(__file__).resolve().parents[2] / "tests/proofs/nki/kernels"
TUTORIALS = "src/nki_samples/tutorials"
MATMULS = f"{TUTORIALS}/matrix_multiplication/matrix_multiplication_nki_kernels.py"
MAMBA = f"{TUTORIALS}/fused_mamba/mamba_nki_kernels.py"
ATTENTION = f"{TUTORIALS}/attention_fwd_performance/attention_kernels.py"
POOL = f"{TUTORIALS}/average_pool2d/average_pool2d_nki_kernels.py:tensor_avgpool_kernel"
BILINEAR = "contributed/interpolate_bilinear_fwd.py:interpolate_bilinear_2x_fwd"
TRILINEAR = "contributed/interpolate_trilinear_fwd.py:interpolate_trilinear_2x_fwd"
MATRICES = ["bfloat16[K, M]", "bfloat16[K, N]"]
SCAN = ["float32[B, C, L]", "float32[B, C, L]", "float32[C, S]", "float32[B, S, L]", "float32[B, S, L]"]
MILLION = 2**20


class Job(NamedTuple):
    kernel: str
    args: list[Any]
    ranges: dict[str, tuple[int, ...]]
    settings: Mapping[str, Any] = {}  # further keys of the proof file


def multiples(limit: int, **steps: int) -> dict[str, tuple[int, ...]]:
    return {name: (step, limit, step) for name, step in steps.items()}


OWN = [
    Job("matmul.py:tiled", MATRICES, multiples(MILLION, M=128, N=512, K=128)),
    Job("matmul.py:tiled", MATRICES, multiples(MILLION, M=128, N=512, K=1)),
]
SAMPLES = [
    Job(
        f"{TUTORIALS}/tensor_addition/tensor_addition_nki_kernels.py:nki_tensor_add",
        ["float16[M, N]"] * 2,
        multiples(MILLION, M=128, N=512),
    ),
    Job(
        f"{TUTORIALS}/transpose2d/transpose2d_nki_kernels.py:tensor_transpose2D_kernel_",
        ["float32[P, X * Y]", ["X", "Y"]],
        multiples(128, P=1, X=1, Y=1),
    ),
    Job(f"{MATMULS}:nki_matmul_basic_", ["bfloat16[128, 64]", "bfloat16[128, 512]"], {}),
    Job(f"{MATMULS}:nki_matmul_tiled_", MATRICES, multiples(MILLION, M=128, N=512, K=128)),
    Job(f"{MATMULS}:nki_matmul_hoist_load_", MATRICES, multiples(MILLION, M=128, N=512, K=128)),
    Job(f"{MATMULS}:nki_matmul_block_free_dimension_", MATRICES, multiples(MILLION, M=256, N=1024, K=128)),
    Job(f"{MATMULS}:nki_matmul_fully_optimized_", MATRICES, multiples(MILLION, M=2048, N=1024, K=1024)),
    *(
        Job(f"{MAMBA}:mamba_v{v}", SCAN, multiples(64, B=1, S=1) | multiples(8192, C=128, L=512))
        for v in (1, 2, 3)
    ),
    Job(POOL, ["float32[C, H, W]", "size"], multiples(128, C=1, H=1, W=1) | multiples(8, size=1)),
    Job(f"{ATTENTION}:attn_fwd_v1", ["float32[128, 128]"] * 3, {}),
    Job(f"{ATTENTION}:attn_fwd_v2", ["float32[128, 128]"] * 3, {}),
    Job(f"{ATTENTION}:attn_fwd_v3", ["float32[128, S]"] * 3, multiples(32768, S=512)),
    Job("contributed/matmul.py:matmul", MATRICES, multiples(MILLION, M=512, N=2048, K=1024)),
    Job(
        "contributed/maxpooling.py:max_pooling_2d_stride_1",
        ["float32[H, W]", "size"],
        {"H": (8, 4096), "W": (8, 4096), "size": (1, 8)},
    ),
    Job(BILINEAR, ["float32[N, C, H, W]"], {"N": (1, 128), "C": (1, 64), "H": (2, 128), "W": (2, 128)}),
    Job(TRILINEAR, ["float32[N, 64, D, H, W]"], {"N": (1, 4), "D": (2, 23), "H": (2, 23), "W": (2, 23)}),
    Job(
        "contributed/pipelined_attention.py:flash_fwd",
        ["bfloat16[1, 128, 16384]", "bfloat16[1, 128, 16384]", "bfloat16[1, 16384, 128]", 0.125, False],
        {},
    ),
]
KNOWN_BUGS = [
    Job(BILINEAR, ["float32[2, 64, 128, 128]", "chunk"], {"chunk": (1, 10)}),
    Job(TRILINEAR, ["float32[2, 64, 23, 23, 23]", "chunk"], {"chunk": (1, 4)}),
    Job(BILINEAR, ["float32[2, 64, H, 128]"], {"H": (1, 128)}),
    Job(TRILINEAR, ["float32[2, 64, D, 23, 23]"], {"D": (1, 23)}),
    Job(POOL, ["float32[2, 6, 6]", "size"], {"size": (0, 6)}),
]


def measure(job: Job, root: Path, seconds: float = 15) -> str:
    lines = [
        'kind = "nki"',
        f"kernel = {json.dumps(str(root / job.kernel))}",
        f"args = {json.dumps(job.args)}",
    ]
    for key, value in job.settings.items():
        table = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        lines += [f"{name} = {json.dumps(entry)}" for name, entry in table.items()]
    for name, limits in job.ranges.items():
        lines += [
            f"ranges.{name}.{key} = {n}" for key, n in zip(("min", "max", "step"), limits, strict=False)
        ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "proof.toml")
        path.write_text("\n".join(lines))
        wall, cpu = time.monotonic(), time.process_time()
        proof = prove(path, seconds)
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    print(f"{proof.verdict:8}{wall:6.2f} s{cpu:6.2f} CPU s  {proof.summary}")
    for finding in proof.findings:
        print(f"{'':8}{finding.kind} at {Path(finding.where).name}: {finding.message}")
    return proof.verdict


def main(samples: str = "", part: str = "") -> None:
    jobs = [(job, OWN_KERNELS) for job in OWN]
    if samples:
        jobs += [(job, Path(samples).resolve()) for job in SAMPLES + KNOWN_BUGS]
    for job, root in jobs:
        if part in job.kernel:
            measure(job, root)


if __name__ == "__main__":
    main(*sys.argv[1:])
