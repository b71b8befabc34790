"""The skinny products in each layout of their weights, and the norm of their partial sums."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import opweld
from support import backends, decoding
from support.cases import epsilon
from support.recording import recording
from support.state import assert_close, normal, put

TARGETS = backends.parameters(["numpy", "emulated", "torch-cuda"], quick=True)
CASES = {
    "a checkpoint's layout": (1, 1096, 40, {"transposed": True}),
    "by rows": (3, 1096, 40, {"activation": "relu"}),
    "gated": (12, 520, 48, {"transposed": True, "activation": "silu", "gated": True}),
    "gated by rows": (8, 72, 48, {"activation": "gelu", "gated": True}),
    "more tokens than a block takes": (35, 40, 144, {"activation": "silu", "gated": True}),
    "columns enough for no split": (2, 8, 4296, {"transposed": True}),
    "more steps than stages": (17, 4 * 1176, 8, {"transposed": True}),
    "shallow stages": (17, 1400, 32, {"activation": "silu", "gated": True}),
    "no depth": (2, 0, 8, {}),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_against_float64(name, case):
    backend, (tokens, depth, width, options) = backends.get(name), CASES[case]
    dtype = "bfloat16" if options.get("transposed") else "float16"
    given = normal((tokens, depth), (depth, width), (width,), dtype=dtype)
    x, weight, bias = (torch.tensor(array.astype("float64")) for array in given)
    z = x @ weight + bias
    activate = getattr(functional, options.get("activation", ""), lambda z: z)
    want = activate(z[:, : width // 2]) * z[:, width // 2 :] if "gated" in options else activate(z)
    stored = given[1].T.copy() if options.get("transposed") else given[1]
    got = opweld.decoder_linear(*put(backend, (given[0], stored, given[2])), **options)
    np.testing.assert_allclose(
        backend.host(got).astype("float64"), want, epsilon(dtype), 1e-6 * want.abs().max().item()
    )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("tokens", "depth", "width", "transposed"),
    [(1, 8, 24, True), (20, 552, 72, False), (3, 40, 3176, True)],
)
def test_partials_add_up_to_the_product(name, tokens, depth, width, transposed):
    backend = backends.get(name)
    x, weight = normal((tokens, depth), (depth, width), dtype="bfloat16")
    given = put(backend, (x, weight.T.copy() if transposed else weight))
    got = backend.host(opweld.decoder_partials(*given, transposed=transposed))
    assert (got.shape, got.dtype) == ((tokens, 4, width), np.float32)
    assert_close(got.sum(1), x.astype("float64") @ weight.astype("float64"), 2e-6)


@pytest.mark.parametrize("name", TARGETS)
def test_factors_that_are_not_in_whole_vectors(name):
    backend = backends.get(name)
    x, weight = normal((2, 17), (16, 48), dtype="float16")
    given = put(backend, (x, weight))
    got = opweld.decoder_partials(given[0][:, 1:], given[1][:, ::2])
    want = x[:, 1:].astype("float64") @ weight[:, ::2].astype("float64")
    assert_close(backend.host(got).sum(1), want, 2e-6)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("norm_type", "width"), [("layernorm", 8), ("layernorm", 4104), ("rmsnorm", 576), ("none", 24)]
)
def test_the_norm_of_partials(name, norm_type, width):
    backend = backends.get(name)
    residual, bias = normal((3, width), (width,), dtype="float16")
    partials, scale, shift = normal((3, 4, width), (width,), (width,))
    partials += 20
    h = torch.tensor(partials.astype("float64").sum(1) + bias + residual)
    norm = {"layernorm": functional.layer_norm, "rmsnorm": functional.rms_norm}.get(norm_type)
    y = (norm(h, (width,), eps=0.5) if norm else h).numpy() * scale + shift
    is_real, partials[1] = np.float32([1, 0, 1]), np.nan
    given = put(backend, (residual, partials, bias, scale, shift, is_real))
    both = opweld.decoder_norm_partials(*given, norm_type=norm_type, epsilon=0.5)
    for got, want in zip(both, (y, h.numpy()), strict=True):
        np.testing.assert_allclose(
            backend.host(got), want * is_real[:, None], epsilon("float16"), 2e-5
        )


@pytest.mark.parametrize(("hidden", "most"), [(24, 32), (20, 0)])
def test_a_decoding_step_takes_them_for_few_tokens_in_whole_vectors(hidden, most):
    host, layers = backends.get("torch-cpu"), decoding.layers(hidden=hidden, dtype="float16")
    layers = put(host, layers | {"time_step": np.int32([3])})
    with recording() as card:
        for batch in (40, 33, 32, 1, 35):
            card.launches.clear()
            x, *caches = put(host, normal((batch, 1, 16), *[(2, batch, 4, 9, 8)] * 2, dtype="f2"))
            opweld.fused_multi_transformer(x, **layers, cache_kvs=caches)
            names = [unit.name for unit, *_ in card.launches]
            counts = names.count("decoder_linear"), names.count("decoder_partials")
            assert counts == ((2, 6) if batch <= most else (0, 0))


@pytest.mark.parametrize("size", [5, 16, 24], ids=["batch", "width", "hidden"])
def test_a_step_can_be_traced_for_any(size):
    (symbol,), (x, cache) = (
        jax.export.symbolic_shape("n"),
        normal((5, 1, 16), (2, 5, 4, 9, 8), dtype="f2"),
    )
    given = decoding.layers(dtype="float16") | {
        "x": x,
        "cache_kvs": [cache] * 2,
        "time_step": np.int32([3]),
    }
    given = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([symbol if n == size else n for n in a.shape], a.dtype),
        given,
    )
    out, _ = jax.eval_shape(lambda given: opweld.fused_multi_transformer(**given), given)
    assert out.shape == given["x"].shape
