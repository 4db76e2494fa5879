"""Hardware that CI lacks, imitated as its makers' sources describe it: its devices, errors and arithmetic."""

from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from basalt_cert import assert_conforms, check_matmul
from basalt_cert.contract.loader import shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import cited_declarations
from basalt_cert.errors import InputError
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.numerics.declarations import behaviour_of
from basalt_cert.numerics.freivalds import screen
from basalt_cert.numerics.freivalds.arrays import Library
from basalt_cert.ops.aten_names import declared_as
from basalt_cert.processes import cgroup_limits
from basalt_cert.render.exports import to_junit
from basalt_cert.runs import discover
from basalt_cert.runs.subjects import subjects_for
from basalt_cert.stacks import libraries, plugin
from basalt_cert.stacks.model import StackSpec
from basalt_cert.stacks.torch import stack as torch_stack
from basalt_cert.stacks.torch import switches
from basalt_cert.trials.fused_calls import STEPS
from tests.support import stored
from tests.zoo.common import BF16, F16, F32, complaints, cut, flush, loaded, scatter_add, tallies, through


def card(id, name, maker="", architecture=""):
    return Device(
        id=id, name=name, maker=maker, details={"architecture": architecture} if architecture else {}
    )


EMBEDDED = Device(id="opencl:0", name="pthread", kind="cpu")
T4 = card("torch-cuda:0", "Tesla T4", "NVIDIA", "sm_75")
H100 = card("torch-cuda:0", "NVIDIA H100", "NVIDIA", "sm_90")
MI250 = card("torch-cuda:0", "AMD Instinct MI250X", "AMD", "gfx90a:sramecc+")
MAC = card("torch-mps:0", "MPS device", "Apple")
XPU = card("torch-xpu:0", "Intel(R) Data Center GPU Max", "Intel")
TPU = card("jax-tpu:0", "TPU v4", "Google", "TPU v4")
TRILLIUM = card("jax-tpu:0", "TPU v6 lite", "Google", "TPU v6 lite")
ASCEND = card("torch-npu:0", "Ascend910B", "Huawei")
TRAINIUM = card("jax-neuron:0", "NC_v2", "AWS")
# What each library lists, how many accelerators that is, and what each framework then calls the first.
MACHINES = {
    "NVIDIA without CuPy": (
        {
            "torch": [T4, card("torch-cuda:1", T4.name)],
            "jax": [card(f"jax-gpu:{n}", T4.name) for n in (0, 1)],
        },
        2,
        {"torch": "cuda:0", "jax": "gpu:0"},
    ),
    "ROCm": (
        {"opencl": [card("opencl:0", "gfx90a:sramecc+", "AMD")], "torch": [MI250]},
        1,
        {"torch": "cuda:0"},
    ),
    "ROCm with CuPy": (
        {"cuda": [card("cuda:0", MI250.name)], "jax": [card("jax-gpu:0", MI250.name)]},
        1,
        {"jax": "gpu:0"},
    ),
    "a Mac": ({"opencl": [card("opencl:0", "Apple M1 Max", "Apple")], "torch": [MAC]}, 1, {"torch": "mps:0"}),
    "a card and a built-in GPU": (
        {"opencl": [card("opencl:0", "UHD 770", "Intel")], "torch": [T4]},
        2,
        {"torch": "cuda:0"},
    ),
    "Intel": ({"torch": [XPU]}, 1, {"torch": "xpu:0"}),
    "a TPU": ({"jax": [TPU]}, 1, {"jax": "tpu:0"}),
}


@pytest.mark.parametrize("name", MACHINES)
def test_device_0_is_the_accelerator_and_one_card_is_one_device(name, monkeypatch):
    lists, count, names = MACHINES[name]
    lists = lists | {"opencl": [*lists.get("opencl", ()), EMBEDDED]}
    built = {
        key: plugin.Library(**vars(each) | {"has_accelerators": lambda: True})
        for key, each in libraries.libraries().items()
    }
    monkeypatch.setattr(discover, "_found", lambda worker, entry: lists.get(entry.name, []))
    for module in ("runs.discover", "runs.subjects"):
        monkeypatch.setattr(f"basalt_cert.{module}.libraries", lambda: built)
    inventory = discover.discover(SimpleNamespace(stop=lambda: None))
    assert [device.kind for device in inventory.usable] == ["gpu"] * count + ["cpu"] * 2
    for framework, called in names.items():
        [subject] = subjects_for([inventory.pick("0")], [StackSpec(framework)])
        assert subject.device.framework_name(framework) == called
    if "torch" in names:
        assert inventory.pick(names["torch"]) == inventory.pick("0")


def off_by_ulps(function, ulps):
    def kernel(x):
        y = function(x.astype(np.float64))
        return (
            y * (1 + ulps * 2.0**-24 * np.sin(1e3 * np.nan_to_num(y, posinf=0, neginf=0).clip(-9, 9)))
        ).astype(F32)

    return kernel


def rough_softmax(exp_ulps, reciprocal_ulps):
    def kernel(x):
        e = off_by_ulps(np.exp, exp_ulps)(x - x.max(-1, keepdims=True))
        return e * off_by_ulps(np.reciprocal, reciprocal_ulps)(e.sum(-1, keepdims=True))

    return kernel


def rough_gelu_tanh(x):
    return x / 2 * (1 + off_by_ulps(np.tanh, 1300)(F32(0.7978845608) * (x + F32(0.044715) * x**3)))


def rough_variance(x):
    count = np.array(x.shape[-1], F32)
    return x.astype(np.float64).var(-1).astype(F32) * (count * off_by_ulps(np.reciprocal, 190)(count))


def rough_rms_norm(x, weight, eps):
    size = np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + eps)
    return x * off_by_ulps(np.reciprocal, 190)(size) * weight


def any_order(kernel):
    dice = np.random.default_rng(0)

    def shuffled(a, b):
        order = dice.permutation(len(b))
        return kernel(a[:, order], b[order])

    return shuffled


def atomic(values, index, rows, dice=np.random.default_rng(0)):  # noqa: B008 (one stream for all calls)
    order = dice.permutation(len(index))
    return scatter_add(values[order], index[order], rows)


def conv2d_in_hf32(x, w):
    return torch.conv2d(*(torch.from_numpy(cut(each, 12)) for each in (x, w))).numpy()


def gradients_through_bfloat16(a, b, dy):
    a, b, dy = (through(each.astype(F32), BF16) for each in (a, b, dy))
    return (dy @ b.T).astype(F16), (a.T @ dy).astype(F16)


ARITHMETIC = {  # the device, its stack, the op, its dtype, the contract that shows it, and the imitation
    "a TPU's log": (TPU, "jax", "log", "float32", "C-PRC-01", off_by_ulps(np.log, 4000)),
    "a TPU's exp": (TPU, "jax", "exp", "float32", "C-PRC-01", off_by_ulps(np.exp, 110)),
    "a TPU's tanh": (TPU, "jax", "tanh", "float32", "C-PRC-01", off_by_ulps(np.tanh, 1300)),
    "a TPU's GELU": (TPU, "jax", "gelu_tanh", "float32", "C-PRC-01", rough_gelu_tanh),
    "a TPU's softmax": (TPU, "jax", "softmax", "float32", "C-PRC-01", rough_softmax(110, 190)),
    "a TPU's variance": (TPU, "jax", "variance", "float32", "C-PRC-01", rough_variance),
    "a TPU's norm": (TPU, "jax", "rmsnorm", "float32", "C-PRC-01", rough_rms_norm),
    "a late TPU's exp": (TRILLIUM, "jax", "exp", "float32", "C-PRC-01", off_by_ulps(np.exp, 60)),
    "MI200 backwards": (MI250, "torch", "matmul_backward", "float16", "C-PRC-01", gradients_through_bfloat16),
    "hipBLAS atomics": (MI250, "torch", "matmul", "float32", "C-ORD-02", any_order(np.matmul)),
    "oneDNN on XPU": (XPU, "torch", "matmul", "float32", "C-ORD-02", any_order(np.matmul)),
    "atomics on MPS": (MAC, "torch", "scatter_add", "float32", "C-ORD-02", atomic),
    "HF32": (ASCEND, "torch", "conv2d", "float32", "C-PRC-01", conv2d_in_hf32),
    "Trainium": (
        TRAINIUM,
        "jax",
        "matmul",
        "float32",
        "C-PRC-01",
        lambda a, b: through(a, BF16) @ through(b, BF16),
    ),
    "Inductor": (
        H100,
        "torch:compile",
        "mul",
        "float32",
        "C-PRC-03",
        lambda a, b: flush(flush(a) * flush(b)),
    ),
    "NumPy's own sum": (
        Device(id="cpu", name="x"),
        "numpy",
        "cumsum",
        "float16",
        "C-PRC-01",
        lambda x: x.cumsum(-1),
    ),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_documented_arithmetic_is_declared_and_a_fault_is_still_caught(name):
    device, library, op, dtype, contract, honest = ARITHMETIC[name]

    def found_in(kernel, declarations, contract=contract):
        stack = loaded({op: kernel, "DTYPES": [dtype]})
        stack.declarations = tuple(declarations)
        return complaints(tallies(stack, "quick", only=contract))

    def faulty(*args):
        results = honest(*args)
        return tuple(each * 2 for each in results) if isinstance(results, tuple) else results * 2

    declared = cited_declarations(device, library, {"neuronx-cc": "2.21.33363.0"})
    assert found_in(honest, declared) == []
    assert found_in(honest, ())
    assert found_in(faulty, declared, "C-PRC-01")


def test_a_stack_file_can_declare_a_functions_accuracy():
    options = {"op": "log_softmax", "contracts": "C-PRC-01", "level": "quick"}

    def kernel(x):
        x = x - x.max(-1, keepdims=True)
        return x - off_by_ulps(np.log, 3000)(np.exp(x).sum(-1, keepdims=True))

    assert_conforms(kernel, declares={"ulps": {"log": 3000}}, **options)
    with pytest.raises(AssertionError):
        assert_conforms(kernel, declares={"ulps": {"tanh": 3000}}, **options)
    with pytest.raises(ValueError, match="'log'"):
        assert_conforms(kernel, declares={"ulps": {"lgo": 3}}, **options)


@pytest.mark.parametrize("library", [np, torch])
def test_a_rough_division_passes_only_where_it_is_declared(library):
    def reference(x):
        return x / (1 + x * x)

    def kernel(x):
        inverse = off_by_ulps(np.reciprocal, 190)(np.asarray(1 + x * x))
        return x * library.asarray(inverse)

    x = library.asarray(np.random.default_rng(0).normal(size=(8, 64)).astype(F32))
    options = {"reference": reference, "args": (x,), "contracts": "C-PRC-01", "level": "quick"}
    assert_conforms(kernel, declares={"ulps": {"reciprocal": 198}}, **options)
    with pytest.raises(AssertionError):
        assert_conforms(kernel, declares={"ulps": {"exp": 198}}, **options)


@pytest.mark.parametrize(("compiler", "casts"), [("2.21.33363.0", True), ("2.22.12471.0", False)])
def test_trainium_may_cast_products_only_with_a_compiler_that_does(compiler, casts, tmp_path, monkeypatch):
    installed = tmp_path / f"neuronx_cc-{compiler}.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: neuronx-cc\nVersion: {compiler}\n")
    monkeypatch.syspath_prepend(tmp_path)
    declared = cited_declarations(TRAINIUM, "jax", {})
    assert any(each.key == "input_precision" for each in declared) == casts


def test_rocm_gets_no_bad_index_unless_it_is_asked_for():
    [contract] = [each for each in shipped_contracts() if each.id == "C-EXC-02"]
    seen = []
    stack = loaded({"gather": lambda x, index: seen.append(index.max() >= len(x)) or x[index]})
    stack.device, stack.info = MI250, replace(stack.info, on_host=False)
    cases = cases_of(contract, stack.catalogue["gather"], "float32", Choices("quick", 1))
    assert tally_cases(CaseRunner(contract, stack), cases).verdict == "pass"
    assert not any(seen)
    tally_cases(CaseRunner(contract, stack, stray=True), cases)
    assert any(seen)


def test_guard_models_and_stacks_read_one_set_of_declarations(monkeypatch):
    monkeypatch.setattr(switches, "_cited", lambda name: cited_declarations(H100, "torch", {}))
    on_a_card = SimpleNamespace(device=torch.device("cuda"))
    assert behaviour_of(switches.declarations_for(on_a_card), "matmul", "bfloat16").accumulator == "bfloat16"
    flipped = SimpleNamespace(allow_bf16_reduced_precision_reduction=False, fp32_precision="tf32")
    monkeypatch.setattr(switches.torch.backends.cuda, "matmul", flipped)
    declared = switches.declarations_for(on_a_card)
    assert behaviour_of(declared, "matmul", "bfloat16").accumulator == "float32"
    for op in ("addbmm", "_cdist_forward", "_addmm_activation", "_trilinear", "mm"):
        assert behaviour_of(declared, declared_as(f"aten.{op}", False), "float32").input_precision == "tf32"
    for op in ("add", "upsample_bilinear2d", "lgamma"):
        assert (
            behaviour_of(declared, declared_as(f"aten.{op}", False), "float32").input_precision == "float32"
        )


def test_flash_attention_on_a_card_masks_from_the_lower_right_and_a_scale_may_be_zero():
    q, k, v = torch.randn(1, 1, 2, 8), *torch.randn(2, 1, 1, 5, 8)
    attend, mask = (
        torch.nn.functional.scaled_dot_product_attention,
        torch.ones(2, 5, dtype=torch.bool).tril(3),
    )
    steps = STEPS["_scaled_dot_product_flash_attention"]
    torch.testing.assert_close(steps(q, k, v, is_causal=True), attend(q, k, v, mask))
    torch.testing.assert_close(steps(q, k, v, scale=0.0), attend(q, k, v, scale=0.0))


def test_what_an_older_library_lacks_is_not_its_defect(monkeypatch):
    def refusing(*args):
        raise RuntimeError("Unsupported algorithm on the current device(s): ALG_DOT_BF16_BF16_F32")

    from basalt_cert.stacks.jax import stack as jax_stack

    assert ("sdpa", "bfloat16") in jax_stack._lacks(refusing)
    monkeypatch.setattr(torch_stack.calls, "matmul_int8", refusing)
    assert torch_stack._domains(SimpleNamespace(on_host=True))["matmul_int8"].parameters == {"a": ("int8",)}
    monkeypatch.setattr(plugin, "version", lambda name: "2.6.0+cu124")
    with pytest.raises(InputError, match=r"torch 2\.6\.0\+cu124 is too old"):
        libraries.parse_stack("torch:compile")


def test_slurms_limit_is_found_above_the_steps_own_group(tmp_path):
    (step := tmp_path / "sys/fs/cgroup/slurm/job_1/step_0").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slurm/job_1/step_0\n")
    (step / "memory.max").write_text("max\n")
    (step.parent / "memory.max").write_text("4096\n")
    assert list(cgroup_limits(tmp_path)) == [4096]


def test_junit_has_skipped_only_where_its_schema_does():
    root = ElementTree.fromstring(to_junit(stored()))
    assert ("skipped" in root.attrib, "skipped" in root[0].attrib) == (False, True)


def test_a_noisy_honest_row_costs_one_pass_and_one_wait(monkeypatch):
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), F32)
    counts = {"waits": 0, "passes": 0}
    host, projected = Library.host, screen._projected
    monkeypatch.setattr(
        Library, "host", lambda self, x: counts.update(waits=counts["waits"] + 1) or host(self, x)
    )
    monkeypatch.setattr(
        screen, "_projected", lambda *args: counts.update(passes=counts["passes"] + 1) or projected(*args)
    )

    def cost(c):
        counts.update(waits=0, passes=0)
        check = check_matmul(a, b, c, seed=0)
        return check.ok, check.rows_recomputed, counts["waits"], counts["passes"]

    _, _, waits, passes = cost(a @ b)
    noisy = a @ b
    noisy[5] += np.random.default_rng(1).standard_normal(256, F32) * F32(8e-5)
    assert cost(noisy) == (True, 0, waits + 1, passes + 1)
    noisy[5, 7] += 1
    assert cost(noisy)[:2] == (False, 1)
