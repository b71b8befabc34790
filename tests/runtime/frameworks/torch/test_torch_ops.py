"""The ops under `torch.ops`, and what reaches them: meta tensors, tracers and transforms."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import opweld
from support import decoding
from support.backends import as_tuple
from support.model_ops import WITHOUT_GRADIENT
from support.torch_calls import (
    COMPOSITES,
    NAMES,
    STATE_WORDS,
    assert_same,
    every_op,
    is_exact,
    make,
    with_gradients,
)

OPS = torch.ops.opweld


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "opweld":
            self.calls[function] = args
        return function(*args, **kwargs or {})


def registered_options(call, device):
    options = dict(call.options)
    if options.pop("generator", None):
        options["random_state"] = torch.tensor(STATE_WORDS, device=device)
    return options


def test_every_op_is_tested_here():
    declared = {vars(getattr(opweld, name))["op"].name for name in opweld.generated.api.__all__}
    assert declared == {*NAMES, *WITHOUT_GRADIENT, *decoding.OPS}


@every_op
def test_the_registered_op_is_the_function(device, name):
    call = make(name, device)
    got = getattr(OPS, name)(**call.tensors, **registered_options(call, device))
    assert_same(with_gradients(got, call.tensors), with_gradients(call(), call.tensors))


@every_op
def test_opcheck(device, name):
    call = make(name, device)
    options = registered_options(call, device)
    torch.library.opcheck(getattr(OPS, name).default, (), call.tensors | options)
    with Recording() as recording:
        with_gradients(call(), call.tensors)
    assert name in COMPOSITES or getattr(OPS, f"{name}_grad").default in recording.calls
    for overload, args in recording.calls.items():
        args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        torch.library.opcheck(overload, args, test_utils=("test_schema", "test_faketensor"))


@every_op
def test_gradcheck(device, name):
    call = make(name, device, batch=2, length=2, dtype="float64")
    options = registered_options(call, device)

    def function(*tensors):
        result = getattr(OPS, name)(**dict(zip(call.tensors, tensors, strict=True)), **options)
        return tuple(output for output in as_tuple(result) if output is not None)

    torch.autograd.gradcheck(function, [*call.tensors.values()], fast_mode=True)


@every_op
@pytest.mark.parametrize("batch", [3, 0])
def test_meta_tensors_get_the_real_shapes_and_strides(name, batch):
    call = make(name, batch=batch, dtype="bfloat16")
    metas = {
        key: tensor.detach().to("meta").requires_grad_(tensor.requires_grad)
        for key, tensor in call.tensors.items()
    }
    with Recording():
        want = with_gradients(call(), call.tensors)
    got = with_gradients(call(**metas), metas)
    assert all(tensor.is_meta for tensor in got)
    assert [(t.shape, t.stride(), t.dtype) for t in got] == [
        (t.shape, t.stride(), t.dtype) for t in want
    ]


@every_op
def test_make_fx_forward_and_backward(device, name):
    def step(call, tensors):
        return with_gradients(call(**tensors), tensors)

    call, other = make(name, device), make(name, device)
    graph = make_fx(lambda tensors: step(call, tensors))(call.tensors)
    with torch.no_grad():
        next(iter(other.tensors.values())).mul_(2)
    assert_same(graph(other.tensors), step(call, other.tensors), is_exact(name))


@pytest.mark.parametrize(
    "options", [{"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx_records_the_draw(options):
    x = torch.ones(64, 64)
    graph = make_fx(lambda x: opweld.fused_residual_dropout_bias(x), **options)(x)
    assert 0.45 < (graph(x) == graph(x)).float().mean() < 0.55


@every_op
@pytest.mark.parametrize("mapped", [0, -1])
def test_vmap_of_grad_is_a_loop(device, name, mapped):
    call = make(name, device, dtype="float32" if is_exact(name) else "float64")
    key = [key for key, tensor in call.tensors.items() if tensor.requires_grad][mapped]
    batch = torch.stack([call.tensors[key].detach() * scale for scale in (1, 2, 0.5)], 1)

    def loss(value):
        return sum((output**3).sum() for output in as_tuple(call(**{key: value})))

    got = torch.vmap(torch.func.grad(loss), 1)(batch)
    samples = [part.clone().requires_grad_() for part in batch.unbind(1)]
    want = torch.stack([torch.autograd.grad(loss(sample), sample)[0] for sample in samples])
    assert_same(got, want, exact=False)


def test_vmap_follows_its_randomness(device):
    x, drop = torch.ones(2, 4096, device=device), opweld.fused_residual_dropout_bias
    assert torch.equal(*torch.vmap(drop, randomness="same")(x))
    assert 0.45 < torch.eq(*torch.vmap(drop, randomness="different")(x)).float().mean() < 0.55
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(drop)(x)


def test_other_derivatives_of_a_registered_op_raise_and_are_not_zero():
    x, y, weight = torch.randn(3, 8)

    def loss(x):  # Linear in the output, so only the saved intermediates lead back to `x`.
        return OPS.skip_layernorm(x, y) @ weight

    for forward_mode in (torch.func.jacfwd(loss), torch.func.hessian(loss)):
        with pytest.raises(NotImplementedError, match="skip_layernorm: forward-mode"):
            forward_mode(x)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.func.jacrev(torch.func.grad(loss))(x)
    (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(grad.sum(), x)


def test_intermediates_are_written_only_for_a_gradient():
    x = torch.randn(4, 8)
    with Recording() as recording:
        opweld.skip_layernorm(x, x)
        assert [*recording.calls] == [OPS.skip_layernorm.default]
        opweld.skip_layernorm(x.requires_grad_(), x)
        assert [*recording.calls][1:] == [OPS._skip_layernorm_saving.default]


def test_eager_calls_stay_off_the_dispatcher():
    x = torch.randn(4, 8, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:
        opweld.skip_layernorm(x).sum().backward()
        with torch.autocast("cpu"), torch.device("cpu"):
            opweld.skip_layernorm(x)
        OPS.fused_swiglu(x, x)
    seen = {event.name for event in profile.function_events if event.name.startswith("opweld::")}
    assert seen == {"opweld::fused_swiglu"}


X, META = torch.ones(2, 8), torch.ones(2, 8, device="meta")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opweld.skip_layernorm(META, META[0]), ValueError, "`y` must have shape"),
        (lambda: opweld.skip_layernorm(META.int()), TypeError, "`x` must have dtype float16 or"),
        (lambda: opweld.skip_layernorm(META, X), ValueError, "`y` must be on meta, like `x`"),
        (lambda: opweld.skip_layernorm(META, X.numpy()), TypeError, "`y` must be a torch tensor"),
        (lambda: opweld.fused_swiglu(META, None), TypeError, "`up` must be a torch tensor"),
        (lambda: opweld.skip_layernorm(META, epsilon="1"), TypeError, "`epsilon` must be a float"),
        (lambda: opweld.fused_dropout_add(META, META, generator=1), TypeError, "`generator` must"),
        (lambda: opweld.skip_layernorm(META, X.to_sparse()), TypeError, "`y`: sparse and nested"),
        (lambda: OPS.skip_layernorm(X, X[0]), ValueError, "`y` must have shape"),
        (lambda: OPS.fused_dropout_add(X, X), ValueError, "needs `random_state`"),
        (lambda: OPS.fused_dropout_add(META, META), ValueError, "needs `random_state`"),
        (
            lambda: OPS.fused_dropout_add(X, X, random_state=torch.ones(2)),
            TypeError,
            "`random_state` must have dtype int64",
        ),
        (
            lambda: OPS.fused_dropout_add(X, X, random_state=torch.tensor([1])),
            ValueError,
            "`random_state` must have shape [2], got [1]",
        ),
        (lambda: OPS.fused_swiglu_grad(X, X, X, [True]), ValueError, "`output_mask` must have one"),
        (lambda: opweld.register_with_torch("opweld"), TypeError, "must be an imported op library"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
