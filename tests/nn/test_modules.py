"""`opweld.nn`, held to `torch.nn`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks import training
from opweld.nn import (
    FusedBiasDropoutResidualLayerNorm,
    FusedFeedForward,
    FusedMultiHeadAttention,
    FusedTransformerEncoderLayer,
)
from support.torch_calls import assert_same

from_torch = FusedTransformerEncoderLayer.from_torch
B, L, E, H = 3, 5, 16, 2


def torch_layer(device="cpu", **options):
    """With no dropout, and no parameter at a value that would hide a mix-up."""
    options = {"dropout": 0.0, "batch_first": True} | options
    layer = nn.TransformerEncoderLayer(E, H, 24, **options, device=device, dtype=torch.float64)
    layer.norm2.eps = 0.1
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer


def inputs(*shape, device="cpu"):
    return torch.randn(*shape, E, dtype=torch.float64, device=device, requires_grad=True)


def padding(device="cpu"):
    return (torch.arange(L) >= torch.tensor([[5], [2], [4]])).to(device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "activation": "gelu"},
        {"batch_first": False, "activation": nn.GELU("tanh")},
        {"bias": False, "activation": nn.SiLU(), "layer_norm_eps": 0.01},
    ],
    ids=str,
)
def test_a_converted_layer_trains_as_torchs_does(device, options):
    layer = torch_layer(device, **options)
    x = inputs(*((B, L) if layer.self_attn.batch_first else (L, B)), device=device)
    dy, results = torch.randn_like(x), []
    for model in (from_torch(layer), layer):
        x.grad = None
        model(x, src_key_padding_mask=padding(device)).backward(dy)
        torch.optim.SGD(model.parameters(), 0.05).step()
        results.append((x.grad, model(x)))
    assert_same(*results, exact=False)


def _hidden(*shape):
    return (torch.rand(*shape) < 0.4) & (torch.arange(L) > 0)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    "masks",
    [
        lambda: (_hidden(L, L),),
        lambda: (_hidden(B * H, L, L), padding()),
        lambda: (torch.randn(L, L).double(), padding()),
        lambda: (_hidden(L, L), torch.randn(B, L).double()),
        lambda: (torch.randn(L, L).double(), torch.randn(B, L).double()),
        lambda: (torch.ones(L, L).triu(1).bool(), padding(), True),
    ],
)
def test_torchs_masks(masks):
    layer, x, masks = torch_layer(), inputs(B, L), masks()
    assert_same(from_torch(layer)(x, *masks), layer(x, *masks), exact=False)


@pytest.mark.parametrize("batch_first", [False, True])
def test_inside_torchs_encoder_and_with_no_batch(batch_first):
    layer, x = torch_layer(batch_first=batch_first), inputs(L)
    got, want = (
        nn.TransformerEncoder(inner, 2, enable_nested_tensor=False)(x, None, padding()[1])
        for inner in (from_torch(layer), layer)
    )
    assert_same(got, want, exact=False)


def test_conversion_copies_the_weights_and_keeps_the_settings():
    layer = torch_layer(dropout=0.1).eval()
    layer.dropout.p, layer.dropout1.p, layer.dropout2.p = 0.2, 0.3, 0.4
    layer.linear1.weight.requires_grad_(False)
    x, state = inputs(B, L), torch.get_rng_state()
    fused, want = from_torch(layer), layer(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert (fused.self_attn.attn_dropout_rate, fused.self_attn.dropout_rate) == (0.1, 0.3)
    assert (fused.ffn.act_dropout_rate, fused.ffn.dropout_rate) == (0.2, 0.4)
    assert [
        name for name, parameter in fused.named_parameters() if not parameter.requires_grad
    ] == ["ffn.linear1_weight"]
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    assert_same(fused(x), want, exact=False)


@pytest.mark.parametrize("rate", ["dropout_rate", "attn_dropout_rate", "act_dropout_rate"])
def test_each_dropout_applies_in_training_alone(rate):
    rates = {"dropout_rate": 0, "attn_dropout_rate": 0, "act_dropout_rate": 0} | {rate: 0.5}
    layer, x = FusedTransformerEncoderLayer(E, H, 24, **rates), torch.randn(B, L, E)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("batch_first", [False, True])
def test_decoding_with_a_cache_is_a_causal_pass(batch_first):
    layer = from_torch(torch_layer(batch_first=batch_first))
    axis, x = int(batch_first), inputs(*((B, L) if batch_first else (L, B)))
    cache, pieces = x.new_empty(2, B, H, 0, E // H), []
    for piece in x.split([2, 2, 1], axis):
        keep = ~padding()[:, None, None, : cache.shape[-2] + piece.shape[axis]]
        y, cache = layer(piece, is_causal=True, attn_mask=keep, cache=cache)
        pieces.append(y)
    assert_same(torch.cat(pieces, axis), layer(x, None, padding(), True), exact=False)


def test_the_norm_module():
    module = FusedBiasDropoutResidualLayerNorm(E, 1.0, epsilon=0.1)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    x, residual = torch.randn(2, B, E)

    def norm(h):
        return nn.functional.layer_norm(h, [E], module.ln_scale, module.ln_bias, 0.1)

    assert_same(module(x, residual), norm(residual), exact=False)
    assert_same(module.eval()(x, residual), norm(x + module.linear_bias + residual), exact=False)


def test_a_layer_built_on_meta_is_initialised_later():
    layer = FusedTransformerEncoderLayer(64, 4, 128, device="meta")
    assert layer(torch.empty(B, L, 64, device="meta")).shape == (B, L, 64)
    for child in layer.to_empty(device="cpu").children():
        child.reset_parameters()
    assert layer.self_attn.qkv_weight.std().item() == pytest.approx((2 / 256) ** 0.5, rel=0.05)
    assert layer.ffn.linear1_weight.std().item() == pytest.approx((2 / 192) ** 0.5, rel=0.05)
    assert (layer.ffn.ln_scale == 1).all() and (layer.self_attn.qkv_bias == 0).all()


def test_a_layer_with_dropout_compiles_whole_under_autocast(device):
    layer = FusedTransformerEncoderLayer(E, H, 24, 0.2, device=device)
    x = torch.randn(B, L, E, device=device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)

    def run(function, seed):
        torch.manual_seed(seed)
        with torch.autocast(device, torch.bfloat16):
            return function(x, src_key_padding_mask=padding(device))

    y = run(compiled, 1)
    assert y.dtype == torch.float32
    assert torch.equal(y, run(compiled, 1)) and not torch.equal(y, run(compiled, 2))
    if device == "cpu":  # On a GPU, an eager call takes its state from the generator's offset.
        assert_same(y, run(layer, 1))
    y.backward(torch.randn_like(y))
    assert all(
        parameter.grad.dtype == torch.float32 and parameter.grad.any()
        for parameter in layer.parameters()
    )


def _changed(**parts):
    layer = torch_layer()
    for name, part in parts.items():
        setattr(layer, name, part)
    return layer


class _Overriding(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FusedMultiHeadAttention(10, 3), ValueError, "`num_heads` = 3 must divide"),
        (lambda: FusedMultiHeadAttention(8, 0), ValueError, "`num_heads` must be at least 1"),
        (lambda: FusedFeedForward(8.0, 8), TypeError, "FusedFeedForward: `d_model` must be an int"),
        (lambda: FusedFeedForward(8, 8, 1.5), ValueError, "`dropout_rate` must be in [0, 1]"),
        (lambda: FusedFeedForward(8, 8, epsilon=-1), ValueError, "`epsilon` must be at least 0"),
        (lambda: FusedFeedForward(8, 8, activation="elu"), ValueError, "`activation` must be one"),
        (lambda: from_torch(nn.Linear(2, 2)), TypeError, "got Linear"),
        (lambda: from_torch(_Overriding(8, 2)), TypeError, "overrides `_ff_block`"),
        (lambda: from_torch(_changed(activation=torch.tanh)), ValueError, "`layer.activation`"),
        (lambda: from_torch(_changed(norm1=nn.RMSNorm(E))), TypeError, "`layer.norm1` must be"),
        (
            lambda: from_torch(_changed(self_attn=nn.MultiheadAttention(E, H, add_bias_kv=True))),
            ValueError,
            "add_bias_kv",
        ),
        (lambda: from_torch(torch_layer())(inputs()), ValueError, "`src` must have rank 2 or 3"),
        (
            lambda: from_torch(torch_layer())(inputs(B, L), padding()[:, None, None]),
            ValueError,
            "`src_mask` must have shape [5, 5] or [6, 5, 5], got [3, 1, 1, 5]",
        ),
        (
            lambda: from_torch(torch_layer())(inputs(B, L), None, padding().long()),
            TypeError,
            "`src_key_padding_mask` must be boolean or floating-point",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)


def test_the_functional_module_needs_no_torch():
    code = (
        "import sys, opweld.nn.functional as F; from opweld import *;"
        "assert F.scaled_dot_product_attention is scaled_dot_product_attention;"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


def test_the_training_benchmark(device, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "ROUNDS", 1)
    tiny = "--layers 1 --batch 2 --length 8 --width 16 --heads 2 --hidden 32 --dtype float32"
    arguments = [*tiny.split(), "--learning-rate", "1e-4", "--no-compile", "--device", device]
    training.main([*arguments, "--out", str(tmp_path / "training.json")])
    results = json.loads((tmp_path / "training.json").read_text())
    assert [step["model"] for step in results["steps"]] == ["opweld.nn", "torch.nn"]
    curve = results["loss"]["opweld.nn"]
    assert len(curve) == 100 and curve[-1] < 0.95 * curve[0]
    monkeypatch.setattr("opweld.nn.encoder._activation", lambda function: "relu")
    with pytest.raises(SystemExit, match="the loss curves differ"):
        training.main([*arguments, "--loss-steps", "2"])
