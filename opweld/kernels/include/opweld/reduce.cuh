// Reductions across the threads that share a row. Their order is fixed, so results repeat bit
// for bit.
#pragma once

#include "opweld/vec.cuh"

namespace opweld {

constexpr int kWarpSize = 32;
constexpr Word kWholeWarp = 0xffffffffu;

inline float infinity() { return __int_as_float(0x7f800000); }

constexpr Index kLargestIndex = 0x7fffffffffffffff;

struct Sum {
  template <class T = float>
  static T identity() {
    return -T(0);  // Adding it changes nothing, not even a sign.
  }
  template <class T>
  static T combine(T a, T b) {
    return a + b;
  }
};

// A NaN spreads, as it does in a sum.
struct Max {
  template <class T = float>
  static T identity() {
    return kSame<T, Index> ? T(-kLargestIndex - 1) : T(-infinity());
  }
  static float combine(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
  }
  static double combine(double a, double b) { return a > b || a != a ? a : b; }
  static int combine(int a, int b) { return max(a, b); }
  static Index combine(Index a, Index b) { return max(a, b); }
};

struct Min {
  template <class T = float>
  static T identity() {
    return kSame<T, Index> ? T(kLargestIndex) : T(infinity());
  }
  static float combine(float a, float b) {
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
  }
  static double combine(double a, double b) { return a < b || a != a ? a : b; }
  static int combine(int a, int b) { return min(a, b); }
  static Index combine(Index a, Index b) { return min(a, b); }
};

// Folds a vector pairwise: the chains are short, and so is the growth of rounding error.
template <class Op, class T, int N>
T fold(Vec<T, N> v) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < step; ++i) {
      v[i] = Op::combine(v[i], v[i + step]);
    }
  }
  return v[0];
}

// Reduces each position over aligned groups of kLanes threads. The lanes in `mask` must call it.
template <class Op, int kLanes, class T, int M>
Vec<T, M> reduce_in_warp(Vec<T, M> v, Word mask = kWholeWarp) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      v[m] = Op::combine(v[m], __shfl_xor_sync(mask, v[m], step));
    }
  }
  return v;
}

// Reduces over each of a block's kGroups groups of kLanes threads; every thread gets the result.
// Groups wait only for themselves, so the rows of one block overlap their loads and arithmetic.
template <int kLanes, int kGroups>
class GroupReducer {
 public:
  // Leaves out of later reductions the lanes that pass false.
  void keep_only(bool staying) { mask_ = __ballot_sync(mask_, staying); }

  // Lets the groups of one warp go their own ways.
  void leave_warp() {
    if constexpr (kLanes < kWarpSize) {
      mask_ = ((1u << kLanes) - 1) << (threadIdx.x % kWarpSize / kLanes * kLanes);
    }
  }

  template <class Op, class T, int M>
  Vec<T, M> reduce(Vec<T, M> v) {
    if constexpr (kLanes <= kWarpSize) {
      return reduce_in_warp<Op, kLanes>(v, mask_);
    } else if constexpr (sizeof(v) > sizeof(uint4)) {  // More than the buffer holds at once.
      constexpr int kFirst = sizeof(uint4) / sizeof(T);
      const auto first = reduce<Op>(generate<kFirst>([&](int m) { return v[m]; }));
      const auto rest = reduce<Op>(generate<M - kFirst>([&](int m) { return v[kFirst + m]; }));
      return generate<M>([&](int m) { return m < kFirst ? first[m] : rest[m - kFirst]; });
    } else {
      const int group = kGroups == 1 ? 0 : threadIdx.x / kLanes;
      const int lane = threadIdx.x % kWarpSize;
      Vec<T, M>* partials = reinterpret_cast<Vec<T, M>*>(exchange(turn_ ^= 1, group));
      v = reduce_in_warp<Op, kWarpSize>(v);
      if (lane == 0) {
        partials[threadIdx.x / kWarpSize - group * kWarps] = v;
      }
      wait_for_group(group);
      if constexpr (kWarps <= kMostWarpsReadInTurn) {
        v = partials[0];
#pragma unroll
        for (int warp = 1; warp < kWarps; ++warp) {
          v = map([](T a, T b) { return Op::combine(a, b); }, v, partials[warp]);
        }
        return v;
      } else {
        v = generate<M>(
            [&](int m) { return lane < kWarps ? partials[lane][m] : Op::template identity<T>(); });
        return reduce_in_warp<Op, kWarpSize>(v);
      }
    }
  }

 private:
  static constexpr int kWarps = kLanes / kWarpSize;
  static constexpr int kMostWarpsReadInTurn = 8;
  static constexpr int kNamedBarriers = 15;  // Barrier 0 is __syncthreads'.

  // Every reduction of a kernel shares this, so its size is known to the plan: at most 1 KiB. Two
  // buffers, used in turn, need only one barrier for each reduction.
  static uint4* exchange(int turn, int group) {
    __shared__ uint4 buffers[2][kGroups][kWarps];
    return buffers[turn][group];
  }

  static void wait_for_group(int group) {
    static_assert(kGroups <= kNamedBarriers);
    if constexpr (kGroups == 1) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" : : "r"(group + 1), "n"(kLanes) : "memory");
    }
  }

  Word mask_ = kWholeWarp;
  int turn_ = 0;
};

}  // namespace opweld
