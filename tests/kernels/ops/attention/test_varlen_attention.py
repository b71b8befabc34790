"""Packed sequences, against attention on each of them."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import opweld
from support import attention
from support.attention_targets import combinations, target_of

OP = opweld.varlen_attention


def arguments(queries, keys=None, tail=0, heads=(2, 2), D=16, **options):
    offsets = [np.int32(ends) for ends in (queries, keys or queries)]
    L, S = (ends[-1] + tail for ends in offsets)
    given = attention.arguments(heads[:1], L, S, D, key_heads=heads[1:], **options)
    given |= {name: given[name].swapaxes(0, 1).copy() for name in ("query", "key", "value")}
    hints = {"max_seqlen_q": 1, "max_seqlen_k": 1}
    return given | {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1], **hints}


def plain(query, key, value, cu_seqlens_q, cu_seqlens_k, **options):
    rows = pairwise([0, *cu_seqlens_q.tolist(), len(query)])
    columns = [(0, 0), *pairwise(cu_seqlens_k.tolist()), (0, 0)]
    options |= {"enable_gqa": True, "causal_align": "bottom_right"}
    parts = []
    for index, ((a, b), (c, d)) in enumerate(zip(rows, columns, strict=True)):
        tensors = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
        own = {"packed_in": (index * query.shape[1], len(query)), "return_lse": True}
        parts.append(attention.plain(*tensors, **options | own))
    out, lse = (torch.cat(pieces, 1) for pieces in zip(*parts, strict=True))
    return (out.transpose(0, 1), lse) if options.get("return_lse") else out.transpose(0, 1)


ALL = {"window": (70, 5), "softcap": 1.5, "sinks": "float32", "return_lse": True, "dropout_p": 0.2}
CASES = {
    "causal": {"queries": [0, 3, 3, 131, 400], "heads": (1, 1), "is_causal": True},
    "whole tiles": {"queries": [0, 128, 256], "heads": (1, 1), "D": 72},
    "everything": {"queries": [2, 9, 9, 160, 180], "keys": [1, 150, 160, 200, 200], "tail": 5}
    | {"heads": (4, 2), **ALL},
    "repeatable": {"queries": [0, 70, 90], "keys": [0, 9, 160], "deterministic": True, "tail": 1},
    "wide heads": {"queries": [0, 70, 90], "heads": (1, 1), "D": 192},
    "many short": {"queries": list(range(0, 30, 3)), "heads": (1, 1), "dtype": "bfloat16"},
    "no sequence": {"queries": [0], "tail": 3},
    "no tokens": {"queries": [0, 0]},
}
QUICK = {"everything on hopper", "causal on flash"}


@pytest.mark.parametrize(("where", "case"), combinations(CASES, QUICK))
def test_against_float64(where, case):
    target_of(where).check(arguments(**CASES[case]), op=OP, oracle=plain)


@pytest.mark.parametrize(("where", "case"), combinations(["tail"], {}))
def test_an_empty_sequence_and_tokens_past_the_last_offset(where, case):
    given = arguments([0, 2, 2, 5], tail=1, heads=(1, 1), D=8)
    given["query"][:] = given["key"][:] = 0
    given["value"][:] = np.arange(6)[:, None, None]
    results = target_of(where).run(given, np.ones((6, 1, 8), np.float16), op=OP)
    assert results["out"][:, 0, 0].tolist() == [0.5, 0.5, 3, 3, 3, 0]
    np.testing.assert_allclose(results["value"][:, 0, 0], [1, 1, 1, 1, 1, 0], atol=2**-10)


@pytest.mark.parametrize(("where", "case"), combinations(["NaN"], {"NaN on hopper"}))
def test_a_neighbours_nan_stays_there(where, case):
    given = arguments([0, 5, 14, 20], tail=3, heads=(1, 1))
    dy, target = np.ones_like(given["query"]), target_of(where)
    want = target.run(given, dy, op=OP)
    for array in (given["query"], given["key"], given["value"], dy):
        array[:5] = array[14:] = np.nan
    for name, got in target.run(given, dy, op=OP).items():
        np.testing.assert_array_equal(got[5:14], want[name][5:14])
        assert not got[20:].any()


@pytest.mark.parametrize(("where", "case"), combinations(["falls", "long", "negative"], {}))
def test_invalid_offsets_raise_on_a_cpu_and_give_nan_on_a_gpu(where, case):
    offsets = {"falls": [0, 9, 4], "long": [0, 4, 2**31 - 1], "negative": [-1, 4, 9]}[case]
    given, target = arguments([0, 4, 9]) | {"cu_seqlens_k": np.int32(offsets)}, target_of(where)
    if target.backend.on_gpu:
        assert np.isnan(target.backend.call(OP, **given, backend=target.name)).all()
    else:
        with pytest.raises(ValueError, match="`cu_seqlens_k` must never fall, and lie from 0 to"):
            target.backend.call(OP, **given)


def test_one_compiled_graph_serves_any_offsets(torch_backend):
    compiled = torch.compile(OP, backend="aot_eager", fullgraph=True)
    for offsets, stance in (([0, 4, 9], "default"), ([0, 1, 9], "fail_on_recompile")):
        given = torch_backend.arrays(arguments(offsets, is_causal=True, window=(2, 0)))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(**given), OP(**given))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_cuda_graph_serves_any_offsets():
    given = target_of("torch-cuda:auto").backend.arrays(arguments([0, 40, 90]))
    OP(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = OP(**given)
    given["cu_seqlens_q"][1] = given["cu_seqlens_k"][1] = 7
    graph.replay()
    assert torch.equal(out, OP(**given))


def test_from_each_framework(framework):
    given = arguments([0, 3, 9], dtype="float32", is_causal=True, sinks="float32", return_lse=True)
    attention.check(framework, given, op=OP, oracle=plain)
