"""JAX behind the interface of `support.backends`. Importing this starts none of JAX's threads."""

import contextlib
import os

import jax
import numpy as np
import pytest

from . import backends

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other tests share the card.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # The programs are tiny, and run once.

PLATFORMS = ["cpu", pytest.param("cuda", marks=backends.GPU_MARKS)]


@contextlib.contextmanager
def running_on(platform):
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {platform} backend")
    with jax.default_device(device):
        yield Jax()


def two_devices(kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("ranks",), (kind,), devices=jax.devices("cpu"))


def assert_same(got, want):
    """Two trees of arrays, bit for bit."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))


def assert_close(got, want, tolerance=1e-5):
    """Two trees of arrays, to a share of each one's largest value."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        slack = tolerance * np.abs(b).max()
        np.testing.assert_allclose(a, b, rtol=0, atol=slack, equal_nan=False)


class Jax(backends.Numpy):
    def array(self, host):
        return jax.device_put(np.array(host))

    def differentiate(self, op, arguments, output_grads):
        """In one jitted function."""
        arrays = {k: v for k, v in arguments.items() if isinstance(v, jax.Array)}
        leaves = {k: v for k, v in arrays.items() if jax.dtypes.issubdtype(v.dtype, np.floating)}

        @jax.jit
        def step(arrays, leaves, output_grads):
            def used(leaves):
                outputs = backends.as_tuple(op(**arguments | arrays | leaves))
                pairs = zip(outputs, output_grads, strict=True)
                return [y for y, dy in pairs if dy is not None], outputs

            _, pullback, outputs = jax.vjp(used, leaves, has_aux=True)
            return [*outputs], pullback([dy for dy in output_grads if dy is not None])[0]

        return jax.tree.map(self.host, step(arrays, leaves, output_grads))
