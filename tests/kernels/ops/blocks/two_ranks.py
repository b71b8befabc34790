"""What each rank runs for test_tensor_parallel.py: `two_ranks.py RANK STORE BACKEND SUBJECT`."""

import copy
import datetime
import functools
import gc
import itertools
import os
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import opweld
from opweld import primitives
from support import backends, blocks, decoding, state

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
    dys = [np.cos(output) for output in backends.as_tuple(op(**whole))]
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


def replicated_outputs_agree_whatever_the_ranks_drew(arguments, group):
    def block(x):
        return FEEDFORWARD(**arguments | {"x": x}, group=group)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    checkpointed = functools.partial(checkpoint, block, use_reentrant=False)
    torch.manual_seed(0)
    x = arguments["x"].detach().requires_grad_()
    for step in (block, compiled, checkpointed):
        first = step(x)
        if RANK == 0:
            torch.randint(10, (3,), device=x.device)
        second = step(x)
        assert not torch.equal(first, second)
        assert not any(map(differ, (first, second, *torch.autograd.grad(second, x, first))))
    assert not differ(FEEDFORWARD(**arguments, generator=opweld.Generator(RANK), group=group))


def fsdp_gives_one_processs_gradients():
    torch.manual_seed(0)
    layers = [opweld.nn.FusedTransformerEncoderLayer(8, 2, 12, 0.0) for _ in range(2)]
    whole = torch.nn.Sequential(*layers).to(TORCH.device)
    sharded = copy.deepcopy(whole)
    if TORCH.on_gpu:  # Gloo does not scatter CUDA tensors.
        return
    mesh = distributed.init_device_mesh(TORCH.device, (SIZE,))
    for part in (*sharded, sharded):
        fully_shard(part, mesh=mesh)
    x = torch.randn(SIZE, 3, 5, 8, device=TORCH.device)
    for _ in range(2):
        sharded(x[RANK]).sin().mean().backward()
        whole(x.flatten(0, 1)).sin().mean().backward()
    for got, want in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), want.grad)


def a_stack_of_layers_matches_one_process(group):
    op, (x,) = opweld.fused_multi_transformer, state.normal((2, 3, 16))
    for groups, gated in [(-1, False), (2, True)]:
        caches = [np.zeros((2, 2, 2 if gated else 4, 5, 8), np.float32) for _ in range(2)]
        options = {"gqa_group_size": groups, "activation": "swiglu" if gated else "gelu"}
        whole = decoding.layers(groups=groups, gated=gated) | options
        whole |= {"x": x, "cache_kvs": caches}
        got = op(**state.put(TORCH, opweld.shard(op, whole, RANK, SIZE)), group=group)
        want = op(**whole)[0], opweld.shard(op, whole, RANK, SIZE)["cache_kvs"]
        state.assert_close(state.get(TORCH, got), want)


def check_everything(group):
    a_stack_of_layers_matches_one_process(group)
    arguments = TORCH.arrays(blocks.feedforward_arguments())
    x = arguments["x"]
    assert (primitives.group_rank(x, group), primitives.group_size(x, group)) == (RANK, SIZE)
    assert "all-reduce [2, 5, 12]" in opweld.explain(FEEDFORWARD, **arguments, group=group)
    with pytest.raises(
        TypeError, match=r"fused_feedforward: `group` must be None under opweld.vjp"
    ):
        opweld.vjp(FEEDFORWARD, **arguments, group=group)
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
    shared = one_head_each | {"attn_mask": mask[:1, :1]}
    matches_one_process(ATTENTION, shared, group, all_reduces=3)
    unsaid = TORCH.arrays(opweld.shard(ATTENTION, shared, RANK, SIZE)) | {"shared_mask": None}
    ATTENTION(**unsaid, group=group)
    unsaid["attn_mask"].requires_grad_()
    with pytest.raises(ValueError, match="does not show whether the ranks share it"):
        ATTENTION(**unsaid, group=group)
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
    if sys.argv[4] == "training":
        arguments = TORCH.arrays(blocks.feedforward_arguments())
        replicated_outputs_agree_whatever_the_ranks_drew(arguments, group())
        fsdp_gives_one_processs_gradients()
        distributed.barrier()
        print("passed", flush=True)
        os._exit(0)  # Each of FSDP and the compiler keeps the group alive.
    check_everything(group())
    distributed.destroy_process_group()
    # A group that lives on keeps Gloo's threads, and one of them can abort Python as it exits.
    gc.collect()
    assert group() is None
    print("passed")


main()
