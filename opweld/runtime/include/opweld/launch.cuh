// Programmatic dependent launch. From compute capability 9.0 on, a kernel's blocks may be placed
// while the kernel before it still runs, which hides the latency of the launch.
#pragma once

namespace opweld {

// Waits until that kernel has ended and its writes can be seen, and lets the next one be placed.
// Every entry point calls this before it touches memory.
inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  // The compilers move read-only loads above a wait, but not above a loop. Grids have one row, so
  // this loop runs once.
  unsigned rows;
  do {
    asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.y;" : "=r"(rows) : : "memory");
  } while (rows == 2);
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace opweld
