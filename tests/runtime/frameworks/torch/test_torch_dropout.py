"""Masks under compilation, recomputation and graph capture."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import opweld
from support import backends

drop = opweld.fused_residual_dropout_bias
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=backends.GPU_MARKS)])


def ones(device):
    return torch.ones(64, 256, device=device, requires_grad=True)


def squared(x, generator=None):
    """Its gradient reads the dropped tensor, so a checkpoint has to draw it again."""
    return drop(x, generator=generator) ** 2


def mask_of(function, x):
    """The mask of one step, which its gradient must share."""
    y = function(x)
    x.grad = None
    y.sum().backward()
    assert torch.equal(y != 0, x.grad != 0)
    assert 0.47 < (y != 0).float().mean() < 0.53
    return y != 0


def assert_independent(a, b):
    assert 0.47 < (a == b).float().mean() < 0.53


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_calls_are_not_merged_and_recomputation_keeps_the_mask(device, compiler):
    @torch.compile(backend=compiler, fullgraph=True)
    def model(x):
        same = x.detach()
        return drop(same), drop(same), checkpoint(gated, x, use_reentrant=False)

    def gated(x):  # Its gradient reads the dropped tensor.
        return opweld.fused_swiglu(drop(x), x.detach())

    def step():
        x = ones(device)
        outputs = model(x)
        outputs[2].backward(torch.ones_like(x))
        masks = [output != 0 for output in outputs]
        assert torch.equal(x.grad != 0, masks[2])
        assert len(x.grad.unique()) == 2
        return masks

    torch.manual_seed(1)
    first, second = step(), step()
    for a, b in [first[:2], first[1:], *zip(first, second, strict=True)]:
        assert_independent(a, b)
    torch.manual_seed(1)
    # There PyTorch gives a draw that it recomputes a generator of its own, which it seeds once.
    repeating = 2 if (device, compiler) == ("cuda", "aot_eager") else 3
    assert all(map(torch.equal, first[:repeating], step()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_and_around_compilation(device, reentrant):
    compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    inner = compile(squared)
    mask_of(lambda x: checkpoint(inner, x, use_reentrant=reentrant), ones(device))
    mask_of(compile(lambda x: checkpoint(squared, x, use_reentrant=reentrant)), ones(device))


@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing(device, saved):
    kept = [torch.ops.opweld.fused_residual_dropout_bias.default] * saved
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    mask_of(
        lambda x: checkpoint(squared, x, use_reentrant=False, context_fn=contexts), ones(device)
    )


def test_a_checkpoint_is_recomputed_outside_the_mode_that_it_ran_in(device):
    def counted(x):
        with FlopCounterMode(display=False):
            return checkpoint(squared, x, use_reentrant=False)

    mask_of(counted, ones(device))


def test_a_compiled_call_that_drops_nothing_draws_nothing():
    before = torch.get_rng_state()
    torch.compile(drop, backend="aot_eager", fullgraph=True)(ones("cpu"), training=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_fixed_state_keeps_all_its_bits(device):
    compiled = torch.compile(squared, backend="aot_eager", fullgraph=True, dynamic=True)
    x = ones(device)
    for state in (opweld.RandomState(2**64 - 3, 2**63 + 5), opweld.RandomState(7, 9)):
        assert torch.equal(compiled(x, state), squared(x, state))


@pytest.mark.parametrize("make", [opweld.Generator, lambda n: torch.Generator().manual_seed(n)])
def test_an_explicit_generator_advances_beside_a_graph_or_is_refused(device, make):
    x, ours, twin = ones(device), make(1), make(1)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot advance `generator`"):
        torch.compile(squared, backend="aot_eager", fullgraph=True)(x, ours)
    with pytest.raises(RuntimeError, match="cannot advance `generator`"):
        make_fx(lambda x: squared(x, ours))(x)
    compiled = torch.compile(squared, backend="aot_eager")
    for _ in range(2):
        assert torch.equal(compiled(x, ours), squared(x, twin))
    recomputed = torch.compile(
        lambda x: checkpoint(squared, x, ours, use_reentrant=False), backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="checkpointing does not rewind `generator`"):
        recomputed(x).sum().backward()


@on_gpu
def test_reduce_overhead_draws_a_mask_for_each_step(device):
    compiled, x = torch.compile(squared, mode="reduce-overhead", fullgraph=True), ones(device)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    masks = [mask_of(compiled, x) for _ in range(5)]
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    for mask in masks[:-1]:
        assert_independent(mask, masks[-1])


@on_gpu
@pytest.mark.parametrize("make", [opweld.Generator, lambda n: torch.Generator().manual_seed(n)])
def test_capture_refuses_a_generator_on_the_host(device, make):
    x = ones(device)
    drop(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        drop(x)
        with pytest.raises(RuntimeError, match="a CUDA graph cannot advance `generator`"):
            drop(x, generator=make(1))
