"""Gives the NKI prover the first 15 kernels in the README of AWS's NKI library, unmodified.

    python -m scripts.bench.nki_library NKI_LIBRARY_FOLDER [NAME_PART]

The folder is your own checkout of aws-neuron/nki-library; docs/nki.md names the commit.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from scripts.bench.nki import Job, measure

SECONDS = 120  # the default of `kcert prove`
TYPES = "nkilib.core.utils.common_types"
# `attention_tkg` is a part of larger kernels, and expects its caller to have opened a scope of SBUF.
LAUNCHER = """
from nkilib.core.attention.attention_tkg import AttnTKGConfig, SbufManager, attention_tkg

def attention_tkg_launched(q, k_active, v_active, k_prior, v_prior, mask, out, **rest):
    sbm = SbufManager(0, 200 * 1024)
    sbm.open_scope()
    return attention_tkg(q, k_active, v_active, k_prior, v_prior, mask, out, sbm=sbm, **rest)
"""


def job(
    kernel: str,
    args: list[Any],
    ranges: dict[str, tuple[int, ...]],
    outputs: tuple[str, ...] = (),
    **kwargs: Any,
) -> Job:
    """On both cores of a Trainium2, as the library's own tests run them."""
    return Job(kernel, args, ranges, {"target": "trn2", "grid": [2], "outputs": outputs, "kwargs": kwargs})


def half(*shapes: str) -> list[str]:
    return [f"bfloat16[{shape}]" for shape in shapes]


ABSENT = """X_hidden_dim_actual bias_qkv weight_dequant_scale_qkv input_dequant_scale_qkv
    rmsnorm_QK_pre_rope_W_Q rmsnorm_QK_pre_rope_W_K rmsnorm_QK_post_rope_W_Q rmsnorm_QK_post_rope_W_K
    active_blocks_table sink bias_out weight_dequant_scale_out input_dequant_scale_out"""
OFF = "rmsnorm_QK_pre_rope_enabled rmsnorm_QK_post_rope_enabled K_cache_transposed transposed_out out_in_sb"

JOBS = [
    job(
        "core/attention/attention_cte.py:attention_cte",
        half("2, S, 128", "2, 128, S", "2, S, 128"),
        {"S": (256, 1024, 256)},
    ),
    job(
        "launcher.py:attention_tkg_launched",
        [
            *half("4, 2, 1, 128", "4, 1, 1, 128", "4, 1, 1, 128", "4, 1, 128, S", "4, 1, S, 128"),
            "uint8[S, 4, 2, 1]",
            "bfloat16[4, 2, 128, 1]",
        ],
        {"S": (1024, 4096, 1024)},
        outputs=("out",),
        cfg="AttnTKGConfig(4, 2, 1, curr_sprior=S, full_sprior=S, d_head=128, fuse_rope=True)",
        inv_freqs="float32[64, 1]",
        rope_pos_ids="float32[4, 1]",
    ),
    job(
        "core/mlp/mlp.py:mlp", half("1, S, 1024", "1024, 512", "1024, 512", "512, 1024"), {"S": (64, 256, 64)}
    ),
    job(
        "core/moe/moe_cte/moe_cte.py:moe_cte",
        [
            *half("T + 1, 1024", "(T + 1) * 4, 1", "4, 1024, 2, 512", "4, 512, 1024"),
            "int32[4 * 256]",
            "int32[4, 1]",
            256,
            "MoECTESpec(MoECTEImplementation.shard_on_i)",
        ],
        {"T": (256, 512, 256)},
    ),
    job(
        "core/moe/moe_tkg/moe_tkg.py:moe_tkg",
        [*half("T, 1024", "4, 1024, 2, 256", "4, 256, 1024"), "float32[T, 4]", "uint32[T, 2]", False],
        {"T": (1, 4)},
    ),
    job(
        "core/output_projection/output_projection_cte/output_projection_cte.py:output_projection_cte",
        half("1, 4, 128, S", "512, 1024"),
        {"S": (128, 1024, 128)},
    ),
    job(
        "core/output_projection/output_projection_tkg.py:output_projection_tkg",
        half("128, B, 4, 2", "512, 2048"),
        {"B": (1, 8)},
    ),
    job("core/qkv/qkv.py:qkv", half("1, S, 1024", "1024, 768"), {"S": (64, 256, 64)}),
    job(
        "core/rmsnorm/rmsnorm_quant.py:rmsnorm_quant_kernel",
        [*half("1, S, 1024", "1024"), "RmsNormQuantKernelArgs()"],
        {"S": (64, 512, 64)},
    ),
    job(
        "core/embeddings/rope.py:RoPE",
        half("128, B, 8, S", "64, B, S", "64, B, S"),
        {"B": (1, 8), "S": (2, 128, 2)},
        lnc_shard=True,
    ),
    job(
        "core/router_topk/router_topk.py:router_topk",
        [
            *half("1024, T", "1024, 16"),
            "None",
            "float32[T, 16]",
            "float32[T, 16]",
            "uint32[T, 2]",
            f"{TYPES}.RouterActFnType.SOFTMAX",
            2,
            0,
            0,
        ],
        {"T": (32, 128, 32)},
        outputs=("router_logits", "expert_affinities", "expert_index"),
    ),
    job("core/cumsum/cumsum.py:cumsum", ["float32[R, C]"], {"R": (1, 4096), "C": (1, 16384)}),
    job(
        "experimental/transformer/attention_block_tkg.py:attention_block_tkg",
        ["bfloat16[4, 1, 1024]"],
        {"S": (1024, 2048, 1024)},
        **dict.fromkeys(ABSENT.split(), "None"),
        **dict.fromkeys(OFF.split(), False),
        **dict.fromkeys(["rmsnorm_X_enabled", "rope_contiguous_layout", "update_cache"], True),
        **dict.fromkeys(["rmsnorm_X_eps", "rmsnorm_QK_pre_rope_eps", "rmsnorm_QK_post_rope_eps"], 1e-6),
        **dict.fromkeys(["quantization_type_qkv", "quantization_type_out"], "QuantizationType.NONE"),
        **dict.fromkeys(["cos", "sin"], "bfloat16[64, 4, 1]"),
        **dict.fromkeys(["K_cache", "V_cache"], "bfloat16[4, S, 128]"),
        rmsnorm_X_gamma="bfloat16[1, 1024]",
        W_qkv="bfloat16[1024, 512]",
        attention_mask="uint8[S, 4, 2, 1]",
        kv_cache_update_idx="uint32[4, 1]",
        W_out="bfloat16[256, 1024]",
    ),
    job(
        "experimental/loss/cross_entropy.py:cross_entropy_forward",
        ["bfloat16[P, 4096]", "int32[P]"],
        {"P": (32, 128, 32)},
        chunk_size=2048,
    ),
    job(
        "experimental/conv/depthwise_conv1d.py:depthwise_conv1d_implicit_gemm",
        half("1, 16, 1, W", "16, 1, 1, 8"),
        {"W": (64, 512, 64)},
        feature_group_count=16,
    ),
]


def main(library: str, part: str = "") -> None:
    source, verdicts = Path(library, "src/nkilib_src").resolve(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "launcher.py").write_text(LAUNCHER)
        for each in JOBS:
            if part in each.kernel:
                root = Path(folder) if each.kernel.startswith("launcher") else source / "nkilib"
                settings = {**each.settings, "import_paths": [str(source)]}
                verdicts[measure(each._replace(settings=settings), root, SECONDS)] += 1
    print(dict(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
