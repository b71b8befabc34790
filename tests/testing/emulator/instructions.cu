// Kernels whose results are known without the emulator.

using Word = unsigned;
using Wide = unsigned long long;

__noinline__ int collatz_steps(Word n) {
  int steps = 0;
  for (; n > 1; ++steps) {
    n = n % 2 ? 3 * n + 1 : n / 2;
  }
  return steps;
}

extern "C" __global__ void integers(const Wide* as, const Wide* bs, Wide* results) {
  const Wide a = as[threadIdx.x];
  const Wide b = bs[threadIdx.x];
  const Wide found[] = {
      __umul64hi(a, b),
      Wide(__mul64hi(a, b)),
      Word(int(a) / int(b | 1)),
      Word(int(a) % int(b | 1)),
      Word(int(a) >> b % 32),
      __funnelshift_l(a, a >> 32, b),
      __byte_perm(a, a >> 32, b),
      __brev(a),
      Wide(__clzll(a >> b % 64)),
      Wide(static_cast<signed char>(a)),
      Wide(collatz_steps(a % 64)),
  };
  for (int i = 0; i < sizeof(found) / sizeof(Wide); ++i) {
    results[i * blockDim.x + threadIdx.x] = found[i];
  }
}

// The toolkit builds these from fused and directed roundings, which must all be right.
extern "C" __global__ void functions(const double* xs, double* results) {
  const double x = xs[threadIdx.x];
  const double found[] = {exp(x),
                          log(fabs(x)),
                          sin(1e9 * x),
                          fma(x, x, -__dmul_rn(x, x)),
                          expf(x),
                          __double2float_rd(x),
                          double(__double2int_rz(1e9 * x))};
  for (int i = 0; i < sizeof(found) / sizeof(double); ++i) {
    results[i * blockDim.x + threadIdx.x] = found[i];
  }
}

extern "C" __global__ void collectives(const int* xs, int* results) {
  const int x = xs[threadIdx.x];
  const Word half = threadIdx.x & 16 ? 0xffff0000 : 0xffff;
  const int found[] = {
      __shfl_up_sync(~0u, x, 3, 8),   __shfl_down_sync(~0u, x, 3, 8), __shfl_sync(~0u, x, 5, 16),
      int(__ballot_sync(~0u, x > 0)), __reduce_add_sync(half, x),     __syncthreads_count(x > 0),
  };
  for (int i = 0; i < sizeof(found) / sizeof(int); ++i) {
    results[i * blockDim.x + threadIdx.x] = found[i];
  }
  if (threadIdx.x == 1) {
    printf("thread %d has %.1f\n", threadIdx.x, 0.5 * threadIdx.x);
  }
}

// Each word holds two float16.
extern "C" __global__ void halves(const Word* as, const Word* bs, Word* results) {
  const Word a = as[threadIdx.x];
  const Word b = bs[threadIdx.x];
  Word found[8];
  asm("fma.rn.relu.f16x2 %0, %1, %2, %1;" : "=r"(found[0]) : "r"(a), "r"(b));
  asm("max.f16x2 %0, %1, %2;" : "=r"(found[1]) : "r"(a), "r"(b));
  asm("ex2.approx.f16x2 %0, %1;" : "=r"(found[2]) : "r"(a));
  asm("set.lt.f16x2.f16x2 %0, %1, %2;" : "=r"(found[3]) : "r"(a), "r"(b));
  asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(found[4]) : "r"(a), "r"(b));
  asm("{ .reg .pred p, q; .reg .b16 x, y; setp.lt.f16x2 p|q, %1, %2;"
      "selp.b16 x, 0x3c00, 0, p; selp.b16 y, 0x3c00, 0, q; mov.b32 %0, {x, y}; }"
      : "=r"(found[5])
      : "r"(a), "r"(b));
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(found[6]) : "r"(found[4]), "r"(a), "r"(b));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(found[7]) : "r"(a));
  for (int i = 0; i < 8; ++i) {
    results[i * blockDim.x + threadIdx.x] = found[i];
  }
}

// The first warp hands each vector to the second, which adds it to one of two sums.
extern "C" __global__ void hand_over(const float4* xs, float4* sums) {
  __shared__ float4 handed[32];
  const int lane = threadIdx.x % 32;
  if (threadIdx.x < 32) {
    handed[lane] = xs[lane];
    asm volatile("bar.arrive 1, 64;" : : : "memory");
  } else {
    asm volatile("bar.sync 1, 64;" : : : "memory");
    atomicAdd(sums + lane % 2, handed[lane]);
  }
}

// C[16, 8] = A[16, 16] B[16, 8], all row-major.
extern "C" __global__ void product(const uint4* a, const uint4* b, float2* c) {
  __shared__ uint4 rows[48];
  const int lane = threadIdx.x;
  rows[lane] = a[lane];
  rows[32 + lane % 16] = b[lane % 16];
  __syncwarp();
  const Word start = __cvta_generic_to_shared(rows);
  float2 top;
  float2 bottom;
  asm volatile(
      "{ .reg .b32 a<4>, b<2>;"
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a0, a1, a2, a3}, [%4];"
      "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {b0, b1}, [%5];"
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3},"
      " {a0, a1, a2, a3}, {b0, b1}, {0f00000000, 0f00000000, 0f00000000, 0f00000000}; }"
      : "=f"(top.x), "=f"(top.y), "=f"(bottom.x), "=f"(bottom.y)
      : "r"(start + lane % 16 * 32 + lane / 16 * 16), "r"(start + (32 + lane) * 16)
      : "memory");
  c[lane] = top;
  c[32 + lane] = bottom;
}
