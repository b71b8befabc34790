"""Autocast, eagerly, compiled and through `torch.ops`."""

import pytest
import torch

import opweld
from support.torch_calls import assert_same, every_op, make, with_gradients

STREAMS = (
    "fused_attention",
    "fused_bias_dropout_residual_layer_norm",
    "fused_dropout_add",
    "fused_feedforward",
    "fused_residual_dropout_bias",
    "skip_layernorm",
)
"""The ops whose first output is the residual stream."""
NEVER_LOWERED = (
    "cross_entropy",
    "cross_entropy_rows",
    "fused_rotary_position_embedding",
    "reduce_losses",
    "rotary_embedding",
    "skip_layernorm",
)


def by_hand(call, dtype):
    """The call with explicit casts: residuals, norm weights and masks stay as they are."""
    op = vars(call.op)["op"]
    lowered = [
        key for key in call.tensors if op.inputs[key].name == "T" and op.name not in NEVER_LOWERED
    ]
    return call(**{key: call.tensors[key].to(dtype) for key in lowered})


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inputs_take_the_active_dtype_and_gradients_their_inputs(device, name, dtype):
    call = make(name, device)
    with torch.autocast(device, dtype):
        result = call()
    got = with_gradients(result, call.tensors)
    is_wide = name in (*STREAMS, *NEVER_LOWERED, "linear_cross_entropy")
    assert got[0].dtype == (torch.float32 if is_wide else dtype)
    assert got[-1].dtype == torch.float32
    assert_same(got, with_gradients(by_hand(call, dtype), call.tensors))


@pytest.mark.parametrize("route", ["eager", "compiled", "registered"])
def test_mixed_inputs_and_an_infinite_gradient(device, route):
    def norm(x, residual, weight):
        op = torch.ops.opweld if route == "registered" else opweld
        with torch.autocast(device, torch.float16):
            return op.fused_bias_dropout_residual_layer_norm(x, residual, None, weight, None, 0.0)

    if route == "compiled":
        norm = torch.compile(norm, backend="aot_eager", fullgraph=True)
    x, residual = torch.randn(4, 8, device=device).half(), torch.randn(4, 8, device=device)
    weight = torch.full((8,), 1.0004, device=device)  # 1 in float16.
    inputs = [tensor.requires_grad_() for tensor in (x, residual, weight)]
    y = norm(*inputs)
    assert_same(y, opweld.skip_layernorm(x, residual, weight))
    assert not torch.equal(y, opweld.skip_layernorm(x, residual, weight.half()))
    dy = torch.ones_like(y)
    dy[1, 2] = torch.inf
    with torch.autocast(device, torch.bfloat16):  # A backward pass is never cast again.
        grads = torch.autograd.grad(y, inputs, dy)
    assert [grad.dtype for grad in grads] == [torch.float16, torch.float32, torch.float32]
    assert not any(grad.isfinite().all() for grad in grads)


def test_weights_that_the_declaration_does_not_allow_become_float32(device):
    x, scale, bias = torch.randn(3, 8, device=device)
    x = x.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        other_half = opweld.skip_layernorm(x, None, scale.half())
        unlike = opweld.skip_layernorm(x, None, scale.bfloat16(), bias)
    assert_same(other_half, opweld.skip_layernorm(x, None, scale.half().float()))
    assert_same(unlike, opweld.skip_layernorm(x, None, scale.bfloat16().float(), bias))


def test_what_autocast_leaves_alone():
    x = torch.randn(4, 8)
    with torch.autocast("cpu"):
        assert opweld.skip_layernorm(x.double()).dtype == torch.float64
        assert opweld.skip_layernorm(x.numpy()).dtype == "float32"
        with torch.autocast("cpu", enabled=False):
            assert opweld.skip_layernorm(x).dtype == torch.float32
        with pytest.raises(TypeError, match="`x` must have dtype"):
            opweld.skip_layernorm(x.int())


@pytest.mark.parametrize(
    "add",
    [
        lambda h, x: opweld.fused_dropout_add(h, x, p=0.0),
        lambda h, x: opweld.fused_rms_norm(h, None, x)[1],
        lambda h, x: opweld.fused_residual_dropout_bias(h, x, dropout_rate=0.0),
    ],
)
def test_a_float32_stream_in_the_place_of_the_branch_stays_so(add):
    with torch.autocast("cpu", torch.bfloat16):
        total = add(torch.ones(2, 8), torch.full((2, 8), 2.0**-9, dtype=torch.bfloat16))
    assert torch.equal(total, torch.full((2, 8), 1 + 2.0**-9))
