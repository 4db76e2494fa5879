import pytest

from tests.support import ROOT

FEW = "--device=cpu", "--level=quick", "--no-audit", "--json"
TAIL = "\ndef get_init_inputs(): return []\ndef get_inputs(): return [{}]\n"
NET = """
import torch
from torch import nn
class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(700, 600), nn.GELU(), nn.Sequential(nn.LayerNorm(600), nn.Softmax(-1)), {})
""" + TAIL.format("torch.randn(5, 700)")
PLANTED = """
library = torch.library.Library("aten", "IMPL")
library.impl("{}", {}, "CPU")
"""
# Each in both dtypes, in one forward pass.
FROM_CONFIGURATIONS = """
import torch, transformers as t
class Model(torch.nn.ModuleDict):
    def __init__(self):
        sizes = dict(hidden_size=64, num_attention_heads=4, num_hidden_layers=2, vocab_size=500)
        super().__init__({
            "llama": t.LlamaForCausalLM(t.LlamaConfig(**sizes, intermediate_size=176, num_key_value_heads=2)),
            "gpt2": t.GPT2LMHeadModel(t.GPT2Config(**sizes)),
            "resnet18": t.ResNetForImageClassification(t.ResNetConfig(
                layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])),
            "encoder": torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
        })
        self.eval().to(torch.DTYPE)
    def forward(self, tokens, image):
        self.llama(tokens), self.gpt2(tokens), self.resnet18(image), self.encoder(image[0, :, :9, :32])
""" + TAIL.format("torch.randint(500, (2, 19)), torch.randn(1, 3, 64, 64).to(torch.DTYPE)")


def judged(kcert, source, *options):
    kcert.write("net.py", source)
    return kcert("run", "--model=net.py", *FEW, *options)


def failures(result):
    return [check for check in result.predicate["models"][0]["checks"] if check["verdict"] == "fail"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_llama_gpt2_and_resnet_are_judged_and_not_accused(kcert, dtype):
    result = judged(kcert, FROM_CONFIGURATIONS.replace("DTYPE", dtype), "--op=silu")
    [model] = result.predicate["models"]
    assert (result.status, failures(result), result.predicate["runs"]) == (0, [], [])
    assert model["judged"] >= 0.99 * model["calls"] > 150, model["unjudged"]
    assert {each["shapes"][0] for each in model["at_shapes"]} == {"silu:R=19,N=176"}


@pytest.mark.parametrize(
    ("op", "kernel", "cause"),
    [
        ("addmm", "lambda c, a, b: a.half().float() @ b + c", "narrow inputs"),
        ("addmm", "lambda c, a, b: a[:, :-1] @ b[:-1] + c", "tail"),
        (
            "addmm",
            "lambda c, a, b: a @ b + c + (torch.arange(600) == 333) * (torch.arange(5) == 3)[:, None]",
            "",
        ),
        ("gelu", "lambda x: x * (1 + torch.erf(x * 0.5**0.5)) * 0.5005", "gain"),
    ],
)
def test_a_planted_fault_is_named_and_no_other_op_is_blamed(kcert, op, kernel, cause):
    result = judged(kcert, NET.format("") + PLANTED.format(op, kernel), "--op=relu")
    [check] = failures(result)
    assert (result.status, check["op"], check.get("cause", "")) == (1, f"aten.{op}", cause)
    assert f"in {int(op == 'gelu')}, on [" in check["witness"]["detail"]


EXPERTS = """
import torch
class Model(torch.nn.Module):
    def forward(self, x, weights):
        x.topk(9, sorted=False)  # as a router chooses them
        x[0, 0].topk(1, sorted=False)  # It has no axis.
        return torch._grouped_mm(x, weights, torch.tensor([5, 5, 60], dtype=torch.int32))  # 4 rows are left
""" + TAIL.format("torch.randn(64, 32), torch.randn(3, 32, 200)")


def test_a_product_by_experts_is_judged_on_the_rows_that_it_writes(kcert):
    result = judged(kcert, EXPERTS, "--op=relu")
    assert (result.status, result.predicate["models"][0]["judged"]) == (0, 3)
    one_expert = PLANTED.format("_grouped_mm", "lambda x, weights, ends: x @ weights[0]")
    [check] = failures(judged(kcert, EXPERTS + one_expert, "--op=relu"))
    assert check["op"] == "aten._grouped_mm"


def test_a_models_result_is_shown_compared_reported_gated_and_replayed(kcert):
    assert judged(kcert, NET.format(""), "--op=softmax", "--out=before").status == 0
    [before] = kcert.folder.glob("before/*.json")
    faulty = NET.format("") + PLANTED.format(
        "_softmax", "lambda x, dim, _: x.exp() / x.exp()[:, 1:].sum(1)[:, None]"
    )
    worse = judged(kcert, faulty, "--op=relu", f"--baseline={before}")
    assert (worse.status, "1 regression" in worse.err) == (1, True)
    for text in (kcert("show", kcert.written()).out, kcert.written(".html").read_text()):
        assert all(words in text for words in ("1 wrong op", "aten._softmax", "2.1"))
    assert kcert("compare", before, kcert.written()).status == 1
    assert kcert("report", kcert.written(), "--out=all", "--fail-under=100").status == 1
    again = kcert("replay", kcert.written(), failures(worse)[0]["witness"]["case"], "--json")
    assert (again.status, again.json["witness"]) == (1, failures(worse)[0]["witness"])


def test_draws_are_counted_apart_and_an_op_with_no_rule_is_judged(kcert):
    source = NET.format("nn.Dropout()").replace(
        "def get_init", "    def forward(self, x):\n        return super().forward(x).lgamma()\ndef get_init"
    )
    result = judged(kcert, source, "--op=relu")
    [model] = result.predicate["models"]
    assert (result.status, model["calls"] - model["judged"], model["draws"]) == (0, 1, 1)
    assert [check["assumed"] for check in model["checks"] if "lgamma" in check["op"]] == [["aten.lgamma"]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import torch", "import no_such_module", ["line 1", "no_such_module"]),
        ("get_inputs", "inputs", ["get_inputs"]),
        ("randn(5, 700)", "randn(5, 7)", ["Model raised", "shapes"]),
    ],
)
def test_a_mistake_in_a_model_is_the_files(kcert, old, new, words):
    assert judged(kcert, NET.format("").replace(old, new)).is_refusal("net.py", *words)


def test_a_model_that_runs_out_of_memory_counts_against_nobody(kcert):
    result = judged(kcert, NET.format("").replace("randn(5, 700)", "empty(10**13)"))
    assert (result.status, failures(result)) == (3, [])
    assert "out of memory" in result.predicate["models"][0]["problem"]


def test_the_example_follows_the_convention():
    from basalt_cert.ops.model_files import built, inputs_of
    from basalt_cert.user_files import run_file

    file = run_file(ROOT / "examples/models/llama.py")
    assert built(file)(*inputs_of(file)).shape == (2, 19, 1000)
