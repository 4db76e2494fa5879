"""Programs that know nothing of kcert, and ONNX files."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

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
PLANTED = 'library = torch.library.Library("aten", "IMPL"); library.impl("{}", {}, "CPU")'
FAULTS = {
    "aten.gelu_backward": ("gelu_backward", "lambda dy, x, **_: dy * torch.sigmoid(1.702 * x)"),
    "aten._fused_adamw_": (
        "_fused_adamw_",
        "lambda ps, gs, *_, **__: [p.sub_(g, alpha=1e-3) for p, g in zip(ps, gs)] and None",
    ),
}


def run_program(kcert, source, *options, args=(), given="", **variables):
    kcert.write("train.py", source)
    command = [sys.executable, "train.py", *args]
    reading = subprocess.Popen(["echo", given], stdout=subprocess.PIPE)
    with reading:
        return kcert(
            "run", "--device=cpu", "--json", *options, "--", *command, stdin=reading.stdout, **variables
        )


def model_of(result):
    [model] = result.predicate["models"]
    return model


def wrong_ops(result):
    return {check["op"]: check for check in model_of(result)["checks"] if check["verdict"] == "fail"}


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


def save_net(folder):
    rng = np.random.default_rng(0)
    weights = {"w": (6, 3, 3, 3), "b": (6,), "head": (6, 300)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "w", "b"], ["c"], "stem", strides=[4, 4]),
            helper.make_node("Relu", ["c"], ["r"]),
            helper.make_node("ReduceMean", ["r"], ["m"], axes=[2, 3], keepdims=0),
            helper.make_node("MatMul", ["m", "head"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["y"]),
        ],
        "net",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, "h", "w"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 300])],
        [
            numpy_helper.from_array(rng.standard_normal(shape, "float32") / 4, name)
            for name, shape in weights.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, location="net.data")


def test_an_onnx_file_is_judged_node_by_node_and_whole_on_both_runtimes(kcert):
    save_net(kcert.folder)
    result = kcert(
        "run",
        "--device=cpu",
        "--model=net.onnx",
        "--stack=onnxruntime",
        "--stack=openvino:accuracy",
        "--no-audit",
        "--json",
    )
    assert result.status == 0, result.predicate["models"]
    assert [(m["runtime"], m["judged"]) for m in result.predicate["models"]] == [
        ("onnxruntime", 6),
        ("openvino:accuracy", 6),
    ]
    (kcert.folder / "net.onnx").write_text("not a model")
    assert kcert("run", "--device=cpu", "--model=net.onnx").is_refusal("net.onnx", "no ONNX model")


NORM = """<ir_version: 10, opset_import: ["" : 18]>
norm (float[2, 3, 4, 16] x) => (float[2, 3, 8, 8] y) <float two = {2}, float[4] scales = {1, 1, 2, 0.5}> {
    squares = Pow (x, two)
    mean = ReduceMean (squares)
    size = Sqrt (mean)
    unit = Div (x, size)
    y = Resize (unit, , scales)
}"""


def test_an_onnx_graphs_exponents_and_scales_do_not_round(kcert):
    onnx.save(onnx.parser.parse_model(NORM), kcert.folder / "norm.onnx")
    result = kcert("run", "--device=cpu", "--model=norm.onnx", "--no-audit", "--json")
    assert (result.status, result.predicate["models"][0]["judged"]) == (0, 6)


def test_a_wrong_fusion_is_laid_to_the_optimised_graph_alone(kcert):
    save_net(kcert.folder)
    kcert.write(
        "site/sitecustomize.py",
        """
        import onnx, onnxruntime
        session = onnxruntime.InferenceSession

        def fusing(data, *args, **options):
            model = onnx.load_from_string(data)
            for node in model.graph.node[1:]:
                node.op_type = node.op_type.replace("Relu", "LeakyRelu")
            return session(model.SerializeToString(), *args, **options)

        onnxruntime.InferenceSession = fusing
        """,
    )
    result = kcert("run", "--device=cpu", "--model=net.onnx", "--no-audit", "--json", PYTHONPATH="site")
    assert (result.status, set(wrong_ops(result))) == (1, {"onnx.optimised"})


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


ORDINARY_STEPS = {
    "gradients clipped in bfloat16": """
x = torch.randn(40).bfloat16().requires_grad_()
x.grad = torch.randn(40).bfloat16()
torch.nn.utils.clip_grad_norm_([x], 0.1)
torch.optim.Adam([x], amsgrad=True, foreach=True).step()
""",
    "a position bucket of T5": "torch.zeros(1, 1).log().long(), torch.rand(9).mul(9).long()",
    "layers with kernels of their own": """
lstm, bags = torch.nn.LSTM(8, 6, bidirectional=True), torch.nn.EmbeddingBag(20, 8)
torch.nn.init.orthogonal_(lstm.weight_hh_l0)
scores = lstm(bags(torch.randint(20, (18, 5))).view(9, 2, 8))[0].log_softmax(-1)
torch.nn.functional.ctc_loss(scores, torch.randint(1, 12, (2, 3)), [9, 8], [3, 2]).backward()
""",
    "a scaled loss, which overflows once": """
net, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**16, growth_interval=2)
optimiser = torch.optim.SGD(net.parameters())
for size in (1, 100, 1, 1):
    optimiser.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = net(size * torch.randn(3, 4)).float().mean()
    scaler.scale(loss).backward(), scaler.step(optimiser), scaler.update()
""",
    "float16 with small gradients": """
x = torch.randn(2, 8, 64, 4).half().requires_grad_()
torch.nn.functional.glu(3 * x, 1).backward(torch.randn(2, 4, 64, 4).half())
torch.nn.functional.avg_pool2d(x, 3, 1, 1).backward((1e-7 * torch.randn(x.shape)).half())
torch.full((3,), 1e-7).half().masked_fill_(torch.tensor([True, False, False]), 0)
torch._weight_norm(x.detach(), torch.ones(2, 1, 1, 1).half())
""",
    "a compiled loss of padded attention whose heads are joined": """
sees = torch.ones(9, 9).tril().bool()
sees[:, :3] = False
def attend(x):
    heads = x.view(2, 9, 4, 8).transpose(1, 2)
    heads = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, sees)
    return heads.transpose(1, 2).view(2, 9, 32).square().mean()
x = torch.randn(2, 9, 32, requires_grad=True)
torch.compile(attend, backend="aot_eager")(x).backward()
""",
    "a traced module": "torch.jit.trace(torch.nn.Linear(4, 4), torch.randn(2, 4))(torch.randn(2, 4))",
    "a norm whose two samples cancel": """
for _ in range(40):
    row, norm = torch.randn(16), torch.nn.LayerNorm(16)
    norm(torch.randn(2, 64, 16)).backward(torch.stack([row, -0.999 * row])[:, None].repeat(1, 64, 1))
""",
}


@pytest.mark.parametrize("steps", ORDINARY_STEPS.values(), ids=ORDINARY_STEPS)
def test_what_ordinary_models_do_passes(kcert, steps):
    result = run_program(kcert, f"import torch\ntorch.manual_seed(0)\n{steps}")
    assert (result.status, "leaked" in result.err) == (0, False)


WRONG_KERNELS = {
    "glu_backward": ("lambda dy, x, dim: x.float()", "float16"),
    "_foreach_norm.Scalar": ("lambda xs, *_, **__: [1.05 * x.norm() for x in xs]", "gradients clipped"),
    "_amp_update_scale_": ("lambda scale, *_: scale", "a scaled loss"),
    "_amp_foreach_non_finite_check_and_unscale_": (
        "lambda gs, found, inverse: [g.mul_(inverse) for g in gs] and None",
        "a scaled loss",
    ),
    "mkldnn_rnn_layer": (
        "lambda *args: stock(*args[:7], False, *args[8:])",
        "layers",
    ),
}


@pytest.mark.parametrize("op", WRONG_KERNELS)
def test_a_fault_in_those_steps_is_named(kcert, op):
    kernel, start = WRONG_KERNELS[op]
    [steps] = (steps for name, steps in ORDINARY_STEPS.items() if name.startswith(start))
    source = f"""
import torch
from functools import partial
keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
stock = partial(torch.library.get_kernel("aten::mkldnn_rnn_layer", "CPU").call_boxed, keys)
{PLANTED.format(op, kernel)}
torch.manual_seed(0)
{steps}"""
    assert f"aten.{op.partition('.')[0]}" in wrong_ops(run_program(kcert, source))
