"""torch's CPU tensors on a GPU that only notes what it is asked to load and to launch."""

import contextlib
import sys

import torch

from opweld.runtime import registry
from opweld.runtime.bounded import BoundedCache
from opweld.runtime.families import Families
from opweld.runtime.frameworks.torch.framework import TorchFramework

from .planning import H100


class RecordingGpu:
    device = H100

    def __init__(self):
        self.units, self.launches = set(), []

    def load(self, unit, entry_points, sizes):
        self.units.add(unit)
        return lambda *launch: self.launches.append((unit, entry_points, *launch))

    def tensor_map(self, description, dtype, address):
        return hash((description, dtype, address)).to_bytes(128, signed=True)


class RecordingTorch(TorchFramework):
    """With `addresses` off, every output has one address, so that two calls can be compared."""

    def __init__(self, addresses=True):
        super().__init__()
        self.card, self.current_device, self.stream = RecordingGpu(), int, int
        self.empty = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
        self.address = self.address if addresses else lambda tensor: 256

    def device(self, tensor):
        return 0

    def gpu(self, index):
        return self.card

    def on_device(self, index):
        return contextlib.nullcontext()


@contextlib.contextmanager
def recording(**options):
    framework, before = RecordingTorch(**options), registry.BY_TYPE.copy()
    registry.BY_TYPE.update(dict.fromkeys([torch.Tensor, torch.nn.Parameter], framework))
    try:
        yield framework.card
    finally:
        registry.BY_TYPE.clear()
        registry.BY_TYPE.update(before)


@contextlib.contextmanager
def frames():
    """The name of each function of opweld that is entered."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "opweld.").startswith("opweld."):
            names.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def forget_plans(op, monkeypatch):
    for name in ("planned", "rebound"):
        monkeypatch.setattr(op, name, BoundedCache(getattr(op, name).capacity))
    monkeypatch.setattr(op, "guarded", ())
    monkeypatch.setattr(op, "families", Families())
