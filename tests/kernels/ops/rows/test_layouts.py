"""Any strides and any alignment give what contiguous, aligned inputs give."""

import numpy as np
import pytest
import torch

import opweld
from support.backends import Torch, as_tuple
from support.cases import BY_NAME, CASES, assert_gradient, assert_output, expected, name_of

every_op = pytest.mark.parametrize("case", CASES, ids=name_of)


def misaligned(backend, host, by=1):
    flat = np.concatenate([np.ones(by, host.dtype), host.reshape(-1)])
    return backend.array(flat)[by:].reshape(host.shape)


def transposed(backend, host):
    return backend.permute(backend.array(host.T), tuple(reversed(range(host.ndim))))


def every_other(backend, host):
    return backend.array(np.repeat(host, 2, axis=-1))[..., ::2]


def padded_rows(backend, host):
    wide = np.concatenate([host, np.full((*host.shape[:-1], 3), np.nan).astype(host.dtype)], -1)
    return backend.array(wide)[..., :-3]


def reversed_axes(backend, host):
    if isinstance(backend, Torch):
        pytest.skip("torch has no negative strides")
    return backend.array(np.flip(host))[(slice(None, None, -1),) * host.ndim]


def reversed_rows(backend, host):
    if isinstance(backend, Torch):
        pytest.skip("torch has no negative strides")
    return backend.array(host[::-1])[::-1]


def check_laid_out(backend, case, arguments, tensors, output_grads, grad_tensors):
    outputs, grads = backend.differentiate(case.op, tensors, grad_tensors)
    want_outputs, want_grads = expected(case, arguments, output_grads)
    dtype = output_grads[0].dtype
    for got, want in zip(outputs, want_outputs, strict=True):
        assert_output(got, want, dtype)
    for name, want in want_grads.items():
        assert_gradient(grads[name], want, dtype, name)


def lay_out_all(backend, case, shape, dtype, layout, **overrides):
    arguments, output_grads = (
        case.arguments(shape, dtype, **overrides),
        case.output_grads(shape, dtype),
    )
    tensors = {
        k: layout(backend, v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    check_laid_out(
        backend, case, arguments, tensors, output_grads, [layout(backend, g) for g in output_grads]
    )


@every_op
@pytest.mark.parametrize(
    "layout", [transposed, every_other, padded_rows, reversed_axes, reversed_rows]
)
@pytest.mark.parametrize("width", [64, 37])
def test_strided_inputs_and_gradients(backend, case, layout, width):
    lay_out_all(backend, case, (3, 2, 5, width), "float16", layout)


@every_op
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_every_misalignment(body, case, dtype):
    for by in range(1, 16 // np.dtype(dtype).itemsize):
        lay_out_all(
            body,
            case,
            (3, 2, 5, 201),
            dtype,
            lambda backend, host, by=by: misaligned(backend, host, by),
        )


@every_op
def test_each_input_misaligned_after_an_aligned_call(backend, case):
    shape = (3, 5, 64)
    arguments, output_grads = case.arguments(shape, "float16"), case.output_grads(shape, "float16")
    tensors, grad_tensors = backend.arrays(arguments), [*map(backend.array, output_grads)]
    check_laid_out(backend, case, arguments, tensors, output_grads, grad_tensors)
    for name in (*case.full, *case.weights, *["mask"] * case.masked):
        shifted = tensors | {name: misaligned(backend, arguments[name])}
        check_laid_out(backend, case, arguments, shifted, output_grads, grad_tensors)
    check_laid_out(
        backend,
        case,
        arguments,
        tensors,
        output_grads,
        [misaligned(backend, g) for g in output_grads],
    )


@every_op
def test_more_strided_axes_than_a_kernel_indexes(backend, case):
    lay_out_all(backend, case, (2, 3, 2, 3, 2, 3, 8), "float32", transposed)


def test_normalised_axes_that_do_not_merge(backend):
    lay_out_all(
        backend, BY_NAME["skip_layernorm"], (4, 3, 8), "float32", transposed, begin_norm_axis=1
    )


@every_op
@pytest.mark.parametrize("compact", [(1, 1, 1), (1, 1, 40), (3, 5, 1)])
def test_zero_strides(backend, case, compact):
    shape = (3, 5, 40)
    arguments = case.arguments(shape)
    small = case.output_grads(compact, "float32")
    output_grads = [np.broadcast_to(grad, shape) for grad in small]
    grad_tensors = [backend.broadcast(backend.array(grad), shape) for grad in small]
    got = backend.differentiate(case.op, backend.arrays(arguments), grad_tensors)[1]
    for name, want in expected(case, arguments, output_grads)[1].items():
        # A gradient that is constant along a softmax's row cancels to nothing.
        assert_gradient(got[name], want, "float32", name, cancels=1)


def test_sum_backward(torch_backend):
    x = torch_backend.array(np.zeros((6, 40), np.float32)).requires_grad_()
    y = opweld.fused_residual_dropout_bias(x + 1)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


@every_op
@pytest.mark.parametrize("shape", [(0, 128, 1024), (4, 0, 16), (4, 3, 0)])
def test_empty_inputs(backend, case, shape):
    arguments = case.arguments(shape, "float16")
    tensors = backend.arrays(arguments)
    outputs, grads = backend.differentiate(
        case.op, tensors, [*map(backend.array, case.output_grads(shape, "float16"))]
    )
    assert [(y.shape, y.dtype) for y in outputs] == [(shape, np.float16)] * case.outputs
    assert opweld.explain(case.op, **tensors).launches == ()
    for name, grad in grads.items():
        np.testing.assert_array_equal(grad, np.zeros_like(arguments[name]), strict=True)


@every_op
def test_inputs_are_not_written_and_outputs_are_their_own(backend, case):
    arguments = case.arguments(
        (3, 5, 40), **dict.fromkeys(case.optional), **({case.rate: 0.0} if case.rate else {})
    )
    tensors = backend.arrays(arguments)
    first, *rest = as_tuple(case.op(**tensors))
    before = [backend.host(array).copy() for array in rest]
    first[...] = 7
    for array, want in zip(rest, before, strict=True):
        np.testing.assert_array_equal(backend.host(array), want)
    for name in case.full[:1]:
        np.testing.assert_array_equal(backend.host(tensors[name]), arguments[name])
