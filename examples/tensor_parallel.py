"""Train one Transformer layer whose heads and hidden units are split over the ranks.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

It uses NCCL if there is a GPU for each rank, and otherwise Gloo on the CPU.
"""

import os
from typing import Any

import torch
from torch import Tensor, distributed

import opweld

BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 4, 32, 64, 8, 256
DROPOUT = 0.1

Weights = dict[str, Any]


def layer(x: Tensor, attention: Weights, feedforward: Weights, **options: Any) -> Tensor:
    h = opweld.fused_attention(
        x, **attention, dropout_rate=DROPOUT, attn_dropout_rate=DROPOUT, is_causal=True, **options
    )
    assert isinstance(h, Tensor)  # Only a cache makes it a pair.
    return opweld.fused_feedforward(
        h, **feedforward, dropout1_rate=DROPOUT, dropout2_rate=DROPOUT, activation="gelu", **options
    )


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    group, rank, size = (
        distributed.group.WORLD,
        distributed.get_rank(),
        distributed.get_world_size(),
    )

    # One seed on every rank: for the same weights and data, and the same masks where they must be.
    torch.manual_seed(0)
    x, target = torch.randn(2, BATCH, LENGTH, WIDTH, device=device)
    attention = {
        "qkv_weight": 0.1 * torch.randn(3, HEADS, WIDTH // HEADS, WIDTH, device=device),
        "linear_weight": 0.1 * torch.randn(WIDTH, WIDTH, device=device),
        "ln_scale": torch.ones(WIDTH, device=device),
    }
    feedforward = {
        "linear1_weight": 0.1 * torch.randn(WIDTH, HIDDEN, device=device),
        "linear2_weight": 0.1 * torch.randn(HIDDEN, WIDTH, device=device),
        "ln2_scale": torch.ones(WIDTH, device=device),
    }
    whole = layer(x, attention, feedforward, training=False)

    attention = opweld.shard(opweld.fused_attention, attention, rank, size)
    feedforward = opweld.shard(opweld.fused_feedforward, feedforward, rank, size)
    split = layer(x, attention, feedforward, training=False, group=group)
    torch.testing.assert_close(split, whole, rtol=1e-4, atol=1e-4)
    if rank == 0:
        print(f"{size} ranks on {distributed.get_backend()} match one process")

    # A replicated weight gets the same gradient on every rank, so no gradient needs reducing.
    weights = [value.requires_grad_() for value in (*attention.values(), *feedforward.values())]
    for step in range(5):
        loss = torch.nn.functional.mse_loss(layer(x, attention, feedforward, group=group), target)
        grads = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, grad in zip(weights, grads, strict=True):
                weight -= grad
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
