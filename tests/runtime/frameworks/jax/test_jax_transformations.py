"""Ops under JAX's transformations."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opweld
from opweld.runtime.frameworks.jax import cpu as jax_cpu
from opweld.runtime.frameworks.jax import staging
from support.jax_backend import PLATFORMS, assert_close, assert_same, running_on, two_devices


@pytest.fixture(params=PLATFORMS)
def platform(request):
    with running_on(request.param):
        yield


@pytest.fixture
def on_cpu():
    with running_on("cpu"):
        yield


def normal(*shape, seed=0):
    return jax.device_put(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def keys(count):
    return jax.random.wrap_key_data(np.arange(2 * count, dtype=np.uint32).reshape(count, 2))


def layer(x, scale, key):
    return opweld.fused_bias_dropout_residual_layer_norm(
        x, x, ln_scale=scale, dropout_rate=0.3, generator=key
    )


def with_gradients(function):
    """The output, and the gradients of the first two arguments under a loss that is not flat."""

    def step(x, scale, *rest):
        y, pullback = jax.vjp(lambda x, scale: function(x, scale, *rest), x, scale)
        return y, pullback(jnp.sin(3 * y))

    return jax.jit(step)


@pytest.mark.parametrize(
    "axes", [*itertools.product([1, None], [0, None], [0, None])][:-1], ids=str
)
def test_vmap_is_a_loop(platform, axes):
    whole = normal(4, 3, 16), normal(3, 16), keys(3)
    arguments = [
        array[0] if axis is None else array for array, axis in zip(whole, axes, strict=True)
    ]

    def loop(*arguments):
        def example(i):
            for argument, axis in zip(arguments, axes, strict=True):
                yield argument if axis is None else argument[(slice(None),) * axis + (i,)]

        return jnp.stack([layer(*example(i)) for i in range(3)])

    got = with_gradients(jax.vmap(layer, axes))(*arguments)
    assert_close(got, with_gradients(loop)(*arguments))


def test_gradients_of_each_example(platform):
    x, scale, step = normal(2, 3, 4, 16), normal(16), with_gradients(layer)
    got = jax.vmap(jax.vmap(step, (0, None, 0)), (0, None, None))(x, scale, keys(3))
    assert_close(jax.tree.map(lambda array: array[1, 2], got), step(x[1, 2], scale, keys(3)[2]))


def test_vmap_over_nothing(platform):
    assert jax.vmap(layer, (0, None, None))(normal(0, 4), normal(4), keys(1)[0]).shape == (0, 4)


def test_jacobian(platform):
    x = normal(5)
    got = jax.jit(jax.jacrev(lambda x: opweld.fused_scale_mask_softmax(x, jnp.array(True))))(x)
    assert_close(got, jax.jit(jax.jacrev(jax.nn.softmax))(x))


def stack(x, scales, keys, body=layer):
    return jax.lax.scan(lambda x, more: (body(x, *more), None), x, (scales, keys))[0]


@pytest.mark.parametrize("body", [layer, jax.checkpoint(layer)], ids=["saved", "recomputed"])
def test_scan_and_checkpoint(platform, body):
    def unrolled(x, scales, keys):
        for i in range(3):
            x = layer(x, scales[i], keys[i])
        return x

    arguments = normal(4, 16), normal(3, 16), keys(3)
    got = with_gradients(partial(stack, body=body))(*arguments)
    assert_close(got, with_gradients(unrolled)(*arguments))


def test_recomputing_draws_the_same_mask(platform):
    drop = jax.checkpoint(lambda x, key: opweld.fused_dropout_act_bias(x, generator=key))
    y, pullback = jax.vjp(drop, jnp.ones((4, 64)), keys(1)[0])
    assert 0.35 < (y != 0).mean() < 0.65
    assert_same(pullback(jnp.ones_like(y))[0] != 0, y != 0)


def test_one_trace_serves_gradients_of_different_inputs(on_cpu):
    x, scale, dy = (np.asarray(normal(*shape, seed=i)) for i, shape in enumerate([(7,)] * 3))
    want = opweld.vjp(opweld.skip_layernorm, x, scale=scale)[1](dy)

    def loss(x, scale):
        return (opweld.skip_layernorm(x, None, scale) * dy).sum()

    for argnum in (0, 1, 0):
        got = jax.jit(jax.grad(loss, argnum))(x, scale)
        assert_close(got, want[("x", "scale")[argnum]])


def _results_of_calls(function, *arguments):
    """How many buffers each call of an op writes, in the compiled program."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="xla_buffer' in line]
    return sorted(line.partition(" custom-call(")[0].count("f32[") for line in calls)


def test_only_what_is_needed_is_written(on_cpu):
    def loss(x, scale, body=layer):
        return jnp.sin(body(x, scale, keys(1)[0])).sum()

    arguments = normal(4, 16), normal(16)
    assert _results_of_calls(loss, *arguments) == [1]
    assert _results_of_calls(jax.grad(loss, 1), *arguments) == [1, 3]
    recomputed = jax.grad(partial(loss, body=jax.checkpoint(layer)), 1)
    assert _results_of_calls(recomputed, *arguments) == [1, 1, 3]
    mapped = jax.vmap(jax.grad(loss, 1), (0, None))
    assert _results_of_calls(mapped, normal(2, 4, 16), normal(16)) == [1, 3]


def test_an_eager_gradient_computes_only_what_is_asked_for(on_cpu, monkeypatch):
    def run(call, *operands):
        written.append(list(call.results))
        return jax_cpu.run(call, *operands)

    written = []
    monkeypatch.setitem(staging.BODIES, "cpu", run)
    q, mask = normal(3, 9), normal(3, 3)
    jax.grad(lambda v: opweld.scaled_dot_product_attention(q, q, v, mask).sum())(q)
    assert written[-1] == ["value_grad"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_a_shared_weights_gradient(on_cpu, kind, check_vma):
    def halves(x, scale, keys):
        return jnp.concatenate([layer(x[2 * i : 2 * i + 2], scale, keys[i]) for i in range(2)])

    mesh, specs = two_devices(kind), (P("ranks"), P(), P("ranks"))
    sharded = jax.shard_map(
        lambda x, scale, keys: layer(x, scale, keys[0]),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("ranks"),
        check_vma=check_vma,
    )
    arguments = normal(4, 16), normal(16), keys(2)
    placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    want = with_gradients(halves)(*arguments)
    assert_close(with_gradients(sharded)(*placed), want)
    assert_close(sharded(*placed), want[0])


def test_a_key_that_differs_by_device_makes_the_result_differ(on_cpu):
    def call(out_specs):
        body = jax.shard_map(
            lambda x, keys: opweld.fused_dropout_add(x, x, generator=keys[0]),
            mesh=two_devices(),
            in_specs=(P(), P("ranks")),
            out_specs=out_specs,
        )
        return jax.jit(body)(np.ones((1, 64), np.float32), keys(2))

    first, second = np.asarray(call(P("ranks")))
    assert (first != second).any()
    with pytest.raises(ValueError, match="require replication"):
        call(P())


def test_sharded_arrays_outside_shard_map(on_cpu):
    arguments = normal(4, 16), normal(16), keys(1)[0]
    step = with_gradients(layer)

    def placed(kind, spec):
        return jax.device_put(arguments[0], NamedSharding(two_devices(kind), spec)), *arguments[1:]

    want = step(*arguments)
    assert_close(step(*placed(AxisType.Auto, P("ranks"))), want)
    assert_close(step(*placed(AxisType.Explicit, P())), want)
    with pytest.raises(ValueError, match=r"`x` is sharded .* Call the op's own function"):
        opweld.raw.fused_rms_norm(placed(AxisType.Explicit, P("ranks"))[0])


def test_raw_has_no_derivative(on_cpu):
    x = normal(4)
    with pytest.raises(NotImplementedError, match="cannot differentiate `raw`"):
        jax.grad(lambda x: opweld.raw.fused_swiglu(x, x).out.sum())(x)


def test_symbolic_shapes(on_cpu):
    def like(text, dtype=np.float32):
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(text, scope=scope), dtype)

    def attend(q, k, mask):
        return opweld.skip_layernorm(opweld.scaled_dot_product_attention(q, k, k, mask))

    scope = jax.export.SymbolicScope()
    q, k, mask = like("b, h, l, 16"), like("b, h, s, 16"), like("b, 1, 1, s", bool)
    y, grads = jax.eval_shape(with_gradients(attend), q, k, mask)
    assert [array.shape for array in (y, *grads)] == [q.shape, q.shape, k.shape]
    with pytest.raises(ValueError, match=r"`attn_mask` must broadcast .* got \[b, 1, 1, l\]"):
        jax.eval_shape(attend, q, k, like("b, 1, 1, l", bool))
    with pytest.raises(NotImplementedError, match=r"attention: `jax.export` cannot serialise"):
        jax.export.export(jax.jit(attend))(q, k, mask)


def test_another_platform_is_refused(on_cpu):
    traced = jax.jit(opweld.skip_layernorm).trace(normal(4))
    with pytest.raises(NotImplementedError, match=r"^skip_layernorm: .* not for tpu"):
        traced.lower(lowering_platforms=("tpu",))
