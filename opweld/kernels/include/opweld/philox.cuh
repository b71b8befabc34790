// Philox4x32 (Salmon, Moraes, Dror and Shaw, SC 2011). kernels/philox.py is its twin.
#pragma once

#include "opweld/vec.cuh"

namespace opweld {

// The seed is the key. The offset is the counter's low half, and the draw's index its high half.
template <int kRounds = 10>
class Philox {
 public:
  explicit Philox(const RandomState& state)
      : seed_(state.on_device ? __ldg(state.on_device) + state.seed : state.seed),
        offset_(state.on_device ? __ldg(state.on_device + 1) : state.offset) {}

  Vec<Word, 4> operator()(DoubleWord draw) const {
    Vec<Word, 4> counter = {low(offset_), high(offset_), low(draw), high(draw)};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const DoubleWord first = multiply(kMultiplier0, counter[0]);
      const DoubleWord second = multiply(kMultiplier1, counter[2]);
      const Word key0 = low(seed_) + round * kKeyStep0;
      const Word key1 = high(seed_) + round * kKeyStep1;
      counter = {high(second) ^ counter[1] ^ key0, low(second), high(first) ^ counter[3] ^ key1,
                 low(first)};
    }
    return counter;
  }

 private:
  static constexpr Word kMultiplier0 = 0xd2511f53u;
  static constexpr Word kMultiplier1 = 0xcd9e8d57u;
  static constexpr Word kKeyStep0 = 0x9e3779b9u;
  static constexpr Word kKeyStep1 = 0xbb67ae85u;

  static Word low(DoubleWord value) { return static_cast<Word>(value); }
  static Word high(DoubleWord value) { return value >> 32; }

  static DoubleWord multiply(Word a, Word b) {
    DoubleWord product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
  }

  DoubleWord seed_;
  DoubleWord offset_;
};

}  // namespace opweld
