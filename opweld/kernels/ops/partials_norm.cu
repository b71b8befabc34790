// The norm that follows `decoder_partials`. A step has so few tokens that its time is one thread's
// chain of instructions. So a block takes one token, with as many threads as it has columns for.
#include "decoder_norm_partials.cuh"
#include "opweld/launch.cuh"
#include "opweld/packed.cuh"
#include "opweld/reduce.cuh"

using namespace opweld;

constexpr int kTerms = 4;

template <class V>
void decoder_norm_partials(const DecoderNormPartialsParams<V>& p) {
  using T = typename V::residual::Element;
  using NormType = decltype(p.norm_type);
  const int width = p.sizes.E.value;
  const float share = 1.0f / width;
  const Index row = Index(blockIdx.x) * width;
  const auto own = [](int chunk) { return int(chunk * V::kThreads + threadIdx.x) * 4; };
  // A thread past the row's end reads its last columns, so that no load is under a condition.
  const auto read = [&]<class Tensor>(const Tensor& tensor, Index offset, float absent = 0) {
    return generate<V::kChunks>([&](int chunk) {
      if constexpr (Tensor::kPresent) {
        const auto* const address = tensor.data + offset + min(own(chunk), width - 4);
        return unpack(load_aligned<4, Reuse::kOnce>(address));
      } else {
        return generate<4>([&](int) { return absent; });
      }
    });
  };
  GroupReducer<V::kThreads, 1> reducer;
  const auto mean = [&](const auto& values) {
    Vec<float, 1> sum = {};
#pragma unroll
    for (int chunk = 0; chunk < V::kChunks; ++chunk) {
      sum[0] += own(chunk) < width ? fold<Sum>(values[chunk]) : 0;
    }
    return reducer.template reduce<Sum>(sum)[0] * share;
  };

  follow_previous_kernel();
  const auto terms =
      generate<kTerms>([&](int term) { return read(p.partials, kTerms * row + term * width); });
  const auto residual = read(p.residual, row), bias = read(p.bias, 0, -0.0f);
  const auto scale = read(p.scale, 0, 1), shift = read(p.shift, 0, -0.0f);
  float is_real = 1;
  if constexpr (kPresent<typename V::is_real>) {
    is_real = p.is_real.data[blockIdx.x];
  }
  const auto total = (terms[0] + terms[1]) + (terms[2] + terms[3]) + bias + residual;
  auto unit = p.norm_type == NormType::kLayernorm ? total - mean(total) : total;
  if (p.norm_type != NormType::kNone) {
    unit = unit * rsqrtf(mean(unit * unit) + float(p.epsilon));
  }
  const auto y = unit * scale + shift;
#pragma unroll
  for (int chunk = 0; chunk < V::kChunks; ++chunk) {
    const auto store = [&](T* output, const auto& values) {
      store_aligned(output + row + own(chunk),
                    pack<T>(where(is_real == 0, 0.0f, values[chunk] * is_real)));
    };
    if (own(chunk) < width) {
      store(p.y.data, y);
      store(p.h.data, total);
    }
  }
}
