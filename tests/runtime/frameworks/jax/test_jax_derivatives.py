"""Forward mode and higher derivatives under JAX, held to finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import opweld
from support import state
from support.backends import as_tuple
from support.cases import STATE
from support.jax_backend import assert_close, running_on, two_devices
from support.torch_calls import NAMES, make

QUICK = [
    "fused_rms_norm",
    "fused_bias_dropout_residual_layer_norm",
    "linear_cross_entropy",
]


@pytest.fixture(autouse=True)
def in_float64():
    """XLA's own threads run the references, so the setting has to be the process's."""
    jax.config.update("jax_enable_x64", True)
    with running_on("cpu"):
        yield
    jax.config.update("jax_enable_x64", False)


def along_a_line(name):
    call, rng = make(name, "cpu", 2, 3, "float64"), np.random.default_rng(0)
    arrays = {key: jnp.asarray(x.detach().numpy()) for key, x in call.tensors.items()}
    steps = {k: rng.standard_normal(x.shape) / 4 for k, x in arrays.items() if x.dtype == float}
    options = call.options | ({"generator": STATE} if vars(call.op)["op"].random else {})

    def function(t):
        moved = {key: arrays[key] + t * step for key, step in steps.items()}
        outputs = as_tuple(call.op(**arrays | moved, **options))
        return sum(jnp.sin(y).sum() for y in outputs if y is not None)

    return function


def forwards(f):
    return lambda t: jax.jvp(f, (t,), (1.0,))[1]


def difference(f):
    f = jax.jit(f)
    return float(f(1e-5) - f(-1e-5)) / 2e-5


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in NAMES]
)
def test_second_derivatives_in_each_order_of_modes(name):
    f = along_a_line(name)
    want = difference(jax.grad(f))
    for second in (jax.hessian(f), jax.grad(jax.grad(f)), jax.grad(forwards(f))):
        assert float(jax.jit(second)(0.0)) == pytest.approx(want, 1e-6, 1e-8)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "fused_swiglu" else pytest.mark.slow) for n in NAMES]
)
def test_third_derivatives(name):
    f = along_a_line(name)
    want = difference(jax.grad(jax.grad(f)))
    for third in (jax.grad(jax.grad(jax.grad(f))), forwards(forwards(forwards(f)))):
        assert float(third(0.0)) == pytest.approx(want, 1e-5, 1e-7)


def rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def test_a_hessian_of_a_mapped_and_sharded_call():
    x, weight = jax.device_put(state.normal((2, 2, 3), 3, dtype="float64"))

    def hessian(norm):
        mapped = jax.jit(jax.vmap(norm, (0, None)))
        split = jax.shard_map(
            mapped, mesh=two_devices(), in_specs=(P("ranks"), P()), out_specs=P("ranks")
        )
        return jax.jit(jax.hessian(lambda x, w: jnp.sin(split(x, w)).sum(), (0, 1)))(x, weight)

    assert_close(hessian(opweld.fused_rms_norm), hessian(rms_norm), 1e-10)


def loss_times(x):
    return x * opweld.linear_cross_entropy(x[None], jnp.eye(3, 4), jnp.ones(1, int))


@pytest.mark.parametrize("op", [opweld.fused_rms_norm, opweld.skip_layernorm, loss_times])
def test_a_hessian_through_a_scan(op):
    x = jnp.linspace(-1, 2, 4)
    scanned = jax.hessian(lambda x: jax.lax.scan(lambda h, _: (op(h * x), None), x, None, 2)[0][0])
    unrolled = jax.hessian(lambda x: op(op(x * x) * x)[0])
    assert_close(jax.jit(scanned)(x), jax.jit(unrolled)(x), 1e-10)


def test_attention_under_a_padding_mask_takes_linear_memory():
    def temporaries(length):
        x, mask = (jax.ShapeDtypeStruct(s, np.float32) for s in [(1, length, 8), (1, 1, length)])
        attend = lambda x, mask: opweld.scaled_dot_product_attention(x, x, x, mask)  # noqa: E731
        push = jax.jit(lambda *given: jax.jvp(attend, given, given))
        return push.lower(x, mask).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**16) < 4 * 2**32 / 10


def test_lists(stateful):
    a, b = jax.device_put(state.normal((2, 3), 3, dtype="float64"))

    def f(t):
        ys = stateful.normalize_each([a * t + 1, b], [b * t, b], jnp.float32(2))
        return sum(jnp.sin(y).sum() for y in ys)

    assert float(jax.hessian(f)(0.0)) == pytest.approx(difference(jax.grad(f)), 1e-6)
