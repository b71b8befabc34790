// A product of a few tokens with a large matrix, which is bound by reading that matrix once.
//
// A block makes 16 columns of the output, or their gates too, for up to 8 tokens. Its warps share
// out the depth, and add up their sums at the end in a fixed order. The weights go from memory
// straight into the tensor cores' left operand: the order of a sum's terms is free, so each lane
// takes 8 neighbouring depths of both factors.
#include "decoder_linear.cuh"
#include "opweld/math.cuh"
#include "opweld/mma.cuh"

using namespace opweld;

constexpr int kColumns = 16;
constexpr int kStep = 32;
constexpr int kTokens = 8;

using Depths = Vec<Word, 4>;

// The weights are first to leave the L2 cache. That keeps the other kernels' code and data there.
inline DoubleWord streaming_policy() {
  DoubleWord policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The 8 elements from `depth` on, with zeros past the end.
template <class T>
Depths gather_depths(const T* row, Index stride, int depth, int end) {
  const auto bits = [&](int i) {
    return Word(depth + i < end ? row[(depth + i) * stride].bits : 0);
  };
  return generate<4>([&](int w) { return bits(2 * w) | bits(2 * w + 1) << 16; });
}

// The same by `load(depth)`, which reads all 8. A load under a condition would become a branch,
// which the next load could not pass.
template <class Load>
auto load_depths(int depth, int end, Load load) {
  return map([&](Word word) { return depth < end ? word : 0; }, load(min(depth, end - 8)));
}

// Those of two neighbouring columns, of which the second may not exist. Each load fetches the bytes
// around it too, which other warps or blocks want.
template <class V, class T, class Arguments>
Vec<Depths, 2> load_weights(const T* first, bool has_second, const Arguments& a, int depth) {
  if constexpr (V::kInPairs) {
    const auto pairs = load_depths(depth, a.depth, [&](int from) {
      return generate<8>([&](int i) {
        Word pair;
        asm volatile("ld.global.L1::no_allocate.L2::128B.u32 %0, [%1];"
                     : "=r"(pair)
                     : "l"(first + (from + i) * a.weight.down));
        return pair;
      });
    });
    return generate<2>([&](int half) {
      return generate<4>([&](int w) {
        return __byte_perm(pairs[2 * w], pairs[2 * w + 1], half ? 0x7632 : 0x5410);
      });
    });
  } else {
    return generate<2>([&](int half) {
      const T* const column = first + (half && has_second ? a.weight.across : 0);
      if constexpr (V::kInVectors) {
        return load_depths(depth, a.depth, [&](int from) {
          Depths d;
          asm volatile(
              "ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
              : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
              : "l"(column + from), "l"(streaming_policy()));
          return d;
        });
      } else {
        return gather_depths(column, a.weight.down, depth, a.depth);
      }
    });
  }
}

template <class V, class T, class Arguments>
Depths load_token(const T* token, const Arguments& a, int depth) {
  if constexpr (V::kTokensInVectors) {
    return load_depths(depth, a.depth, [&](int from) {
      const auto packed = load_aligned<8, Reuse::kAtEnds>(token + from);
      return generate<4>([&](int w) { return packed.words[w]; });
    });
  } else {
    return gather_depths(token, a.x.across, depth, a.depth);
  }
}

// Asks the L2 cache for the first depths, while the kernel before this one is still running.
template <class V, class Arguments>
void prefetch_weights(const DecoderLinearParams<V>& p, const Arguments& a) {
#if __CUDA_ARCH__ >= 900
  for (Index run = Index(threadIdx.x) * gridDim.x + blockIdx.x; run < a.ahead.runs;
       run += blockDim.x * gridDim.x) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                 :
                 : "l"(__cvta_generic_to_global(p.weight.data + run * a.ahead.stride)),
                   "r"(int(a.ahead.bytes)), "l"(streaming_policy()));
  }
#endif
}

template <class V, class Arguments>
void decoder_linear(const DecoderLinearParams<V>& p, const Arguments& a) {
  using T = typename V::x::Element;
  constexpr int kHalves = V::kGated ? 2 : 1;
  constexpr int kSpan = V::kSteps * kStep;
  const Index first_column = Index(a.token_groups.quotient(blockIdx.x)) * kColumns;
  const Index first_token = Index(a.token_groups.remainder(blockIdx.x)) * kTokens;
  const Index width = a.width;
  const int warp = warp_index();

  // What lies past the last column or token repeats one that exists, and is not stored.
  const Index own = first_column + 2 * lane_row();
  const Index column = own < width ? own : 0;
  const T* const own_token = p.x.data + min(first_token + lane_row(), a.tokens - 1) * a.x.down;
  Vec<Vec<float, 4>, kHalves> sums = {};
#pragma unroll 1
  for (int first = warp * kSpan; first < a.depth; first += V::kWarps * kSpan) {
    const auto depth = [&](int step) { return first + step * kStep + 4 * lane_column(); };
    const auto weights = generate<V::kSteps * kHalves>([&](int i) {
      const T* const start = p.weight.data + (i % kHalves * width + column) * a.weight.across;
      return load_weights<V>(start, column + 1 < width, a, depth(i / kHalves));
    });
    const auto inputs =
        generate<V::kSteps>([&](int step) { return load_token<V>(own_token, a, depth(step)); });
    unroll<V::kSteps * kHalves * 2>([&](int i) {
      const auto& left = weights[i / 2];
      const Depths& right = inputs[i / 2 / kHalves];
      const int w = i % 2 * 2;
      mma<T>(&sums[i / 2 % kHalves][0], {left[0][w], left[1][w], left[0][w + 1], left[1][w + 1]},
             right[w], right[w + 1]);
    });
  }

  auto* const partial = dynamic_shared<float[kHalves][kTokens][kColumns]>();
  unroll<kHalves * 2>([&](int i) {
    *reinterpret_cast<float2*>(&partial[warp][i / 2][lane_column() + i % 2][2 * lane_row()]) = {
        sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
  });
  __syncthreads();
  const int row = threadIdx.x / kColumns;
  const Index at = first_column + threadIdx.x % kColumns;
  if (row < kTokens && first_token + row < a.tokens && at < width) {
    const auto totals = generate<kHalves>([&](int half) {
      float sum = 0;
      unroll<V::kWarps>([&](int from) { sum += partial[from][half][row][threadIdx.x % kColumns]; });
      if constexpr (kPresent<typename V::bias>) {
        sum += load_scalar(p.bias.data + (half * width + at) * a.bias_stride);
      }
      return sum;
    });
    const float value = Activation<T, DecoderLinearParams<V>::activation>::value(totals[0]);
    store_scalar(p.out.data + (first_token + row) * width + at,
                 V::kGated ? value * totals[kHalves - 1] : value);
  }
}
