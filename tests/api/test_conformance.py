import numpy as np
import pytest
import torch

from basalt_cert import assert_conforms
from tests.zoo.common import flush, softmax


def test_assert_conforms_passes_a_stable_softmax_and_explains_an_unstable_one():
    assert_conforms(softmax, op="softmax", level="quick")
    with pytest.raises(AssertionError, match="FAIL  C-PRC-02  softmax  float32"):
        assert_conforms(
            lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), op="softmax", contracts="C-PRC-02"
        )
    with pytest.raises(ValueError, match="'softmax'"):
        assert_conforms(softmax, op="sofmax")


def gated(x, gate):
    return x * torch.sigmoid(gate)


class Gated(torch.autograd.Function):
    """Its gradient in the gate is the textbook's, times `slip`."""

    @staticmethod
    def forward(context, x, gate, slip):
        context.kept = x, torch.sigmoid(gate), slip
        return gated(x, gate)

    @staticmethod
    def backward(context, dy):
        x, opened, slip = context.kept
        return dy * opened, dy * x * opened * (1 - opened) * slip, None


def test_a_reference_judges_a_kernel_and_its_gradient_and_a_failure_says_how_to_replay():
    own = {"reference": gated, "inputs": {"x": "[R, N]", "gate": "[R, N]"}, "arrays": "torch"}
    narrow = {"contracts": "C-PRC-01", "level": "quick", "seed": 7}
    assert_conforms(lambda x, gate: Gated.apply(x, gate, 1), **own, **narrow)
    with pytest.raises(AssertionError) as failure:
        assert_conforms(lambda x, gate: Gated.apply(x, gate, 1.001), **own, **narrow)
    assert all(
        words in str(failure.value) for words in ("gated_backward", "dgate[0, 0] is", "x = [", "seed=7")
    )


def test_strict_takes_no_declaration_and_no_domain():
    def relu(x):
        return flush(np.maximum(x, 0))

    options = {"op": "relu", "contracts": "C-PRC-03", "level": "quick", "declares": {"subnormals": "flush"}}
    assert_conforms(relu, **options)
    with pytest.raises(AssertionError, match="subnormals = flush"):
        assert_conforms(relu, **options, strict=True)
    with pytest.raises(AssertionError, match="domain"):
        assert_conforms(
            softmax, "softmax", contracts="C-PRC-02", domain={"N": [64]}, level="quick", strict=True
        )
