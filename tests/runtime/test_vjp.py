"""A pullback neither sees nor causes a write to an array that the caller holds."""

import itertools

import numpy as np
import pytest
import torch

import opweld
from opweld.primitives import fan_out
from support import torch_calls
from support.backends import as_tuple


def arguments_of(backend, name):
    call = torch_calls.make(name)
    host = {key: tensor.detach().numpy() for key, tensor in call.tensors.items()}
    return call.op, backend.arrays(host), call.options


@torch_calls.every_op
def test_the_gradient_is_at_the_values_of_the_call(backend, name):
    op, arrays, options = arguments_of(backend, name)
    result, pullback = opweld.vjp(op, **arrays, **options)
    dys = [backend.array(np.cos(backend.host(output))) for output in as_tuple(result)]
    want = {key: backend.host(grad).copy() for key, grad in pullback(*dys).items()}
    for value in (*arrays.values(), *as_tuple(result)):
        value[...] = 0
    for key, grad in pullback(*dys).items():
        np.testing.assert_array_equal(backend.host(grad), want[key])


@torch_calls.every_op
def test_every_gradient_has_memory_of_its_own(name):
    op, arrays, options = arguments_of(torch_calls.backends.get("numpy"), name)
    result, pullback = opweld.vjp(op, **arrays, **options)
    dys = [np.cos(output) for output in as_tuple(result)]
    held = [*arrays.values(), *as_tuple(result), *dys, *pullback(*dys).values()]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(held, 2))


def test_scaling_the_gradients_in_place_scales_each_once(backend):
    x, dy = (backend.array(np.float32([values])) for values in ([1, 2, 4], [8, 0, 0]))
    grads = opweld.vjp(opweld.fused_dropout_add, x, x, training=False)[1](dy)
    for grad in grads.values():
        grad /= 4
    found = [backend.host(array).tolist() for array in (grads["x"], grads["y"], dy)]
    assert found == [[[2, 0, 0]], [[2, 0, 0]], [[8, 0, 0]]]


def test_a_broadcast_input_is_copied_at_its_own_size():
    x, mask = np.zeros((64, 64, 8)), np.broadcast_to(np.ones(8, bool), (64, 64, 8))
    pullback = opweld.vjp(opweld.fused_scale_mask_softmax, x, mask)[1]
    cells = dict(zip(pullback.__code__.co_freevars, pullback.__closure__, strict=True))
    assert cells["saved"].cell_contents[0].strides == (0, 0, 1)


@pytest.mark.parametrize("parts", [1, 2])
def test_fan_out_leaves_the_callers_gradient_alone(parts):
    x, w = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    g = torch.ones(2, 2)
    pieces, skip = fan_out(x, w, parts=parts)
    (skip + torch.cat(pieces, -1)).backward(g)
    assert [tensor.unique().tolist() for tensor in (w.grad, x.grad, g)] == [[2], [3], [1]]
