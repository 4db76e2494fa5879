import torch
from torch.nn.attention.flex_attention import flex_attention

from basalt_cert import guard


def test_torch_compile_works_as_before_once_a_guard_has_ended():
    graphs = []
    step = torch.compile(
        lambda x: (x @ x).relu(), backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    with guard() as counts:
        step(torch.ones(8, 8))
    step(torch.ones(8, 8))
    assert (len(graphs), counts.seen) == (1, 1)


def test_higher_order_ops_run_inside_a_guard():
    x = torch.randn(1, 1, 16, 16)
    with guard():
        chosen = torch.cond(x.abs().sum() > 0, torch.sin, torch.cos, (x,))
        attended = flex_attention(x, x, x)
    assert torch.equal(chosen, x.sin())
    assert torch.allclose(attended, torch.nn.functional.scaled_dot_product_attention(x, x, x), atol=1e-5)
