// Stores for short rows of odd width.
//
// Such rows share most of their 32-byte sectors with a neighbour, and L2 takes a write of part of
// a sector much more slowly than a whole one. But the rows of one warp are contiguous: so the warp
// puts them together in shared memory, and writes them out as one run of whole vectors.
#pragma once

#include "opweld/reduce.cuh"
#include "opweld/tile.cuh"

namespace opweld {

template <class Tile>
class StagedStore {
 public:
  using T = typename Tile::Element;
  using Raw = Packed<T, Tile::kVector>;
  static constexpr int kRowsInWarp = Tile::kLanes < kWarpSize ? kWarpSize / Tile::kLanes : 1;

  // Starts a pass over `row`.
  StagedStore(typename Tile::RowIndex row, typename Tile::RowIndex rows, int width) {
    const auto first_row = row - threadIdx.x % kWarpSize / Tile::kLanes;
    const int live_rows = min(rows - first_row, decltype(rows)(kRowsInWarp));
    live_lanes_ = live_rows * Tile::kLanes;
    first_ = Tile::phase(first_row, width);
    last_ = first_ + live_rows * width;
    origin_ = Index(first_row) * width - first_;
  }

  // A pass stores to the same outputs, in the same order, for each chunk.
  void start_chunk() { count_ = 0; }

  void put(T* output, const Chunk<Tile>& c, const Raw& raw) {
    T* address = buffer(count_) + static_cast<int>(c.element - origin_);
    if (c.whole()) {
      *reinterpret_cast<uint4*>(address) = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    } else {
      store_part(address, raw, c.first, c.last);
    }
    outputs_[count_] = output;
    used_ = max(used_, ++count_);
  }

  // Ends the pass. Every lane that has a row calls it.
  void send() const {
    if (used_ == 0) {
      return;
    }
    const Word mask = kWholeWarp >> (kWarpSize - live_lanes_);
    __syncwarp(mask);
#pragma unroll
    for (int slot = 0; slot < Tile::kChunks; ++slot) {
      const int at = (slot * live_lanes_ + threadIdx.x % kWarpSize) * Tile::kVector;
#pragma unroll
      for (int i = 0; i < Tile::kStagedStores; ++i) {
        if (i < used_ && at < last_) {
          const uint4 v = *reinterpret_cast<const uint4*>(buffer(i) + at);
          const Chunk<Tile> c{slot, at, origin_ + at, slot == 0 && at == 0 ? first_ : 0,
                              last_ - at};
          write_chunk(outputs_[i], c, Raw{v.x, v.y, v.z, v.w});
        }
      }
    }
    __syncwarp(mask);
  }

 private:
  static T* buffer(int output) {
    const int warp = output * (Tile::kThreads / kWarpSize) + threadIdx.x / kWarpSize;
    return shared_memory<T>(Tile::kStagedBytes) + warp * kWarpSize * Tile::kChunks * Tile::kVector;
  }

  Index origin_;  // The element that the buffers start at. The warp's are [first_, last_) of them.
  int first_;
  int last_;
  int live_lanes_;
  // The compiler folds these away.
  T* outputs_[Tile::kStagedStores + 1];
  int count_ = 0;
  int used_ = 0;
};

}  // namespace opweld
