"""The public functions: signatures, errors, `raw`, InferMeta, and what a call imports."""

import inspect
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import opweld
from opweld import Meta
from support.backends import as_tuple
from support.cases import CASES, DTYPES, STATE, name_of, run

every_op = pytest.mark.parametrize("case", CASES, ids=name_of)

X = np.ones((8, 128, 1024), np.float16)
MODE = "training=True, mode='upscale_in_train'"
SIGNATURES = {
    "fused_scale_mask_softmax": "(x, mask, *, fill_value=-inf, scale=1.0)",
    "fused_scale_mask_softmax_dropout": "(x, mask, *, fill_value=-inf, scale=1.0, p=0.5, "
    "training=True, generator=None)",
    "fused_scale_tril_softmax_mask_scale": "(a, *, p=0.5, diagonal=0, tril_scale_value=1.0, "
    "tril_fill_value=-inf, training=True, generator=None)",
    "fused_dropout_act_bias": "(x, bias=None, *, activation='gelu', "
    f"dropout_rate=0.5, {MODE}, generator=None)",
    "fused_residual_dropout_bias": "(x, residual=None, bias=None, *, "
    f"dropout_rate=0.5, {MODE}, generator=None)",
    "fused_bias_dropout_residual_layer_norm": "(x, residual, bias=None, ln_scale=None, "
    f"ln_bias=None, dropout_rate=0.5, ln_epsilon=1e-05, {MODE}, *, generator=None)",
    "skip_layernorm": "(x, y=None, scale=None, bias=None, epsilon=1e-05, begin_norm_axis=-1)",
    "fused_rms_norm": "(x, weight=None, residual=None, *, epsilon=1e-06, unit_offset=False)",
    "fused_swiglu": "(gate, up)",
    "fused_geglu": "(gate, up, *, approximate='none')",
    "fused_dropout_add": "(x, y, p=0.5, training=True, *, generator=None)",
}


def metas(arguments):
    return {k: Meta(v.shape, v.dtype) if hasattr(v, "shape") else v for k, v in arguments.items()}


@every_op
def test_signature(case):
    parameters = inspect.signature(case.op).parameters.values()
    bare = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    assert str(bare) == SIGNATURES[case.name]
    assert all(f"{parameter.name}: " in case.op.__doc__ for parameter in parameters)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: opweld.skip_layernorm(X, scale=np.ones(768, np.float16)),
            ValueError,
            "skip_layernorm: `scale` must have shape [H] with H = 1024 "
            "(from `x`, shape [8, 128, 1024]), got [768]",
        ),
        (
            lambda: opweld.skip_layernorm(X, X.astype(np.float64)),
            TypeError,
            "`y` must have dtype float16 or float32 (as `x` is float16), got float64",
        ),
        (
            lambda: opweld.skip_layernorm(X, bias=np.ones(1024)),
            TypeError,
            "`bias` must have dtype float16 or float32 (as `x` is float16), got float64",
        ),
        (
            lambda: opweld.skip_layernorm(X.astype(np.int32)),
            TypeError,
            "`x` must have dtype float16 or bfloat16 or float32 or float64, got int32",
        ),
        (
            lambda: opweld.skip_layernorm(X, begin_norm_axis=3),
            ValueError,
            "requires -x.ndim <= begin_norm_axis < x.ndim, "
            "got `begin_norm_axis` = 3, `x` of shape [8, 128, 1024]",
        ),
        (
            lambda: opweld.skip_layernorm(X, begin_norm_axis=1.0),
            TypeError,
            "must be an int, got float 1.0",
        ),
        (
            lambda: opweld.skip_layernorm(X, epsilon="1"),
            TypeError,
            "`epsilon` must be a float, got str '1'",
        ),
        (lambda: opweld.skip_layernorm(X, epsilon=-1), ValueError, "requires epsilon >= 0"),
        (
            lambda: opweld.skip_layernorm([1.0]),
            TypeError,
            "a torch tensor, a JAX array or an array that supports DLPack, got list",
        ),
        (lambda: opweld.skip_layernorm(None, X), TypeError, "`x` must be a tensor"),
        (lambda: opweld.skip_layernorm(np.ma.array(X)), TypeError, "`x`: a masked array"),
        (lambda: opweld.skip_layernorm(torch.ones(2, 2).to_sparse()), TypeError, "`x`: sparse"),
        (lambda: opweld.raw.skip_layernorm(torch.ones(2, device="meta")), TypeError, "one on meta"),
        (
            lambda: opweld.skip_layernorm(X, torch.from_numpy(X)),
            TypeError,
            "`y` must be a NumPy array, like `x`, got torch.Tensor",
        ),
        (
            lambda: opweld.fused_bias_dropout_residual_layer_norm(X, None),
            TypeError,
            "`residual` must be a tensor",
        ),
        (
            lambda: opweld.fused_scale_mask_softmax(X, np.ones((2, 1, 1024), bool)),
            ValueError,
            "`mask` must broadcast to shape [*B, S] with B = [8, 128], S = 1024 "
            "(from `x`, shape [8, 128, 1024]), got [2, 1, 1024]",
        ),
        (
            lambda: opweld.fused_scale_mask_softmax(X, X),
            TypeError,
            "`mask` must have dtype bool, got float16",
        ),
        (
            lambda: opweld.fused_scale_tril_softmax_mask_scale(X[0, 0]),
            ValueError,
            "`a` must have shape [*B, L, S], of rank 2 or more, got [1024]",
        ),
        (
            lambda: opweld.fused_dropout_act_bias(X, activation="tanh"),
            ValueError,
            "`activation` must be one of 'none', 'relu', 'gelu', 'gelu_tanh', 'silu', got 'tanh'",
        ),
        (
            lambda: opweld.fused_dropout_act_bias(X, training="no"),
            TypeError,
            "`training` must be a bool",
        ),
        (
            lambda: opweld.raw.fused_residual_dropout_bias_grad(x=X, out_grad=X),
            ValueError,
            "`generator` must be the RandomState that the forward call used",
        ),
        (
            lambda: opweld.raw.fused_residual_dropout_bias_grad(
                x=X, out_grad=X, generator=opweld.Generator(0)
            ),
            ValueError,
            "`generator` must be the RandomState that the forward call used",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bare", [False, True])
def test_infer_meta_agrees_with_real_outputs(backend, case, dtype, bare):
    arguments = backend.arrays(
        case.arguments((3, 2, 7, 96), dtype, **dict.fromkeys(case.optional * bare))
    )
    outputs = getattr(opweld.raw, case.name)(**arguments)
    assert getattr(opweld.infer_meta, case.name)(**metas(arguments))._asdict() == metas(
        outputs._asdict()
    )
    assert all(
        type(output) is type(arguments[case.full[0]]) for output in outputs if output is not None
    )

    grad_name = f"{case.name}_grad"
    offered = arguments | outputs._asdict() | {f"{k}_grad": v for k, v in outputs._asdict().items()}
    takes = inspect.signature(getattr(opweld.raw, grad_name)).parameters
    arguments = {name: value for name, value in offered.items() if name in takes}
    grads = getattr(opweld.raw, grad_name)(**arguments)
    assert getattr(opweld.infer_meta, grad_name)(**metas(arguments))._asdict() == metas(
        grads._asdict()
    )


def test_raw_ops_bind_another_framework(backend):
    case = CASES[5]
    arguments, (dy,) = case.arguments((4, 40)), case.output_grads((4, 40), "float32")
    _, want = run(backend, case, arguments, [dy])
    tensors = backend.arrays(arguments)
    forward = opweld.raw.fused_bias_dropout_residual_layer_norm(**tensors)
    grads = opweld.raw.fused_bias_dropout_residual_layer_norm_grad(
        **metas(arguments) | {"ln_scale": tensors["ln_scale"], "generator": STATE},
        normalized=forward.normalized,
        inv_std=forward.inv_std,
        y_grad=backend.array(dy),
        needs=["x"],
    )
    np.testing.assert_allclose(backend.host(grads.x_grad), want["x"], atol=1e-5)
    assert grads[1:] == (None,) * 4


def test_symbolic_sizes_pass_through_infer_meta():
    batch, length, width = sympy.symbols("batch length width", integer=True, positive=True)
    x = Meta((batch, length, width), "bfloat16")
    found = opweld.infer_meta.skip_layernorm(
        x, x, Meta([length * width], torch.float32), begin_norm_axis=1
    )
    assert (found.out, found.inv_std) == (x, Meta([batch], np.float32))
    assert opweld.infer_meta.fused_scale_mask_softmax(x, Meta((batch, 1, width), bool)).y == x
    with pytest.raises(ValueError, match=r"H = width .* got \[length\]"):
        opweld.infer_meta.skip_layernorm(x, scale=Meta([length], "float32"))


def test_infer_meta_touches_no_data():
    assert (
        math.prod(opweld.infer_meta.skip_layernorm(Meta([2**30] * 3, "float16")).out.shape) == 2**90
    )


@every_op
def test_nothing_is_saved_when_no_gradient_is_needed(torch_backend, case):
    tensors = torch_backend.arrays(case.arguments((3, 5, 8)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert as_tuple(case.op(**tensors))[0].grad_fn is None
        tensors[case.full[0]].requires_grad_()
        with torch.no_grad():
            assert as_tuple(case.op(**tensors))[0].grad_fn is None
        assert not saved
        assert as_tuple(case.op(**tensors))[0].grad_fn.name() == f"{case.name}Backward"
    full_size = [tensor for tensor in saved if tensor.numel() == 120 and tensor.is_floating_point()]
    counts = {"fused_residual_dropout_bias": 0, "fused_dropout_add": 0}
    counts |= {"fused_rms_norm": 2, "fused_swiglu": 2, "fused_geglu": 2}
    assert len(full_size) == counts.get(case.name, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_output_can_be_changed_in_place(torch_backend, dtype):
    x = torch_backend.array(np.ones((2, 8), dtype)).requires_grad_()
    opweld.fused_residual_dropout_bias(x, training=False).mul_(3).sum().backward()
    assert (x.grad == 3).all()


def test_a_saved_input_that_was_overwritten_is_caught(torch_backend):
    x = torch_backend.array(np.ones((2, 8), np.float32)).requires_grad_() * 1
    y = opweld.fused_dropout_act_bias(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_that_would_freeze_the_result_is_refused(torch_backend):
    x = torch_backend.array(np.ones((2, 8), np.float32))
    opweld.skip_layernorm(x)
    with pytest.raises(TypeError, match="would record the result as a constant"):
        torch.jit.trace(lambda x: opweld.skip_layernorm(x), x)
    with pytest.raises(TypeError, match="would record the result as a constant"):
        make_fx(lambda x: opweld.raw.skip_layernorm(x).out)(x)


def test_explain_on_the_cpu():
    found = opweld.explain(opweld.skip_layernorm, X)
    assert (found.backend, found.body) == ("numpy", "kernels.ops.norm.skip_reference")
    assert "the inputs are in host memory" in str(found)
    with pytest.raises(ValueError, match="`y` must have shape"):
        opweld.explain(opweld.skip_layernorm, X, X[0])


def test_a_call_imports_no_generator_and_no_other_framework():
    code = (
        "import sys, opweld; assert 'numpy' not in sys.modules; import numpy as np;"
        "opweld.vjp(opweld.skip_layernorm, np.ones(4))[1](np.ones(4));"
        "import opweld.primitives; assert opweld.primitives.linear; w = np.eye(2);"
        "opweld.vjp(opweld.fused_feedforward, w, w, w)[1](w);"
        "print({'yaml', 'jinja2', 'typer', 'torch', 'cupy', 'jax', 'cuda', 'opweld.codegen'}"
        " & {*sys.modules})"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
        == "set()\n"
    )


def test_the_generator_and_the_runtime_name_no_op():
    package = Path(opweld.__file__).parent
    for folder in ("codegen", "runtime"):
        for path in (package / folder).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                text = path.read_text("utf-8")
                assert not [case.name for case in CASES if case.name in text], path
