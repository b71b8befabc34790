// C[64, 8] = A[64, 64] B[8, 64]^T. A producer warp loads A and B twice into the same buffers, and
// a warpgroup multiplies them each time, so it stores twice the product.

enum Mistake {
  kNone,
  kSkipBarrierAfterInit,
  kExpectTooMuch,
  kExpectTooLittle,
  kSkipWgmmaFence,
  kReleaseEarly,
  kSkipWaitForProduct,
  kSkipProxyFence,
  kOverwriteStoredTile,
  kSkipWaitForStore,
};

struct alignas(64) TensorMap {
  char opaque[128];
};

struct Storage {
  alignas(1024) short a[64][64];
  alignas(1024) short b[8][64];
  alignas(128) float c[64][8];
  long long full;
  long long empty;
};

constexpr int kConsumers = 128;
constexpr int kRounds = 2;

inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline void initialise(long long& barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(shared_address(&barrier)), "r"(count));
}

inline void arrive(long long& barrier, int bytes = 0) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :
               : "r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

inline void wait(long long& barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra again; }"
      :
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
}

inline void load(void* tile, const TensorMap& map, long long& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, 0}], [%2];"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier))
      : "memory");
}

// K-major, with the 128-byte swizzle.
inline unsigned long long describe(const void* tile) {
  return shared_address(tile) >> 4 | 1024ull >> 4 << 32 | 1ull << 62;
}

inline void multiply(float (&d)[4], const void* a, const void* b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(describe(a)), "l"(describe(b)));
}

inline void consume(Storage& s, float* c, Mistake mistake) {
  const int t = threadIdx.x;
  float d[4] = {};
  for (int round = 0; round < kRounds; ++round) {
    wait(s.full, round);
    if (mistake != kSkipWgmmaFence) {
      asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
    }
    for (int k = 0; k < 64; k += 16) {
      multiply(d, &s.a[0][k], &s.b[0][k]);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
    if (mistake != (round ? kSkipWaitForProduct : kReleaseEarly)) {
      asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
    }
    arrive(s.empty);
  }
  for (int i = 0; i < 4; ++i) {
    s.c[t / 32 * 16 + i / 2 * 8 + t % 32 / 4][t % 4 * 2 + i % 2] = d[i];
  }
  if (mistake != kSkipProxyFence) {
    asm volatile("fence.proxy.async;" : : : "memory");
  }
  asm volatile("bar.sync 1, %0;" : : "n"(kConsumers) : "memory");
  if (t == 0) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        "cp.async.bulk.commit_group;"
        :
        : "l"(c), "r"(shared_address(s.c)), "n"(sizeof(s.c))
        : "memory");
    if (mistake == kOverwriteStoredTile) {
      s.c[0][0] = 0;
    }
    if (mistake != kSkipWaitForStore) {
      asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory");
    }
  }
}

extern "C" __global__ void product(Mistake mistake, const __grid_constant__ TensorMap a,
                                   const __grid_constant__ TensorMap b, float* c) {
  __shared__ Storage s;
  if (threadIdx.x == 0) {
    initialise(s.full, 1);
    initialise(s.empty, kConsumers);
  }
  if (mistake != kSkipBarrierAfterInit) {
    __syncthreads();
  }
  if (threadIdx.x < kConsumers) {
    consume(s, c, mistake);
  } else if (threadIdx.x == kConsumers) {
    for (int round = 0; round < kRounds; ++round) {
      wait(s.empty, round ^ 1);
      const int tiles_of_b = 1 + (mistake == kExpectTooMuch) - (mistake == kExpectTooLittle);
      arrive(s.full, sizeof(s.a) + tiles_of_b * sizeof(s.b));
      load(s.a, a, s.full);
      load(s.b, b, s.full);
    }
  }
}
