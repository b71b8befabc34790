"""What this machine can run, and what to install for the rest."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import __version__
from ..runtime.cuda import cache, nvrtc
from ..runtime.cuda.driver import library
from ..runtime.plan import MIN_CAPABILITY

_Finding = tuple[str, str, str]
"""A part, its state, and what to do about it."""

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def print_findings() -> None:
    table = Table("Part", "State", "To do", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for finding in _findings():
        table.add_row(*map(Text, finding))
    Console().print(table)


def _findings() -> Iterator[_Finding]:
    cuda, cards = _driver()
    extra = f'pip install ".[cuda{12 if cuda and cuda < 13000 else 13}]"'
    yield "opweld", __version__, ""
    yield "Python", platform.python_version(), ""
    backends = ["NumPy (CPU)"]
    found = {}
    for name, module, advice in (
        ("NumPy", "numpy", "pip install numpy"),
        ("PyTorch", "torch", 'pip install ".[torch]"'),
        ("JAX", "jax", 'pip install ".[jax]"'),
        ("CuPy", "cupy", extra),
    ):
        try:
            found[module] = import_module(module)
            yield name, found[module].__version__, ""
        except Exception as error:  # A broken install can raise anything; that is the finding.
            missing = isinstance(error, ModuleNotFoundError) and error.name == module
            yield name, "not installed" if missing else f"fails to import: {error}", advice
    try:
        yield "NVRTC", ".".join(map(str, nvrtc.version())), ""
        compiles = True
    except ImportError:
        yield "NVRTC", "not installed", extra
        compiles = False
    if cuda:
        yield "Driver", f"CUDA {cuda // 1000}.{cuda % 1000 // 10}", ""
    for name, capability in cards:
        advice = "" if capability >= MIN_CAPABILITY else "kernels need 8.0 or later"
        if compiles and not advice and capability not in nvrtc.capabilities():
            package = "nvidia-cuda-nvrtc" if nvrtc.version()[0] > 12 else "nvidia-cuda-nvrtc-cu12"
            advice = f"this NVRTC does not know the card: pip install --upgrade {package}"
        yield "GPU", f"{name}, compute capability {capability // 10}.{capability % 10}", advice
    if not cards:
        yield "GPU", "none found", "" if cuda else "a GPU needs NVIDIA's driver"
    served = (
        [capability for capability in nvrtc.capabilities() if capability >= MIN_CAPABILITY]
        if compiles
        else []
    )
    on_gpu = "cupy" in found and any(card in served for _, card in cards)
    if "torch" in found:
        backends.append("PyTorch (CPU)")
    if "jax" in found:
        backends.append("JAX (CPU)")
    if on_gpu:
        backends.append("CuPy (GPU)")
        if "torch" in found and found["torch"].cuda.is_available():
            backends.append("PyTorch (GPU)")
        if "jax" in found and _jax_has_cuda(found["jax"]):
            backends.append("JAX (GPU)")
    yield "Kernel cache", str(cache.folder()), ""
    yield "Backends", ", ".join(backends), ""


def _jax_has_cuda(jax: ModuleType) -> bool:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def _driver() -> tuple[int, list[tuple[str, int]]]:
    """The driver's CUDA version and its cards. Asked directly: CuPy may be what is missing."""
    try:
        driver = library()
    except OSError:
        return 0, []

    def ask(function: str, *args: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *args)
        return answer.value

    cards = []
    for ordinal in range(0 if driver.cuInit(0) else ask("cuDeviceGetCount")):
        device = ask("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major, minor = (
            ask("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES
        )
        cards.append((name.value.decode(), 10 * major + minor))
    return ask("cuDriverGetVersion"), cards
