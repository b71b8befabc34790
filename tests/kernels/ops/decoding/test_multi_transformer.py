"""`fused_multi_transformer`, held to its documented math on whole sequences."""

import numpy as np
import pytest
import torch

import opweld
from support import backends, decoding
from support.state import assert_close, get, normal, put

LLAMA = {
    "norm_type": "rmsnorm",
    "activation": "swiglu",
    "gqa_group_size": 2,
    "rotary_emb_dims": 1,
    "use_neox_rotary_style": True,
}
STYLES = {
    "llama": LLAMA,
    "gpt": {},
    "post-norm": {"pre_layer_norm": False, "activation": "relu", "rotary_emb_dims": 1},
    "glm": {"activation": "geglu", "rotary_emb_dims": 2, "use_neox_rotary_style": True},
}
SIZE, SLOTS = 8, 9


def weights_of(options, **more):
    gated, groups = "glu" in options.get("activation", ""), options.get("gqa_group_size", -1)
    weights = decoding.layers(gated=gated, groups=groups, **more)
    return decoding.without_biases(weights) if options is LLAMA else weights


def empty_caches(batch, options, dtype="float32"):
    shape = 2, batch, options.get("gqa_group_size", 4), SLOTS, SIZE
    return [np.full(shape, np.nan, dtype) for _ in range(2)]


def expected(x, weights, options, **more):
    tables = decoding.rotary_tables([range(len(x))], SIZE)[:, 0, 0]
    return decoding.transformer(x, weights, tables, **options, **more)


def ints(*values):
    return np.array(values, np.int32)


def check_ragged_generation(backend, options, dtype="float32", tolerance=2e-5):
    """Prompts of 4, 2 and 0 tokens, and then two steps, of which the second skips a row."""
    weights, (x,) = weights_of(options, dtype=dtype), normal((3, 6, 16), dtype=dtype)
    want = np.stack([expected(row, weights, options) for row in x])
    given, caches = put(backend, (weights, empty_caches(3, options, dtype)))

    def call(tokens, positions, **more):
        nonlocal caches
        more = put(backend, more | {"rotary_embs": decoding.rotary_tables(positions, SIZE)})
        out, caches = opweld.fused_multi_transformer(
            backend.array(tokens), **given, **options, cache_kvs=caches, **more
        )
        return backend.host(out)

    is_real = (np.arange(4) < ints(4, 2, 0)[:, None])[..., None]
    prompts = np.where(is_real, x[:, :4], np.nan).astype(dtype)
    got = call(prompts, [range(4)], seq_lens=ints(4, 2, 0))
    assert_close(got, want[:, :4] * is_real, tolerance)
    for lengths in (ints(4, 2, 0), ints(0, 3, 0)):
        at = np.arange(3), lengths
        got = call(x[at][:, None], lengths[:, None], time_step=ints(0), seq_lens=lengths)
        assert_close(got[:, 0], want[at] * (lengths > 0)[:, None], tolerance)
    for cache in get(backend, caches):
        is_written = ~np.isnan(cache.astype("float32")).all((0, 2, 4))
        assert (is_written == (np.arange(SLOTS) < ints(5, 4, 0)[:, None])).all()


@pytest.mark.parametrize("style", STYLES)
def test_prefill_and_decoding_of_a_ragged_batch(framework, style):
    check_ragged_generation(framework, STYLES[style])


@pytest.mark.parametrize("name", backends.parameters(["emulated", "torch-cuda"], quick=True))
@pytest.mark.parametrize("style", ["llama", "glm", "post-norm"])
def test_the_kernels_in_half_precision(name, style):
    check_ragged_generation(backends.get(name), STYLES[style], "float16", 6e-3)


@pytest.mark.parametrize("name", backends.parameters(["emulated", "torch-cuda"], quick=True))
def test_a_step_over_a_cache_that_is_long_enough_to_prefetch(name):
    gpu, weights = (
        backends.get(name),
        decoding.layers(count=1, heads=4, groups=1, size=64, dtype="f2"),
    )
    x, cache = normal((2, 1, 16), (2, 2, 1, 200, 64), dtype="f2")
    given = weights | {"x": x, "cache_kvs": [cache], "time_step": ints(190)}
    got, _ = opweld.fused_multi_transformer(**put(gpu, given), gqa_group_size=1)
    wide = {k: [a.astype("f8") for a in v] for k, v in (weights | {"cache_kvs": [cache]}).items()}
    want, _ = opweld.fused_multi_transformer(
        x.astype("f8"), **wide, time_step=ints(190), gqa_group_size=1
    )
    assert_close(gpu.host(got), want, 6e-3)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("pre_layer_norm", [True, False])
def test_a_mask_and_lengths_with_no_cache(body, is_causal, pre_layer_norm):
    options = {"is_causal": is_causal, "pre_layer_norm": pre_layer_norm}
    weights, (x, mask) = weights_of({}), normal((2, 5, 16), (2, 4, 5, 5))
    turned = [np.moveaxis(weight, -1, 0) for weight in weights["qkv_weights"]]
    given = weights | {"x": x, "attn_mask": mask, "seq_lens": ints(5, 3), "qkv_weights": turned}
    got = opweld.fused_multi_transformer(**put(body, given), **options, trans_qkvw=False)
    want = np.zeros_like(x)
    for b, n in enumerate([5, 3]):
        want[b, :n] = expected(x[b, :n], weights, options, mask=mask[b, :, :n, :n])
    assert_close(body.host(got), want, 2e-5)


def test_several_tokens_at_a_time_step_under_a_wider_mask(body):
    weights, (x,) = weights_of({}), normal((1, 6, 16))
    keeps = np.arange(SLOTS) != 1
    given, caches = put(body, (weights, empty_caches(1, {})))
    for part, more in [
        (np.s_[:3], {"attn_mask": keeps[None, None, None, :3]}),
        (np.s_[3:], {"attn_mask": keeps[None, None, None], "time_step": ints(3)}),
    ]:
        out, _ = opweld.fused_multi_transformer(
            body.array(x[:, part]), **given, cache_kvs=caches, **put(body, more)
        )
    want = expected(x[0], weights, {}, mask=np.where(keeps[:6], 0, -np.inf))
    assert_close(body.host(out)[0], want[3:], 2e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"time_step": ints(SLOTS)}, "`time_step` must be from 0 to 8"),
        ({"seq_lens": ints(1, -1)}, r"`seq_lens\[1\]` must be from 0 to 8"),
        ({"attn_mask": np.ones((1, 1, 1, 3), bool)}, "`time_step` must be from 0 to 2"),
        ({"ffn2_biases": normal((16,), (15,))}, r"`ffn2_biases\[1\]` must have shape"),
        ({"rotary_emb_dims": 1}, "`rotary_embs` of"),
    ],
)
def test_a_refused_call_has_written_nothing(change, words):
    caches = empty_caches(2, {})
    given = weights_of({}) | {"cache_kvs": caches, "time_step": ints(3)} | change
    with pytest.raises(ValueError, match=words):
        opweld.fused_multi_transformer(*normal((2, 1, 16)), **given)
    assert np.isnan(caches).all()


@pytest.mark.parametrize("name", backends.parameters(["emulated", "torch-cuda"], quick=True))
def test_on_a_gpu_a_row_that_does_not_fit_is_nan_and_writes_nothing(name):
    gpu, (x,) = backends.get(name), normal((2, 1, 16))
    caches = [np.zeros_like(cache) for cache in empty_caches(2, {})]
    given = {"x": x, "cache_kvs": caches, "time_step": ints(0), "seq_lens": ints(SLOTS, 2)}
    out, caches = get(gpu, opweld.fused_multi_transformer(**put(gpu, weights_of({}) | given)))
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()
    assert not np.stack(caches)[:, :, 0].any()


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_step(torch_backend, no_recompile):
    weights, (x,) = weights_of({}), normal((1, 3, 16))
    given, caches, tokens = put(torch_backend, (weights, empty_caches(1, {}), x))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(token, time_step):
        return opweld.fused_multi_transformer(token, **given, cache_kvs=caches, time_step=time_step)

    got = [step(tokens[:, [t]], torch_backend.array(ints(t)))[0] for t in range(3)]
    assert_close(torch_backend.host(torch.cat(got, 1))[0], expected(x[0], weights, {}), 2e-5)
