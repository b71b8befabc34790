"""What stops a kernel, and where in its sources."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int
    inlined_at: Location | None = None

    def outwards(self) -> Iterator[Location]:
        """This place, and then each call that it was inlined into."""
        yield self
        if self.inlined_at:
            yield from self.inlined_at.outwards()

    def __str__(self) -> str:
        places = (place for place in self.outwards() if not place.file.endswith(">"))
        return " <- ".join(f"{PurePath(place.file).name}:{place.line}" for place in places)


class KernelError(Exception):
    """The kernel did something that is wrong on a GPU, or that may be."""

    def __init__(self, reason: str, *locations: Location) -> None:
        super().__init__(reason)
        self.reason, self.locations = reason, locations
        self.launch = ""
        """The function and the block."""
        self.details: list[str] = []

    def __str__(self) -> str:
        headline = f"{self.launch}: {self.reason}" if self.launch else self.reason
        return "\n  ".join([headline, *self.details])


class UnmodelledError(KernelError):
    """The kernel may well be right, but the emulator does not know what it asks for."""
