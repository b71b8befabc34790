import math

import numpy as np

from opweld import Meta


def plan(call):
    raise NotImplementedError("these ops run only on the CPU")


def affine(x, scale, bias, keep, mode):
    shifted = x if bias is None else x + bias
    y = x * (scale if mode == "on" else 1) + (0 if bias is None else bias)
    return y * (True if keep is None else keep), shifted, x.sum(-1)


def affine_grad(x, keep, y_grad, shifted_grad, scale, mode):
    zeros = np.zeros(x.shape)
    kept = zeros if y_grad is None else y_grad * (True if keep is None else keep)
    through = zeros if shifted_grad is None else shifted_grad
    return {
        "x_grad": kept * (scale if mode == "on" else 1) + through,
        "bias_grad": (kept + through).reshape(-1, x.shape[-1]).sum(0),
    }


def split_heads(x, heads, flat):
    d = x.shape[-1] // heads
    y = x.reshape(math.prod(x.shape[:-1]), -1) if flat else x.reshape(*x.shape[:-1], heads, d)
    return y, np.zeros(((d + 1) // 2, min(d, 3), heads % 5))


def tile(x, flag, shape, limit, count, label, weights, kinds):
    assert (label, weights, kinds) == ('a, "b"', (1e-5, -math.inf, 0.5), ("some",))
    value = x if limit is None else min(x, limit)
    return {"y": np.full(shape, value), "extra": None if flag is None else np.ones(count or 1)}


def pairs_meta(x):
    return Meta((math.comb(x.shape[0], 2),), x.dtype)


def pairs(x):
    return np.array([a * b for i, a in enumerate(x) for b in x[i + 1 :]])


def square_sum(a, b):
    h = a if b is None else a + b
    return h * h, h


def square_sum_grad(a, h, y_grad):
    return 2 * (a if h is None else h) * y_grad


def jitter(x, amount, rng):
    return x if rng is None else x + amount


def jitter_grad():
    raise AssertionError("a gradient that is passed through is never computed")
