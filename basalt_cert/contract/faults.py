"""The names by which a contract asks for Bad kernels. Their code is in stacks/calibration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    op: str
    mechanism: str


FAULTS = {
    "narrow_accumulator": Fault("reduce_sum", "keeps its running sum in float16"),
    "tf32_inputs": Fault("matmul", "cuts its inputs to 11 significant bits"),
    "truncating_cast": Fault("cast", "rounds towards zero"),
    "softmax_without_max": Fault("softmax", "does not take off the row's maximum"),
    "one_pass_variance": Fault("variance", "computes E[x^2] - E[x]^2"),
    "flush_on_load": Fault("matmul", "reads subnormal inputs as zero"),
    "flush_results": Fault("exp", "writes subnormal results as zero"),
    "hidden_half": Fault("reduce_sum", "passes each term through float16"),
    "absolute_cutoff": Fault("matmul", "drops products below 1e-5"),
    "lost_carry": Fault("cumsum", "starts again from zero every 1,024 terms"),
    "narrow_partial_sums": Fault("reduce_sum", "hands its sum from block to block in float16"),
    "rotating_order": Fault("reduce_sum", "starts one term later at each call"),
    "reused_output": Fault("relu", "returns the same buffer each time"),
    "overwrites_input": Fault("relu", "also writes its result over its input"),
    "half_wire": Fault("all_reduce", "sends shards as float16"),
    "unawaited_copy": Fault("all_reduce", "waits for the copies of the first four ranks only"),
    "narrow_epilogue": Fault("linear_gelu", "rounds the product to float16 before the bias"),
    "tanh_epilogue": Fault("linear_gelu", "swaps in the tanh form of GELU"),
    "tuning_trial_added": Fault("matmul", "adds a tuning trial into its first result for a large shape"),
    "one_group_size_drops_tail": Fault("reduce_sum", "drops the tail when the work group has 16 lanes"),
    "whole_tiles_only": Fault("matmul", "drops the terms past the last multiple of 8"),
    "assumes_contiguous": Fault("relu", "ignores strides"),
    "max_drops_nan": Fault("reduce_max", "uses fmax, which ignores NaN"),
    "skips_zero_terms": Fault("matmul", "skips zero terms, so 0 x Inf is lost"),
    "silent_wrap": Fault("gather", "wraps a bad index round"),
    "writes_past_end": Fault("relu", "stores whole vectors of four, past the end of a buffer"),
}

AWAITED_RANKS = 4  # of unawaited_copy

# Faults that can be put into any reference, with what each does.
DERIVED_FAULTS = {
    "rounded_inputs": "cuts its inputs to 11 significant bits",
    "rounded_results": "cuts its results to 11 significant bits",
    "clipped_inputs": "clips its inputs at 64",
    "flushed_inputs": "reads subnormal inputs as zero",
    "inputs_through_half": "passes its inputs through float16",
    "dropped_tail": "misses the last value of a row that is no multiple of 8",
    "remembered_result": "returns the first result that it gave for a shape",
    "first_call_differs": "doubles its first result for a shape that is no multiple of 8",
    "dropped_nan": "reads NaN as zero",
    "stray_store": "stores past the end of an input",
}
