// A rotary position embedding. A thread turns kPairs pairs of one head, so it loads two runs of
// kPairs features and needs nothing from its neighbours. Where every input is aligned a run is a
// 16-byte vector, the widest access; otherwise it is one element.
#include "opweld/packed.cuh"
#include "rotary_embedding.cuh"
#include "rotary_embedding_grad.cuh"

using namespace opweld;

template <int N, Reuse kReuse, class Tensor>
auto load_run(const Tensor& tensor, Index row, Index column) {
  const Index stride = N == 1 ? tensor.layout.column_stride : 1;
  return unpack(load_aligned<N, kReuse>(tensor.row(row) + column * stride));
}

template <class T, class Acc, int N>
void store_run(T* address, const Vec<Acc, N>& values) {
  if constexpr (N == 1) {
    store_scalar(address, values[0]);
  } else {
    store_aligned(address, pack<T>(values));
  }
}

// Turns `input` into `output`: forwards if kSign is 1, and backwards if it is -1.
template <int N, int kSign, class Params, class In, class Out>
void turn(const Params& p, const In& input, const Out& output) {
  constexpr bool kHalves = Params::pairs == Params::Choices::pairs::kHalves;
  const Index start = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  const Index row = p.sizes.P.quotient(start);
  if (row >= p.frame.rows) {
    return;
  }
  const Index pair = p.sizes.P.remainder(start);
  const Index position = p.sizes.S.remainder(p.sizes.H.quotient(row));
  const Index first = kHalves ? pair : 2 * pair;
  const Index second = first + (kHalves ? p.sizes.P.value : N);
  using Run = Vec<Accumulator<typename In::Element>, N>;
  Run runs[2] = {load_run<N, Reuse::kAtEnds>(input, row, first),
                 load_run<N, Reuse::kAtEnds>(input, row, second)};
  const Run cos = load_run<N, Reuse::kOften>(p.cos, position, pair);
  const Run sin = load_run<N, Reuse::kOften>(p.sin, position, pair) * kSign;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    auto& a = kHalves ? runs[0][i] : runs[2 * i / N][2 * i % N];
    auto& b = kHalves ? runs[1][i] : runs[(2 * i + 1) / N][(2 * i + 1) % N];
    const auto turned = a * cos[i] - b * sin[i];
    b = b * cos[i] + a * sin[i];
    a = turned;
  }
  store_run(output.data + row * p.frame.width + first, runs[0]);
  store_run(output.data + row * p.frame.width + second, runs[1]);
}

template <class V>
void rotary_embedding(const RotaryEmbeddingParams<V>& p) {
  turn<V::kPairs, 1>(p, p.x, p.y);
}

template <class V>
void rotary_embedding_grad(const RotaryEmbeddingGradParams<V>& p) {
  turn<V::kPairs, -1>(p, p.y_grad, p.x_grad);
}
