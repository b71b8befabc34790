"""Composite ops with JAX arrays, on one device and split over two."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opweld
from opweld.runtime.frameworks.jax import keys as jax_keys
from opweld.runtime.frameworks.jax.primitives import JaxPrimitives
from opweld.runtime.random import fold
from support import backends, blocks
from support.jax_backend import PLATFORMS, assert_close, assert_same, running_on, two_devices

PRODUCT = {"x": (6, 5), "y": (7, 6), "bias": (7,)}
CALLS = {
    "fc": (
        opweld.fc,
        blocks.normal({"input": (2, 3, 4), "w": (12, 5), "bias": (5,)}, np.float32)
        | {"activation_type": "gelu"},
    ),
    "gemm": (
        opweld.fused_gemm_epilogue,
        blocks.normal(PRODUCT, np.float32) | {"trans_x": True, "trans_y": True},
    ),
    "feedforward": (opweld.fused_feedforward, blocks.feedforward_arguments(np.float32)),
    "attention": (opweld.fused_attention, blocks.attention_arguments(np.float32, cached=True)),
}
SPLIT = {
    "linear1_weight": P(None, "ranks"),
    "linear1_bias": P("ranks"),
    "linear2_weight": P("ranks"),
    "qkv_weight": P(None, "ranks"),
    "qkv_bias": P(None, "ranks"),
    "linear_weight": P("ranks"),
    "attn_mask": P(None, "ranks"),
    "cache_kv": P(None, None, "ranks"),
}


@pytest.fixture(params=PLATFORMS)
def jax_backend(request):
    with running_on(request.param) as backend:
        yield backend


@pytest.fixture
def on_cpu():
    with running_on("cpu") as backend:
        yield backend


def partition(arguments):
    arrays = {k: v for k, v in arguments.items() if isinstance(v, np.ndarray)}
    return arrays, {k: v for k, v in arguments.items() if k not in arrays}


def with_gradients(function):
    def step(arrays, *rest):
        outputs, pullback = jax.vjp(lambda arrays: function(arrays, *rest), arrays)
        return outputs, pullback(jax.tree.map(jnp.sin, outputs))[0]

    return step


@pytest.mark.parametrize("name", CALLS)
def test_outputs_and_gradients(jax_backend, name):
    """The oracle draws NumPy's masks."""
    op, given = CALLS[name]
    given = given | ({"generator": blocks.STATE} if "x" in given and "y" not in given else {})
    grads = [np.sin(output) for output in backends.as_tuple(op(**given))]
    got = blocks.differentiate(jax_backend, op, given, grads)
    assert_close(got, jax.tree.map(np.float32, blocks.expected(op, given, grads)))


def test_a_product_is_rounded_once_and_a_bias_gradient_summed_wide(jax_backend):
    x, w, bias = (jnp.full(shape, 200, "float16") for shape in ((4096, 2), (2, 1), (1,)))
    y, pullback = jax.vjp(lambda bias: opweld.fc(x, w, bias), -300 * bias)
    assert (y == 20000).all()  # The product alone is too large for float16.
    assert pullback(jnp.ones_like(y)) == (4096,)


def test_the_precision_of_products(on_cpu):
    def products(dtype):
        x = jax.ShapeDtypeStruct((4, 4), dtype)
        step = with_gradients(lambda a: opweld.fc(opweld.fc(*a), a[1]))
        text = jax.jit(step).lower((x, x, jax.ShapeDtypeStruct((4,), dtype))).as_text()
        found = [line for line in text.splitlines() if "dot_general" in line]
        assert len(found) == 6
        return found

    assert all("[HIGHEST, HIGHEST]" in product for product in products("float32"))
    with jax.default_matmul_precision("tensorfloat32"):
        assert all("[HIGH, HIGH]" in product for product in products("float32"))
    assert all(
        "(tensor<4x4xbf16>, tensor<4x4xbf16>)" in product for product in products("bfloat16")
    )


def test_folding_a_state_wraps_as_on_the_host(on_cpu):
    words = [0, 2**32 - 1, 2**64 - 1, *np.random.default_rng(0).integers(2**63, size=20).tolist()]
    for index, state in enumerate(map(opweld.RandomState, words, words[::-1])):
        got = JaxPrimitives().fold(jax_keys.words_of(state), index, None)
        assert jax_keys.state_of(got) == fold(state, index, None)


def test_vmap_scan_and_checkpoint(jax_backend):
    op, given = CALLS["feedforward"]
    arrays, options = partition(given)
    keys = jax.random.split(jax.random.key(0))

    def block(arrays, key, weight):
        return op(**arrays | options | {"linear1_weight": weight}, generator=key)

    def weights(arrays):
        return jnp.stack([arrays["linear1_weight"], -arrays["linear1_weight"]])

    def loop(arrays):
        return jnp.stack([block(arrays, keys[i], weights(arrays)[i]) for i in range(2)])

    def mapped(arrays):
        return jax.vmap(partial(block, arrays))(keys, weights(arrays))

    def scanned(arrays):
        body = jax.checkpoint(lambda _, sample: (None, block(arrays, *sample)))
        return jax.lax.scan(body, None, (keys, weights(arrays)))[1]

    want = jax.jit(with_gradients(loop))(arrays)
    for function in (mapped, scanned):
        assert_close(jax.jit(with_gradients(function))(arrays), want)


@pytest.mark.parametrize(
    ("name", "more", "check_vma", "inside"),
    [
        ("feedforward", {"dropout1_rate": 0}, True, True),
        ("feedforward", {"dropout1_rate": 0, "pre_layer_norm": True}, False, False),
        ("attention", {"attn_dropout_rate": 0}, True, False),
        ("attention", {"attn_dropout_rate": 0, "pre_layer_norm": True}, True, True),
    ],
)
def test_two_devices_agree_with_one(on_cpu, name, more, check_vma, inside):
    """What is replicated is dropped as one device drops it. `inside` differentiates a shard."""
    op, given = CALLS[name]
    arrays, options = partition(given | more)
    key, mesh = jax.random.key(5), two_devices(AxisType.Explicit if inside else AxisType.Auto)
    specs = {name: SPLIT.get(name, P()) for name in arrays}
    outputs = (P(), SPLIT["cache_kv"]) if "cache_kv" in arrays else P()

    def block(arrays, key, group="ranks"):
        return op(**arrays, **options, generator=key, group=group)

    split = partial(jax.shard_map, mesh=mesh, in_specs=(specs, P()), check_vma=check_vma)
    if inside:
        step = split(with_gradients(block), out_specs=(outputs, specs))
    else:
        step = with_gradients(split(block, out_specs=outputs))
    placed = jax.device_put(arrays, {k: NamedSharding(mesh, v) for k, v in specs.items()})
    want = jax.jit(with_gradients(partial(block, group=None)))(arrays, key)
    assert_close(jax.jit(step)(placed, key), want)


@pytest.mark.parametrize("name", ["feedforward", "attention"])
def test_each_rank_drops_its_own_share_differently(on_cpu, name):
    """Both ranks hold the same weights, so only their masks can tell their gradients apart."""
    op, given = CALLS[name]
    arrays, options = partition(
        {k: v for k, v in given.items() if k not in ("cache_kv", "attn_mask")}
    )
    second = "linear2_weight" if name == "feedforward" else "linear_weight"

    def gradients(**more):
        def body(arrays, key):
            def loss(weight):
                given = arrays | options | more | {second: weight}
                return jnp.sin(op(**given, generator=key, group="ranks")).sum()

            return jax.grad(loss)(jax.lax.pcast(arrays[second], "ranks", to="varying"))[None]

        split = jax.shard_map(body, mesh=two_devices(), in_specs=P(), out_specs=P("ranks"))
        return np.asarray(jax.jit(split)(arrays, jax.random.key(0)))

    assert not np.allclose(*gradients())
    assert_same(
        *gradients(**{"dropout1_rate" if name == "feedforward" else "attn_dropout_rate": 0})
    )


def test_symbolic_shapes(on_cpu):
    op, given = CALLS["attention"]
    arrays, options = partition(given)
    b, length, cached = jax.export.symbolic_shape("b, l, c")
    shapes = {
        "x": (b, length, blocks.WIDTH),
        "cache_kv": (2, b, blocks.HEADS, cached, blocks.HEAD_WIDTH),
        "attn_mask": (b, 1, 1, cached + length),
    }
    arrays |= {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    step = with_gradients(lambda arrays: op(**arrays, **options, training=False))
    (_, cache), grads = jax.eval_shape(step, arrays)
    assert (cache.shape[3], grads["x"].shape) == (cached + length, shapes["x"])


def test_an_eager_call_raw_and_explain(on_cpu):
    op, given = CALLS["feedforward"]
    arrays = on_cpu.arrays(given) | {"generator": jax.random.key(1)}
    want = op(**given, generator=opweld.RandomState(1))
    assert_close(op(**arrays), want)
    assert_close(opweld.raw.fused_feedforward(**arrays).out, want)
    assert "jax.numpy.matmul" in opweld.explain(op, **arrays)
    with pytest.raises(TypeError, match=r"^fused_feedforward: opweld.vjp cannot record a JAX"):
        opweld.vjp(op, **arrays)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"generator": None}, TypeError, "`generator` must be a JAX key"),
        ({"group": 0}, TypeError, "`group` must be the name of a mesh axis"),
        ({"group": "rank"}, ValueError, "`group` is 'rank', which is not an axis"),
        ({"group": "ranks"}, ValueError, "`generator` differs along 'ranks'"),
        ({"ln2_bias": np.ones(12)}, TypeError, "`ln2_bias` must be a JAX array, like `x`"),
    ],
)
def test_bad_calls(on_cpu, change, error, message):
    op, given = CALLS["feedforward"]

    @partial(jax.shard_map, mesh=two_devices(), in_specs=(P(), P("ranks")), out_specs=P("ranks"))
    def body(arrays, keys):
        return op(**arrays | {"generator": keys[0]} | change)

    with pytest.raises(error, match=f"^fused_feedforward: .*{message}"):
        jax.eval_shape(body, partition(given)[0], jax.random.split(jax.random.key(0)))
