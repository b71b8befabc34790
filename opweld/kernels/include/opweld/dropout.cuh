// Dropout on rows. Element e of the contiguous tensor takes 16 bits of draw e / 8, so the mask
// depends on no layout, tile or dtype. kernels/dropout.py draws the same mask.
#pragma once

#include "opweld/math.cuh"
#include "opweld/philox.cuh"
#include "opweld/tile.cuh"

namespace opweld {

// Multiplies by `scale` what a random draw keeps, and gives zero for the rest.
template <class Tile>
class RandomDropout {
 public:
  using Acc = typename Tile::Acc;

  RandomDropout(const RandomState& state, double rate, Acc scale, int stream)
      : philox_(state),
        bound_(min(__double2uint_rn((1 - rate) * kLevels), kLevels - 1) << 16),
        scale_(scale),
        keeps_all_(rate == 0),
        first_draw_(DoubleWord(stream) << kStreamShift) {}

  Vec<Acc, Tile::kVector> operator()(const Chunk<Tile>& c,
                                     const Vec<Acc, Tile::kVector>& values) const {
    return where(keep<Tile::kVector>(c.element), values * scale_, Acc(0));
  }

  // For one element of the contiguous tensor.
  Acc at(Index element, Acc value) const { return keep<1>(element)[0] ? value * scale_ : 0; }

 private:
  static constexpr Word kLevels = 1 << 16;
  static constexpr int kElementsPerDraw = 8;
  static constexpr int kStreamShift = 48;

  // Whether each of N elements is kept. The first is a multiple of N.
  template <int N>
  Vec<bool, N> keep(DoubleWord element) const {
    Vec<Word, 4> bits = philox_(first_draw_ | element / kElementsPerDraw);
    // A short chunk is only part of a draw.
    if (N <= 4 && (element & 4)) {
      bits = {bits[2], bits[3]};
    }
    if (N <= 2 && (element & 2)) {
      bits = {bits[1]};
    }
    if (N == 1 && (element & 1)) {
      bits = {bits[0] >> 16};
    }
    // With the bound in the high half, the low half of a word cannot change the comparison.
    return generate<N>(
        [&](int i) { return (i % 2 ? bits[i / 2] : bits[i / 2] << 16) < bound_ || keeps_all_; });
  }

  Philox<> philox_;
  Word bound_;
  Acc scale_;
  bool keeps_all_;  // Another dropout of the same op draws, and this one's rate is 0.
  DoubleWord first_draw_;
};

// Stands in for it in a call that draws nothing.
template <class Tile>
struct NoDropout {
  typename Tile::Acc scale;

  auto operator()(const Chunk<Tile>&, const auto& values) const { return values * scale; }
  auto at(Index, typename Tile::Acc value) const { return value * scale; }
};

// Dropout as a function of (chunk, values). It is linear, so it is its own gradient.
// kUpscale chooses `upscale_in_train`, and otherwise `downscale_in_infer`. Each dropout within
// one op takes its own `stream`.
template <class Tile, bool kUpscale = true, class Params>
auto make_dropout(const Params& p, double rate, int stream = 0) {
  using Acc = typename Tile::Acc;
  if constexpr (Params::kRandom) {
    return RandomDropout<Tile>(p.rng, rate, kUpscale ? Math<Acc>::reciprocal(1 - rate) : 1, stream);
  } else {
    return NoDropout<Tile>{kUpscale ? 1 : Acc(1 - rate)};
  }
}

// The same, for an op with the attributes `dropout_rate` and `mode`.
template <class Tile, class Params>
auto make_dropout(const Params& p) {
  using Mode = decltype(Params::mode);
  return make_dropout<Tile, Params::mode == Mode::kUpscaleInTrain>(p, p.dropout_rate);
}

}  // namespace opweld
