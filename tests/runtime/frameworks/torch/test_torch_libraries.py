"""Another library's ops, which use every feature of the op language, get all of it too."""

import importlib
import shutil
import sys

import pytest
import torch

import opweld
from opweld import cli
from support.declarations import SAMPLES
from support.torch_calls import assert_same, with_gradients

SAMPLE = SAMPLES / "features"


def load(name):
    for module in [module for module in sys.modules if module.partition(".")[0] == name]:
        del sys.modules[module]
    return importlib.import_module(name)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    assert cli.run(["gen", str(shutil.copytree(SAMPLE, root / "torch_features"))]) == 0
    shutil.copytree(root / "torch_features", root / "torch_features_twin")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        yield load("torch_features")


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def test_aliases_absent_outputs_and_gradients_that_pass_through(features):
    def model(x, bias):
        y, shifted = features.scale_shift(x, bias=bias, factor=3, keep=x > 0, mode="enabled")
        y = features.square_sum(features.affine(y, mode="2d"), shifted)
        return features.jitter(features.square_sum(y), 1.5)

    tensors = {"x": torch.randn(3, 4).requires_grad_(), "bias": torch.randn(4).requires_grad_()}
    got, want = compiled(model)(**tensors), model(**tensors)
    assert_same(with_gradients(got, tensors), with_gradients(want, tensors), exact=False)


def test_an_alias_is_registered_too(features):
    opweld.register_with_torch(features)
    alias, x = torch.ops.features.scale_shift, torch.randn(3, 4).requires_grad_()

    def model(x):
        return alias(x, scale=3.0)[0]

    want = with_gradients(features.affine(x, scale=3.0), {"x": x})
    for function in (model, compiled(model), torch.vmap(model)):
        assert_same(with_gradients(function(x), {"x": x}), want)


def test_dtype_attributes_integer_outputs_and_a_hand_written_infer_meta(features):
    def model(x):
        return features.split_heads(x, 2, to=torch.float32), features.pairs(x[0])

    x = torch.randn(3, 8)
    assert_same(compiled(model)(x), model(x))
    opweld.register_with_torch(features)
    y, _ = torch.ops.features.split_heads(x.requires_grad_())
    assert y.dtype == torch.float64
    with pytest.raises(NotImplementedError, match="split_heads: its declaration has no `backward`"):
        y.sum().backward()


def test_an_output_that_only_the_body_decides(features):
    x = torch.tensor(4.0)
    opweld.register_with_torch(features)
    assert_same(torch.ops.features.tile(x, [1, 2], 3.0), (torch.full((1, 2), 3.0), None))
    assert_same(torch.compile(features.tile, backend="aot_eager")(x), features.tile(x))
    with pytest.raises(NotImplementedError, match="whether `extra` exists"):
        features.tile(x.to("meta"))


def test_autocast_gives_float32_to_an_op_with_no_half_precision(features):
    x = torch.randn(4).bfloat16()
    with torch.autocast("cpu"):
        assert features.square_sum(x, x.float()).dtype == features.pairs(x).dtype == torch.float32


def test_a_library_may_be_imported_again_but_not_share_its_name(features):
    opweld.register_with_torch(features)
    with pytest.raises(RuntimeError, match=r"already belongs to `torch_features\.generated`"):
        opweld.register_with_torch(load("torch_features_twin"))
    again = load("torch_features")
    again.bodies = importlib.import_module("torch_features.bodies")
    again.bodies.pairs = lambda x: -x
    opweld.register_with_torch(again)
    assert_same(torch.ops.features.pairs(torch.ones(3)), -torch.ones(3))


def test_an_op_may_be_renamed_between_two_imports(library, monkeypatch):
    entry = "\n  - {op: %s, args: {x: 'float32[N]'}, output: {y: 'float32[N]'}, compute: y = %s}\n"
    folder = library(entry % ("twice", "2 * x"), name="renamed_op")
    monkeypatch.syspath_prepend(folder.parent)
    opweld.register_with_torch(load("renamed_op"))
    shutil.rmtree(folder)
    library(entry % ("thrice, aliases: {twice: thrice}", "3 * x"), name="renamed_op")
    opweld.register_with_torch(load("renamed_op"))
    assert_same(torch.ops.demo.twice(torch.ones(2)), torch.full((2,), 3.0))
