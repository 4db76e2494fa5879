"""A pretrained language model on a short prompt, for `kcert run --model`. It needs the package transformers.

Run: kcert run --model scripts/pretrained_model.py
The variables MODEL and DTYPE choose another model, by name or folder, and another dtype.
"""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(NAME, dtype=os.environ.get("DTYPE", "float32"))

    def forward(self, tokens):
        return self.lm(tokens).logits


def get_inputs():
    prompt = "A kernel that is fast and wrong is worse than one that is slow, because"
    return [AutoTokenizer.from_pretrained(NAME)(prompt, return_tensors="pt").input_ids]
