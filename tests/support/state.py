"""A library of ops that write in place or take lists, and helpers for calls that hold lists."""

import jax
import numpy as np
import yaml

from . import formulas

ENTRIES = """
- op: momentum_step
  dtypes: &floats {T: [float16, bfloat16, float32, float64]}
  args:
    params: list(T[*S])
    grads: list(T[*S])
    velocities: list(T[*S])
    lr: float32[()]
  output:
    params_out: list(T[*S])
    velocities_out: list(T[*S])
  inplace: {params: params_out, velocities: velocities_out}
  compute: |
    velocities_out = 0.9 * velocities + grads
    params_out = params - lr * velocities_out
- op: gate_
  dtypes: *floats
  args: {x: "T[*B, H]", w: "T[H]"}
  output: {y: "T[*B, H]"}
  inplace: {x: y}
  compute: y = x * x * w
  backward: auto
- op: average_
  dtypes: *floats
  args: {x: "T[*S]", average: "T[*S]"}
  output: {y: "T[*S]", average_out: "T[*S]"}
  inplace: {average: average_out}
  compute: "y = x * average\\naverage_out = stop_gradient((x + average) / 2)"
  backward: auto
- op: swap_halves_
  dtypes: *floats
  args: {x: "T[*B, H]"}
  output: {y: "T[*B, H]"}
  require: [H % 2 == 0]
  inplace: {x: y}
  compute: y = concat(x[H // 2:], x[:H // 2])
- op: normalize_each
  dtypes: *floats
  args: {xs: "list(T[*B, H])", shifts: "list(T[H])", gain: "float32[()]"}
  output: {ys: "list(T[*B, H])"}
  optional: [shifts]
  compute: ys = gain * xs * rsqrt(mean(xs * xs) + 1) + shifts
  backward: auto
- op: add_to_each
  args: {xs: "list(float32[N])", amount: "float32[()]"}
  output: {ys: "list(float32[N])"}
  inplace: {xs: ys}
  kernel: bodies.add_plan
  reference: bodies.add
- op: gate_twice_
  dtypes: *floats
  args: {xs: "list(T[*B, H])", w: "T[H]"}
  output: {ys: "list(T[*B, H])"}
  inplace: {xs: ys}
  composite: bodies.gate_twice
- op: gate_undeclared
  dtypes: *floats
  args: {x: "T[*B, H]", w: "T[H]"}
  output: {y: "T[*B, H]"}
  composite: bodies.gate_undeclared
- op: gate_stale_
  dtypes: *floats
  args: {x: "T[*B, H]", w: "T[H]"}
  output: {y: "T[*B, H]"}
  inplace: {x: y}
  composite: bodies.gate_stale
"""

BODIES = """
from pathlib import Path

from opweld.runtime.plan import Launch, Plan

from .generated import api


def add_plan(call):
    launch = Launch("add_to_each", len(call.lists["xs"]), 32)
    return Plan(Path(__file__).with_name("add.cu"), (launch,))


def add(xs, amount):
    return [x + amount for x in xs]


def gate_twice(xs, w):
    return [api.gate_(api.gate_(x, w), w) for x in xs]


def gate_undeclared(x, w):
    return api.gate_(x, w)


def gate_stale(x, w):
    api.gate_(x, w)
    return api.gate_(x, w)
"""

KERNEL = """
#include "add_to_each.cuh"

template <class V>
void add_to_each(const AddToEachParams<V>& p) {
  for (auto i = threadIdx.x; i < p.xs[blockIdx.x].size; i += blockDim.x) {
    p.ys[blockIdx.x].data[i] = p.xs[blockIdx.x].data[i] + *p.amount.data;
  }
}
"""


def build(folder):
    files = {"bodies.py": BODIES, "add.cu": KERNEL}
    return formulas.build(folder, yaml.safe_load(ENTRIES), files)


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def put(backend, tree):
    """The NumPy arrays in lists, tuples and dicts, as arrays of the backend."""
    return jax.tree.map(lambda x: backend.array(x) if isinstance(x, np.ndarray) else x, tree)


def get(backend, tree):
    return jax.tree.map(backend.host, tree)


def assert_close(got, want, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.shape == b.shape
        slack = tolerance * np.abs(b.astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(
            a.astype(np.float64), b.astype(np.float64), rtol=0, atol=slack, equal_nan=False
        )
