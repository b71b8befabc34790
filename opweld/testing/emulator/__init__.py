"""A GPU on the CPU: it runs the PTX of the real kernels, and checks them as it goes.

An op takes an `Array` of an `EmulatedGpu` as it takes any framework's, through the same planner and
launch code. A `KernelError` names the source line and the instruction of:

- an access that is misaligned or out of bounds, and a store into an op's input;
- a race on shared memory, or a use of it that does not wait for a `cp.async`, a bulk copy or a
  `wgmma`, or that lacks a `fence.proxy.async`;
- a use of a `wgmma`'s accumulators before its wait;
- a deadlock, or a loop that does not end.

Memory that nothing has written holds NaNs. Not modelled: time, clusters, races on global memory,
the last bits of approximate instructions and of tensor cores' sums, and all that the assembler
decides, such as registers and spills.
"""

from .arrays import Array
from .faults import KernelError, UnmodelledError
from .framework import FRAMEWORK
from .gpu import EmulatedGpu

__all__ = ["FRAMEWORK", "Array", "EmulatedGpu", "KernelError", "UnmodelledError"]
