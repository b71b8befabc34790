"""What PyTorch's global settings, profilers and caches ask of an op."""

from importlib import import_module

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import opweld
from opweld import cli
from support import backends
from support.recording import recording

SDPA = opweld.scaled_dot_product_attention
LAYER = opweld.nn.FusedTransformerEncoderLayer


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_determinism_chooses_the_kernels_whose_sums_have_an_order(deterministic):
    x = torch.zeros(1, 1024, 64, dtype=torch.bfloat16, requires_grad=True)
    layer = LAYER(64, 1, 8, dtype=torch.bfloat16)
    with recording() as card:
        for is_on in (False, True, False):
            deterministic(is_on)
            for y in (SDPA(x, x, x), layer(x)):
                card.launches.clear()
                y.backward(y)
                launched = {name for _, names, *_ in card.launches for name in names}
                assert ("opweld_round_query_sums" in launched) != is_on


@pytest.mark.parametrize("how", [pytest.param(how, marks=backends.GPU_MARKS) for how in (0, 1, 2)])
def test_gradients_repeat_bit_for_bit_when_asked(deterministic, monkeypatch, how):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options = {"device": "cuda", "dtype": torch.bfloat16}
    x = torch.randn(2, 2048, 512, **options, requires_grad=True)
    layer = LAYER(512, 8, 64, 0.0, **options)
    steps = [lambda x: SDPA(*[x.view(2, 8, 2048, 64)] * 3).reshape(x.shape), layer]
    steps.append(torch.compile(layer, backend="aot_eager", fullgraph=True))
    deterministic(True)
    first, *others = (torch.autograd.grad(steps[how](x), x, x)[0] for _ in range(6))
    assert all(torch.equal(first, other) for other in others)


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        y = function(*inputs)
        forward = counter.get_total_flops()
        if y.requires_grad:
            y.backward(y)
    return forward, counter.get_total_flops()


def test_the_flops_of_attention_are_pytorchs(device):
    x = torch.randn(1, 2, 64, 64, device=device, requires_grad=True)
    assert flops(SDPA, x, x, x) == (2_097_152, 7 * 2_097_152 // 2)


@pytest.mark.parametrize("grad", [False, True])
def test_the_flops_of_a_layer(device, grad):
    x = torch.randn(2, 5, 8, device=device, requires_grad=True)
    products, scores = 2 * 10 * (4 * 8 * 8 + 2 * 8 * 12), 2 * 2 * 5 * 5 * 8
    forward = products + 2 * scores
    with torch.set_grad_enabled(grad):
        got = flops(LAYER(8, 2, 12, 0.0, device=device), x)
    assert got == (forward, 3 * products + 7 * scores if grad else forward)


def test_inputs_and_results_can_still_be_resized():
    x, weight = torch.ones(2, 8), torch.ones(8)
    y = opweld.fused_rms_norm(x, weight)
    assert [tensor.resize_(100).numel() for tensor in (x, weight, y)] == [100] * 3


@pytest.mark.end_to_end
def test_the_graph_cache_is_used_and_sees_an_edited_body(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "cached_demo").mkdir()
    entry = "{op: f, args: {x: 'float32[N]'}, output: {y: 'float32[N]'}, composite: bodies.f}"
    (folder / "ops.yaml").write_text(f"format: 1\nlibrary: cached_demo\nops: [{entry}]")
    (folder / "bodies.py").write_text("def f(x): return step(x, x)")
    assert cli.run(["gen", str(folder)]) == 0
    library, x = import_module("cached_demo"), torch.randn(8, requires_grad=True)
    found = []
    for step in (opweld.fused_swiglu, opweld.fused_swiglu, opweld.fused_geglu):
        import_module("cached_demo.bodies").step = step
        torch.compiler.reset()
        counters.clear()
        y = torch.compile(lambda x: library.f(x), fullgraph=True)(x)
        assert torch.equal(y, step(x, x))
        y.backward(x)
        found.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert found == [0, 1, 0]
