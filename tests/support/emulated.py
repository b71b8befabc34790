"""An emulated GPU, behind the interface of `support.backends`."""

import numpy as np

from opweld.testing.emulator.arrays import Array
from opweld.testing.emulator.gpu import EmulatedGpu
from support import backends


class Emulated(backends.Numpy):
    on_gpu = True

    def __init__(self, device, reverse=False, count_conflicts=False):
        self.gpu = EmulatedGpu(device, reverse, count_conflicts)
        self.device, self.index, self.stream = device, self.gpu.index, self.gpu.stream

    def array(self, host):
        return Array.of(self.index, np.asarray(host))

    def host(self, array):
        return array.get()

    def broadcast(self, array, shape):
        return array.broadcast_to(shape)
