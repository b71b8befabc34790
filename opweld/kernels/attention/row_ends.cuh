// What happens once for each query: its sink, its statistics, and their gradients.
#pragma once

#include "dropout.cuh"
#include "sequences.cuh"

namespace opweld::attention {

// What turns a row's sum of weighted values into its output. A row that saw nothing gives zeros.
template <class Sums, class Acc>
Sums normalizer(const Sums& row_sum, Acc gain) {
  return where(row_sum == 0, Acc(0), gain / row_sum);
}

// A query's softmax, once it has met every key.
template <class Acc>
struct RowEnd {
  Acc max;
  Acc sum;

  // Takes in the head's sink. Gives the factor that makes the output of the weighted values.
  template <class Params, class Arguments>
  Acc close(const Params& p, const Arguments& a, Word head, const Sequence& sequence) {
    Acc decay = 1;
    if constexpr (Config<Params>::kHasSinks) {
      const Acc sink = widen(matrix(p.sinks, a.sinks, head)(0));
      const Acc top = Max::combine(max, sink);
      const Acc base = top == -infinity() ? 0 : top;
      decay = exp(max - base);
      *this = {top, sum * decay + exp(sink - base)};
    }
    return sequence.is_sound ? decay * normalizer(sum, dropout_gain<Acc>(p)) : not_a_number();
  }

  template <class Params>
  void store(const Params& p, Index flat) const {
    if constexpr (Config<Params>::kHasStatistics) {
      p.row_max.data[flat] = max;
      p.row_sum.data[flat] = sum;
    }
    if constexpr (Config<Params>::kHasLse) {
      p.lse.data[flat] = max + log(sum);
    }
  }
};

// A score's gradient is its weight times (the weight's gradient - delta). This gives delta, from
// the sum of out * out_grad.
template <class Params, class Arguments, class Acc>
Acc delta_of(const Params& p, const Arguments& a, Word head, int row, Acc dot) {
  const Acc delta = Config<Params>::kHasOutGrad ? dot : 0;
  if constexpr (Config<Params>::kHasLse) {
    const bool sees_some = matrix(p.row_sum, a.row_sum, head)(row) != 0;
    return sees_some ? delta - matrix(p.lse_grad, a.lse_grad, head)(row) : 0;
  } else {
    return delta;
  }
}

constexpr int kSinkThreads = 256;

// A block for each sink, once the deltas are known. It sums in a fixed order.
template <class Params, class Arguments>
void sink_gradient(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  const Acc sink = widen(matrix(p.sinks, a.sinks, blockIdx.x)(0));
  Vec<double, 1> sum = {};
  for (Index i = threadIdx.x; i < a.sinks_grad.members * a.queries; i += kSinkThreads) {
    const Word head = a.all_queries.quotient(i) * gridDim.x + blockIdx.x;
    const int row = a.all_queries.remainder(i);
    const Acc row_sum = matrix(p.row_sum, a.row_sum, head)(row);
    const Acc weight = exp(sink - matrix(p.row_max, a.row_max, head)(row)) / row_sum;
    sum[0] -= row_sum == 0 ? 0 : weight * scratch<Acc>(p, a.deltas_offset)[head * a.queries + row];
  }
  double* const sums = dynamic_shared<double>();
  sum = reduce_in_warp<Sum, kWarpSize>(sum);
  if (lane_index() == 0) {
    sums[threadIdx.x / kWarpSize] = sum[0];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    const Acc total = fold<Sum>(generate<kSinkThreads / kWarpSize>([&](int i) { return sums[i]; }));
    p.sinks_grad.data[blockIdx.x] = narrow<typename decltype(p.sinks_grad)::Element>(total);
  }
}

}  // namespace opweld::attention
