"""One table of ops drives the generic tests; `check` holds any call to its oracle."""

import inspect
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import opweld
from opweld.kernels.dropout import keep_mask

from . import oracles
from .backends import as_tuple

DTYPES = ["float16", "bfloat16", "float32", "float64"]
STATE = opweld.RandomState(seed=0x0123456789ABCDEF, offset=(7 << 32) + 5)


class Case(NamedTuple):
    name: str
    full: tuple
    """Inputs with the output's shape."""
    weights: tuple = ()
    optional: tuple = ()
    rate: str | None = None
    masked: bool = False
    outputs: int = 1

    @property
    def op(self):
        return getattr(opweld, self.name)

    def arguments(self, shape, dtype="float32", seed=0, **overrides):
        """Random NumPy inputs, a dropout rate of 0.1 with a fixed state, and any overrides."""
        rng = np.random.default_rng(seed)
        axis = overrides.get("begin_norm_axis", -1)
        found = {name: rng.standard_normal(shape).astype(dtype) for name in self.full}
        found |= {
            name: rng.standard_normal(math.prod(shape[axis:])).astype(dtype)
            for name in self.weights
        }
        if self.masked:
            found["mask"] = (
                rng.random((*shape[:1], *[1] * (len(shape) > 2), *shape[1:][len(shape) > 2 :]))
                < 0.7
            )
        if "a" in self.full:
            found["diagonal"] = shape[-1] * 2 // 3
        if self.rate:
            found |= {self.rate: 0.1, "generator": STATE}
        return found | overrides

    def output_grads(self, shape, dtype, seed=1):
        rng = np.random.default_rng(seed)
        return [rng.standard_normal(shape).astype(dtype) for _ in range(self.outputs)]


CASES = [
    Case("fused_scale_mask_softmax", ("x",), masked=True),
    Case("fused_scale_mask_softmax_dropout", ("x",), rate="p", masked=True, outputs=2),
    Case("fused_scale_tril_softmax_mask_scale", ("a",), rate="p", outputs=2),
    Case("fused_dropout_act_bias", ("x",), ("bias",), ("bias",), "dropout_rate"),
    Case(
        "fused_residual_dropout_bias",
        ("x", "residual"),
        ("bias",),
        ("residual", "bias"),
        "dropout_rate",
    ),
    Case(
        "fused_bias_dropout_residual_layer_norm",
        ("x", "residual"),
        ("bias", "ln_scale", "ln_bias"),
        ("bias", "ln_scale", "ln_bias"),
        "dropout_rate",
    ),
    Case("skip_layernorm", ("x", "y"), ("scale", "bias"), ("y", "scale", "bias")),
    Case("fused_rms_norm", ("x", "residual"), ("weight",), ("weight", "residual"), outputs=2),
    Case("fused_swiglu", ("gate", "up")),
    Case("fused_geglu", ("gate", "up")),
    Case("fused_dropout_add", ("x", "y"), rate="p"),
]
BY_NAME = {case.name: case for case in CASES}
RANDOM_CASES = [case for case in CASES if case.rate]


def name_of(value):
    return value.name if isinstance(value, Case) else None


def expected(case, arguments, output_grads):
    """The oracle's outputs and gradients."""
    bound = inspect.signature(case.op).bind(**arguments)
    bound.apply_defaults()
    values = dict(bound.arguments)
    state = values.pop("generator", None)
    rate = values.get(case.rate, 0)
    keep = torch.from_numpy(keep_mask(state, rate, values[case.full[0]].shape)) if rate else 1
    leaves = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype == bool:
            values[name] = torch.tensor(value)
        elif isinstance(value, np.ndarray):
            values[name] = leaves[name] = torch.tensor(value.astype(np.float64), requires_grad=True)
    outputs = as_tuple(getattr(oracles, case.name)(keep, **values))
    pairs = zip(outputs, output_grads, strict=True)
    loss = sum((y * torch.tensor(dy.astype(np.float64))).sum() for y, dy in pairs if dy is not None)
    grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return [y.detach().numpy() for y in outputs], dict(
        zip(leaves, (g.numpy() for g in grads), strict=True)
    )


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def arithmetic_error(dtype):
    """What float32 (or float64) arithmetic may cost, relative to the largest value."""
    return 16 * epsilon("float64" if dtype == "float64" else "float32")


def assert_output(got, want, dtype, name=""):
    """One rounding of each element, beyond the arithmetic's own error."""
    assert (got.shape, got.dtype) == (want.shape, dtype)
    slack = arithmetic_error(dtype) * np.abs(want).max(initial=0) + float(
        ml_dtypes.finfo(dtype).smallest_subnormal
    )
    np.testing.assert_allclose(
        got.astype(np.float64),
        want,
        rtol=0.6 * epsilon(dtype),
        atol=slack,
        equal_nan=False,
        err_msg=name,
    )


def assert_gradient(got, want, dtype, name="", cancels=0):
    """A gradient comes from saved tensors that were rounded, so its error follows its largest term.

    `cancels` is the size of terms that cancel to leave a much smaller result.
    """
    assert got.shape == want.shape
    largest = max(np.abs(want).max(initial=0), cancels)
    slack = (epsilon(dtype) + arithmetic_error(dtype)) * largest + float(
        ml_dtypes.finfo(dtype).smallest_subnormal
    )
    np.testing.assert_allclose(
        got.astype(np.float64), want, rtol=epsilon(dtype), atol=slack, equal_nan=False, err_msg=name
    )


def run(backend, case, arguments, output_grads):
    grads = [None if grad is None else backend.array(grad) for grad in output_grads]
    return backend.differentiate(case.op, backend.arrays(arguments), grads)


def _terms_that_cancel(case, arguments, dy):
    """A norm's gradient is dy / std less its projections, which in a short row is nearly all."""
    axis = arguments.get("begin_norm_axis", -1)
    if "norm" not in case.name or dy is None or math.prod(dy.shape[axis:]) > 8:
        return 0
    if case.name == "fused_rms_norm":
        h = sum(arguments[name].astype(float) for name in case.full if arguments[name] is not None)
        scale, inv_std = arguments["weight"], ((h * h).mean(-1) + 1e-6) ** -0.5
    else:
        scale = arguments.get(case.weights[-2])
        inv_std = getattr(opweld.raw, case.name)(**arguments).inv_std
    return float(np.abs(dy).max() * (1 if scale is None else np.abs(scale).max())) * inv_std.max()


def check(backend, case, arguments, output_grads=None):
    """Hold a call's outputs and gradients to the oracle's. Returns them."""
    first = arguments[case.full[0]]
    output_grads = output_grads or case.output_grads(first.shape, first.dtype)
    if case.name == "fused_rms_norm" and arguments["residual"] is None:
        output_grads = output_grads[:1]
    outputs, grads = run(backend, case, arguments, output_grads)
    want_outputs, want_grads = expected(case, arguments, output_grads)
    for i, (got, want) in enumerate(zip(outputs, want_outputs, strict=True)):
        assert_output(got, want, first.dtype, f"output {i}")
    assert grads.keys() == want_grads.keys()
    cancels = _terms_that_cancel(case, arguments, output_grads[0])
    for name, got in grads.items():
        assert got.dtype == arguments[name].dtype
        assert_gradient(got, want_grads[name], first.dtype, name, cancels)
    return outputs, grads


def assert_identical(got, want):
    """Two results of `run`, bit for bit."""
    assert got[1].keys() == want[1].keys()
    pairs = zip([*got[0], *got[1].values()], [*want[0], *want[1].values()], strict=True)
    for a, b in pairs:
        np.testing.assert_array_equal(a.astype(np.float64), b.astype(np.float64))
