"""Every private name of PyTorch that opweld uses. A test holds each to what is said here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import _C, Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.fake_tensor import is_fake as _is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode_stack,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_map_only as _tree_map_only

# The public functions for these are Python wrappers, which every call would pay for.
any_requires_grad = _C._any_requires_grad
current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
increment_versions = _C._increment_version
is_deterministic = _C._get_deterministic_algorithms
is_lazy_zero = Tensor._is_zerotensor
"""Autograd makes zeros that have no memory, until the dispatcher hands them to a kernel."""

# What is at work around a call.
dispatch_mode_count = _C._len_torch_dispatch_stack
dispatch_modes = _get_current_dispatch_mode_stack
backward_pass = _C._current_graph_task_id
forward_ad_level = partial(getattr, forward_ad, "_current_level")
is_autocasting = _C._is_any_autocast_enabled
is_fake = _is_fake
is_functorch_active = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing
is_torch_function_mode_active = _C._is_torch_function_mode_enabled

built_in: Any = torch._C._nn
"""The functions of `torch.nn.functional` that are written in C++."""
addmm_activation = torch._addmm_activation
assert_on_device = torch._assert_async
check_value: Any = torch._check_value
disable_dynamo = _disable_dynamo
single_level_autograd = enable_single_level_autograd_function
SingleLevelFunction = _SingleLevelFunction
tree_map_only = _tree_map_only
with_aliasing: Any = return_and_correct_aliasing
without_autocast = _C._DisableAutocast
without_subclass_overrides = _C.DisableTorchFunctionSubclass
wrapper_subclass = Tensor._make_wrapper_subclass


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_forward_mode() -> bool:
    """Whether PyTorch's functions would now carry tangents."""
    return is_forward_ad_active() and _C._is_fwd_grad_enabled()


def reverse_levels(tensors: Sequence[Any]) -> int:
    """How many times over a call is recorded for reverse mode: by `torch.func`, and by autograd."""
    functorch = _C._functorch
    bases = [unwrapped(tensor) for tensor in tensors if isinstance(tensor, Tensor)]
    stack = functorch.get_interpreter_stack() or ()
    levels = sum(interpreter.key() == functorch.TransformType.Grad for interpreter in stack)
    return (levels + any_requires_grad(*bases)) * torch.is_grad_enabled()


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor under those of `torch.func`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def examples(sizes: Sequence[Any]) -> tuple[int, ...] | None:
    """The values that symbolic sizes have in the traced call, if all have one. It adds no guard."""
    found = tuple(size if isinstance(size, int) else size.node.hint for size in sizes)
    return None if None in found else found


def imagined_address(tensor: Tensor) -> int:
    """For a fake or a meta tensor, one that only views of it come near. Otherwise 0."""
    is_imagined = isinstance(tensor, FakeTensor) or tensor.is_meta
    return tensor.untyped_storage()._cdata << 64 if is_imagined else 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_ordinary_view(view: Tensor) -> bool:
    """It was not made among others, as by `split`, nor with gradients off."""
    return bool(_C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT)


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` maps it, under any other transforms."""
    functorch = _C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call to the module runs any hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def is_intercepted() -> bool:
    """Whether a mode may replace PyTorch's functions. That of a default device does not."""
    if not is_torch_function_mode_active():
        return False
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def is_in_backward() -> bool:
    return backward_pass() != -1


def is_faking() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_recording() -> bool:
    """Whether `make_fx` is at work, as it is under `torch.compile` and `torch.export`."""
    if dispatch_mode_count() and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY):
        return True
    return (
        is_torch_function_mode_active() and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )


def with_forward_ad() -> AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(True)


def without_forward_ad() -> AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(False)


def without_dispatch_key(name: str) -> AbstractContextManager[Any]:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(getattr(_C.DispatchKey, name)))


def below_autograd(overload: Any, keys: Any, *args: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & _C._after_autograd_keyset, *args)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the Python around it and its `backward` that it does not need."""
    node: Any = function._backward_cls
    node.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def release_saved_tensors(ctx: Any) -> None:
    """Let go of a node's saved tensors now, unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable`, with no wrapper for eager calls to pay for, and no import."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # Nor is it inlined into a caller.


def mark_cacheable(function: Callable[..., Any]) -> None:
    """Let AOTAutograd cache a graph that calls it. Its arguments must then say all that it does."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions[f"{function.__module__}.{function.__name__}"] = ""


def current_dynamo_node() -> Any:
    """The node of its graph that Dynamo is running on fake tensors, or None."""
    from torch._dynamo.utils import get_current_node

    return get_current_node()


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def process_group(name: Any) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def traceable_collective(name: str, x: Tensor, argument: object, group: Any) -> Tensor:
    """`all_reduce` or `broadcast` in the form that a graph can hold, which works on a copy."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(getattr(collectives, name)(x, argument, group.group_name))
