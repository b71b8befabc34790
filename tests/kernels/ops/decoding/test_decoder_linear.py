"""The skinny product, in each layout of its weights."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import opweld
from support import backends, decoding
from support.cases import epsilon
from support.recording import recording
from support.state import normal, put

TARGETS = backends.parameters(["numpy", "emulated", "torch-cuda"])
CASES = {
    "a checkpoint's layout": (1, 1096, 40, {"transposed": True}),
    "by rows": (3, 1096, 40, {"activation": "relu"}),
    "gated": (12, 520, 48, {"transposed": True, "activation": "silu", "gated": True}),
    "gated by rows": (8, 72, 36, {"activation": "gelu", "gated": True}),
    "odd sizes": (19, 43, 34, {"activation": "silu", "gated": True}),
    "an odd width": (2, 16, 17, {"transposed": True}),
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


def test_a_decoding_step_takes_it_for_few_tokens():
    host = backends.get("torch-cpu")
    layers = put(host, decoding.layers(dtype="float16") | {"time_step": np.int32([3])})
    with recording() as card:
        for batch in (12, 9, 8, 1, 10):
            card.launches.clear()
            x, *caches = put(host, normal((batch, 1, 16), *[(2, batch, 4, 9, 8)] * 2, dtype="f2"))
            opweld.fused_multi_transformer(x, **layers, cache_kvs=caches)
            names = [unit.name for unit, *_ in card.launches]
            assert names.count("decoder_linear") == (8 if batch <= 8 else 0)


def test_a_step_can_be_traced_for_any_batch():
    (batch,), layers = jax.export.symbolic_shape("b"), decoding.layers(dtype="float16")

    def step(x, caches, time_step, layers):
        return opweld.fused_multi_transformer(x, **layers, cache_kvs=caches, time_step=time_step)[0]

    x, cache = (jax.ShapeDtypeStruct(s, "float16") for s in [(batch, 1, 16), (2, batch, 4, 9, 8)])
    assert jax.eval_shape(step, x, [cache] * 2, np.int32([3]), layers).shape == x.shape
