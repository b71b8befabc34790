// Kernels that are right, but for the mistake that they are asked to make.

enum Mistake {
  kNone,
  kReadPastTheEnd,
  kWriteBeforeTheStart,
  kMisalign,
  kOverrunShared,
  kSkipBarrier,
  kSkipSecondBarrier,
  kShareOneSlot,
  kMiscountBarrier,
  kSkipWarpBarrier,
  kSkipSecondWarpBarrier,
  kSkipBarrierAfterAtomics,
  kWaitForTooFew,
  kWaitWithoutBarrier,
};

constexpr int kThreads = 64;

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Reverses 64 floats through shared memory, and doubles them on a second trip.
extern "C" __global__ void reverse(const float* x, float* y, Mistake mistake) {
  __shared__ float slots[kThreads];
  const int t = threadIdx.x;
  const char* source = reinterpret_cast<const char*>(x + t + 4 * (mistake == kReadPastTheEnd));
  const float value = *reinterpret_cast<const float*>(source + (mistake == kMisalign));
  slots[mistake == kShareOneSlot ? 0 : t + (mistake == kOverrunShared)] = value;
  if (mistake != kSkipBarrier) {
    asm volatile("bar.sync 1, %0;" : : "r"(mistake == kMiscountBarrier ? 96 : kThreads) : "memory");
  }
  const float opposite = slots[kThreads - 1 - t];
  if (mistake != kSkipSecondBarrier) {
    __syncthreads();
  }
  slots[t] = 2 * opposite;
  y[t - (mistake == kWriteBeforeTheStart)] = slots[t];
}

// Swaps neighbours within each warp, and adds the sum of all 64 floats.
extern "C" __global__ void swap_and_sum(const float* x, float* y, Mistake mistake) {
  __shared__ volatile float slots[kThreads];
  __shared__ float total;
  const int t = threadIdx.x;
  if (t == 0) {
    total = 0;
  }
  __syncthreads();
  slots[t] = x[t];
  if (mistake != kSkipWarpBarrier) {
    __syncwarp();
  }
  const float neighbour = slots[t ^ 1];
  if (mistake != kSkipSecondWarpBarrier) {
    __syncwarp();
  }
  slots[t] = neighbour;
  atomicAdd(&total, neighbour);
  if (mistake != kSkipBarrierAfterAtomics) {
    __syncthreads();
  }
  y[t] = slots[t] + total;
}

// Copies two stages of 64 vectors, the second with only its first float, and adds their reverses.
extern "C" __global__ void pipeline(const float4* x, float4* y, Mistake mistake) {
  __shared__ float4 stages[2][kThreads];
  const int t = threadIdx.x;
  for (int stage = 0; stage < 2; ++stage) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;"
                 :
                 : "r"(shared_address(&stages[stage][t])), "l"(x + t), "r"(stage ? 4 : 16)
                 : "memory");
  }
  asm volatile("cp.async.wait_group 1;" : : : "memory");
  __syncthreads();
  const float4 a = stages[0][kThreads - 1 - t];
  if (mistake != kWaitForTooFew) {
    asm volatile("cp.async.wait_group 0;" : : : "memory");
  }
  if (mistake != kWaitWithoutBarrier) {
    __syncthreads();
  }
  const float4 b = stages[1][kThreads - 1 - t];
  y[t] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

extern "C" __global__ void read_unwritten(float* y) {
  extern __shared__ float unwritten[];
  y[threadIdx.x] = unwritten[threadIdx.x];
}

extern "C" __global__ void stride_through_banks(int stride) {
  extern __shared__ float words[];
  words[threadIdx.x * stride] = 0;
}

// Each block waits for the one before it.
extern "C" __global__ void take_turns(int* turn) {
  while (*static_cast<volatile int*>(turn) != blockIdx.x) {
  }
  atomicAdd(turn, 1);
}

extern "C" __global__ void use_unknown_opcode() { asm volatile("pmevent 1;"); }
