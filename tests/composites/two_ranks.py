"""What each rank runs for test_tensor_parallel.py: `two_ranks.py RANK STORE BACKEND`."""

import datetime
import gc
import itertools
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed

import opweld
from opweld import primitives
from support import backends, blocks

TORCH = backends.get(sys.argv[3])
RANK, SIZE = int(sys.argv[1]), 2
FEEDFORWARD, ATTENTION = opweld.fused_feedforward, opweld.fused_attention


def differ(tensor):
    copies = [torch.empty_like(tensor) for _ in range(SIZE)]
    distributed.all_gather(copies, tensor.detach().contiguous())
    return not torch.equal(*copies)


def matches_one_process(op, whole, group, all_reduces=2):
    """With the dropout on the replicated tensor, whose mask does not depend on the group."""
    whole = whole | {"generator": blocks.STATE}
    dys = [np.cos(each) for each in backends.as_tuple(op(**whole))]
    outputs, grads = blocks.differentiate(TORCH, op, whole, dys[:1] + [0 * y for y in dys[1:]])
    layout = {name: whole[name] for name in ("transpose_qkv_wb", "num_heads") if name in whole}
    want = opweld.shard(op, grads | layout, RANK, SIZE)
    mine = opweld.shard(op, whole, RANK, SIZE) | {"group": group}
    caches = [opweld.shard(op, {"cache_kv": y}, RANK, SIZE)["cache_kv"] for y in outputs[1:]]
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as counted:
        got, got_grads = blocks.differentiate(TORCH, op, mine, dys[:1] + [0 * y for y in caches])
    assert counted.call_count == all_reduces
    pairs = [*zip(got, [outputs[0], *caches], strict=True)]
    for a, b in [*pairs, *((got_grads[name], want[name]) for name in grads)]:
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10)


def split_masks_differ_and_replicated_ones_agree(op, arguments, inner, group):
    """Both ranks hold the same share here, so only a mask can tell them apart."""
    arguments = TORCH.arrays(arguments) | {"group": group}
    x, weight = (arguments[name].requires_grad_() for name in ("x", inner["weight"]))
    for rate in (0.0, 0.5):
        for generator in (None, opweld.Generator(1), blocks.STATE):
            y = op(**arguments | {inner["rate"]: rate, "generator": generator})
            x_grad, weight_grad = torch.autograd.grad(y, [x, weight], y.detach().cos())
            assert (differ(y), differ(x_grad), differ(weight_grad)) == (False, False, rate > 0)


def check_everything(group):
    arguments = TORCH.arrays(blocks.feedforward_arguments())
    x = arguments["x"]
    assert (primitives.group_rank(x, group), primitives.group_size(x, group)) == (RANK, SIZE)
    assert "all-reduce [2, 5, 12]" in opweld.explain(FEEDFORWARD, **arguments, group=group)
    with pytest.raises(
        TypeError, match=r"fused_feedforward: `group` must be None under opweld.vjp"
    ):
        opweld.vjp(FEEDFORWARD, **arguments, group=group)
    torch.manual_seed(RANK)
    with pytest.raises(RuntimeError, match=r"fused_feedforward: the ranks .* different random"):
        FEEDFORWARD(**arguments, group=group)

    torch.manual_seed(0)
    for pre_norm, transposed in itertools.product([False, True], repeat=2):
        options = {"pre_layer_norm": pre_norm}
        arguments = blocks.feedforward_arguments() | {"add_residual": transposed}
        matches_one_process(FEEDFORWARD, arguments | options | {"dropout1_rate": 0}, group)
        arguments = blocks.attention_arguments(transposed=transposed, cached=pre_norm)
        matches_one_process(ATTENTION, arguments | options | {"attn_dropout_rate": 0}, group)
    arguments = blocks.attention_arguments() | {"attn_dropout_rate": 0}
    mask = arguments["attn_mask"]
    for shared, all_reduces in [(mask[:, :1], 3), (mask[0, 0], 3), (mask[:, :1] > 0, 2)]:
        matches_one_process(ATTENTION, arguments | {"attn_mask": shared}, group, all_reduces)
    one_head_each = opweld.shard(ATTENTION, arguments, 0, blocks.HEADS // SIZE)
    matches_one_process(ATTENTION, one_head_each, group)
    inner = {"weight": "linear2_weight", "rate": "dropout1_rate"}
    split_masks_differ_and_replicated_ones_agree(
        FEEDFORWARD, blocks.feedforward_arguments(), inner, group
    )
    inner = {"weight": "linear_weight", "rate": "attn_dropout_rate"}
    split_masks_differ_and_replicated_ones_agree(
        ATTENTION, blocks.attention_arguments(), inner, group
    )


def main():
    limit = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", sys.argv[2], limit, SIZE, RANK)
    group = weakref.ref(distributed.group.WORLD)
    check_everything(group())
    distributed.destroy_process_group()
    # A group that lives on keeps Gloo's threads, and one of them can abort Python as it exits.
    gc.collect()
    assert group() is None
    print("passed")


main()
