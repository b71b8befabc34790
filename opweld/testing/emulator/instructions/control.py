"""Branches, exits, `printf`, and the hints that change nothing."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ..decoding import Site, decodes, nothing
from ..faults import KernelError, UnmodelledError
from ..scheduler import Mask, Step

_CONVERSION = re.compile(r"%([-+ #0-9.]*)(l*|z|h*)([diuxXpfeg%])")


@decodes("bra", "ret")
def _branch(site: Site) -> Step:
    site.ignore("uni")
    label = site.operands[0] if site.name == "bra" else site.instruction.scope.find("$return")
    move = site.block.scheduler.move
    return lambda mask: move(mask, label.pc)


@decodes("exit")
def _exit(site: Site) -> Step:
    return site.block.scheduler.retire


@decodes("trap")
def _trap(site: Site) -> Step:
    def run(mask: Mask) -> None:
        raise KernelError("the kernel trapped")

    return run


@decodes("prefetch", "prefetchu", "cp.async.bulk.prefetch.tensor", "createpolicy")
@decodes("membar", "fence", "nanosleep", "griddepcontrol")
def _hint(site: Site) -> Step:
    site.ignore("*")
    return nothing


@decodes("setmaxnreg")
def _set_registers(site: Site) -> Step:
    site.take("inc", "dec")
    (count,) = site.operands
    if count % 8 or not 24 <= count <= 256:
        raise KernelError(
            f"a thread's registers must be a multiple of 8 from 24 to 256, got {count}"
        )
    return site.aligned(nothing)


@decodes("call")
def _call(site: Site) -> Step:
    """Functions with a body have been inlined, which leaves those of the system."""
    site.ignore("uni")
    if "__assertfail" in site.operands:
        raise KernelError("an assertion failed")
    if "vprintf" not in site.operands:
        raise UnmodelledError("a call that is indirect, conditional or external")
    block = site.block
    slots = [block.address_of(argument) for argument in site.operands[-1]]

    def fetch(thread: int, space: str, address: int, dtype: str) -> Any:
        width = np.dtype(dtype).itemsize
        item = block.load(site.pc, space, np.array([thread]), np.array([address]), width)
        return item.view(dtype).item()

    def print_for(thread: int) -> None:
        text, cursor = (fetch(thread, "local", slot, "i8") for slot in slots)
        template = bytearray()
        while byte := fetch(thread, "generic", text + len(template), "u1"):
            template.append(byte)

        def convert(match: re.Match[str]) -> str:
            nonlocal cursor
            flags, length, letter = match.groups()
            if letter == "%":
                return letter
            kind = "f" if letter in "feg" else "i" if letter in "di" else "u"
            width = 8 if letter in "fegp" or length[:1] in ("l", "z") else 4
            cursor += -cursor % width + width
            value = fetch(thread, "generic", cursor - width, f"{kind}{width}")
            return f"%{flags}{letter.replace('p', 'x')}" % value

        print(_CONVERSION.sub(convert, template.decode()), end="")

    def run(mask: Mask) -> None:
        for thread in mask.nonzero()[0].tolist():
            print_for(thread)

    return run
