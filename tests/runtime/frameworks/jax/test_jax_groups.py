"""Tensor parallelism over each kind of named axis, held to one device."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import opweld
from support import blocks
from support.jax_backend import assert_close, assert_same, running_on, two_devices

FEEDFORWARD, ATTENTION = opweld.fused_feedforward, opweld.fused_attention
MAPS = {
    "pmap": lambda f: jax.pmap(f, "ranks", devices=jax.devices("cpu")),
    "vmap": lambda f: jax.vmap(f, axis_name="ranks"),
    "shard_map": lambda f: jax.shard_map(
        lambda *args: jax.tree.map(lambda y: y[None], f(*jax.tree.map(lambda x: x[0], args))),
        mesh=two_devices(),
        in_specs=P("ranks"),
        out_specs=P("ranks"),
        check_vma=False,
    ),
}
every_map = pytest.mark.parametrize("over_ranks", MAPS.values(), ids=MAPS)


@pytest.fixture(autouse=True)
def on_cpu():
    with running_on("cpu"):
        yield


def arrays_of(arguments):
    return {k: v for k, v in arguments.items() if isinstance(v, np.ndarray | jax.Array)}


def stacked(op, arguments):
    shares = [arrays_of(opweld.shard(op, arguments, rank, 2)) for rank in (0, 1)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *shares)


def loss_of(op, arguments, **more):
    def loss(arrays):
        return jnp.sin(op(**arguments | arrays | more, generator=blocks.STATE)).sum()

    return loss


def one_head_on_each_rank():
    whole = blocks.attention_arguments(np.float32) | {"attn_dropout_rate": 0}
    whole = opweld.shard(ATTENTION, whole, 0, blocks.HEADS // 2)
    return whole | {"attn_mask": whole["attn_mask"][:1, :1]}


@every_map
@pytest.mark.parametrize("wrap", [jax.jit, pytest.param(jax.checkpoint, marks=pytest.mark.slow)])
def test_one_function_is_differentiated_inside_the_map_and_outside(over_ranks, wrap):
    whole = blocks.feedforward_arguments(np.float32) | {"dropout1_rate": 0}
    leaves = jax.device_put(arrays_of(whole))
    want = jax.grad(loss_of(FEEDFORWARD, whole))(leaves)
    loss = wrap(loss_of(FEEDFORWARD, whole, group="ranks"))

    def inside():
        return jax.jit(over_ranks(jax.grad(loss)))(stacked(FEEDFORWARD, whole))

    def outside(leaves):
        return over_ranks(loss)(stacked(FEEDFORWARD, leaves))[0]

    assert_close(inside(), stacked(FEEDFORWARD, want))
    assert_close(jax.jit(jax.grad(outside))(leaves), want)
    assert_close(inside(), stacked(FEEDFORWARD, want))


def test_a_map_may_be_differentiated_before_any_group_is_used():
    program = """
import jax, jax.numpy as jnp
from jax.sharding import AxisType, Mesh, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
mesh = Mesh(jax.devices("cpu"), ("ranks",), axis_types=(AxisType.Auto,))
def gradient(f):
    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("ranks"), out_specs=P(), check_vma=False)
    return jax.jit(jax.grad(lambda x: mapped(x).sum()))(jnp.ones(2))
gradient(lambda x: jax.lax.psum(x, "ranks"))
from opweld import primitives
print(gradient(lambda x: primitives.all_reduce(x, "ranks")))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[1. 1.]\n", done.stderr


def test_an_eager_gradient_inside_a_map_that_tracks_nothing():
    whole = blocks.feedforward_arguments(np.float32) | {"dropout1_rate": 0}
    want = jax.grad(loss_of(FEEDFORWARD, whole))(jax.device_put(arrays_of(whole)))
    step = MAPS["shard_map"](jax.grad(loss_of(FEEDFORWARD, whole, group="ranks")))
    assert_close(step(stacked(FEEDFORWARD, whole)), stacked(FEEDFORWARD, want))


@every_map
def test_replicated_outputs_agree_whatever_the_ranks_keys(over_ranks):
    arrays = stacked(FEEDFORWARD, blocks.feedforward_arguments(np.float32))
    keys = jax.random.split(jax.random.key(0))
    block = over_ranks(lambda arrays, key: FEEDFORWARD(**arrays, generator=key, group="ranks"))
    assert_same(*np.asarray(jax.jit(block)(arrays, keys)))


@every_map
def test_a_shared_learned_mask_with_one_head_on_each_rank(over_ranks):
    whole = one_head_on_each_rank()
    want = jax.grad(loss_of(ATTENTION, whole))(jax.device_put(arrays_of(whole)))
    share, arrays = opweld.shard(ATTENTION, whole, 0, 2), stacked(ATTENTION, whole)
    got = jax.jit(over_ranks(jax.grad(loss_of(ATTENTION, share, group="ranks"))))(arrays)
    assert_close(got, stacked(ATTENTION, want))

    unsaid = loss_of(ATTENTION, share, group="ranks", shared_mask=None)
    with pytest.raises(ValueError, match="does not show whether the ranks share it"):
        jax.eval_shape(over_ranks(jax.grad(unsaid)), arrays)

    def with_a_fixed_mask(arrays):
        return jax.grad(lambda x: unsaid(arrays | {"x": x}))(arrays["x"])

    assert_close(jax.jit(over_ranks(with_a_fixed_mask))(arrays), got["x"])
