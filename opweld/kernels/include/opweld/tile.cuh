// How threads share out rows. kernels/tiles.py chooses the numbers.
//
// A row is cut into 16-byte chunks, dealt in turn to a group of kLanes threads; each thread takes
// kChunks of them. The cuts follow the *output's* 16-byte boundaries and not the row's start, so
// an odd width still moves as whole vectors: only a row's first and last chunks are partial. How
// far a row starts into its first chunk is its phase, and rows 8 apart have the same one.
#pragma once

#include "opweld/packed.cuh"

namespace opweld {

enum class Sweep {
  kResident,  // One tile covers the row.
  kSplit,     // Each tile of the row has its own block. For kernels with no reduction.
  kStreamed,  // One block walks the row's tiles, once for each pass.
};

struct TileShape {
  int vector;  // The columns in a chunk: 16 bytes' worth, unless parts of rows need fewer.
  int lanes;
  int chunks;
  int inner_chunks;  // How many of those are sure to end inside the row, and need no test.
  int groups;        // Rows that a block works on at once.
  int slots;         // The chunks that shared memory has room for: all, or all that are in the row.
  Sweep sweep;
  bool ragged;        // The width is not a whole number of chunks.
  bool reduces;       // The kernel reduces along the row.
  bool rereads;       // The row is streamed, in more than one pass.
  bool many_rows;     // A row's index needs more than 31 bits.
  bool persistent;    // A block loops over rows, all of one phase for any one group.
  bool shared_sums;   // Column sums are gathered in shared memory.
  int staged_bytes;   // Shared memory for copies of the weights, cut as the rows are; or 0.
  int staged_stores;  // How many outputs are written through shared memory.
  int prefetch;       // Fetch into L2 the group's next row if persistent, else the row this far on.
};

template <class T, TileShape kShape>
struct RowTile {
  using Element = T;
  using Acc = Accumulator<T>;
  using RowIndex = Choose<kShape.many_rows, Index, Word>;
  using Column = Choose<kShape.sweep == Sweep::kResident, int, Index>;
  static constexpr int kVector = kShape.vector;
  static constexpr int kLanes = kShape.lanes;
  static constexpr int kChunks = kShape.chunks;
  static constexpr int kInnerChunks = kShape.inner_chunks;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kThreads = kLanes * kGroups;
  static constexpr int kSlots = kShape.slots;
  static constexpr int kSpan = kLanes * kChunks * kVector;  // The columns in a tile.
  static constexpr Sweep kSweep = kShape.sweep;
  static constexpr bool kRagged = kShape.ragged;
  static constexpr bool kReduces = kShape.reduces;
  static constexpr bool kRereads = kShape.rereads;
  static constexpr bool kPersistent = kShape.persistent;
  static constexpr bool kSharedSums = kShape.shared_sums;
  static constexpr int kStagedBytes = kShape.staged_bytes;
  static constexpr int kStagedStores = kShape.staged_stores;
  static constexpr int kStagedStoreBytes = kStagedStores * kThreads * kChunks * kVectorBytes;
  static constexpr int kPrefetch = kShape.prefetch;

  static int phase(Index row, Index width) {
    return kRagged ? static_cast<Word>(row) * static_cast<Word>(width) % kVector : 0;
  }
  // The columns that the chunks of any one row can cover.
  static Index padded(Index width) {
    return kRagged ? (width + 2 * (kVector - 1)) / kVector * kVector : width;
  }
  static Word blocks_across(Index width) {
    return kSweep == Sweep::kSplit ? (padded(width) + kSpan - 1) / kSpan : 1;
  }
};

// Dynamic shared memory: the staged weights, the staged stores, then the column sums.
template <class T>
T* shared_memory(int byte_offset) {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + byte_offset / kVectorBytes);
}

template <class Tile>
struct Chunk {
  int slot;       // Which of the thread's chunks in this tile.
  Index column;   // Of element 0. It is negative if that belongs to the row before.
  Index element;  // The index of element 0 in the whole, contiguous tensor.
  int first;      // Elements [first, last) are in the row. `last` may pass the chunk's end.
  int last;

  bool whole() const { return !Tile::kRagged || (first == 0 && last >= Tile::kVector); }

  // Whether each element is in the row.
  Vec<bool, Tile::kVector> inside() const {
    return generate<Tile::kVector>([&](int i) { return first <= i && i < last; });
  }

  // Whether each element's column is below `bound`, which is at most the row's width.
  Vec<bool, Tile::kVector> before(typename Tile::Column bound) const {
    using Column = typename Tile::Column;
    const int count = max(Column(0), min(bound - Column(column), Column(Tile::kVector)));
    return generate<Tile::kVector>([&](int i) { return i < count; });
  }
};

// Reads a chunk of the input's row that begins at `start`.
template <Reuse kReuse, class Tile, class Tensor, class T>
Packed<T, Tile::kVector> read_chunk(const Tensor& tensor, const T* start, const Chunk<Tile>& c) {
  constexpr int kVector = Tile::kVector;
  if constexpr (Tensor::kAccess == Access::kStrided) {
    const Index stride = tensor.layout.column_stride;
    return gather<kVector>(start + c.column * stride, stride, c.first, c.last);
  } else if constexpr (Tensor::kAccess == Access::kAligned && !Tile::kRagged) {
    return load_aligned<kVector, kReuse>(start + c.column);
  } else {
    // A vector may take in a neighbouring row, but never what lies past the tensor's end.
    constexpr bool kShifted = Tensor::kAccess == Access::kShifted;
    constexpr int kWindow = kVector + (kShifted ? Packed<T, kVector>::kGranule / sizeof(T) : 0);
    const T* address = start + c.column;
    if (c.last < kWindow && address + kWindow > tensor.data + tensor.layout.reach) {
      // Every row meets a weight's end. Only the last meets another input's.
      return kReuse == Reuse::kOften ? gather<kVector>(address, 1, c.first, c.last)
                                     : gather_in_a_loop<kVector>(address, c.first, c.last);
    }
    if constexpr (kShifted) {
      return load_shifted<kVector>(address, c.first);
    } else {
      return load_aligned<kVector, kReuse>(address);
    }
  }
}

// Writes a chunk of a contiguous output.
template <class Tile, class T>
void write_chunk(T* output, const Chunk<Tile>& c, const Packed<T, Tile::kVector>& packed) {
  if (c.whole()) {
    store_aligned(output + c.element, packed);
  } else {
    store_part(output + c.element, packed, c.first, c.last);
  }
}

}  // namespace opweld
