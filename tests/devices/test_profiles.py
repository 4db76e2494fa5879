from fnmatch import filter as matching

import pytest

from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import cited_declarations, shipped_profiles
from basalt_cert.numerics.declarations import behaviour_of
from basalt_cert.ops.catalogue import shipped_ops


def card(name, architecture, kind="cuda"):
    return Device(id=f"{kind}:0", name=name, details={"architecture": architecture})


H100, V100 = card("NVIDIA H100", "sm_90"), card("NVIDIA V100", "sm_70")
MI250, MI300 = (
    card("AMD Instinct MI250", "gfx90a:xnack-", "torch-cuda"),
    card("AMD Instinct MI300", "gfx942", "torch-cuda"),
)


@pytest.mark.parametrize(
    ("device", "stack", "kernel", "key", "value"),
    [
        (H100, "jax", "matmul float32", "input_precision", "tf32"),
        (V100, "jax", "matmul float32", "input_precision", "float32"),
        (H100, "jax", "gather_backward float32", "determinism", "none"),
        (H100, "torch", "conv float32", "input_precision", "tf32"),
        (MI300, "torch", "conv float32", "input_precision", "float32"),
        (H100, "torch", "linear bfloat16", "accumulator", "bfloat16"),
        (H100, "torch", "sdpa_backward float16", "determinism", "none"),
        (MI250, "torch", "matmul float16", "subnormals", "flush"),
        (MI250, "torch", "matmul float32", "subnormals", "preserve"),
        (MI300, "torch", "matmul float16", "subnormals", "preserve"),
    ],
)
def test_a_declaration_holds_where_its_source_says_and_nowhere_else(device, stack, kernel, key, value):
    assert getattr(behaviour_of(cited_declarations(device, stack, {}), *kernel.split()), key) == value


def test_every_op_that_a_profile_names_exists():
    cited = (each for profile in shipped_profiles().values() for each in profile.says.declaration)
    assert [pattern for each in cited for pattern in each.ops if not matching(shipped_ops(), pattern)] == []
