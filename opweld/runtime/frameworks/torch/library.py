"""Ops under `torch.ops.<library>`, registered from their descriptions when first needed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...op import Op
from . import autocast, batching, flops, gradient, internals, kernels
from .overload import Overload
from .schema import Schema

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")
_DECOMPOSED = ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition")

_registered: dict[tuple[str, str], Registered] = {}
_registering = threading.RLock()


def register(op: Op) -> Registered:
    """Register the op and its gradient op, unless they are already."""
    with _registering:
        if (found := _registered.get((op.library, op.name))) and found.op is op:
            return found
        for key in _keys(op):
            if found := _registered.get(key):
                if found.op.package != op.package:
                    raise RuntimeError(
                        f"{op.name}: `torch.ops.{'.'.join(key)}` already belongs to "
                        f"`{found.op.package}`. Give `{op.package}` another `library` name"
                    )
                internals.destroy(found.library)  # The library was imported again.
                for stale in _keys(found.op):
                    del _registered[stale]
        found = Registered(op)
        _registered.update(dict.fromkeys(_keys(op), found))
        return found


def _keys(op: Op) -> list[tuple[str, str]]:
    return [(op.library, name) for name in (op.name, *op.aliases)]


class Registered:
    """`<op>` returns the public outputs. Under autograd it runs `_<op>_saving`, if that differs."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.schema = Schema(op)
        self.gradient = register(op.gradient.op) if op.gradient else None
        self.library = torch.library.Library(op.library, "FRAGMENT")
        self.public = self.saving = Overload(op, self.schema, self.library, op.name, op.public)
        for name in op.aliases:
            alias = Overload(op, self.schema, self.library, name, op.public)
            for key in _DECOMPOSED:
                self.library.impl(alias.overload, self.public.overload, key)
        if op.body:
            decompose = internals.disable_dynamo(lambda *args: self._decompose(*args))
            for key in _DECOMPOSED:
                self.library.impl(self.public.overload, decompose, key)
            return
        if op.kept != op.public:
            self.saving = Overload(op, self.schema, self.library, f"_{op.name}_saving", op.kept)
            self._implement(self.saving)
        self._implement(self.public)

    def _decompose(self, *args: Any) -> Any:
        return self.public.returns(kernels.decomposed(self.op, self.schema.unpack(args)))

    def _implement(self, entry: Overload) -> None:
        op, library, overload = self.op, self.library, entry.overload

        def kernel(body: Callable[..., list[Any]]) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                call = self.schema.unpack(args)
                wanted = entry.shown if call.wanted is None else tuple(call.wanted)
                if len(wanted) != len(entry.shown):
                    raise ValueError(
                        f"{op.name}: `output_mask` must have one entry for each of "
                        f"{list(op.output_names)}, got {len(wanted)}"
                    )
                return entry.returns(body(call, wanted))

            return run

        # Dynamo would otherwise trace a kernel that is reached from a frame that it skipped.
        real = internals.disable_dynamo(kernel(partial(kernels.real, op)))
        for key in ("CPU", "CUDA"):
            library.impl(overload, real, key)
        backward = self.gradient.public if self.gradient else None
        autograd = gradient.kernel(op, entry, self.saving, backward)
        library.impl(overload, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, kernel(partial(kernels.fake, op)), lib=library)
        torch.library.register_vmap(overload, partial(batching.rule, op, entry), lib=library)
        if op.flops:
            flops.register(op, self.schema, overload.overloadpacket)
        if not op.gradient_of:
            for key in _AUTOCAST:
                library.impl(overload, partial(self._autocast, overload, key), key)

    def _autocast(self, overload: Any, key: str, *args: Any) -> Any:
        call = self.schema.unpack(args)
        call = call._replace(tensors=autocast.cast(self.op, call.tensors))
        with internals.without_dispatch_key(key):
            return overload(*self.schema.pack(call))
