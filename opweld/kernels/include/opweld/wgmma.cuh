// Matrix products of a warpgroup, which is four warps, for sm_90a.
//
// A product has 64 rows, and each warp holds one band of them, laid out as in mma.cuh. Products run
// in the background, in the order that they were started.
#pragma once

#include "opweld/mma.cuh"

namespace opweld {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = kGroupWarps * kBandRows;

// Each warpgroup of a block must take one branch of a single if/else, and call one of these in it.
template <int kRegisters>
void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

// Keeps the compiler from moving the arithmetic on these registers past this point.
inline void pin(float& value) { asm volatile("" : "+f"(value) : : "memory"); }
inline void pin(Word& value) { asm volatile("" : "+r"(value) : : "memory"); }

template <class T, int N>
void pin(Vec<T, N>& values) {
  unroll<N>([&](int i) { pin(values[i]); });
}

// Waits until at most kRunning products are left. `results` are those of the ones that are done.
template <int kRunning, class... Results>
void await_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kRunning) : "memory");
  (pin(results), ...);
}

// One side of a product, in a tile, from `first` on along the axis that is not summed.
template <Depth kDepth, class Tile>
class TileOperand {
 public:
  static constexpr bool kTransposed = kDepth == Depth::kDownColumns;
  static constexpr Word kUnit = 16;
  static constexpr Word kToNextPanel = kTransposed ? Tile::kPanelBytes / kUnit : 1;

  TileOperand(Tile tile, Word first)
      : start_((tile.start + (kTransposed ? first / kPanelColumns * Tile::kPanelBytes
                                          : first * kPanelRowBytes)) /
               kUnit) {}

  // The descriptor of depth step `step`.
  DoubleWord operator[](int step) const {
    const Word offset =
        kTransposed ? 16 * step * kPanelRowBytes : step / 4 * Tile::kPanelBytes + step % 4 * 32;
    return kSwizzled | kToNextEightRows << 32 | (start_ + (offset / kUnit | kToNextPanel << 16));
  }

 private:
  static constexpr DoubleWord kSwizzled = DoubleWord(1) << 62;
  static constexpr DoubleWord kToNextEightRows = 8 * kPanelRowBytes / kUnit;

  Word start_;
};

template <Depth kDepth, class Tile>
TileOperand<kDepth, Tile> in_tile(Tile tile, Word first = 0) {
  return {tile, first};
}

// The instruction lists its registers one by one, so each shape is spelt out.
// clang-format off
#define OPWELD_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OPWELD_32(d, i) OPWELD_8(d, i), OPWELD_8(d, i + 8), OPWELD_8(d, i + 16), OPWELD_8(d, i + 24)
#define OPWELD_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPWELD_FIRST_40 OPWELD_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OPWELD_FIRST_48 OPWELD_FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OPWELD_FIRST_64 OPWELD_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, " \
    "%58, %59, %60, %61, %62, %63"
#define OPWELD_TEXT(n, type, adds, operands)                                        \
  "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                               \
  " wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " " operands "; }"
#define OPWELD_WGMMA(n, adds, operands, ...)                                        \
  if constexpr (kSame<T, Half>) {                                                   \
    asm volatile(OPWELD_TEXT(n, "f16", adds, operands) : __VA_ARGS__);              \
  } else {                                                                          \
    asm volatile(OPWELD_TEXT(n, "bf16", adds, operands) : __VA_ARGS__);             \
  }

// One depth step, with the left operand in a tile.
template <class T, int kLeftDown, int kRightDown, int N>
void wgmma(Vec<float, N>& d, DoubleWord a, DoubleWord b, int adds) {
  static_assert(N == 32 || N == 64, "a product has 64 or 128 columns");
  if constexpr (N == 32) {
    OPWELD_WGMMA("64", "%34", "{" OPWELD_FIRST_32 "}, %32, %33, adds, 1, 1, %35, %36",
                 OPWELD_32(d, 0) : "l"(a), "l"(b), "r"(adds), "n"(kLeftDown), "n"(kRightDown))
  } else {
    OPWELD_WGMMA("128", "%66", "{" OPWELD_FIRST_64 "}, %64, %65, adds, 1, 1, %67, %68",
                 OPWELD_32(d, 0), OPWELD_32(d, 32)
                 : "l"(a), "l"(b), "r"(adds), "n"(kLeftDown), "n"(kRightDown))
  }
}

// The same, with the left operand in registers.
template <class T, int kRightDown, int N>
void wgmma(Vec<float, N>& d, const Block& a, DoubleWord b, int adds) {
#define OPWELD_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"(kRightDown)
  if constexpr (N == 32) {
    OPWELD_WGMMA("64", "%37", "{" OPWELD_FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38",
                 OPWELD_32(d, 0) : OPWELD_INPUTS)
  } else if constexpr (N == 40) {
    OPWELD_WGMMA("80", "%45", "{" OPWELD_FIRST_40 "}, {%40, %41, %42, %43}, %44, adds, 1, 1, %46",
                 OPWELD_32(d, 0), OPWELD_8(d, 32) : OPWELD_INPUTS)
  } else if constexpr (N == 48) {
    OPWELD_WGMMA("96", "%53", "{" OPWELD_FIRST_48 "}, {%48, %49, %50, %51}, %52, adds, 1, 1, %54",
                 OPWELD_32(d, 0), OPWELD_8(d, 32), OPWELD_8(d, 40) : OPWELD_INPUTS)
  } else {
    static_assert(N == 64, "a product has 64, 80, 96 or 128 columns");
    OPWELD_WGMMA("128", "%69", "{" OPWELD_FIRST_64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70",
                 OPWELD_32(d, 0), OPWELD_32(d, 32) : OPWELD_INPUTS)
  }
#undef OPWELD_INPUTS
}

#undef OPWELD_WGMMA
#undef OPWELD_TEXT
#undef OPWELD_FIRST_64
#undef OPWELD_FIRST_48
#undef OPWELD_FIRST_40
#undef OPWELD_FIRST_32
#undef OPWELD_32
#undef OPWELD_8
// clang-format on

template <int kSteps, int N, class Step>
void start_steps(Vec<float, N>& band, Step step) {
  pin(band);
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
  unroll<kSteps>(step);
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Starts band = left times right, over kDepth.
template <class T, int kDepth, int N, class Left, class Right>
void start_product(Vec<float, N>& band, Left left, Right right) {
  start_steps<kDepth / 16>(band, [&](int step) {
    wgmma<T, Left::kTransposed, Right::kTransposed>(band, left[step], right[step], step > 0);
  });
}

// The fewest columns that `start_adding` can give, from `width` up.
constexpr int product_columns(int width) {
  return round_up(width, width > 64 && width <= 96 ? 16 : kPanelColumns);
}

// Starts band += left times right. `left` must stay as it is until the product is done. Over 128
// columns take two instructions for each step.
template <class T, int N, int kSteps, class Right>
void start_adding(Vec<float, N>& band, Vec<Block, kSteps>& left, Right right) {
  pin(left);
  start_steps<kSteps>(band, [&](int step) {
    if constexpr (N <= 64) {
      wgmma<T, Right::kTransposed>(band, left[step], right[step], true);
    } else {
      static_assert(Right::kTransposed);
      auto& first = reinterpret_cast<Vec<float, 64>&>(band[0]);
      auto& rest = reinterpret_cast<Vec<float, N - 64>&>(band[64]);
      wgmma<T, true>(first, left[step], right[step], true);
      wgmma<T, true>(rest, left[step], right[step] + 2 * Right::kToNextPanel, true);
    }
  });
}

}  // namespace opweld
