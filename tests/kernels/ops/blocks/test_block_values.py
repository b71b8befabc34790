"""The products and the blocks compute what plain PyTorch does in float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import opweld
from support import blocks
from support.backends import as_tuple
from support.blocks import BATCH, CACHED, HEADS, LENGTH, STATE, WIDTH, normal

FEEDFORWARD, ATTENTION = opweld.fused_feedforward, opweld.fused_attention
PRE = {"pre_layer_norm": True}
DOWNSCALE = {"mode": "downscale_in_infer"}
PADDING = np.arange(LENGTH) < np.reshape([3, 0], (BATCH, 1, 1, 1))


def check(backend, op, arguments, tolerance=1e-11):
    """Outputs, with and without gradients, and every gradient. Gives the first output."""
    random = {"generator": STATE} if op in (FEEDFORWARD, ATTENTION) else {}
    inferred = as_tuple(backend.call(op, **arguments, **random))
    dys = [
        *normal({f"{i}": y.shape for i, y in enumerate(inferred)}, inferred[0].dtype, 1).values()
    ]
    outputs, grads = blocks.differentiate(backend, op, arguments | random, dys)
    want, want_grads = blocks.expected(op, arguments, dys)
    assert grads.keys() == want_grads.keys()
    assert all(grad.dtype == arguments[name].dtype for name, grad in grads.items())
    pairs = [
        *zip(["output"] * 2 * len(want), (*inferred, *outputs), want * 2, strict=True),
        *((name, grads[name], want_grads[name]) for name in grads),
    ]
    for name, got, exact in pairs:
        assert got.shape == exact.shape, name
        error = np.linalg.norm(got.astype(np.float64) - exact)
        assert error <= tolerance * np.linalg.norm(exact), name
    return outputs[0]


def changes(op, base, *others):
    return [
        pytest.param(op, base, other, id=f"{op.__name__}-{base}-{[*other]}-{i}")
        for i, other in enumerate(others)
    ]


def arguments_of(op, *args, **kwargs):
    make = blocks.attention_arguments if op is ATTENTION else blocks.feedforward_arguments
    return make(*args, **kwargs)


def each_absent(*names):
    return [{name: None} for name in names]


COMMON = [PRE, DOWNSCALE, {"training": False}, {"add_residual": False}]
CHANGES = [
    *changes(FEEDFORWARD, {}, *COMMON, {"ln2_epsilon": 0.5}),
    *changes(FEEDFORWARD, {}, *({f"dropout{i}_rate": rate} for i in (1, 2) for rate in (0, 1))),
    *changes(
        FEEDFORWARD, {}, *each_absent("linear1_bias", "linear2_bias", "ln2_scale", "ln2_bias")
    ),
    *changes(FEEDFORWARD, PRE, {"ln1_epsilon": 0.5}, {"add_residual": False}),
    *changes(FEEDFORWARD, PRE, *each_absent("ln1_scale", "ln1_bias")),
    *changes(FEEDFORWARD, {"training": False}, DOWNSCALE, {"mode": "downgrade_in_infer"}),
    *(
        case
        for base in ({}, {"training": False})
        for name in ("none", "gelu", "gelu_tanh", "silu")
        for case in changes(FEEDFORWARD, base, {"activation": name})
    ),
    *changes(ATTENTION, {}, *COMMON, {"ln_epsilon": 0.5}, {"is_causal": True}),
    *changes(ATTENTION, {}, {"attn_dropout_rate": 0}, {"dropout_rate": 0}, {"dropout_rate": 1}),
    *changes(ATTENTION, {}, {"attn_dropout_rate": 1}, {"attn_mask": PADDING}),
    *changes(ATTENTION, {}, {"attn_mask": np.linspace(0, 2, LENGTH)}),
    *changes(ATTENTION, {}, *each_absent("qkv_bias", "linear_bias", "ln_scale", "ln_bias")),
    *changes(ATTENTION, {"is_causal": True}, {"attn_mask": None}, {"attn_mask": PADDING}),
    *changes(ATTENTION, PRE, {"pre_ln_epsilon": 0.5}, {"add_residual": False}),
    *changes(ATTENTION, PRE, *each_absent("pre_ln_scale", "pre_ln_bias")),
    *changes(ATTENTION, {"dropout_rate": 0}, DOWNSCALE),
    *changes(ATTENTION, {"dropout_rate": 0, "training": False}, DOWNSCALE),
    *changes(ATTENTION, DOWNSCALE, {"attn_dropout_rate": 1}, {"training": False}),
]


@pytest.mark.parametrize(("op", "base", "change"), CHANGES)
def test_each_argument_alone_changes_the_result_as_it_should(backend, op, base, change):
    arguments = arguments_of(op) | base
    before = backend.call(op, **arguments, generator=STATE)
    assert not np.allclose(check(backend, op, arguments | change), before)


@pytest.mark.parametrize(("transposed", "cached"), [(True, False), (False, True), (True, True)])
def test_the_other_layout_and_the_cache(backend, transposed, cached):
    arguments = blocks.attention_arguments(transposed=transposed, cached=cached)
    out = check(backend, ATTENTION, arguments | {"is_causal": True})
    if transposed:
        other = check(backend, ATTENTION, arguments | {"num_heads": 1, **_one_head(arguments)})
        assert not np.allclose(other, out)


def _one_head(arguments):
    cache = arguments.get("cache_kv")
    joined = {} if cache is None else {"cache_kv": cache.reshape(2, BATCH, 1, CACHED, -1)}
    return {"attn_mask": arguments["attn_mask"][:, :1], **joined}


@pytest.mark.parametrize("op", [FEEDFORWARD, ATTENTION])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_each_dtype_with_float32_norms(backend, op, dtype):
    arguments = arguments_of(op, dtype) | ({"activation": "gelu"} if op is FEEDFORWARD else {})
    for name in [name for name, argument in arguments.items() if "ln" in name and argument.ndim]:
        arguments[name] = arguments[name].astype(np.float32)
    # A value is rounded about eight times on its way there and back, each by up to half an eps.
    check(backend, op, arguments, tolerance=4 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("activation", ["", *blocks.ACTIVATIONS])
@pytest.mark.parametrize(("columns", "bias"), [(1, True), (2, True), (2, False)])
def test_fc(backend, activation, columns, bias):
    shapes = {"input": (2, 3, 4), "w": (12 if columns == 1 else 4, 5), "bias": (5,)}
    options = {"in_num_col_dims": columns, "activation_type": activation}
    check(backend, opweld.fc, normal(shapes) | options | ({} if bias else {"bias": None}))


@pytest.mark.parametrize("activation", ["none", "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(("trans_x", "trans_y"), [*itertools.product([False, True], repeat=2)])
def test_gemm_epilogue(backend, activation, trans_x, trans_y):
    shapes = {"x": (4, 3) if trans_x else (2, 3, 4), "y": (5, 4) if trans_y else (4, 5)}
    options = {"trans_x": trans_x, "trans_y": trans_y, "activation": activation}
    check(backend, opweld.fused_gemm_epilogue, normal(shapes | {"bias": (5,)}) | options)


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0), (1, 1, 1)])
def test_empty_and_tiny_products(backend, shape):
    rows, depth, width = shape
    arguments = normal({"input": (rows, depth), "w": (depth, width), "bias": (width,)})
    check(backend, opweld.fc, arguments | {"activation_type": "relu"})


def test_a_large_bias_gradient_is_rounded_once(torch_backend):
    """On a GPU it is summed in two steps. Sums of integers are exact in float32."""
    place = {"dtype": torch.bfloat16, "device": torch_backend.device}
    x, weight = torch.zeros(8192, 1, **place), torch.zeros(1, 1024, **place)
    bias = torch.zeros(1024, **place, requires_grad=True)
    (y,), _ = opweld.primitives.fan_out(x, weight, bias)
    dy = torch.randint_like(y, -100, 100)
    assert torch.equal(torch.autograd.grad(y, bias, dy)[0], dy.double().sum(0).bfloat16())


@pytest.mark.parametrize("op", [FEEDFORWARD, ATTENTION])
def test_an_empty_batch_gives_zero_gradients(backend, op):
    arguments = arguments_of(op) | {"x": np.zeros((0, LENGTH, WIDTH))}
    arguments.pop("attn_mask", None)
    (out,), grads = blocks.differentiate(backend, op, arguments, [arguments["x"]])
    assert out.shape == (0, LENGTH, WIDTH)
    assert all(grad.shape == arguments[k].shape and not grad.any() for k, grad in grads.items())


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_two_blocks_are_an_encoder_layer(torch_backend, norm_first):
    torch.manual_seed(0)
    place = {"dtype": torch.float64, "device": torch_backend.device}
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, 20, 0.0, "gelu", batch_first=True, norm_first=norm_first, **place
    )
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True, **place)
    keep = torch_backend.array(np.arange(LENGTH) < np.array([[3], [LENGTH]]))
    attention, norm1, norm2 = layer.self_attn, layer.norm1, layer.norm2
    first, second = ("pre_ln", "ln1") if norm_first else ("ln", "ln2")
    h = opweld.fused_multi_head_attention(
        x,
        attention.in_proj_weight.view(3, HEADS, -1, WIDTH),
        attention.out_proj.weight.T,
        norm_first,
        qkv_bias=attention.in_proj_bias.view(3, HEADS, -1),
        linear_bias=attention.out_proj.bias,
        attn_mask=keep[:, None, None],
        training=False,
        **{f"{first}_scale": norm1.weight, f"{first}_bias": norm1.bias},
    )
    ours = opweld.fused_feedforward(
        h,
        layer.linear1.weight.T,
        layer.linear2.weight.T,
        layer.linear1.bias,
        layer.linear2.bias,
        activation="gelu",
        pre_layer_norm=norm_first,
        training=False,
        **{f"{second}_scale": norm2.weight, f"{second}_bias": norm2.bias},
    )
    dy, leaves = torch.randn_like(x), [x, *layer.parameters()]
    got, want = (
        [y, *torch.autograd.grad(y, leaves, dy)]
        for y in (ours, layer(x, src_key_padding_mask=~keep))
    )
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("steps", [[1] * LENGTH, [3, 2]])
def test_decoding_with_a_cache_is_one_causal_call(backend, steps):
    arguments = blocks.attention_arguments(cached=True)
    arguments |= {"attn_mask": None, "training": False, "is_causal": True}
    x, cache = arguments.pop("x"), arguments.pop("cache_kv")[:, :, :, :0]
    pieces = []
    for tokens in np.split(x, np.cumsum(steps)[:-1], axis=1):
        out, cache = backend.call(ATTENTION, x=tokens, cache_kv=cache, **arguments)
        pieces.append(out)
    whole = backend.call(ATTENTION, x=x, **arguments)
    np.testing.assert_allclose(np.concatenate(pieces, 1), whole, rtol=0, atol=1e-12)
    assert cache.shape[3] == LENGTH


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"linear_weight": np.zeros((5, WIDTH))}, ValueError, r"`linear_weight` .* H = 4, D = 6"),
        ({"qkv_weight": np.zeros((WIDTH, 72))}, ValueError, r"a `qkv_weight` of \[3, H, D, E\]"),
        ({"qkv_weight": np.zeros((2, 4, 6, WIDTH))}, ValueError, r"`qkv_weight` must have shape"),
        ({"transpose_qkv_wb": True}, ValueError, r"a positive `num_heads`.* = -1"),
        ({"attn_mask": np.zeros((3, 3))}, ValueError, r"`attn_mask` must broadcast"),
        ({"ln_scale": np.zeros(WIDTH, np.float16)}, TypeError, r"`ln_scale` must have dtype"),
        ({"attn_dropout_rate": 1.5}, ValueError, r"requires 0 <= attn_dropout_rate <= 1"),
        ({"qkv_bias": torch.zeros(3, 4, 6)}, TypeError, r"`qkv_bias` must be a NumPy array"),
        ({"linear_weight": None}, TypeError, r"`linear_weight` must be a tensor"),
        ({"x": [1.0]}, TypeError, r"`x` must be a NumPy array"),
        ({"group": 0}, TypeError, r"`group` must be None"),
        ({"generator": 3, "training": False}, TypeError, r"`generator` must be"),
    ],
)
@pytest.mark.parametrize("way", [lambda op, **k: op(**k), opweld.vjp, opweld.explain])
def test_a_wrong_call_is_refused_in_the_blocks_own_name(way, change, error, words):
    arguments = blocks.attention_arguments()
    way(ATTENTION, **arguments)
    if way is opweld.explain and "generator" in change:
        return
    with pytest.raises(error, match=f"^fused_attention: .*{words}"):
        way(ATTENTION, **arguments | change)
