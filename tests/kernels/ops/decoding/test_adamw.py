import numpy as np
import pytest
import torch

import opweld
from support.state import assert_close, get, normal, put

SHAPES = (5, 8), (3,), (), (1030,)


def scalar(value):
    return np.array(value, np.float32)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.99999)])
def test_it_is_pytorchs_update(anywhere, betas):
    leaves = [torch.tensor(x, dtype=torch.float64) for x in normal(*SHAPES)]
    optimizer = torch.optim.AdamW(leaves, betas=betas, weight_decay=0.1)
    zeros = [np.zeros(shape, np.float32) for shape in SHAPES]
    params, *moments = put(anywhere, [normal(*SHAPES), zeros, zeros])
    for step, lr in enumerate([0.5, 0.25, 0.125], 1):
        grads = normal(*SHAPES, seed=step)
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        grads, *schedule = put(anywhere, [grads, scalar(step), scalar(lr)])
        params, *moments = opweld.fused_adamw(
            params, grads, *moments, *schedule, beta1=betas[0], beta2=betas[1], weight_decay=0.1
        )
    assert_close(get(anywhere, params), [leaf.numpy() for leaf in leaves], 2e-6)
    want = [optimizer.state[leaf]["exp_avg_sq"].numpy() for leaf in leaves]
    assert_close(get(anywhere, moments[1]), want, 2e-6)


def test_an_empty_tensor_in_a_list(anywhere):
    params, grads, zeros = ([scalar([value]), scalar([])] for value in (1, 2, 0))
    given = put(anywhere, [params, grads, zeros, zeros, scalar(1), scalar(0.1)])
    params, _, _ = opweld.fused_adamw(*given, weight_decay=0.5)
    assert_close(get(anywhere, params), [scalar([0.85]), scalar([])], 1e-6)


def test_float32_moments_keep_what_half_precision_would_lose(kernels):
    params, grads = [np.ones(8, "float16")], [np.full(8, 2.0**-12, "float16")]
    zeros = [np.zeros(8, "float32")]
    given = put(kernels, [params, grads, zeros, zeros, scalar(1), scalar(0.25)])
    params, _, squares = get(kernels, opweld.fused_adamw(*given, weight_decay=0))
    assert_close((params, squares), ([np.full(8, 0.75)], [np.full(8, 2.0**-24 / 1000)]), 1e-6)
