"""A GPU on the CPU: it runs the PTX of the real kernels, and checks them as it goes.

    backend = Emulated(planning.H100._replace(multiprocessors=2))
    y = backend.call(opweld.fused_swiglu, gate=gate, up=up)

A `Fault` names the source line and the instruction of:

- an access that is misaligned or out of bounds, and a store into an op's input;
- a race between warps on shared memory, or a use of it that does not wait for a `cp.async`, a bulk
  copy or a `wgmma`, or that lacks a `fence.proxy.async`;
- a use of a `wgmma`'s accumulators before its wait;
- a deadlock, or a loop that does not end.

Memory that nothing has written holds NaNs. Not modelled: time, clusters, races between the lanes of
one warp or on global memory, the last bits of approximate instructions and of tensor cores' sums,
and all that the assembler decides, such as registers and spills.
"""

from .arrays import Array
from .backend import Emulated
from .faults import Fault, Unmodelled

__all__ = ["Array", "Emulated", "Fault", "Unmodelled"]
