// A matrix of 2-byte elements in shared memory, and the copies that fill and drain it.
//
// It is stored in panels of 64 columns. In each 128-byte row of a panel, 16-byte chunk c sits at
// position c ^ (row % 8), so a chunk of eight rows covers every bank once. The tensor memory
// accelerator and wgmma know this layout as the 128-byte swizzle.
#pragma once

#include "opweld/packed.cuh"
#include "opweld/reduce.cuh"

namespace opweld {

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kChunkColumns = 8;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls f(0), ..., f(N - 1), unrolled, so that f may index registers.
template <int N, class F>
void unroll(F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    f(i);
  }
}

inline int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the assembler that a whole warp has one value.
inline int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// A block's dynamic shared memory, which starts on a swizzle's period.
template <class T = unsigned char>
T* dynamic_shared(int offset = 0) {
  extern __shared__ __align__(1024) unsigned char opweld_tiles[];
  return reinterpret_cast<T*>(opweld_tiles + offset);
}

inline Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes. If not `valid`, it reads nothing and writes zeros. With kOnce, no
// block will come back to them.
template <bool kOnce = false>
void copy_async(Word target, const void* source, bool valid = true) {
  if constexpr (kOnce) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :
                 : "r"(target), "l"(source), "r"(valid ? kVectorBytes : 0), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(source), "r"(valid ? kVectorBytes : 0)
                 : "memory");
  }
}

// Makes a group of the copies that this thread has started since the last group.
inline void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of the block's groups but the latest kPending.
template <int kPending>
void finish_copies_but() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
  __syncthreads();
}

// Waits for every copy that the block has started.
inline void finish_copies() {
  asm volatile("cp.async.wait_all;" : : : "memory");
  __syncthreads();
}

inline uint4 load_shared(Word address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

inline void store_shared(Word address, Word value) {
  asm volatile("st.shared.u32 [%0], %1;" : : "r"(address), "r"(value) : "memory");
}

template <int kRows_, int kColumns_>
struct SharedTile {
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  // One thread's place in the tile. Constant steps from it cost an exclusive-or at most.
  struct Cursor {
    Word address;

    // `rows` is a multiple of 8, and within a panel `columns` shares no bit with the own column.
    Word step(int rows, int columns) const {
      return (address ^ columns % kPanelColumns * 2) + columns / kPanelColumns * kPanelBytes +
             rows * kPanelRowBytes;
    }
  };

  Word start;

  Word end() const { return start + kBytes; }

  Cursor at(Word row, Word column) const {
    return {start + column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
            (column % kPanelColumns * 2 ^ row % 8 * kVectorBytes)};
  }
};

// kThreads threads copy a tile of kRows rows in passes, eight threads to a row.
template <int kThreads, int kRows>
struct TileCopy {
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(kRows % kRowsPerPass == 0 && kPasses < 32);

  static int row(int pass) { return threadIdx.x % kThreads / 8 + pass * kRowsPerPass; }
  static int column() { return threadIdx.x % 8 * kChunkColumns; }

  // A bit for each pass in which this thread's row is among the first `count`.
  static Word passes_within(int count) {
    const Word rows = min(max(count - row(0), 0), kRows);
    return (1u << (rows + kRowsPerPass - 1) / kRowsPerPass) - 1;
  }

  // Starts to copy kWidth columns. The other columns, and the rows of the passes that are left
  // out, become zeros. `source(row, column, further)` points to (row + further, column), where
  // `further` is a constant.
  template <int kWidth, bool kOnce = false, class Tile, class Source>
  static void load(Tile tile, Word passes, Source source) {
    each_chunk<Tile::kColumns, kOnce>(tile, [&](int pass, int columns, Word address) {
      const bool inside = columns + kPanelColumns <= kWidth || columns + column() < kWidth;
      copy_async<kOnce>(address, source(row(0), column(), pass * kRowsPerPass) + columns,
                        inside && (passes >> pass & 1));
    });
  }

  template <int kWidth, class Tile, class Target>
  static void store(Tile tile, Word passes, Target target) {
    each_chunk<kWidth>(tile, [&](int pass, int columns, Word address) {
      if (passes >> pass & 1) {
        auto* const chunk = target(row(0), column(), pass * kRowsPerPass) + columns;
        *reinterpret_cast<uint4*>(chunk) = load_shared(address);
      }
    });
  }

  template <int kWidth, bool kOnce = false, class Tile, class F>
  static void each_chunk(Tile tile, F f) {
    auto cursor = tile.at(row(0), column());
    if constexpr (kOnce) {
      // ptxas before 13.4 emits an illegal instruction for a copy with a cache policy if it finds a
      // uniform term in the target's address. It cannot see through a shuffle.
      cursor.address = __shfl_sync(kWholeWarp, cursor.address, lane_index());
    }
    unroll<kPasses>([&](int pass) {
      unroll<ceil_div(kWidth, kPanelColumns)>([&](int panel) {
        const int columns = panel * kPanelColumns;
        if (columns + kPanelColumns <= kWidth || columns + column() < kWidth) {
          f(pass, columns, cursor.step(pass * kRowsPerPass, columns));
        }
      });
    });
  }
};

}  // namespace opweld
