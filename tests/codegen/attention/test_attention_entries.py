"""Ops with an `attention` entry, against the same formulas in PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from opweld import Meta
from opweld.runtime.bodies import resolve
from opweld.testing import planning
from support import attention, formulas
from support.attention_targets import combinations, target_of
from support.planning import H100

ENTRIES = yaml.safe_load("""
documents:
  args: {decay: "acc(T)[H]", document: "int32[B, S]", p: float = 0}
  attention:
    score: s - decay[h] * (i - j)
    mask: j <= i and document[b, i] == document[b, j]
    dropout: p
prefix:
  args: {prefix: "int32[B]", reach: int = 40}
  attention: {mask: "j < prefix[b] or 0 <= i - j <= reach * (h + 1)"}
buckets:
  args: {table: "T[H, N]", heat: "acc(T)[()]", sharpness: float = 1}
  attention:
    score: |
      bucket = minimum(cast(log(abs(i - j) + 1.5) * 2, int64), N - 1)
      heat * tanh(s / heat) + table[h, bucket]
    scale: sharpness / D
pairs:
  args: {bias: "T[~B, ~H, L, S]", keep: "bool[S]"}
  optional: [keep]
  attention:
    score: s * bias[b, h, i, j]
    mask: keep[j] or not present(keep)
guarded:
  args: {weight: "T[N]"}
  attention: {score: "s / sqrt(i - j) + weight[i - j - 1]", mask: "0 < i - j <= N"}
bare:
  args: {}
  attention: {}
""")


def _documents(decay, document, **_):
    return (
        lambda s, b, h, i, j: s - decay[h] * (i - j),
        lambda b, h, i, j: (j <= i) & (document[b, i] == document[b, j]),
    )


def _prefix(prefix, **_):
    return None, lambda b, h, i, j: (j < prefix[b]) | ((i >= j) & (i - j <= 40 * (h + 1)))


def _buckets(table, heat, **_):
    def score(s, b, h, i, j):
        bucket = (((i - j).abs().double() + 1.5).log() * 2).round().long().clamp(max=7)
        return heat * torch.tanh(s / heat) + table[h, bucket]

    return score, None


def _pairs(bias, keep=None, **_):
    return lambda s, *_: s * bias, None if keep is None else lambda b, h, i, j: keep[j]


def _guarded(weight, **_):
    def score(s, b, h, i, j):
        distance = (i - j).clamp(1, len(weight))
        return s / distance.double().sqrt() + weight[distance - 1]

    return score, lambda b, h, i, j: (i > j) & (i - j <= len(weight))


ORACLES = {"documents": _documents, "prefix": _prefix, "buckets": _buckets, "pairs": _pairs}
ORACLES |= {"guarded": _guarded, "bare": lambda **_: (None, None)}


def oracle_of(name):
    def oracle(query, key, value, p=0, sharpness=None, generator=None, **others):
        score, mask = ORACLES[name](**others)
        visible = mask and mask(*attention.places((*query.shape[:-1], key.shape[-2])))
        options = {"score": score, "scale": sharpness and sharpness / query.shape[-1]}
        options |= {"enable_gqa": True, "generator": generator}
        return attention.plain(query, key, value, visible, p, **options)

    return oracle


def arguments(name, L=140, dtype="float16"):
    given = attention.arguments((2, 2), L, L, dtype=dtype, key_heads=(2, 1))
    rng, wide = np.random.default_rng(2), "float64" if dtype == "float64" else "float32"
    documents = np.int32([np.arange(L) // 50, np.arange(L) // 130])
    return (
        given
        | {
            "documents": {"decay": np.array([0.02, 0.3], wide), "document": documents}
            | {"p": 0.2, "generator": attention.STATE},
            "prefix": {"prefix": np.int32([3, 135])},
            "buckets": {
                "table": rng.standard_normal((2, 8)).astype(dtype),
                "heat": np.array(2, wide),
            }
            | {"sharpness": 5.0},
            "pairs": {
                "bias": rng.standard_normal((2, L, L)).astype(dtype),
                "keep": rng.random(L) < 0.7,
            },
            "guarded": {"weight": rng.standard_normal(30).astype(dtype)},
            "bare": {},
        }[name]
    )


def entry(name, args, **more):
    tensors = {"query": "T[B, H, L, D]", "key": "T[B, G, S, D]", "value": "T[B, G, S, D]"}
    head = {"op": name, "dtypes": {"T": ["float16", "bfloat16", "float32", "float64"]}}
    return (
        head | {"args": tensors | args, "output": {"y": "T[B, H, L, D]"}, "backward": "auto"} | more
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention") / "attention_entries"
    return formulas.build(folder, [entry(name, **body) for name, body in ENTRIES.items()])


QUICK = {"documents on hopper", "buckets on flash"}


@pytest.mark.parametrize(("where", "name"), combinations(ENTRIES, QUICK))
def test_against_float64(library, where, name):
    target_of(where).check(arguments(name), op=getattr(library, name), oracle=oracle_of(name))


@pytest.mark.parametrize("name", ENTRIES)
def test_from_each_framework(library, framework, name):
    given = {k: v for k, v in arguments(name, 9, "float32").items() if k not in ("p", "generator")}
    attention.check(framework, given, op=getattr(library, name), oracle=oracle_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_in_float64_on_the_emulator(library, name):
    given = arguments(name, 24, "float64")
    given.pop("keep", None)
    target_of("emulated:math").check(given, op=getattr(library, name), oracle=oracle_of(name))


def test_it_compiles(library):
    given = target_of("torch-cpu:auto").backend.arrays(arguments("buckets", 9, "float32"))
    compiled = torch.compile(library.buckets, backend="aot_eager", fullgraph=True)
    table = given["table"].requires_grad_()
    grads = [torch.autograd.grad(op(**given).sum(), table) for op in (compiled, library.buckets)]
    torch.testing.assert_close(*grads)


def plans(op, given, **options):
    metas = {k: Meta(v.shape, v.dtype) if hasattr(v, "dtype") else v for k, v in given.items()}
    return [planned.plan for planned in planning.plans(op, metas, H100, **options)]


@pytest.mark.parametrize(("name", "launch"), [("prefix", "bound"), ("documents", "make")])
def test_only_a_mask_that_reads_tensors_within_a_tile_is_surveyed(library, name, launch):
    given = {k: v for k, v in arguments(name).items() if k not in ("p", "generator")}
    for plan in plans(getattr(library, name), given):
        assert plan.launches[0].function == f"{launch}_block_mask"


def test_an_atomic_gradient_is_refused_where_results_must_repeat(library):
    given = {k: v for k, v in arguments("guarded").items() if k != "weight"}
    (*_, backward) = planning.plans(
        library.guarded, given | {"weight": Meta((3,), "float16")}, H100
    )
    plan = resolve("guarded", backward.op.package, backward.op.kernel["hopper"])
    assert (
        "`weight` is summed atomically" in plan(replace(backward.call, deterministic=True)).reason
    )
