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
from .schema import Schema, can_be_mutable

_AUTOCAST = ("AutocastCPU", "AutocastCUDA")
_DECOMPOSED = ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition")

_registered: dict[tuple[str, str], Registered] = {}
_registering = threading.RLock()


def register(op: Op) -> Registered:
    """Register the op and its gradient op, unless they are already."""
    op = op.declared
    with _registering:
        if (found := _registered.get(_keys(op)[0])) and found.op is op:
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
    names = (f"_{op.name}_pure",) if op.writer else (op.name, *op.aliases)
    return [(op.library, name) for name in names]


class Registered:
    """`<op>` returns the public outputs. Under autograd it runs `_<op>_saving`, if that differs.

    One that writes in place runs `_<op>_pure` there instead, which gives new tensors.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.schema = Schema(op)
        self.gradient = register(op.gradient.op) if op.gradient else None
        self.library = torch.library.Library(op.library, "FRAGMENT")
        own, *aliases = (name for _, name in _keys(op))
        self.public = self.saving = Overload(op, self.schema, self.library, own, op.public)
        if op.writes:
            register(op.pure)
        for name in aliases:
            alias = Overload(op, self.schema, self.library, name, op.public)
            for key in _DECOMPOSED:
                self.library.impl(alias.overload, self.public.overload, key)
        if op.body or (op.writes and not can_be_mutable(op)):
            decompose = internals.disable_dynamo(lambda *args: self._decompose(*args))
            for key in _DECOMPOSED:
                self.library.impl(self.public.overload, decompose, key)
            return
        if op.kept != op.public and not op.writes:
            self.saving = Overload(
                op, self.schema, self.library, f"_{own.lstrip('_')}_saving", op.kept
            )
            self._implement(self.saving)
        self._implement(self.public)

    def _decompose(self, *args: Any) -> Any:
        call = self.schema.unpack(args)
        return self.public.returns(call.op, kernels.decomposed(call))

    def _implement(self, entry: Overload) -> None:
        op, library, overload = self.op, self.library, entry.overload

        def kernel(body: Callable[..., list[Any]]) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                call = self.schema.unpack(args)
                return entry.returns(call.op, body(call, entry.wanted(call)))

            return run

        # Dynamo would otherwise trace a kernel that is reached from a frame that it skipped.
        real = internals.disable_dynamo(kernel(kernels.real))
        for key in ("CPU", "CUDA"):
            library.impl(overload, real, key)
        backward = self.gradient.public if self.gradient else None
        autograd = gradient.kernel(op, entry, self.saving, backward)
        library.impl(overload, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, kernel(kernels.fake), lib=library)
        if not op.writes:
            torch.library.register_vmap(
                overload, partial(batching.rule, register, entry), lib=library
            )
        if op.flops:
            flops.register(self.schema, overload.overloadpacket)
        if not op.gradient_of:
            for key in _AUTOCAST:
                library.impl(overload, partial(self._autocast, overload, key), key)

    def _autocast(self, overload: Any, key: str, *args: Any) -> Any:
        call = self.schema.unpack(args)
        call = call._replace(tensors=autocast.cast(call.op, call.tensors))
        with internals.without_dispatch_key(key):
            return overload(*self.schema.pack(call))
