"""Compile CUDA C++ to a cubin with NVRTC. It needs no GPU.

CuPy's own compiler is not used: it adds `-ftz=true`, and its cache key leaves out headers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..plan import Unit

OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--generate-line-info")

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


class CompileError(RuntimeError):
    """NVRTC rejected a source. The message holds its log."""


def headers(unit: Unit) -> dict[Path, bytes]:
    """Every file that the source includes, however indirectly."""
    found: dict[Path, bytes] = {}
    pending: list[tuple[str, Sequence[Path]]] = [(unit.source, unit.include_folders)]
    while pending:
        text, folders = pending.pop()
        for name in _INCLUDE.findall(text):
            path = next((folder / name for folder in folders if (folder / name).is_file()), None)
            if path and (path := path.resolve()) not in found:
                found[path] = path.read_bytes()
                included = found[path].decode("utf-8-sig", "replace")
                pending.append((included, (path.parent, *unit.include_folders)))
    return found


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def capabilities() -> list[int]:
    """The compute capabilities that it can compile for, as in 90."""
    return list(_checked(_nvrtc().nvrtcGetSupportedArchs()))


def compile_unit(unit: Unit, extra_options: Sequence[str] = ()) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    return _compile(unit, extra_options, "CUBIN")


def compile_to_ptx(unit: Unit) -> bytes:
    """The unit before it is assembled."""
    virtual = unit.architecture.replace("sm", "compute")
    return _compile(unit, (), "PTX", virtual)[0].rstrip(b"\0")


def _compile(
    unit: Unit, extra_options: Sequence[str], product: str, architecture: str = ""
) -> tuple[bytes, str]:
    nvrtc = _nvrtc()
    options = [
        f"--gpu-architecture={architecture or unit.architecture}",
        *OPTIONS,
        *(f"--include-path={folder}" for folder in unit.include_folders),
        *unit.options,
        *extra_options,
    ]
    program = _checked(
        nvrtc.nvrtcCreateProgram(unit.source.encode(), f"<{unit.name}>".encode(), 0, [], [])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), list(map(os.fsencode, options))
        )
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{unit.name}: NVRTC failed for {unit.architecture}:\n{text}")
        result = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{product}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{product}")(program, result))
        return bytes(result), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0]!r}")
    return result[-1]


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The library loads on first use.
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "compiling kernels needs NVRTC: install opweld's `cuda13` or `cuda12` extra "
            f"(`opweld doctor` says which). {error}"
        ) from error
    return nvrtc
