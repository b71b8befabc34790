// The heads that share a matrix of keys all add to its gradient. Where there are too few matrices
// to fill the GPU, Config::kSplits divides each one's heads into parts. Each part then leaves
// float32 sums of its own, and a last kernel adds those in a fixed order.
#pragma once

#include "dropout.cuh"

namespace opweld::attention {

// Parts are counted through all the matrices.
template <class Params, class Arguments>
Word head_in_part(const Arguments& a, Word part, int member) {
  if constexpr (Config<Params>::kSplits) {
    const Word first = a.parts.count.remainder(part) * Word(a.parts.members);
    return reader(a.key_readers, a.parts.count.quotient(part), first + member);
  } else {
    return reader(a.key_readers, part, member);
  }
}

// A part's sums for one key: the key's gradient, and then the value's.
template <class Params, class Arguments>
float* partial_key_row(const Params& p, const Arguments& a, Word part, int key, bool for_values) {
  const Index row = part * a.all_keys.value + key;
  return scratch<float>(p, a.parts.offset) + (2 * row + for_values) * Config<Params>::kDepth;
}

// Stores a band at (key, column). Its blocks go kStride columns apart.
template <int kStride = 16, class Params, class Arguments, int N>
void store_partial_keys(const Params& p, const Arguments& a, Word part, int key, int column,
                        bool for_values, const Vec<float, N>& band) {
  unroll<2>([&](int half) {
    if (key + lane_row(half) < a.all_keys.value) {
      float* const row = partial_key_row(p, a, part, key + lane_row(half), for_values);
      unroll<N / 4>([&](int j) {
        *reinterpret_cast<float2*>(row + column + j / 2 * kStride + j % 2 * 8 + lane_column()) = {
            band[4 * j + 2 * half], band[4 * j + 2 * half + 1]};
      });
    }
  });
}

// A thread for each 8 columns of each key.
template <class Params, class Arguments>
void add_partials(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  constexpr Word kChunks = C::kDepth / kChunkColumns;
  const Word index = blockIdx.x * blockDim.x + threadIdx.x;
  const Word key_matrix = a.all_keys.quotient(index / kChunks);
  const int key = a.all_keys.remainder(index / kChunks);
  const int column = index % kChunks * kChunkColumns;
  const int parts = a.parts.count.value;
  const auto add = [&](const auto& grad, const auto& layout, bool for_values, float factor) {
    if (key_matrix < a.parts.matrices && column < (for_values ? C::kValueWidth : C::kWidth)) {
      Vec<float, kChunkColumns> sum = {};
#pragma unroll 4
      for (int i = 0; i < parts; ++i) {
        const float* const row = partial_key_row(p, a, key_matrix * parts + i, key, for_values);
        sum = sum + unpack(load_aligned<kChunkColumns, Reuse::kAtEnds>(row + column));
      }
      auto* const chunk = &matrix(grad, layout, reader(a.key_readers, key_matrix, 0))(key, column);
      store_aligned(chunk, pack<Element<Params>>(sum * factor));
    }
  };
  if constexpr (kPresent<decltype(p.key_grad)>) {
    add(p.key_grad, a.key_grad, false, dropout_gain<float>(p) * float(a.scale));
  }
  if constexpr (kPresent<decltype(p.value_grad)>) {
    add(p.value_grad, a.value_grad, true, dropout_gain<float>(p));
  }
}

}  // namespace opweld::attention
