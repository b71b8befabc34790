"""torch.compile and torch.export."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import opweld
from support.backends import as_tuple
from support.torch_calls import COMPOSITES, assert_same, is_exact, make, with_gradients

# One of each kind of signature. opcheck traces every op with symbolic sizes.
some_ops = pytest.mark.parametrize(
    "name",
    [
        "fused_scale_mask_softmax_dropout",
        "fused_bias_dropout_residual_layer_norm",
        "fused_rms_norm",
        "scaled_dot_product_attention",
        "fc",
        "fused_attention",
    ],
)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


@some_ops
def test_one_graph_serves_every_size(device, name, no_recompile):
    options = make(name, device).options
    function = make(name, device).function()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    # The first sizes differ from all others, as the compiler takes equal sizes to be one.
    for batch, length in ((5, 7), (3, 9), (6, 33)):
        tensors = make(name, device, batch, length).tensors
        got, want = compiled(tensors), getattr(opweld, name)(**tensors, **options)
        assert [t.stride() for t in as_tuple(got)] == [t.stride() for t in as_tuple(want)]
        assert_same(with_gradients(got, tensors), with_gradients(want, tensors), is_exact(name))


def test_inductor_with_transposed_queries_and_sizes_as_attributes(device, no_recompile):
    def model(q, scale):
        q, fixed = q.transpose(1, 2), q.detach().transpose(1, 2)
        out = opweld.scaled_dot_product_attention(q, fixed, fixed, scale=q.shape[-1] ** -0.25)
        y = opweld.skip_layernorm(out, None, scale)
        return opweld.fused_scale_tril_softmax_mask_scale(y, p=0.0, diagonal=5 - q.shape[2])

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in (7, 9, 33):
        tensors = {"q": torch.randn(2, length, 3, 16), "scale": torch.randn(16)}
        tensors = {key: tensor.to(device).requires_grad_() for key, tensor in tensors.items()}
        got, want = compiled(**tensors), model(**tensors)
        assert_same(with_gradients(got, tensors), with_gradients(want, tensors))


def test_a_changed_attribute_is_followed():
    compiled = torch.compile(
        opweld.skip_layernorm, backend="aot_eager", fullgraph=True, dynamic=True
    )
    x = torch.randn(3, 4, 5)
    for options in ({"epsilon": 0.5}, {"epsilon": 2.0}, *({"begin_norm_axis": i} for i in (1, 2))):
        assert_same(compiled(x, **options), opweld.skip_layernorm(x, **options))


def test_the_graph_keeps_no_input_that_only_lends_its_shape():
    x, saved = torch.randn(4, 8, requires_grad=True), []
    compiled = torch.compile(
        lambda x: opweld.fused_residual_dropout_bias(x, x), backend="aot_eager", fullgraph=True
    )
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        compiled(x)
    assert [tensor.dtype for tensor in saved] == [torch.int64]


def test_what_a_graph_cannot_hold_runs_beside_it():
    x = torch.randn(4, 8)
    for function, reason in [
        (lambda: opweld.skip_layernorm(x, epsilon=np.float64(0.5)), "Python values"),
        (lambda: opweld.raw.skip_layernorm(x).out, "`raw` are not traced"),
    ]:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=reason):
            torch.compile(function, backend="aot_eager", fullgraph=True)()
        assert_same(torch.compile(function, backend="aot_eager")(), function())


@pytest.mark.parametrize("name", ["fused_rms_norm", "fc"])
def test_another_thread_may_import_meanwhile(name):
    done, names = threading.Event(), [f"_imported_{i}" for i in range(1000)]

    def keep_importing():
        while not done.is_set():
            for name in names:
                sys.modules[name] = os
            for name in names:
                del sys.modules[name]

    call = make(name, "cpu")
    compiled = torch.compile(call.function(), backend="eager", fullgraph=True)
    thread = threading.Thread(target=keep_importing)
    thread.start()
    try:
        got = compiled(call.tensors)
    finally:
        done.set()
        thread.join()
    torch.testing.assert_close(got, call.function()(call.tensors))


def test_a_bad_call_names_its_argument():
    compiled = torch.compile(opweld.skip_layernorm, backend="aot_eager", dynamic=True)
    with pytest.raises(Exception, match=r"skip_layernorm: `scale` must have shape \[H\]"):
        compiled(torch.ones(4, 8), scale=torch.ones(7))


def test_a_group_is_summed_over_once_in_each_direction():
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        call = make("fused_feedforward")
        call.options["group"] = torch.distributed.group.WORLD
        backend = aot_autograd(fw_compiler=keep)
        result = torch.compile(call.function(), backend=backend, fullgraph=True)(call.tensors)
        with_gradients(result, call.tensors)
        with pytest.raises(NotImplementedError, match=r"`group` must be None under torch\.export"):
            torch.export.export(Wrapped(call.function()), (call.tensors,))
    finally:
        torch.distributed.destroy_process_group()
    assert [graph.count("_c10d_functional.all_reduce.") for graph in graphs] == [1, 1]


@some_ops
def test_export(device, name):
    call, other = make(name, device), make(name, device, batch=5, length=9)
    shapes = {
        key: [
            torch.export.Dim.AUTO if a != b else None
            for a, b in zip(tensor.shape, other.tensors[key].shape, strict=True)
        ]
        for key, tensor in call.tensors.items()
    }
    example = {key: tensor.detach() for key, tensor in call.tensors.items()}
    program = torch.export.export(Wrapped(call.function()), (example,), dynamic_shapes=(shapes,))
    assert name in COMPOSITES or f"torch.ops.opweld.{name}." in program.graph_module.code
    assert_same(
        with_gradients(program.module()(other.tensors), other.tensors),
        with_gradients(call(**other.tensors), other.tensors),
        is_exact(name),
    )


FRESH_PROCESS = """
import sys
import numpy as np, opweld
opweld.skip_layernorm(np.ones(4))
assert "torch" not in sys.modules

import torch
torch._dynamo.config.error_on_recompile = True
def model(x):
    return opweld.skip_layernorm(opweld.fused_dropout_act_bias(x, dropout_rate=0.0), x)
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
x = torch.randn(4, 8, requires_grad=True)
compiled(x).sum().backward()
assert torch.equal(model(torch.nn.Parameter(x)), compiled(x))

assert not hasattr(torch.ops.opweld, "fused_rms_norm")
opweld.register_with_torch()
x, want = torch.load(sys.argv[2])
loaded = torch.export.load(sys.argv[1]).module()
torch.manual_seed(1)
assert torch.equal(loaded(x), want)
"""


@pytest.mark.end_to_end
def test_a_fresh_process_compiles_its_first_call_and_loads_an_exported_program(tmp_path):
    def model(x):
        y = opweld.fused_rms_norm(opweld.fused_dropout_add(x, x), x[0])
        return opweld.fused_scale_mask_softmax(y, x > 0)

    x, paths = torch.randn(4, 8), [tmp_path / "model.pt2", tmp_path / "data.pt"]
    program = torch.export.export(Wrapped(model), (x,), strict=True).run_decompositions()
    torch.export.save(program, paths[0])
    torch.manual_seed(1)
    torch.save((x, model(x)), paths[1])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, *paths], check=True, env=environment)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_compiled_function_calls_backward_on_what_ran_eagerly(checkpointed):
    x, weight, dy = (torch.randn(8, 8, requires_grad=True) for _ in range(3))

    def block(x):
        return opweld.fused_feedforward(x, weight, weight, generator=opweld.RandomState(1))

    want = torch.autograd.grad(block(x), [x, weight], dy)
    y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
    torch.compile(lambda: y.backward(dy), backend="eager")()
    torch.testing.assert_close((x.grad, weight.grad), want, rtol=0, atol=0)
