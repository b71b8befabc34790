"""Code is replaced for what it says, never for its name, and all else in it stays as it was."""

import importlib
import textwrap
import traceback

import pytest
import torch
from torch import nn

import opweld
from support.acceleration import assert_same, ops_called, twins

NORM = """
class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.randn(8)), 1e-6

    def forward(self, h):
        kind = h.dtype
        h = h.to(torch.float32)
        v = h.pow(2).mean(-1, keepdim=True)
        h = h * torch.rsqrt(v + self.variance_epsilon)
        return self.weight * h.to(kind)
"""


@pytest.fixture
def load(tmp_path, monkeypatch, request):
    def load(text):
        name = f"written_{abs(hash(request.node.nodeid))}"
        (tmp_path / f"{name}.py").write_text(f"import torch\nfrom torch import nn\n{text}")
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return load


def called_by(model, *inputs):
    plain, fast = twins(model)
    with ops_called() as called:
        got = fast(*inputs)
    assert_same(got, plain(*inputs))
    return called


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("LlamaRMSNorm", "Unheard", True),
        ("self.weight * h", "(1 + self.weight) * h", False),
        ("mean(-1", "mean(-2", False),
        ("pow(2)", "pow(4)", False),
        (
            "class Llama",
            "class torch:\n from torch import float32, randn, sqrt as rsqrt\nclass Llama",
            False,
        ),
    ],
)
def test_a_norm_is_told_by_its_source(load, old, new, is_known):
    module = load(NORM.replace(old, new))
    norm = getattr(module, "Unheard" if is_known else "LlamaRMSNorm")()
    assert called_by(norm, torch.randn(3, 8)) == ({"fused_rms_norm"} if is_known else set())


def test_source_that_changed_after_the_import_is_not_trusted(load):
    module = load(NORM.replace("pow(2)", "pow(4)"))
    with open(module.__file__, "w") as file:
        file.write(f"import torch\nfrom torch import nn\n{NORM}")
    norm = module.LlamaRMSNorm()
    assert not called_by(norm, torch.randn(3, 8))
    assert "has changed since it was imported" in opweld.nn.changes(norm)[0].reason


@pytest.mark.parametrize(
    "x",
    [torch.randn(3, 8).double(), torch.randn(3, 8).half(), torch.randn(3, 1), torch.randn(0, 8)],
)
def test_calls_that_an_op_would_treat_otherwise(load, x):
    assert called_by(load(NORM).LlamaRMSNorm(), x) == (set() if len(x) else {"fused_rms_norm"})


BLOCK = """
def doubled(function):
    import functools
    return functools.wraps(function)(lambda self, x, **options: 2 * function(self, x, **options))

class Base(nn.Module):
    def forward(self, x):
        return x + 1

def make(offset):
    class Block(Base):
        def __init__(self):
            super().__init__()
            self.act, self.norm, self.__scale = nn.SiLU(), nn.LayerNorm(8, 1e-5, False), 3

        @doubled
        def forward(self, x, *, shift=0.5):
{}
    return Block()
"""


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (
            "return self.act(super().forward(x)) * (x * self.__scale + offset + shift)",
            {"fused_swiglu"},
        ),
        ("return self.act(x) * shift", set()),
        ("return self.act(x) * x[:1]", set()),
        ("return [self.act(y) * y for y in (x, -x)][1]", {"fused_swiglu"}),
        ("h = self.norm(x)\nh = h * (1 + x) + x[:1]\nreturn h", {"adaptive_layer_norm"}),
        ("h = self.norm(x)\nh = h * (1 + h) + x\nreturn h", {"skip_layernorm"}),
        ("return self.norm(x[:1]) * (1 + x) + x", {"skip_layernorm"}),
        ("h = x\ny = x[:, 0].unsqueeze(1) * x\nh = h + y\nreturn h * y", set()),
        ("return [self.act(x) * x for self in [nn.ModuleDict({'act': nn.Tanh()})]][0]", set()),
    ],
)
def test_the_rest_of_a_function_keeps_its_meaning(load, body, ops):
    block = load(BLOCK.format(textwrap.indent(body, " " * 12))).make(4)
    assert called_by(block, torch.randn(3, 8)) == ops


def test_a_child_that_is_changed_later_is_called(load):
    block = load(BLOCK.format(" " * 12 + "return self.act(x) * x")).make(0)
    opweld.nn.accelerate(block).act = nn.Tanh()
    x = torch.randn(3, 8)
    assert_same(block(x), 2 * x.tanh() * x)


def test_a_traceback_shows_the_original_line(load):
    block = opweld.nn.accelerate(load(BLOCK.format(" " * 12 + "return self.act(x) * x.T")).make(0))
    with pytest.raises(RuntimeError) as caught:
        block(torch.randn(3, 8))
    assert "return self.act(x) * x.T" in [frame.line for frame in traceback.extract_tb(caught.tb)]
