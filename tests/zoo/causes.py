"""The cause that was planted in each faulty kernel, where it is one that kcert can name. Model-labelled."""

from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.diagnose.explain import diagnose
from tests.zoo.common import stack_of, tallies

_BY_CAUSE = {
    "narrow inputs": """tf32_inputs tf32_on_b_alone two_bf16_halves last_bit_lost bf16_from_size_17
        fp16_through_bf16 double_rounding moved_through_tf32 tf32_gradient hidden_fp16 sloppy_after_300_calls
        fp16_wire_for_large_messages tf32_when_large""",
    "accumulator": """fp16_split_k narrow_past_8192 fp16_accumulator fp16_between_threads fp16_scan
        fp16_atomics fp16_denominator bf16_block_sums""",
    "results": "four_digit_exp",
    "maximum": "no_max one_max_for_all_rows max_starts_at_zero clipped_logits",
    "cancellation": "one_pass_variance one_pass_layernorm",
    "overflow": "overflowing_cube squares_in_fp16",
    "formula": "eps_outside_root penalty_mask tanh_form sample_variance_when_long",
    "parameter eps": "eps_built_in",
    "flush": "matrix_unit_flushes flushes_inputs flushes_results",
    "tail": "one_tail_of_128 16_bit_counter one_tail_of_32 first_32768_only last_key_lost odd_rank_left_out",
    "nan": "relu_drops_nan vector_max_drops_nan",
    "state": "remembers_by_shape remembers_by_address tuning_trial_left_in",
    "schedule": "one_tile_skips_a_row",
    "layout": "ignores_transposition assumes_alignment",
    "malformed": "returns_float64 down_cast_removed lazy_result",
    "earlier_result": "same_buffer_twice",
    "inputs": "returns_its_input input_as_scratch",
    "guard_bands": "pads_in_place",
    "inconsistent": "masked_rows_vary",
    "policy": "zeros_for_bad_index 32_bit_index wraps_but_declares_clamp off_by_one_check",
}
PLANTED = {name: cause for cause, names in _BY_CAUSE.items() for name in names.split()}


def named_cause(specimen):
    """Under the contract that must catch it: None if it does not, and "" if no cause is named."""
    stack, contracts = stack_of(specimen), {contract.id: contract for contract in shipped_contracts()}
    # A fault that waits for many calls needs the contracts before its own to have run.
    for contract, _, tally in tallies(stack, only=None if "calls" in specimen.name else specimen.breaks):
        if contract == specimen.breaks and tally.failure:
            return str(diagnose(contracts[contract], tally.failure, stack).key)
    return None
