"""The kinds of array, behind one interface."""

import copy
import functools
import importlib.util

import numpy as np
import pytest
import torch

import opweld
from opweld.testing import emulation
from opweld.testing.compiling import has_compiler
from opweld.testing.emulator import Array, EmulatedGpu

GPU_NAMES = ["cupy", "torch-cuda"]
NAMES = ["numpy", "torch-cpu", *GPU_NAMES]
HAS_GPU = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None
GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and CuPy")]

needs_nvrtc = pytest.mark.skipif(not has_compiler(), reason="needs NVRTC")


def parameters(names, quick=False):
    """A test on the emulator compiles its kernels, so it is slow unless said to be `quick`."""
    marks = dict.fromkeys(GPU_NAMES, GPU_MARKS)
    marks["emulated"] = [needs_nvrtc] if quick else [needs_nvrtc, pytest.mark.slow]
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@functools.cache
def get(name):
    if name.startswith("torch"):
        return Torch(name.removeprefix("torch-"))
    if name == "emulated":
        return Emulated(emulation.DEVICE)
    return Cupy() if name == "cupy" else Numpy()


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


class Numpy:
    on_gpu = False
    seed = staticmethod(opweld.manual_seed)

    def array(self, host):
        return np.array(host)

    def host(self, array):
        return np.asarray(array)

    def arrays(self, arguments):
        return {k: self.array(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}

    def call(self, op, **arguments):
        """Call with NumPy arrays, and get NumPy arrays."""
        result = op(**self.arrays(arguments))
        return tuple(map(self.host, result)) if isinstance(result, tuple) else self.host(result)

    def differentiate(self, op, arguments, output_grads):
        """The outputs and the gradients, on the host, from arrays of this backend."""
        result, pullback = opweld.vjp(op, **arguments)
        grads = pullback(*output_grads)
        return [*map(self.host, as_tuple(result))], {k: self.host(v) for k, v in grads.items()}

    def broadcast(self, array, shape):
        return np.broadcast_to(array, shape)

    def permute(self, array, axes):
        return array.transpose(axes)


class Cupy(Numpy):
    on_gpu = True

    def __init__(self):
        self.cupy = importlib.import_module("cupy")

    def array(self, host):
        host = np.array(host, order="C")
        if host.dtype.name.startswith("float8"):  # CuPy only views bytes as these.
            return self.cupy.asarray(host.view(np.uint8)).view(host.dtype)
        return self.cupy.asarray(host)

    def host(self, array):
        return array.get()

    def broadcast(self, array, shape):
        return self.cupy.broadcast_to(array, shape)


class Emulated(Numpy):
    on_gpu = True

    def __init__(self, device, reverse=False, count_conflicts=False):
        self.gpu = EmulatedGpu(device, reverse, count_conflicts)
        self.device, self.index, self.stream = device, self.gpu.index, self.gpu.stream

    def array(self, host):
        return Array.of(self.index, np.asarray(host))

    def keeping_layouts(self):
        """The same card, whose arrays keep the strides and alignment that they had on the host."""
        other = copy.copy(self)
        other.array = functools.partial(Array.mirroring, self.index)
        return other

    def host(self, array):
        return array.get()

    def broadcast(self, array, shape):
        return array.broadcast_to(shape)


class Torch(Numpy):
    seed = staticmethod(torch.manual_seed)

    def __init__(self, device):
        self.device = device
        self.on_gpu = device == "cuda"

    def array(self, host):
        host = np.array(host, order="C")
        bits = torch.from_numpy(host.view(f"i{host.itemsize}"))
        return bits.view(getattr(torch, host.dtype.name)).to(self.device)

    def host(self, array):
        bits = array.detach().cpu().view(getattr(torch, f"int{8 * array.itemsize}"))
        return bits.numpy().view(str(array.dtype).removeprefix("torch."))

    def differentiate(self, op, arguments, output_grads):
        leaves = {
            name: value.detach().requires_grad_()
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        outputs = as_tuple(op(**{**arguments, **leaves}))
        used = [(y, dy) for y, dy in zip(outputs, output_grads, strict=True) if dy is not None]
        grads = torch.autograd.grad(
            [y for y, _ in used], [*leaves.values()], [g for _, g in used], materialize_grads=True
        )
        return [*map(self.host, outputs)], dict(zip(leaves, map(self.host, grads), strict=True))

    def broadcast(self, array, shape):
        return array.expand(shape)

    def permute(self, array, axes):
        return array.permute(axes)
