"""What every section does to compare opweld with PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor]


def implementations(ours: Function, plain: Function, peers: Sequence[str]) -> dict[str, Function]:
    found = {"opweld": ours}
    if "eager" in peers:
        found["eager"] = plain
    if "torch.compile" in peers:
        torch.compiler.reset()
        found["torch.compile"] = torch.compile(plain, dynamic=False, fullgraph=True)
    return found


def forward_and_backward(
    function: Function, inputs: Sequence[Tensor] | Mapping[str, Tensor], dy: Tensor
) -> list[Tensor]:
    """The output, and then the gradient of each input that requires one."""
    if isinstance(inputs, Mapping):
        y, inputs = function(**inputs), list(inputs.values())
    else:
        y = function(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [y, *(torch.autograd.grad(y, leaves, dy) if leaves else ())]


def relative_errors(results: Iterable[Tensor], exact: Iterable[Tensor]) -> list[float]:
    pairs = zip(results, exact, strict=True)
    return [((got - want).norm() / want.norm()).item() for got, want in pairs]


def peak_bytes(step: Callable[[], object]) -> int:
    """Beyond the inputs, and with the results."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
