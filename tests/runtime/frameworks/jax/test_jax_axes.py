"""`vmap` and sharded arrays, along the axes that a declaration shows to be independent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opweld
from support.jax_backend import assert_close, two_devices
from support.transformed import MAPPED, SAMPLES, TENSOR_PARALLEL, block, block_arrays, mapped_call

EACH_KIND = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_gives_what_a_loop_does(name):
    function, *arrays = mapped_call(name)
    own, shared = jax.tree.map(jnp.asarray, arrays)
    grad = jax.grad(lambda *args: sum(jnp.sin(y).sum() for y in function(*args)), (0, 1))
    both = jax.jit(lambda *args: (function(*args), grad(*args)))
    samples = [both({k: v[..., i] for k, v in own.items()}, shared) for i in range(SAMPLES)]
    want = jax.tree.map(lambda *leaves: jnp.stack(leaves), *samples)
    assert_close(jax.vmap(both, (-1, None))(own, shared), want)
    program = str(jax.make_jaxpr(jax.vmap(function, (-1, None)))(own, shared))
    assert ("scan" not in program) == MAPPED[name][-1]


def test_a_formulas_weights_have_each_samples_gradient_with_no_loop():
    x, weight = jnp.arange(24.0).reshape(3, 2, 4), jnp.ones(4)
    grad = jax.grad(lambda x, weight: jnp.sin(opweld.fused_rms_norm(x, weight)).sum(), 1)
    mapped = jax.jit(jax.vmap(grad, (0, None)))
    assert "scan" not in str(jax.make_jaxpr(mapped)(x, weight))
    assert_close(mapped(x, weight), jnp.stack([grad(sample, weight) for sample in x]))


def placed(mesh, array, axis):
    return jax.device_put(
        array, NamedSharding(mesh, P() if axis is None else P(*[None] * axis, "ranks"))
    )


def compare(kind, function, arrays, axes):
    """Gives how many gathers the compiled call and its gradient have."""
    step = jax.jit(jax.value_and_grad(lambda arrays: jnp.sin(function(*arrays)).sum()))
    want, mesh = step([*arrays]), two_devices(kind)
    with jax.set_mesh(mesh):
        cut = [placed(mesh, *pair) for pair in zip(arrays, axes, strict=True)]
        compiled = step.lower(cut).compile()
        assert_close(jax.device_get(compiled(cut)), jax.device_get(want))
    return compiled.as_text().count(" all-gather(")


@EACH_KIND
@pytest.mark.parametrize("way", ["data", "tensor"])
def test_a_block_equals_one_device_and_gathers_nothing(kind, way):
    x, cos, sin, weights = block_arrays()

    def project(a, b):
        is_ambiguous = any(jax.typeof(b).sharding.spec)
        return jnp.matmul(a, b, out_sharding=P() if is_ambiguous else None)

    def layer(x, cos, sin, *values):
        return block(x, dict(zip(weights, values, strict=True)) | {"project": project}, (cos, sin))

    axes = [0, None, None, *[None] * len(weights)]
    axes = axes if way == "data" else [None] * 3 + [*map(TENSOR_PARALLEL.get, weights)]
    assert compare(kind, layer, [x, cos, sin, *weights.values()], axes) == 0


@EACH_KIND
def test_only_an_axis_that_is_not_independent_is_gathered(kind):
    rows = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
    assert compare(kind, opweld.fused_rms_norm, [rows, rows[0, 0]], [1, None]) == 0
    assert compare(kind, opweld.rotary_embedding, [rows, rows[0], rows[1]], [1, 0, 0]) == 0
    assert compare(kind, opweld.fused_rms_norm, [rows, rows[0, 0]], [2, 0]) > 0
    assert compare(kind, opweld.scaled_dot_product_attention, [rows] * 3, [1] * 3) > 0


def test_one_lowering_serves_calls_that_are_cut_differently():
    rows = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
    norm = opweld.fused_rms_norm
    assert (
        compare(AxisType.Auto, lambda a, b: norm(a).sum() * norm(b), [rows, rows + 1], [0, 1]) == 0
    )


@EACH_KIND
def test_dropout_differs_between_shards_and_is_that_of_the_gradient(kind):
    def dropped(x):
        return opweld.fused_dropout_add(x, x * 0, generator=jax.random.key(0))

    ones = placed(two_devices(kind), np.ones((2, 256), np.float32), 0)
    out, pullback = jax.vjp(dropped, ones)
    assert not np.array_equal(*np.asarray(out))
    np.testing.assert_array_equal(pullback(ones)[0], out)
