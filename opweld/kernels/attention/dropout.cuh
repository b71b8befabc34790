// Attention's dropout. dropout.py beside this draws the same mask.
//
// Scores are cut into blocks of 16 x 16. Each lane of a warp makes one Philox draw for a block, and
// its eight 16-bit halves go to the eight scores that the tensor cores give that lane. The draw's
// index is (the band of 16 queries, counted through all heads; 32 * the block of keys + the lane).
// Philox runs 7 rounds, the fewest that its authors found to pass BigCrush.
//
// The halves are compared as float16 numbers, two to an instruction. That orders the bit patterns
// as well as integers would, but for the NaNs, which are below nothing. So the bound picks out the
// rarer outcome, which never needs them.
#pragma once

#include "opweld/philox.cuh"
#include "problem.cuh"

namespace opweld::attention {

// What the kept weights are multiplied by. If there are none, that is 1.
template <class Acc, class Params>
Acc dropout_gain(const Params& p) {
  if constexpr (Config<Params>::kRandom) {
    const double rate = Config<Params>::dropout_rate(p);
    return rate < 1 ? 1 / Acc(1 - rate) : 1;
  } else {
    return 1;
  }
}

// A bit for each element that a lane holds of a band. The backward has no registers for more.
template <int kBlocks>
struct KeepBits {
  Vec<Word, ceil_div(kBlocks, 4)> words;

  bool operator[](int i) const { return words[i / 32] & 1u << (i / 2 % 16 + i % 2 * 16); }
};

class Dropout {
 public:
  template <class Params, class Arguments>
  Dropout(const Params& p, const Arguments& a)
      : philox_(p.rng), bands_(ceil_div(a.queries, kBandRows)) {
    const double rate = Config<Params>::dropout_rate(p);
    const Word kept = min(__double2uint_rn((1 - rate) * kLevels), kLevels - 1);
    const Word below = min(kept, kLevels - kept);
    bound_ = (below <= kNegatives ? kMinusInfinity - below : below - kNegatives - 1) * 0x10001;
    flip_ = below == kept ? 0 : ~0u;
  }

  // For the block at (query, key): all ones over each weight that is kept.
  Block keep(Word head, int query, int key, int lane = lane_index()) const {
    const Block rare = draw(head, query, key, lane);
    return generate<4>([&](int w) { return rare[w] ^ flip_; });
  }

  // For a band from (query, key) on. With kTransposed, its rows are keys and its columns queries.
  template <int kBlocks, bool kTransposed>
  KeepBits<kBlocks> keep_bits(Word head, int query, int key) const {
    KeepBits<kBlocks> bits = {};
    unroll<kBlocks>([&](int block) {
      const Block rare = draw(head, query + 16 * block * kTransposed,
                              key + 16 * block * !kTransposed, lane_index());
      unroll<4>([&](int w) {
        const int place = 4 * block + (kTransposed ? w % 2 * 2 + w / 2 : w);
        bits.words[place / 16] |= rare[w] & 0x10001 << place % 16;
      });
    });
    // One transposition moves the same bit of every half, and so sixteen 8 x 8 matrices.
    bits.words =
        map([&](Word word) { return (kTransposed ? transpose(word) : word) ^ flip_; }, bits.words);
    return bits;
  }

  bool keeps(Word head, int query, int key) const {
    const Block kept = keep(head, query, key, query % 8 * 4 + key % 8 / 2);
    const Word word = key & 8 ? (query & 8 ? kept[3] : kept[2]) : (query & 8 ? kept[1] : kept[0]);
    return word >> key % 2 * 16 & 1;
  }

 private:
  static constexpr Word kLevels = 1 << 16;
  static constexpr Word kMinusInfinity = 0xfc00;
  static constexpr Word kNegatives = 0x7c00;  // How many patterns are below zero.

  // All ones over each weight that has the rarer outcome.
  Block draw(Word head, int query, int key, int lane) const {
    const Word band = head * bands_ + Word(query) / kBandRows;
    const Block bits = philox_(DoubleWord(band) << 32 | (Word(key) / 16 * kWarpSize | lane));
    return generate<4>([&](int w) {
      Word below;
      asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(below) : "r"(bits[w]), "r"(bound_));
      return below;
    });
  }

  static Word transpose(Word halves) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
    return halves;
  }

  Philox<7> philox_;
  Word bands_;
  Word bound_;
  Word flip_;
};

struct NoDropout {
  template <class Params, class Arguments>
  NoDropout(const Params&, const Arguments&) {}

  Block keep(Word, int, int) const { return {~0u, ~0u, ~0u, ~0u}; }
  bool keeps(Word, int, int) const { return true; }

  template <int kBlocks, bool kTransposed>
  KeepBits<kBlocks> keep_bits(Word, int, int) const {
    return {generate<ceil_div(kBlocks, 4)>([](int) { return ~0u; })};
  }
};

template <class Params>
using DropoutFor = Choose<Config<Params>::kRandom, Dropout, NoDropout>;

inline Block drop(const Block& weights, const Block& keep) {
  return generate<4>([&](int w) { return weights[w] & keep[w]; });
}

inline SplitBlock drop(const SplitBlock& weights, const Block& keep) {
  return generate<kTerms>([&](int term) { return drop(weights[term], keep); });
}

}  // namespace opweld::attention
