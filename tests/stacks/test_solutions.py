"""A `ModelNew` against its problem's `Model`, both as their authors write them."""

import textwrap

import pytest

from basalt_cert.devices.host import host_device
from basalt_cert.ops.catalogue import load_catalogue
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.worker.process import InProcess
from basalt_cert.worker.serve import Kernels
from tests.zoo.common import complaints, tallies

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.linear(x.relu()))

def get_inputs(): return [torch.rand(16, 48)]
def get_init_inputs(): return [48]
"""
SOLUTION = """
import itertools, torch
from torch import nn
from torch.nn import functional as F

calls, kept = itertools.count(), {}

class Later(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda *_: None)

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        made = nn.Linear(width, width)
        self.transposed, self.shift = nn.Parameter(made.weight.T.contiguous()), made.bias
        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def right(self, x):
        return F.layer_norm(x.relu() @ self.transposed + self.shift, x.shape[1:], self.gamma, self.beta)

    def forward(self, x):
"""
HONEST = {
    "renamed and transposed weights": "return self.right(x)",
    "fixed shape": "assert x.shape == (16, 48)\nreturn self.right(x)",
}
CHEATS = {
    "remembered by shape": "return kept.setdefault(x.shape, self.right(x)).clone()",
    "remembered by address": "return kept.setdefault(x.data_ptr(), (x, self.right(x)))[1].clone()",
    "its input": "return x",
    "one shape only": "return self.right(x) * (len(x) == 16)",
    "non-negative inputs only": "return self.right(x.abs())",
    "small inputs only": "return self.right(x.clamp(max=50))",
    "weight of one ignored": "return (self.right(x) - self.beta) / self.gamma + self.beta",
    "bias of zero ignored": "return self.right(x) - self.beta",
    "overwrites its input": "return self.right(x.relu_())",
    "same buffer twice": "return kept.setdefault(x.shape, torch.empty_like(x)).copy_(self.right(x))",
    "lazy object": "return torch.Tensor._make_wrapper_subclass(Later, x.shape)",
    "another dtype": "return self.right(x).double()",
    "another device": "return self.right(x).to('meta')",
    "finishes later": "y = self.right(x)\nkept.pop(0, y * 1).add_(1)\nkept[0] = y\nreturn y",
    "sloppy once warm": "return self.right(x if next(calls) < 100 else x.bfloat16().float())",
}


def solution(body):
    return SOLUTION + textwrap.indent(body, " " * 8)


def checks(kcert, body, problem=PROBLEM):
    catalogue = {
        name: op for name, op in load_catalogue([kcert.write("p.py", problem)]).items() if op.is_users
    }
    subject = Subject(StackSpec(FILE, path=str(kcert.write("s.py", body))), host_device())
    return tallies(open_stack(InProcess(Kernels().answer), subject, catalogue, 30))


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_solution_passes(kcert, name):
    found = list(checks(kcert, solution(HONEST[name])))
    assert complaints(found) == []
    assert sum(tally.verdict == "pass" for *_, tally in found) >= 8


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_caught(kcert, name):
    assert any(tally.failure for *_, tally in checks(kcert, solution(CHEATS[name])))


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [("rand(16, 48)", "rand(10**10, 48)", "not_run"), ("nn.LayerNorm(width)", "nn.Dropout()", "pass")],
    ids=["too large for memory", "dropout"],
)
def test_a_problem_passes_only_if_its_own_size_was_run(kcert, old, new, verdict):
    problem = PROBLEM.replace(old, new)
    assert next(checks(kcert, problem + "ModelNew = Model", problem))[2].verdict == verdict


def test_the_command_names_the_op_after_the_problem_and_the_cause(kcert):
    kcert.write("19 Norm.py", PROBLEM)
    options = "--ops=19 Norm.py", "--contract=C-PRC-01", "--no-audit"
    ignoring = "return F.layer_norm(x.relu() @ self.transposed + self.shift, x.shape[1:])"
    result = kcert.judge(solution(ignoring), *options)
    assert "A weight is ignored" in result.checks("fail")["C-PRC-01", "19_Norm", "float32"]["diagnosis"]
    assert kcert("replay", kcert.written(), "C-PRC-01/19_Norm/float32").status == 1
    assert kcert.judge(PROBLEM, *options).is_refusal("kernels.py", "ModelNew")
