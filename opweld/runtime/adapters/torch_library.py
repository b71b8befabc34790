"""Ops under `torch.ops.<library>`, registered from their descriptions when first needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._compile import _disable_dynamo

from ..composite import Composite
from . import torch_autocast, torch_composite, torch_flops, torch_gradient, torch_kernels
from .torch_schema import Operands, Schema

if TYPE_CHECKING:
    from ..op import Op
    from .base import Adapter

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")

_registered: dict[tuple[str, str], Registered] = {}
_registering = threading.RLock()


def register(op: Op, adapter: Adapter) -> Registered:
    """Register the op and its gradient op, unless they are already."""
    key = op.library, op.name
    with _registering:
        if found := _registered.get(key):
            if found.op is op:
                return found
            if found.op.package != op.package:
                raise RuntimeError(
                    f"{op.name}: `torch.ops.{op.library}.{op.name}` already belongs to "
                    f"`{found.op.package}`. Give `{op.package}` another `library` name"
                )
            _registered.pop(key).library._destroy()  # The library was imported again.
        found = _registered[key] = Registered(op, adapter)
        return found


class Entry:
    """One name in the dispatcher, which returns some of the op's outputs."""

    def __init__(self, registered: Registered, name: str, shown: tuple[bool, ...]) -> None:
        op = registered.op
        self.shown = shown
        self._positions = [i for i, each in enumerate(shown) if each]
        text = registered.schema.text(name, [op.outputs._fields[i] for i in self._positions])
        registered.library.define(text, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(torch.ops, op.library), name).default

    def returns(self, outputs: Sequence[Any]) -> Any:
        """What this entry returns, given every output."""
        shown = tuple(outputs[i] for i in self._positions)
        return shown[0] if len(shown) == 1 else shown

    def spread(self, result: Any) -> list[Any]:
        """Every output, with None for those that this entry does not return."""
        values = iter([result] if len(self._positions) == 1 else result)
        return [next(values) if each else None for each in self.shown]


class Registered:
    """`<op>` returns the public outputs. Under autograd it runs `_<op>_saving`, if that differs."""

    def __init__(self, op: Op, adapter: Adapter) -> None:
        self.op = op
        self._adapter = adapter
        self.schema = Schema(op)
        self.gradient = register(op.gradient.op, adapter) if op.gradient else None
        self.library = torch.library.Library(op.library, "FRAGMENT")
        self.public = self.saving = Entry(self, op.name, op.public)
        if isinstance(op, Composite):
            torch_composite.implement(op, self, self.public)
            return
        if op.kept != op.public:
            self.saving = Entry(self, f"_{op.name}_saving", op.kept)
            self._implement(self.saving)
        self._implement(self.public)

    def __call__(self, call: Operands) -> list[Any]:
        torch_flops.update_counters()
        return self.public.spread(self.public.overload(*self.schema.pack(call)))

    def _implement(self, entry: Entry) -> None:
        op, library, overload = self.op, self.library, entry.overload

        def kernel(body: Callable[..., list[Any]]) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                call = self.schema.unpack(args)
                wanted = entry.shown if call.wanted is None else tuple(call.wanted)
                if len(wanted) != len(entry.shown):
                    raise ValueError(
                        f"{op.name}: `output_mask` must have one entry for each of "
                        f"{list(op.outputs._fields)}, got {len(wanted)}"
                    )
                return entry.returns(body(call, wanted))

            return run

        # Dynamo would otherwise trace a kernel that is reached from a frame that it skipped.
        real = _disable_dynamo(kernel(partial(torch_kernels.real, op, self._adapter)))
        for key in ("CPU", "CUDA"):
            library.impl(overload, real, key)
        library.impl(overload, torch_gradient.kernel(self, entry), "Autograd", with_keyset=True)
        torch.library.register_fake(overload, kernel(partial(torch_kernels.fake, op)), lib=library)
        torch.library.register_vmap(overload, partial(torch_kernels.batched, overload), lib=library)
        if op.flops:
            torch_flops.register(op, self.schema, overload.overloadpacket)
        if not op.gradient_of:
            for key in _AUTOCAST:
                library.impl(overload, partial(self._autocast, overload, key), key)

    def _autocast(self, overload: Any, key: str, *args: Any) -> Any:
        call = self.schema.unpack(args)
        call = call._replace(tensors=torch_autocast.cast(self.op, call.tensors))
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return overload(*self.schema.pack(call))
