"""One of two ranks: an accelerated model under DDP and FSDP2, against one untouched process."""

import copy
import sys

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opweld
from support.acceleration import assert_same, batch, gradients, ops_called, step, tiny

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
plain = tiny(tie_word_embeddings=True)
steps = [copy.deepcopy(step(plain, batch(seed=seed))) for seed in range(2)]
mean = {name: (steps[0][2][name] + steps[1][2][name]) / 2 for name in steps[0][2]}


def sharded(model):
    model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model.train()


for wrap in (
    lambda model: torch.nn.parallel.DistributedDataParallel(opweld.nn.accelerate(model)),
    lambda model: sharded(opweld.nn.accelerate(model)),
    lambda model: opweld.nn.accelerate(sharded(model)),
):
    model = tiny(tie_word_embeddings=True)
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_, calls=calls: calls.append(1)
    )
    with ops_called() as called:
        loss, logits, _ = step(wrap(model), batch(seed=rank))
    whole = {k: getattr(v, "full_tensor", v.clone)() for k, v in gradients(model).items()}
    assert_same((loss, logits, whole), (*steps[rank][:2], mean))
    assert {"fused_rms_norm", "fused_swiglu", "rotary_embedding", "linear_cross_entropy"} <= called
    assert len(calls) == 1 + model.is_gradient_checkpointing
distributed.destroy_process_group()
