"""A small Llama with random weights. Try: kcert run --model examples/models/llama.py"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


class Model(LlamaForCausalLM):
    def forward(self, tokens):
        return super().forward(tokens).logits


def get_init_inputs():
    sizes = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 1000, "num_hidden_layers": 2}
    return [LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)]


def get_inputs():
    return [torch.randint(1000, (2, 19))]
