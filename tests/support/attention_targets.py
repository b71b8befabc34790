"""Where attention runs: a kind of array, and on a GPU, real or emulated, a named kernel."""

from typing import Any, NamedTuple

import pytest
import torch

from support import attention, backends
from support.backends import Emulated, needs_nvrtc
from support.planning import H100

NAMES = ["math", "flash", "hopper"]
EMULATED = [f"emulated:{name}" for name in NAMES]
REAL = [f"{array}:{name}" for array in backends.GPU_NAMES for name in NAMES]
KERNELS = [*EMULATED, *REAL]
ALL = ["numpy:auto", "torch-cpu:auto", *KERNELS]


class Target(NamedTuple):
    backend: Any
    name: str

    def run(self, given, dy=None, arrange=None, **more):
        return attention.run(self.backend, given | {"backend": self.name}, dy, arrange, **more)

    def check(self, given, dy=None, arrange=None, **more):
        return attention.check(self.backend, given | {"backend": self.name}, dy, arrange, **more)


def marks_of(target, quick):
    if target in EMULATED:
        return [needs_nvrtc] + [pytest.mark.slow] * (not quick)
    return backends.GPU_MARKS if target.partition(":")[0] in backends.GPU_NAMES else []


def parameters(targets, quick="hopper flash"):
    """With no tensor cores, `math` takes the emulator many more instructions."""
    return [
        pytest.param(target, marks=marks_of(target, target[9:] in quick.split()))
        for target in targets
    ]


def target_of(text):
    array, name = text.split(":")
    if array == "emulated":
        # With few multiprocessors, each persistent block takes several jobs.
        return Target(Emulated(H100._replace(multiprocessors=2)), name)
    if name == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    return Target(backends.get(array), name)


def combinations(cases, quick):
    """Each case on each target. The emulator takes only the `quick` pairs, unless asked for all."""
    return [
        pytest.param(target, case, marks=marks_of(target, f"{case} on {target[9:]}" in quick))
        for case in cases
        for target in ALL
        if target.endswith("flash") or not case.startswith("split float32")
    ]
