"""Programs that know nothing of kcert."""

import subprocess
import sys

import pytest

from tests.runs.programs import PLANTED, model_of, run_program, wrong_ops

TRAIN = """
import sys, threading, torch
from torch import nn
from torch.nn import functional as F
{planted}
torch.manual_seed(int(input()))
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(32))
optimisers = [torch.optim.AdamW(net[0].parameters(), fused=True)]
optimisers += [torch.optim.SGD(net[3].parameters(), foreach=True)]
for step in range(int(sys.argv[2])):
    with torch.autocast("cpu", torch.bfloat16, enabled=step == 1):
        h = net[3](net[:3](torch.randn(2, 2, 8, 16)).float())
        loss = F.scaled_dot_product_attention(h, h, h, is_causal=True).square().mean()
    loss.backward()
    for optimiser in optimisers:
        optimiser.step()
    print(loss.item().hex(), torch.rand(1).item())
thread = threading.Thread(target=lambda: torch.ones(9).cumsum(0))
thread.start(), thread.join()
"""
FAULTS = {
    "aten.gelu_backward": ("gelu_backward", "lambda dy, x, **_: dy * torch.sigmoid(1.702 * x)"),
    "aten._fused_adamw_": (
        "_fused_adamw_",
        "lambda ps, gs, *_, **__: [p.sub_(g, alpha=1e-3) for p, g in zip(ps, gs)] and None",
    ),
}


def test_a_training_run_is_judged_whole_and_computes_what_it_would_have(kcert):
    result = run_program(kcert, TRAIN.format(planted=""), args=["--steps", "2"], given="7")
    model = model_of(result)
    assert (result.status, model["name"], model.get("unjudged")) == (0, "train.py", {}), result.err
    assert model["calls"] == model["judged"] + model["draws"]
    ops = {check["op"] for check in model["checks"]}
    assert {
        "aten._fused_adamw_",
        "aten._foreach_add_",
        "aten.native_layer_norm_backward",
        "aten.cumsum",
    } <= ops
    assert model["weights"] and "train.py" in model["stack"]["modules"]
    alone = subprocess.run(
        [sys.executable, "train.py", "--steps", "2"],
        cwd=kcert.folder,
        input="7",
        capture_output=True,
        text=True,
    )
    assert alone.stdout and alone.stdout in result.err


@pytest.mark.parametrize("op", FAULTS)
def test_a_fault_in_a_backward_op_or_an_optimiser_is_named(kcert, op):
    source = TRAIN.format(planted=PLANTED.format(*FAULTS[op]))
    result = run_program(kcert, source, args=["--steps", "1"], given="7")
    assert (result.status, set(wrong_ops(result))) == (1, {op})


def test_a_program_that_fails_gets_a_partial_certificate(kcert):
    result = run_program(kcert, "import torch\ntorch.ones(4).exp()\nraise SystemExit(5)")
    assert (result.status, result.predicate["complete"], model_of(result)["judged"]) == (3, False, 1)
    assert "exit status 5" in model_of(result)["problem"]
    assert run_program(kcert, "print(1)").status == 3
    assert kcert("run", "--", "train.py").is_refusal("no such command", "python train.py")


def test_past_the_limit_only_new_shapes_are_judged(kcert):
    source = """
        import torch
        from basalt_cert.worker.watching import calls
        calls.MAX_CALLS = 3
        for size in (4, 4, 4, 4, 4, 5):
            torch.ones(size).exp()
    """
    result = run_program(kcert, source)
    assert (result.status, model_of(result)["judged"], model_of(result)["past_limit"]) == (0, 4, 2)


COMPILED = """
import torch

def backend(graph, inputs):
    for node in graph.graph.nodes:
        if {fault} and node.target == "tanh" and node.args[0].target == "cumsum":
            node.target = "sin"
    graph.recompile()
    return graph

def step(x, w):
    return ((x @ w).relu().cumsum(1).tanh() * 2 + 1).softmax(-1)

w = torch.randn(16, 16, requires_grad=True)
torch.compile(step, backend=backend)(torch.randn(4, 16), w).square().sum().backward()
"""


def test_a_compiled_graph_is_judged_both_ways_and_a_failure_is_narrowed(kcert):
    honest = run_program(kcert, COMPILED.format(fault=False))
    assert honest.status == 0, honest.err
    assert {"compiled", "compiled_backward"} <= {check["op"] for check in model_of(honest)["checks"]}
    witness = wrong_ops(run_program(kcert, COMPILED.format(fault=True), "--out=wrong"))["compiled"]["witness"]
    assert witness["ops"] == ["cumsum", "tanh"]
    kcert("replay", *kcert.folder.glob("wrong/*.json"), witness["case"], "--script=bug.py")
    script = (kcert.folder / "bug.py").read_text()
    own = COMPILED.format(fault=True).partition("def step")[0]
    kcert.write("bug.py", own + script.replace("backend='inductor'", "backend=backend"))
    assert kcert.fails_by_assertion("bug.py")


CUSTOM = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl

@torch.library.custom_op("mine::squash", mutates_args=())
def squash(x: torch.Tensor, gain: float) -> torch.Tensor:
    return x.tanh() * gain

@triton.jit
def double(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * {factor})

class Layer(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        double[(1,)](squash(x, 1.5), y, 64)
        return y

torch.nn.Sequential(Layer())(torch.randn(64))
"""
REFERENCES = """
from basalt_cert import op

@op()
def squash(x, gain):
    return gain * x.tanh()

@op()
def double(x, y):
    y.copy_(x + x)
"""


def test_a_custom_op_and_a_triton_kernel_are_judged_once_they_have_a_reference(kcert):
    pytest.importorskip("triton")
    bare = run_program(kcert, CUSTOM.format(factor=2))
    assert bare.status == 3
    assert all("--ops" in why and "first in 0" in why for why in model_of(bare)["unjudged"])
    assert {why.partition(":")[0] for why in model_of(bare)["unjudged"]} == {"mine.squash", "triton.double"}
    kcert.write("ops.py", REFERENCES)
    assert run_program(kcert, CUSTOM.format(factor=2), "--ops=ops.py").status == 0
    assert set(wrong_ops(run_program(kcert, CUSTOM.format(factor=2.001), "--ops=ops.py"))) == {
        "triton.double"
    }


def test_two_ranks_and_their_collectives(kcert):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        net(torch.randn(4, 8)).square().sum().backward()
        dist.destroy_process_group()
    """
    kcert.write("ddp.py", source)
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    result = kcert("run", "--device=cpu", "--json", "--", *launcher, "--nproc-per-node=2", "ddp.py")
    assert result.status == 0, (result.err, model_of(result)["unjudged"])
    checks = {(check["op"], check["dtype"]): check for check in model_of(result)["checks"]}
    assert checks["aten.addmm", "float32"]["cases"] == 2
    assert checks["c10d.allreduce_", "float32"]["verdict"] == "pass"


def test_a_dynamically_quantised_model(kcert):
    source = """
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(32, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8))
        torch.ao.quantization.quantize_dynamic(net)(torch.randn(5, 32))
    """
    result = run_program(kcert, source)
    assert result.status == 0, model_of(result)
    assert "quantized.linear_dynamic" in {check["op"] for check in model_of(result)["checks"]}


DECODER = """
import os, torch
from torch import nn
if os.environ.get("OTHER_MACHINE"):
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", lambda a, b: (a.flip(1)[:, :, None] * b.flip(0)).sum(1), "CPU")
torch.manual_seed(int(os.environ.get("SEED", 0)))
net = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64, bias=False), nn.Tanh())
token = torch.tensor([3])
for step in range(6):
    h = net(token)
    # From the fourth step on, the last bit of a sum decides.
    logits = h[:, :50] if step < 3 else (h[:, :50] * 2**24).remainder(2) + h[:, :50] * 1e-3
    token = logits.argmax(-1)
"""


def test_compare_names_the_first_call_and_the_first_choice(kcert, browser):
    for name, variables in {"a": {}, "b": {"OTHER_MACHINE": "1"}, "c": {"SEED": "1"}}.items():
        run_program(kcert, DECODER, f"--out={name}", **variables)
    a, b, c = (next(kcert.folder.glob(f"{name}/*.json")) for name in "abc")
    out = " ".join(kcert("compare", a, b, "--html=page.html").out.split())
    assert "aten.mm in 1 (float32), on the same inputs. Both are honest rounding." in out
    assert "aten.argmax number 4 (token 4" in out
    page = browser.new_page()
    page.goto((kcert.folder / "page.html").as_uri())
    assert page.locator("svg.drift circle").count() > 5
    assert "weights differed from the start" in kcert("compare", a, c).out
    assert "have the same bits" in kcert("compare", a, a).out


TIED = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        given = torch.argmax(x, 1, out=torch.zeros(1, dtype=torch.long))
        return x.argmax(-1), x.argmin(), x.argmax(0, keepdim=True), given
def get_inputs():
    return [torch.tensor([[1.0, 3, 2, 3, 1]]).bfloat16()]
"""
ARGMAX_OFF_BY_ONE = """
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("argmax", lambda x, dim=None, keepdim=False: x.max(dim, keepdim)[1] + (x.itemsize == 2), "CPU")
"""


def test_an_argmax_of_a_tie_is_judged(kcert):
    options = "run", "--device=cpu", f"--model={kcert.write('tied.py', TIED)}", "--no-audit", "--level=quick"
    assert kcert(*options).status == 0
    site = kcert.write("site/sitecustomize.py", ARGMAX_OFF_BY_ONE).parent
    assert kcert(*options, PYTHONPATH=str(site)).status == 1


def test_a_model_that_is_built_with_no_values_and_then_loaded_gets_a_conclusion(kcert):
    source = """
import torch
with torch.device("meta"):
    torch.arange(0, 8, 2) / 8
torch.ones(4).to("meta")
torch.arange(8.0).exp()
"""
    result = run_program(kcert, source)
    assert (model_of(result)["calls"], model_of(result)["judged"]) == (2, 2)


def test_a_call_in_which_rounding_picks_the_cells_is_neither_accused_nor_passed(kcert):
    source = """
import torch
torch.manual_seed(0)
x = torch.randn(5, 5, requires_grad=True)
(torch.pdist(x, torch.inf).sum() + torch.cdist(x, x + 1, torch.inf).sum()).backward()
torch.nn.functional.fractional_max_pool2d(torch.randn(8, 2, 6, 67).bfloat16(), 4, (3, 33))
"""
    result = run_program(kcert, source)
    assert result.status == 3
    unjudged = {reason.partition(":")[0] for reason in model_of(result)["unjudged"]}
    assert unjudged == {"aten._pdist_backward", "aten._cdist_backward", "aten.fractional_max_pool2d"}
