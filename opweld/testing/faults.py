"""What a check raises, and how an exception from a library's own code becomes that."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..runtime.cuda.driver import DriverError
from ..runtime.cuda.nvrtc import CompileError
from ..runtime.spec import OpSpec
from .emulator import KernelError, UnmodelledError

_LOG_LINE = re.compile(r"(.+?)\((\d+)\): (?:catastrophic )?error(?: #[\w-]+)?: (.*)")
_INSTANTIATION = re.compile(r"at line (\d+) of (.+?)\s*$")
_MAX_COMPILE_ERRORS = 5


class Fault(AssertionError):
    """An op failed a check."""

    def __init__(self, check: str, message: str, *, shrinks: bool = True) -> None:
        super().__init__(f"{check}: {message}")
        self.check = check
        self.shrinks = shrinks
        """Whether a smaller call would say more."""


class GpuLostError(Fault):
    """A kernel crashed, and this process can use the GPU no more."""


class NotRunError(Exception):
    """A kernel cannot be run here, for the reason in the message. That is no fault of the op's."""


@contextmanager
def blamed_on(check: str, op: OpSpec) -> Iterator[None]:
    """Turn whatever an op's body raises into a `Fault`, located in its library."""
    try:
        yield
    except (Fault, NotRunError):
        raise
    except Exception as error:
        library = op.generated_folder.resolve().parent
        if isinstance(error, CompileError):
            raise Fault("compile", compile_errors(str(error), library), shrinks=False) from None
        if isinstance(error, UnmodelledError):
            raise NotRunError(
                f"{_place_of(error, library)[0]}the emulator lacks {error.reason}"
            ) from None
        if isinstance(error, KernelError):
            place, line = _place_of(error, library)
            headline, _, details = str(error).partition("\n")
            parts = filter(None, (f"{place}{headline}", line, details))
            raise Fault("kernel", "\n".join(parts)) from None
        if re.search("(?i)illegal|misaligned_?address|launch_?fail", str(error)) and (
            isinstance(error, DriverError) or type(error).__module__.startswith("cupy")
        ):
            raise GpuLostError(check, f"`{op.name}` crashed: {error}", shrinks=False) from None
        place = ""
        if isinstance(error, SyntaxError):
            place = f"{shown(Path(error.filename or ''))}:{error.lineno}: "
        else:
            for frame in traceback.extract_tb(error.__traceback__):
                if is_own(path := Path(frame.filename), library):
                    place = f"{shown(path)}:{frame.lineno}: "
        raise Fault(check, f"{place}{type(error).__name__}: {error}") from error


def compile_errors(log: str, library: Path) -> str:
    """NVRTC's errors as `file:line`. One in a header goes to the library's line behind it."""
    headline, *lines = log.splitlines()
    starts = [i for i, line in enumerate(lines) if _LOG_LINE.match(line)]
    found: dict[str, None] = {}
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        match = _LOG_LINE.match(lines[start])
        assert match is not None
        places = [(Path(match[1]), int(match[2]))]
        for line in lines[start + 1 : end]:
            if step := _INSTANTIATION.search(line):
                places.append((Path(step[2]), int(step[1])))
        path, number = next((place for place in places if is_own(place[0], library)), places[0])
        text = f"{shown(path)}:{number}: error: {match[3]}"
        if (path, number) != places[0]:
            text += f" (in {places[0][0].name}:{places[0][1]})"
        if path.is_file():
            text += f"\n{_excerpt(path, number)}"
        else:
            text += "\n      = this is the entry point, which calls each function in the plan"
        found[text] = None
    return "\n".join([headline, *list(found)[:_MAX_COMPILE_ERRORS]]) if found else log


def _place_of(error: KernelError, library: Path) -> tuple[str, str]:
    """`file:line: ` and that line, for the innermost call in the library's own sources."""
    for location in error.locations:
        for file, line, _ in location.outwards():
            if line and is_own(Path(file), library):
                return f"{shown(Path(file))}:{line}: ", _excerpt(Path(file), line)
    return "", ""


def _excerpt(path: Path, number: int) -> str:
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    return f"{number:5} | {''.join(lines[number - 1 : number])}"


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def is_own(path: Path, library: Path) -> bool:
    path = path.resolve()
    if not (path.is_file() and path.is_relative_to(library)):
        return False
    # The built-in library's folder holds the machinery too.
    machinery = Path(__file__).resolve().parents[1]
    folders = ("cli", "codegen", "primitives.py", "runtime", "testing")
    return not any(path.is_relative_to(machinery / folder) for folder in folders)
