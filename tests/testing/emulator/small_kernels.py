"""Compile and launch small kernels that test the emulator itself."""

from pathlib import Path

import numpy as np
import pytest

from opweld.runtime.cuda import nvrtc
from opweld.runtime.plan import Unit
from opweld.testing.emulator.arrays import Array
from opweld.testing.emulator.gpu import kernels_of
from opweld.testing.emulator.kernel import Stream
from support.planning import H100

_HERE = Path(__file__).parent


def require_nvrtc():
    try:
        nvrtc.version()
    except ImportError:
        pytest.skip("needs NVRTC")


def array(host):
    return Array.of(0, np.asarray(host))


def launch(source, name, *arguments, blocks=1, threads=64, shared_bytes=0, **stream):
    """Run a kernel of a `.cu` file in this folder. Arrays are passed as pointers."""
    require_nvrtc()
    unit = Unit(Path(source).stem, f'#include "{source}"\n', (_HERE,), 90, specific=True)
    (kernel,) = kernels_of(unit, (name,))
    values = [
        np.uint64(argument.address) if isinstance(argument, Array) else argument
        for argument in arguments
    ]
    grid = blocks, threads, shared_bytes
    kernel.launch(grid, [value.tobytes() for value in values], Stream(H100.shared_bytes, **stream))


def mistakes(source):
    """The number of each name in the file's `enum Mistake`."""
    names = (_HERE / source).read_text().partition("enum Mistake {")[2].partition("}")[0]
    return {name: np.int32(i) for i, name in enumerate(names.replace(",", " ").split())}
