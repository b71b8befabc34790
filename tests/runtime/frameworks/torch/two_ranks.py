"""One of two ranks: the ops on DTensors, against one process."""

import os
import sys

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import opweld
from support import acceleration
from support.transformed import TENSOR_PARALLEL, block, block_arrays, references_run

rank, folder = int(sys.argv[1]), sys.argv[2]
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)


def spread(tensor, axis):
    placed = distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)])
    return placed.requires_grad_(placed.is_floating_point())


def compare(function, tensors, axes, gathers=0):
    """Gives the shapes that the references got."""
    plain = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    cut = [*map(spread, tensors, axes)]
    want = function(*plain)
    want.sin().sum().backward()
    with references_run() as calls:
        with CommDebugMode() as counted:
            got = function(*cut)
        got.full_tensor().sin().sum().backward()
    assert_close(got.full_tensor(), want)
    grads = [
        (a.grad.full_tensor(), b.grad) for a, b in zip(cut, plain, strict=True) if b.requires_grad
    ]
    assert_close(*zip(*grads, strict=True), rtol=1e-4, atol=1e-5)
    counts = counted.get_comm_counts().items()
    assert sum(count for op, count in counts if "gather" in str(op)) == gathers, counts
    return dict(calls)


def layer(x, cos, sin, *values):
    def project(a, b):
        product = a @ b
        is_partial = isinstance(product, DTensor) and product.placements[0].is_partial()
        return product.redistribute(mesh, [Replicate()]) if is_partial else product

    return block(x, dict(zip(weights, values, strict=True)) | {"project": project}, (cos, sin))


x, cos, sin, weights = torch.utils._pytree.tree_map(torch.tensor, block_arrays())
tensors, whole = [x, cos, sin, *weights.values()], [None] * (2 + len(weights))
by_batch = compare(layer, tensors, [0, *whole])
assert by_batch["scaled_dot_product_attention_grad"] == (1, 4, 6, 4)
by_head = compare(layer, tensors, [None, None, None, *map(TENSOR_PARALLEL.get, weights)])
assert (by_head["scaled_dot_product_attention"], by_head["fused_swiglu"]) == (
    (2, 2, 6, 4),
    (2, 6, 6),
)

# By sequence, attention alone must gather: its queries, keys and values.
rows = torch.randn(2, 5, 8)
assert compare(opweld.fused_rms_norm, [rows, rows[0, 0]], [1, None])["fused_rms_norm"] == (
    2,
    3 - rank,
    8,
)
compare(opweld.rotary_embedding, [rows, rows[0], rows[1]], [1, None, 0])
compare(opweld.scaled_dot_product_attention, [rows] * 3, [1] * 3, gathers=3)
compare(opweld.fused_rms_norm, [rows], [2], gathers=1)
compiled = torch.compile(opweld.fused_rms_norm, backend="aot_eager", fullgraph=True)
weight = spread(rows[0, 0], None)
(normed := compiled(spread(rows[:, :4], 1), weight)).full_tensor().sum().backward()
assert normed.placements == (Shard(1),)
assert_close(weight.grad.full_tensor(), opweld.fused_rms_norm(rows[:, :4]).sum((0, 1)))
head = [torch.randn(6, 8), torch.randn(5, 8), torch.tensor([0, 1, -100, 4, 2, 2])]
assert compare(opweld.linear_cross_entropy, head, [0, None, 0], gathers=1)[
    "cross_entropy_rows"
] == (3, 5)

torch.manual_seed(rank)
for axis in (0, None):
    ones = spread(torch.ones(2, 256), axis)
    dropped = opweld.fused_dropout_add(ones, ones * 0)
    dropped.sum().backward()
    assert_close(ones.grad.full_tensor(), dropped.full_tensor())
    parts = [torch.empty_like(dropped.to_local()) for _ in range(2)]
    distributed.all_gather(parts, dropped.to_local().detach())
    assert torch.equal(*parts) == (axis is None)

os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
plain = acceleration.tiny(num_key_value_heads=2)
plain.save_pretrained(folder, is_main_process=rank == 0)
distributed.barrier()
results = []
for change in (lambda model: model, opweld.nn.accelerate):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, tp_plan="auto", device_mesh=mesh
    )
    with acceleration.ops_called() as called:
        loss, logits, grads = acceleration.step(change(model), acceleration.batch())
    results.append((loss, logits, {k: getattr(v, "to_local", v.clone)() for k, v in grads.items()}))
acceleration.assert_same(*results)
assert results[1][2]["model.layers.0.mlp.up_proj.weight"].shape == (12, 16)
assert {"fused_rms_norm", "fused_swiglu", "rotary_embedding"} <= called
distributed.destroy_process_group()
