// Programmatic dependent launch. From compute capability 9.0 on, a kernel's blocks may be placed
// while the kernel before it still runs, which hides the latency of the launch.
#pragma once

namespace opweld {

// Waits until that kernel has ended and its writes can be seen. Every block calls this before it
// exits, and before it touches global memory other than by a prefetch.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  // The compilers move read-only loads above a wait, but not above a loop. Grids have one row, so
  // this loop runs once.
  unsigned rows;
  do {
    asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.y;" : "=r"(rows) : : "memory");
  } while (rows == 2);
#endif
}

// The next kernel's blocks are placed once every block of this one has called this, or exited.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An entry point begins with this, unless its launch has `waits_itself`.
inline void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace opweld
