// The softmax of tensor-core bands: online in the forward, and rebuilt in the backward.
//
// A weight is 2^(score * factor - shift), a multiply-add and an exponential. The shift is a rounded
// product, and its error goes into the exponent. That is under 2^-15 while the shift is below
// kLargestShift. Beyond, as with a mask of -1e9, a slower branch subtracts the maximum first.
// float32 results would show even that error, so with kExact every row takes that branch.
#pragma once

#include "row_ends.cuh"

namespace opweld::attention {

constexpr float kLargestShift = 512;

// What is left to multiply a score by once it is masked.
template <class Params, class Arguments>
float pending_scale(const Arguments& a) {
  return Config<Params>::kScalesFirst ? 1 : float(a.scale);
}

// The softmax so far of a lane's two rows in each band.
//
// Weights are taken against a base that trails the row's maximum by up to kHeadroom powers of two.
// It seldom has to move, so most tiles rescale nothing and exchange nothing between lanes.
//
// An exponential takes 8 cycles, which hide a multiply-add and a sum if those come in between. With
// no mma.sync to mix them with, the assembler puts all of one kind together. kPaces stops that: a
// block's shift takes in 0 times the sum as it stood two blocks before.
template <int kBands, bool kPaces, bool kExact = false>
class OnlineSoftmax {
 public:
  using Rows = Vec<Vec<float, 2>, kBands>;

  explicit OnlineSoftmax(float scale) : scale_(scale), factor_(scale * kLog2E) {}

  // Turns scores into weights. If the base moves, it first calls `rescale` with what the results so
  // far must be multiplied by.
  template <int N, class Rescale>
  void advance(Vec<Vec<float, N>, kBands>& scores, Rescale rescale) {
    bool moves = large_;
    unroll<kBands>([&](int b) {
      max_[b] = max_of_rows(scores[b], max_[b]);
      unroll<2>([&](int half) { moves |= (max_[b][half] - base_[b][half]) * factor_ > kHeadroom; });
    });
    Rows shift;
    if (__any_sync(kWholeWarp, moves)) {
      rescale(catch_up());
      shift = finite_base() * factor_;
      bool large = kExact;
      unroll<2 * kBands>([&](int i) { large |= fabsf(shift[i / 2][i % 2]) > kLargestShift; });
      large_ = __any_sync(kWholeWarp, large);
      if (large_) {
        each(scores, [&](float& score, int b, int i) { score -= finite_base()[b][half_of(i)]; });
        shift = {};
      }
    } else {
      shift = finite_base() * factor_;
    }
    exponentiate(scores, shift);
  }

  // Completes `end`. Gives a last factor for the results.
  Rows finish() {
    const Rows decay = catch_up();
    unroll<kBands>([&](int b) { sum_[b] = reduce_in_warp<Sum, 4>(sum_[b]); });
    max_ = base_ * scale_;
    return decay;
  }

  // As `finish`, but the factor gives the outputs themselves. `close(end, band, half)` is a row's
  // RowEnd::close.
  template <class Close>
  Rows normalize(Close close) {
    Rows factors = finish();
    each(factors, [&](float& factor, int b, int half) {
      RowEnd<float> row = end(b, half);
      factor *= close(row, b, half);
      max_[b][half] = row.max;
      sum_[b][half] = row.sum;
    });
    return factors;
  }

  RowEnd<float> end(int band, int half) const { return {max_[band][half], sum_[band][half]}; }

 private:
  static constexpr float kHeadroom = 6;

  Rows finite_base() const {
    return map([](Vec<float, 2> base) { return where(base == -infinity(), 0.0f, base); }, base_);
  }

  // Moves the base up to the maximum.
  Rows catch_up() {
    const Rows before = base_;
    unroll<kBands>([&](int b) { base_[b] = reduce_in_warp<Max, 4>(max_[b]); });
    Rows decay = (before - finite_base()) * factor_;
    each(decay, [](float& value, int, int) { value = approximate_exp2(value); });
    sum_ = sum_ * decay;
    return decay;
  }

  template <int N>
  void exponentiate(Vec<Vec<float, N>, kBands>& scores, const Rows& shift) {
    Vec<Rows, N / 8> sums;
    unroll<N / 8>([&](int block) {
      unroll<2 * kBands>([&](int row) {
        const int b = row / 2;
        const int half = row % 2;
        const float own = shift[b][half];
        const float paced = kPaces && block >= 2 ? fmaf(0, sums[block - 2][b][half], own) : own;
        const auto weights = generate<4>([&](int j) {
          float& score = scores[b][8 * block + 2 * half + j / 2 * 4 + j % 2];
          return score = approximate_exp2(fmaf(score, factor_, -paced));
        });
        sum_[b][half] += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      });
      sums[block] = sum_;
    });
  }

  // Two chains for each row, so that no instruction waits for the one before.
  template <int N>
  static Vec<float, 2> max_of_rows(const Vec<float, N>& band, Vec<float, 2> start) {
    Vec<float, 4> chains = generate<4>([&](int i) { return band[i]; });
    unroll<N - 4>([&](int i) { chains[i % 4] = Max::combine(chains[i % 4], band[i + 4]); });
    return generate<2>([&](int half) {
      return Max::combine(Max::combine(chains[2 * half], start[half]), chains[2 * half + 1]);
    });
  }

  float scale_;
  float factor_;
  Rows base_ = generate<kBands>([](int) { return Vec<float, 2>{-infinity(), -infinity()}; });
  Rows max_ = base_;  // Over this lane's columns only, as is the sum.
  Rows sum_ = {};
  bool large_ = false;
};

template <class Bands, class Rows>
void scale_rows(Bands& bands, const Rows& factors) {
  each(bands, [&](float& value, int b, int i) { value *= factors[b][half_of(i)]; });
}

// What the backward needs to know of a tile of queries. With kExact, `base` is always the maximum.
template <int kQueries, bool kExact = false>
struct alignas(16) RowFacts {
  float base[kQueries];  // The row's maximum if that is too large to go into the shift, else 0.
  union {
    float shift[kQueries];  // +inf for a row that sees nothing or does not exist.
    float share[kQueries];  // With kExact: the reciprocal of the row's sum, or 0.
  };
  float delta[kQueries];  // The sum of out * out_grad, over the dropout's gain.
  int first_key_tile;     // Of those that the tile sees. Only with Config::kWholeHeads.
  int last_key_tile;

  void set(int row, float row_max, float row_sum, float row_delta) {
    const bool large = row_sum != 0 && (kExact || fabsf(row_max * kLog2E) > kLargestShift);
    base[row] = large ? row_max : 0;
    if constexpr (kExact) {
      share[row] = normalizer(row_sum, 1.0f);
    } else {
      shift[row] = row_sum == 0 ? infinity() : fmaf(large ? 0 : row_max, kLog2E, log2f(row_sum));
    }
    delta[row] = row_delta;
  }

  // A whole warp asks.
  bool has_large_row() const {
    bool large = false;
    unroll<kQueries / kWarpSize>([&](int i) { large |= base[i * kWarpSize + lane_index()] != 0; });
    return __any_sync(kWholeWarp, large);
  }

  // Turns masked scores into the forward's softmax. `row(band, i)` is an element's query.
  template <class Bands, class Row>
  void rebuild(Bands& scores, float scale, bool large, Row row) const {
    if constexpr (kExact) {
      each(scores, [&](float& score, int b, int i) {
        const float below = __fmul_rn(score, scale) - base[row(b, i)];
        score = approximate_exp2((below > 0 ? 0 : below) * kLog2E) * share[row(b, i)];
      });
      return;
    }
    if (large) {
      const float unscale = 1 / scale;
      each(scores, [&](float& score, int b, int i) {
        const float below = __fmul_rn(score, scale) - base[row(b, i)];
        // Another kernel may have rounded the maximum differently.
        score = (below > 0 && base[row(b, i)] != 0 ? 0 : below) * unscale;
      });
    }
    const float factor = scale * kLog2E;
    each(scores, [&](float& score, int b, int i) {
      score = approximate_exp2(fmaf(score, factor, -shift[row(b, i)]));
    });
  }

  // Drops some weights, and turns their gradient into the scores', short of the dropout's gain.
  template <bool kDrops, class Bands, class Keep, class Row>
  void differentiate(Bands& grads, Bands& weights, const Keep& keep, Row row) const {
    each(grads, [&](float& grad, int b, int i) {
      const float weight = weights[b][i];
      if constexpr (kDrops) {
        weights[b][i] = keep[b][i] ? weight : 0;
        grad = fmaf(weights[b][i], grad, -weight * delta[row(b, i)]);
      } else {
        grad = weight * (grad - delta[row(b, i)]);
      }
    });
  }
};

template <class Params>
constexpr bool kIsExact = kSame<Element<Params>, float>;

template <class Params>
using FactsOf = RowFacts<Config<Params>::kQueries, kIsExact<Params>>;

}  // namespace opweld::attention
