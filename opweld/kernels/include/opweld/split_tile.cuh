// float32 on the tensor cores, at float32's accuracy.
//
// A float is exactly the sum of three bfloat16 terms. Of the nine products of two floats' terms,
// six matter. A tile is split once, as it is loaded, into a plane for each term; then the functions
// of mma.cuh serve it as they do a tile of 2-byte elements.
#pragma once

#include "opweld/mma.cuh"

namespace opweld {

constexpr int kTerms = 3;

using SplitBlock = Vec<Block, kTerms>;

// The terms of two floats, largest first. The first is truncated, since rounding could overflow.
inline Vec<Word, kTerms> split_pair(float low, float high) {
  const auto less = [](Word pair, Vec<float, 2> x) {
    return x - unpack(Packed<BFloat16, 2>{pair});
  };
  const Word first = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  const auto rest = less(first, {low, high});
  const Word second = round_pair<BFloat16>(rest[0], rest[1]);
  const auto last = less(second, rest);
  return {first, second, round_pair<BFloat16>(last[0], last[1])};
}

// The terms of eight floats.
inline SplitBlock split(const float* values) {
  SplitBlock terms;
  unroll<4>([&](int w) {
    const auto pair = split_pair(values[2 * w], values[2 * w + 1]);
    unroll<kTerms>([&](int term) { terms[term][w] = pair[term]; });
  });
  return terms;
}

template <int N>
SplitBlock split_block(const Vec<float, N>& band, int block) {
  return split(&band[8 * block]);
}

template <int kRows_, int kColumns_>
struct SplitTile {
  using Plane = SharedTile<kRows_, kColumns_>;

  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kBytes = kTerms * Plane::kBytes;

  Word start;

  Word end() const { return start + kBytes; }
  Plane first_plane() const { return {start}; }
};

// A TileCopy of floats. Its loads pass through registers, and so are done when it returns.
template <int kThreads, int kRows>
struct SplitCopy : TileCopy<kThreads, kRows> {
  using Copy = TileCopy<kThreads, kRows>;

  template <int kWidth, bool kOnce = false, class Tile, class Source>
  static void load(Tile tile, Word passes, Source source) {
    using Plane = typename Tile::Plane;
    using Chunk = Packed<float, kChunkColumns>;
    Chunk chunks[Copy::kPasses][Plane::kPanels];
    Copy::template each_chunk<Tile::kColumns>(tile.first_plane(), [&](int pass, int columns, Word) {
      const bool inside = columns + kPanelColumns <= kWidth || columns + Copy::column() < kWidth;
      const float* const from = source(Copy::row(0), Copy::column(), pass * Copy::kRowsPerPass);
      chunks[pass][columns / kPanelColumns] =
          inside && (passes >> pass & 1)
              ? load_aligned<kChunkColumns, Reuse::kAtEnds>(from + columns)
              : Chunk{};
    });
    Copy::template each_chunk<Tile::kColumns>(
        tile.first_plane(), [&](int pass, int columns, Word address) {
          const SplitBlock terms = split(&unpack(chunks[pass][columns / kPanelColumns])[0]);
          unroll<kTerms>([&](int term) {
            const Block& b = terms[term];
            asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(address + term * Plane::kBytes), "r"(b[0]), "r"(b[1]), "r"(b[2]),
                           "r"(b[3])
                         : "memory");
          });
        });
  }

  template <int kWidth, class Tile, class Target>
  static void store(Tile tile, Word passes, Target target) {
    Copy::template each_chunk<kWidth>(tile.first_plane(), [&](int pass, int columns, Word address) {
      const auto term = [&](int i) {
        const uint4 chunk = load_shared(address + i * Tile::Plane::kBytes);
        return unpack(Packed<BFloat16, kChunkColumns>{chunk.x, chunk.y, chunk.z, chunk.w});
      };
      if (passes >> pass & 1) {
        // The lesser terms of an infinity are NaN.
        const auto first = term(0);
        const auto rest = term(2) + term(1);
        store_aligned(target(Copy::row(0), Copy::column(), pass * Copy::kRowsPerPass) + columns,
                      pack<float>(first + where(rest == rest, rest, 0.0f)));
      }
    });
  }
};

template <class T, int kRows, int kColumns>
using TileOf = Choose<kSame<T, float>, SplitTile<kRows, kColumns>, SharedTile<kRows, kColumns>>;

template <class T, int kThreads, int kRows>
using CopyOf = Choose<kSame<T, float>, SplitCopy<kThreads, kRows>, TileCopy<kThreads, kRows>>;

template <Side kSide, Depth kDepth, int kStride = 16, int kRows, int kColumns>
auto operand(SplitTile<kRows, kColumns> tile, int first) {
  constexpr int kPlaneBytes = SharedTile<kRows, kColumns>::kBytes;
  return [load = operand<kSide, kDepth, kStride>(tile.first_plane(), first)](int block, int step) {
    return generate<kTerms>([&](int term) { return load(block, step, term * kPlaneBytes); });
  };
}

template <int kRows, int kColumns>
auto block_writer(SplitTile<kRows, kColumns> tile, int row, int column) {
  using Plane = SharedTile<kRows, kColumns>;
  return [write = block_writer(tile.first_plane(), row, column)](int rows, int columns,
                                                                 const SplitBlock& b) {
    // A plane is as many rows further on as all its panels have.
    unroll<kTerms>(
        [&](int term) { write(rows + term * Plane::kPanels * kRows, columns, b[term]); });
  };
}

// The tensor cores truncate their sums, which would bias a long one. So they sum only these 16
// columns, from the least product up, and an ordinary addition rounds the rest.
template <class T>
void multiply_blocks(float* c, const SplitBlock& a, const SplitBlock& b) {
  Vec<float, 8> sums = {};
  const auto add = [&](int i, int j) { multiply_blocks<BFloat16>(&sums[0], a[i], b[j]); };
  unroll<3>([&](int term) { add(term, 2 - term); });
  unroll<2>([&](int term) { add(term, 1 - term); });
  // The lesser terms of an infinity are NaN. This drops that, and the last product is not finite.
  sums = map([](float sum) { return fmaxf(sum, -0x1.fffffep127f); }, sums);
  add(0, 0);
  unroll<8>([&](int i) { c[i] += sums[i]; });
}

}  // namespace opweld
