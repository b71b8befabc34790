"""Turn an instruction into a step: a closure over views of the registers that it names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from .accumulators import is_copy
from .block import Block
from .faults import KernelError, UnmodelledError
from .memory import WINDOWS
from .ordering import WARP
from .ptx import Address, Negated, Operand, Register, Variable
from .scheduler import Mask, Step

DTYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16x2": np.dtype(np.float16),
    "bf16x2": np.dtype(ml_dtypes.bfloat16),
    "e4m3x2": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2x2": np.dtype(ml_dtypes.float8_e5m2),
}
"""The dtype of each PTX type's elements."""
FLOATS = frozenset(name for name in DTYPES if "f" in name or name.startswith("e"))
INTEGERS = frozenset(DTYPES) - FLOATS
"""And bits, and predicates."""

Function = Callable[..., Any]
"""From NumPy arrays to one."""
_Value = TypeVar("_Value")
Decoder = Callable[["Site"], Step]

_decoders: dict[str, list[tuple[Collection[str] | None, Decoder]]] = defaultdict(list)


def decodes(*names: str, types: Collection[str] | None = None) -> Callable[[Decoder], Decoder]:
    """Register a decoder for opcodes that start with one of `names` and end in one of `types`."""

    def register(decoder: Decoder) -> Decoder:
        for name in names:
            _decoders[name].append((types, decoder))
        return decoder

    return register


def decode(block: Block, pc: int) -> Step:
    instruction = block.entry.instructions[pc]
    parts = instruction.opcode.split(".")
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        for types, decoder in _decoders.get(name, ()):
            if types is None or parts[-1] in types:
                return Site(block, pc, name, parts[length:]).build(decoder)
    raise UnmodelledError(f"`{instruction.opcode}`")


def nothing(mask: Mask) -> None:
    """The step of an instruction that changes nothing that is modelled."""


class Site:
    """An instruction as its decoder sees it. A modifier that is never asked for is an error."""

    def __init__(self, block: Block, pc: int, name: str, modifiers: list[str]) -> None:
        self.block = block
        self.pc = pc
        self.name = name
        self.instruction = block.entry.instructions[pc]
        self.operands = self.instruction.operands
        self.types = [modifier for modifier in modifiers if modifier in DTYPES]
        self.type = self.types[-1] if self.types else ""
        self._modifiers = [modifier for modifier in modifiers if modifier not in DTYPES]
        self._accumulators: list[Register] = []

    def build(self, decoder: Decoder) -> Step:
        try:
            step = decoder(self)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # The decoder has met operands or types of a form that it was not written for.
            raise UnmodelledError(f"`{self.instruction.opcode}`") from error
        if self._modifiers:
            raise UnmodelledError(f"`{self.instruction.opcode}`")
        if self._accumulators and not is_copy(self.instruction):
            step = self._checking_accumulators(step)
        if guard := self.instruction.guard:
            step = self.block.scheduler.guarded(self.pc, self.predicate(guard), step)
        return step

    def _checking_accumulators(self, step: Step) -> Step:
        check, registers = self.block.accumulators.check_usable, self._accumulators

        def run(mask: Mask) -> bool | None:
            check(registers, mask)
            return step(mask)

        return run

    # Modifiers

    def take(self, *choices: str) -> str | None:
        """The first modifier that is one of `choices`. A choice may end in `*`."""
        prefixes = tuple(choice[:-1] for choice in choices if choice.endswith("*"))
        for modifier in self._modifiers:
            if modifier in choices or modifier.startswith(prefixes):
                self._modifiers.remove(modifier)
                return modifier
        return None

    def choose(self, table: Mapping[str, _Value]) -> _Value:
        """The table's entry for whichever of its modifiers the instruction has."""
        return table[self.take(*table) or ""]

    def ignore(self, *choices: str) -> None:
        while self.take(*choices):
            pass

    def space(self) -> str:
        """The state space, or `generic`. With no clusters, a block's cluster is itself."""
        named = self.take("shared*", "local", "global", "const", "param*") or "generic"
        return "global" if named == "const" else named.partition("::")[0]

    # Operands

    def read(self, operand: Operand, kind: str) -> np.ndarray:
        """A live view of an operand, with a last axis of threads. A packed type has two rows."""
        if isinstance(operand, list) and len(operand) == 1:
            return self.read(operand[0], kind)
        if isinstance(operand, Register):
            if operand in self.block.accumulators.registers:
                self._accumulators.append(operand)
            return _view(self.block.register(operand), kind)
        if isinstance(operand, str):
            if operand not in self.block.special:
                raise UnmodelledError(f"`{operand}`")
            return _view(self.block.special[operand], kind)
        if isinstance(operand, Variable):
            operand = self.block.address_of(operand)
        elif isinstance(operand, Address):
            operand = self.block.address_of(operand.base) + operand.offset
        if isinstance(operand, float):
            dtype = DTYPES[kind if kind in FLOATS else f"f{kind[1:]}"]
            return _view(np.full(self.block.lanes, operand, dtype), kind)
        if kind == "pred":
            return np.full(self.block.lanes, bool(operand))
        words = np.full(self.block.lanes, operand % 2**64, np.uint64)
        return np.ascontiguousarray(_view(words, kind))

    def write(self, operand: Operand, kind: str) -> np.ndarray:
        """A view to store through. A register wider than an integer type is filled by extension."""
        if isinstance(operand, list) and len(operand) == 1:
            return self.write(operand[0], kind)
        if operand == "_":
            return self.read(0, kind)
        if kind in INTEGERS and kind != "pred":
            kind = f"{kind[0]}{operand.bits}"
        return _view(self.block.register(operand), kind)

    def predicate(self, operand: Operand) -> Callable[[], Mask]:
        if isinstance(operand, Negated):
            return self.read(operand.predicate, "pred").__invert__
        value = self.read(operand, "pred")
        return lambda: value

    def address(self, operand: Address, space: str) -> Callable[[np.ndarray], np.ndarray]:
        """A function from threads to their addresses in `space`."""
        base, offset, _ = operand
        if space == "shared" or (isinstance(base, Register) and base.bits == 32):
            narrow, step = self.read(base, "u32"), np.uint32(offset % 2**32)
            return lambda threads: (narrow[threads] + step).astype(np.int64)
        if space == "generic" and isinstance(base, Variable):
            offset += WINDOWS.get(base.space, 0)
        wide = self.read(base, "s64")
        return lambda threads: wide[threads] + offset

    # Steps

    def compute(self, function: Function, result: str, *sources: str) -> Step:
        """The first operand becomes a function of the others, which have the types `sources`."""
        if len(self.operands) != 1 + len(sources):
            raise UnmodelledError(f"`{self.name}` with {len(self.operands)} operands")
        target = self.write(self.operands[0], result)
        values = list(map(self.read, self.operands[1:], sources))
        return lambda mask: np.copyto(target, function(*values), "unsafe", mask)

    def aligned(self, action: Callable[[Mask], object], span: int = WARP) -> Step:
        """A step that whole warps, or warpgroups, take together."""
        self.ignore("sync", "aligned")
        scheduler = self.block.scheduler
        team = "warp" if span == WARP else "warpgroup"

        def run(mask: Mask) -> None:
            if np.count_nonzero(mask) % span:
                raise KernelError(f"it needs a whole {team}, and some of its threads have exited")
            action(mask)

        return scheduler.gated(
            self.pc,
            lambda mask: scheduler.converged(mask, span),
            run,
            lambda warp: f"the rest of their {team}",
        )


def _view(storage: np.ndarray, kind: str) -> np.ndarray:
    """The low bits of each element."""
    dtype = DTYPES[kind]
    if storage.itemsize < dtype.itemsize:
        return storage.astype(dtype)
    pieces = storage.view(dtype).reshape(len(storage), -1).T
    return pieces[:2] if kind.endswith("x2") else pieces[0]
