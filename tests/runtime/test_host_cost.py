"""What a call costs the host, in counts: of Python frames, of plans, and of compiled variants."""

import random
import tracemalloc

import pytest
import torch

import opweld
from support import torch_calls
from support.recording import frames, recording

SDPA = opweld.scaled_dot_product_attention


def half(*shape, grad=False):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=grad)


CALLS = {
    "rms_norm": lambda x, w: opweld.fused_rms_norm(x, w[0]),
    "skip_layernorm": lambda x, w: opweld.skip_layernorm(x, x, w[0], w[1]),
    "attention": lambda x, w: SDPA(x, x, x, is_causal=True),
    "feedforward": lambda x, w: opweld.fused_feedforward(x, w, w, w[0], activation="gelu"),
    "fused_attention": lambda x, w: opweld.fused_attention(x, w.expand(3, 1, 64, 64), w),
}


@pytest.mark.parametrize(
    ("name", "forward", "with_gradients"),
    [
        ("rms_norm", 12, 24),
        ("skip_layernorm", 12, 24),
        ("attention", 12, 24),
        ("feedforward", 60, 92),
        ("fused_attention", 64, 104),
    ],
)
def test_the_frames_of_a_repeated_call(name, forward, with_gradients):
    x, w = half(2, 8, 64, grad=True), half(64, 64, grad=True)
    counts = []
    with recording():
        for grad in [False] * 6 + [True] * 6:
            with torch.set_grad_enabled(grad), frames() as entered:
                y = CALLS[name](x, w)
                if grad:
                    torch.autograd.grad(y, x, y)
            counts.append(len(entered))
    assert counts[5] <= forward
    assert counts[-1] <= with_gradients


@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_are_seldom_planned_or_traced(name):
    w = half(64, 64, grad=True)
    with recording(), frames() as entered:
        for length in range(40, 140):
            x = half(2, length, 64, grad=True)
            torch.autograd.grad(CALLS[name](x, w), [x, w], x, allow_unused=True)
    assert entered.count("Family.build") <= 20


@pytest.mark.parametrize(("batch", "heads", "groups", "width"), [(1, 32, 8, 64), (16, 32, 8, 128)])
def test_decoding_compiles_at_most_two_variants_and_plans_few_times(batch, heads, groups, width):
    query, cache = half(batch, heads, 1, width), torch.empty(batch, groups, 4096, width).bfloat16()
    with recording() as card, frames() as entered:
        for keys in range(1, 4097):
            SDPA(query, cache[:, :, :keys], cache[:, :, :keys], enable_gqa=True)
    assert len(card.units) <= 2
    assert entered.count("Family.build") <= 12


def test_new_sizes_take_no_more_memory():
    """The caches fill and empty in turn, so what must not grow is the peak."""
    x, w = half(4000, 8), half(8)
    peaks = []
    with recording() as card:
        tracemalloc.start()
        for sizes in (range(1, 1000), range(1000, 4000)):
            for rows in sizes:
                opweld.fused_rms_norm(x[:rows], w)
                card.launches.clear()
            peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 20_000


@torch_calls.every_op
def test_a_familys_code_launches_what_planning_would(name):
    """One framework meets every size, and a new one, which has nothing cached, meets each."""
    rng = random.Random(name)
    sizes = [
        (rng.choice([1, 2, 3, 70]), rng.choice([1, 2, 5, 33, 64, 129, 400])) for _ in range(25)
    ]
    calls = [torch_calls.make(name, batch=b, length=n, dtype="float16") for b, n in sizes]
    # A composite's inner results have another address each time.
    comparable = slice(0, 4, 3) if name in torch_calls.COMPOSITES else slice(None)

    def launches(card, call):
        card.launches.clear()
        outputs = torch_calls.as_tuple(call())
        leaves = [tensor for tensor in call.tensors.values() if tensor.requires_grad]
        shapes = [(output.shape, output.stride()) for output in outputs]
        forward = [launch[comparable] for launch in card.launches]
        torch.autograd.grad(outputs[0], leaves, outputs[0], allow_unused=True)
        return shapes, forward, [launch[0:4:3] for launch in card.launches]

    with recording(addresses=False) as card:
        bound = [launches(card, call) for call in calls]
    for call, got in zip(calls, bound, strict=True):
        with recording(addresses=False) as card:
            assert got == launches(card, call)


def test_a_family_refuses_what_infer_meta_does():
    with recording():
        for rows in (2, 3, 4):
            opweld.fused_swiglu(half(rows, 8), half(rows, 8))
        with pytest.raises(ValueError, match=r"`up` must have shape .* got \[6, 8\]"):
            opweld.fused_swiglu(half(5, 8), half(6, 8))
