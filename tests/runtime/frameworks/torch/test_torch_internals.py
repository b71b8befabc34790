"""Each private name of PyTorch still does what the runtime takes it to."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from opweld.runtime.frameworks.torch import internals
from support import backends

X = torch.ones(2)


def within(context):
    def run(probe):
        with context():
            probe()

    return run


def in_backward(probe):
    y = X.clone().requires_grad_() * 2
    y.register_hook(lambda _: probe() and None)
    y.backward(X)


def deterministically(probe):
    torch.use_deterministic_algorithms(True)
    probe()
    torch.use_deterministic_algorithms(False)


STATES = {
    "dispatch_mode_count": within(lambda: FlopCounterMode(display=False)),
    "dispatch_modes": within(lambda: FlopCounterMode(display=False)),
    "is_autocasting": within(lambda: torch.autocast("cpu")),
    "is_deterministic": deterministically,
    "is_faking": within(FakeTensorMode),
    "is_forward_ad_active": within(forward_ad.dual_level),
    "is_forward_mode": within(forward_ad.dual_level),
    "is_functorch_active": lambda probe: torch.vmap(lambda x: probe() or x)(X),
    "is_in_backward": in_backward,
    "is_jit_tracing": lambda probe: torch.jit.trace(lambda x: probe() or x, X, check_trace=False),
    "is_recording": lambda probe: make_fx(lambda x: probe() or x, pre_dispatch=True)(X),
    "is_torch_function_mode_active": within(lambda: torch.device("cpu")),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.parametrize("name", STATES)
def test_a_state_is_seen_only_while_it_holds(name):
    if name == "is_jit_tracing" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    seen = [bool(getattr(internals, name)())]
    STATES[name](lambda: seen.append(bool(getattr(internals, name)())))
    assert seen == [False, True]


def test_the_facts_of_a_tensor():
    leaf = X.clone().requires_grad_()
    assert internals.any_requires_grad(None, X, leaf) and not internals.any_requires_grad(X, 1)
    assert internals.is_fake(FakeTensorMode().from_tensor(X)) and not internals.is_fake(X)
    with pytest.raises(ValueError, match="why"):
        internals.check_value(False, lambda: "why")


def test_the_facts_that_a_write_needs():
    base = X.clone().requires_grad_() * 2
    assert internals.base_of(base[:1]) is internals.base_of(base) is base
    assert internals.is_ordinary_view(base[:1]) and not internals.is_ordinary_view(base.split(1)[0])
    fake = FakeTensorMode().from_tensor(X)
    assert internals.imagined_address(fake[1:]) == internals.imagined_address(fake) > 0
    assert (internals.imagined_address(X), internals.examples(fake.shape)) == (0, (2,))
    internals.increment_versions([base])
    assert base._version == 1
    seen = []
    torch.vmap(lambda x: seen.extend(map(internals.is_batched, (x, X))) or x)(X)
    assert seen == [True, False]


def test_the_facts_that_a_higher_derivative_needs():
    leaf, seen = X.clone().requires_grad_(), []
    assert (internals.reverse_levels([X, None]), internals.reverse_levels([leaf])) == (0, 1)
    torch.func.grad(lambda x: seen.append(internals.reverse_levels([x])) or x.sum())(leaf)
    with forward_ad.dual_level(), internals.without_forward_ad():
        seen += [internals.forward_ad_level(), internals.is_forward_mode()]
    assert seen == [2, 0, False]
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    assert internals.is_lazy_zero(zeros) and not internals.is_lazy_zero(X)


def test_products():
    a = torch.eye(2)
    assert internals.built_in.linear is torch.nn.functional.linear
    assert internals.addmm_activation(-X / 2, a, a).tolist() == [[0.5, 0], [0, 0.5]]
    with torch.autocast("cpu"):
        for context in (
            internals.without_autocast,
            lambda: internals.without_dispatch_key("AutocastCPU"),
        ):
            with context():
                assert (a @ a).dtype == torch.float32


@pytest.mark.parametrize("retain", [False, True])
def test_a_node_is_applied_directly_and_lets_go_of_what_it_saved(retain):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            internals.release_saved_tensors(ctx)
            return 2 * grad * len(ctx.saved_tensors)

    y = internals.direct_apply(Double)(X.clone().requires_grad_())
    if retain:
        y.backward(X, retain_graph=True)
    else:
        with pytest.raises(RuntimeError, match="freed"):
            y.backward(X)


@pytest.mark.parametrize("hide", [internals.hide_from_dynamo, internals.disable_dynamo])
def test_a_function_is_hidden_from_dynamo(hide):
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    hidden = hide(inner) or inner
    assert torch.equal(torch.compile(lambda x: hidden(x * 1), backend="eager")(X), X)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=backends.GPU_MARKS)])
def test_the_gpus_own(device):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(internals.current_device()) == stream.cuda_stream
    made = internals.empty_strided_cuda((2, 3), (1, 2), torch.bfloat16)
    assert (made.device.type, made.stride(), made.dtype) == (device, (1, 2), torch.bfloat16)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, monkeypatch):
    # A global backward hook would leave its kind behind, and bar the older kind.
    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)
    module = torch.nn.Identity()
    own = getattr(module, f"register_{kind}_hook")
    for register in (own, getattr(torch.nn.modules.module, f"register_module_{kind}_hook")):
        with register(print):
            assert internals.has_hooks(module)
        assert not internals.has_hooks(module)


def test_no_other_file_of_the_runtime_uses_a_private_name():
    """Those that are not tested above cannot work alone: the registered ops' tests cover them."""
    for path in Path(internals.__file__).parents[2].rglob("*.py"):
        if path.name != "internals.py":
            assert not re.search(r"(?<![\w\"])torch(\.\w+)*\._[A-Za-z]", path.read_text()), path
