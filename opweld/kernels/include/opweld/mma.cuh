// Matrix products of one warp on the tensor cores, for compute capability 8.0 and later.
//
// A band is 16 rows of float32 results, spread over a warp. Lane 4 g + t holds, of every 8
// columns, columns 2 t and 2 t + 1 of row g and then of row g + 8. Rounded in pairs, 16 columns of
// a band are a block: the left operand of a further product, with no data moved. wgmma lays out
// each warp's results and operands in the same way.
#pragma once

#include "opweld/shared_tile.cuh"

namespace opweld {

constexpr int kBandRows = 16;

template <int kColumns>
using Band = Vec<float, kColumns / 2>;

// 16 x 16 elements of 2 bytes.
using Block = Vec<Word, 4>;

// Where element i of a band is: in which of the lane's two rows, and how far right of its first.
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

inline int lane_row(int half = 0) { return lane_index() / 4 + half * 8; }
inline int lane_column() { return lane_index() % 4 * 2; }

// Calls f(element, band, i) on each element of some bands, from left to right.
template <int kBands, int N, class F>
void each(Vec<Vec<float, N>, kBands>& bands, F f) {
  unroll<N>([&](int i) { unroll<kBands>([&](int band) { f(bands[band][i], band, i); }); });
}

// For float, include split_tile.cuh.
template <class T, int N>
auto round_block(const Vec<float, N>& band, int block) {
  if constexpr (kSame<T, float>) {
    return split_block(band, block);
  } else {
    return generate<4>(
        [&](int w) { return round_pair<T>(band[8 * block + 2 * w], band[8 * block + 2 * w + 1]); });
  }
}

template <class T, int N>
Vec<Block, N / 8> round_band(const Vec<float, N>& band) {
  return generate<N / 8>([&](int block) { return round_block<T>(band, block); });
}

template <bool kTransposed>
Block load_matrices(Word address) {
  Block b;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address));
  }
  return b;
}

// Which way the summed axis of a product runs through a tile.
enum class Depth { kAlongRows, kDownColumns };
enum class Side { kLeft, kRight };

// A function (block, depth step) that loads one side of a product. Block b starts at
// `first + b * kStride` of the axis that is not summed. `first_depth` shares no bit with a step's.
template <Side kSide, Depth kDepth, int kStride = 16, class Tile>
auto operand(Tile tile, int first, int first_depth = 0) {
  constexpr bool kDown = kDepth == Depth::kDownColumns;
  // Each group of 8 lanes names the rows of one 8 x 8 matrix, in the order that mma takes them.
  constexpr bool kLowerSecond = (kSide == Side::kLeft) != kDown;
  const int lane = lane_index();
  const int row = lane % 8 + (kLowerSecond ? lane / 8 % 2 : lane / 16) * 8;
  const int column = (kLowerSecond ? lane / 16 : lane / 8 % 2) * 8;
  const auto cursor = kDown ? tile.at(first_depth + row, first + column)
                            : tile.at(first + row, first_depth + column);
  return [cursor](int block, int step, int bytes_further = 0) {
    return load_matrices<kDown>(bytes_further + (kDown ? cursor.step(16 * step, kStride * block)
                                                       : cursor.step(kStride * block, 16 * step)));
  };
}

// A function (rows, columns, block) that stores a block at that distance from (row, column).
template <class Tile>
auto block_writer(Tile tile, int row, int column) {
#if __CUDA_ARCH__ >= 900
  const auto cursor = tile.at(row + lane_index() % 16, column + lane_index() / 16 * 8);
  return [cursor](int rows, int columns, const Block& b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(cursor.step(rows, columns)), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3])
                 : "memory");
  };
#else
  const auto cursor = tile.at(row + lane_row(), column + lane_column());
  return [cursor](int rows, int columns, const Block& b) {
    unroll<4>(
        [&](int w) { store_shared(cursor.step(rows + w % 2 * 8, columns + w / 2 * 8), b[w]); });
  };
#endif
}

// 16 x 8 results += a (16 x 16) times b (16 x 8).
template <class T>
void mma(float* c, const Block& a, Word b0, Word b1) {
#define OPWELD_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, Half>) {
    OPWELD_MMA("f16");
  } else {
    OPWELD_MMA("bf16");
  }
#undef OPWELD_MMA
}

// 16 x 16 results += a times b.
template <class T>
void multiply_blocks(float* c, const Block& a, const Block& b) {
  mma<T>(c, a, b[0], b[1]);
  mma<T>(c + 4, a, b[2], b[3]);
}

// bands += left times right, over kDepth. Both are functions of (block, depth step).
template <class T, int kDepth, int kBands, int N, class Left, class Right>
void multiply(Vec<Vec<float, N>, kBands>& bands, Left left, Right right) {
  unroll<kDepth / 16>([&](int step) {
    const auto a = generate<kBands>([&](int band) { return left(band, step); });
    unroll<N / 8>([&](int block) {
      const auto b = right(block, step);
      unroll<kBands>([&](int band) { multiply_blocks<T>(&bands[band][8 * block], a[band], b); });
    });
  });
}

// Rounds a band into a tile. Its blocks go kStride columns apart.
template <class T, int kStride = 16, class Tile, int N>
void store_band(Tile tile, int row, int column, const Vec<float, N>& band) {
  const auto write = block_writer(tile, row, column);
  unroll<N / 8>([&](int block) { write(0, block * kStride, round_block<T>(band, block)); });
}

}  // namespace opweld
