"""`opweld.jax.dot_product_attention`, against that of `jax.nn`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opweld
from support.jax_backend import assert_close
from support.model_ops import normal

ATTEND = opweld.jax.dot_product_attention
ARRAYS = normal(
    "float32", query=(2, 5, 4, 8), key=(2, 7, 2, 8), value=(2, 7, 2, 8), bias=(1, 4, 5, 7)
)
MASK = np.arange(7) % 3 < np.arange(1, 3).reshape(2, 1, 1, 1)
LENGTHS = {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([3, 7])}


@pytest.mark.parametrize(
    "options",
    [
        {"mask": MASK, "scale": 0.5},
        {"is_causal": True, "local_window_size": 2, "return_residual": True},
        {"local_window_size": (0, 3)},
        {"mask": MASK, **LENGTHS},
    ],
)
def test_outputs_and_gradients(options):
    def step(attend):
        def loss(arrays):
            results = attend(**arrays, **options)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(loss, has_aux=True))(ARRAYS)

    with jax.default_matmul_precision("highest"):
        assert_close(step(ATTEND), step(jax.nn.dot_product_attention))


def test_one_sample_and_a_mask_of_numbers():
    arrays = {name: ARRAYS[name][0] for name in ("query", "key", "value")}
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(**arrays, mask=MASK[:1])
    assert_close(ATTEND(**arrays, mask=MASK[0].astype(np.float32)), want)


def test_the_arguments_of_flax():
    flax = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "precision": None, "dtype": None}
    assert_close(ATTEND(**ARRAYS, **flax, deterministic=True), ATTEND(**ARRAYS))
    assert (ATTEND(**ARRAYS, **flax, broadcast_dropout=False) != ATTEND(**ARRAYS)).any()
    with pytest.raises(ValueError, match="pass `broadcast_dropout=False`"):
        ATTEND(**ARRAYS, **flax)
    with pytest.raises(ValueError, match="no weights are stored"):
        ATTEND(**ARRAYS, module=object())
