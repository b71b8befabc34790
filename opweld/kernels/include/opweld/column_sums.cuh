// Sums over rows, for the gradients of weights. There are no atomics: rows are dealt to blocks in
// a fixed order, each block writes one partial sum, and a second kernel adds those in a fixed
// order. So the result repeats bit for bit.
//
// A thread meets the same columns in every row, and adds into slots of its own. They are in shared
// memory, which leaves the registers to the rows in flight; where that is too small, they are the
// block's partial sum itself.
#pragma once

#include "opweld/reduce.cuh"
#include "opweld/tile.cuh"

namespace opweld {

// `Outputs` are the gradients, in order. An absent one costs nothing.
template <class Tile, class... Outputs>
class ColumnSums {
 public:
  using Acc = typename Tile::Acc;

  explicit ColumnSums(const Frame& frame, const Outputs&...) : frame_(frame) {
    if constexpr (kCount > 0 && Tile::kSharedSums) {
      for (int i = threadIdx.x; i < kCount * kQuads * Tile::kSlots; i += Tile::kThreads) {
        shared()[i] = {};
      }
    } else if constexpr (kCount > 0) {
      static_assert(Tile::kGroups == 1 && Tile::kSweep != Sweep::kSplit);
      for (Index i = threadIdx.x; i < kCount * pitch(); i += Tile::kThreads) {
        partial(blockIdx.x, 0)[i] = 0;
      }
    }
    if constexpr (kCount > 0) {
      __syncthreads();
    }
  }

  // Adds a chunk into the gradient at `kPosition` among `Outputs`.
  template <int kPosition>
  void add(const Chunk<Tile>& c, const Vec<Acc, Tile::kVector>& values) const {
    constexpr int kSum = wanted_before(kPosition);
    if constexpr (wanted_before(kPosition + 1) > kSum) {
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        Quad* slot = Tile::kSharedSums
                         ? &shared()[shared_index(kSum, c.slot, q, threadIdx.x)]
                         : reinterpret_cast<Quad*>(partial(blockIdx.x, kSum) + c.column +
                                                   part_phase(blockIdx.x)) +
                               q;
        Quad quad = *slot;
#pragma unroll
        for (int i = 0; i < kQuadLength; ++i) {
          quad.values[i] += values[q * kQuadLength + i];
        }
        *slot = quad;
      }
    }
  }

  // Writes the block's partial sums. Every thread calls it, after its last row.
  void flush() const {
    if constexpr (kCount > 0 && Tile::kSharedSums) {
      __syncthreads();
      // One barrier orders this. But when some groups had fewer rows, and so passed fewer named
      // barriers, compute-sanitizer 13.0 reports a race across it unless there is a second.
      __syncthreads();
      const Word across = Tile::blocks_across(frame_.width);
      const Index part = blockIdx.x / across;
      const Index origin = Index(blockIdx.x % across) * Tile::kSpan;
      const int count =
          Tile::kGroups > 1 ? frame_.width : min(pitch() - origin, Index(Tile::kSpan));
      for (int i = threadIdx.x; i < kCount * count; i += Tile::kThreads) {
        const int sum = kCount > 1 ? i / count : 0;
        const int column = i - sum * count;
        Acc total = 0;
#pragma unroll 8
        for (int group = 0; group < Tile::kGroups; ++group) {
          const int phase =
              Tile::kGroups > 1 ? Tile::phase(part * Tile::kGroups + group, frame_.width) : 0;
          total += shared_value(sum, group, column + phase);
        }
        partial(part, sum)[origin + column] = total;
      }
    }
  }

  // The second kernel. A block adds up 32 columns of one gradient, its warps sharing out the parts.
  static void finish(const Frame& frame, const Outputs&... outputs) {
    __shared__ Acc by_warp[kFinishWarps][kWarpSize];
    const ColumnSums sums(frame, nullptr);
    const int warp = threadIdx.x / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int sum = blockIdx.x % kCount;
    const Index column = Index(blockIdx.x / kCount) * kWarpSize + lane;
    const int parts = static_cast<Word>(frame.blocks) / Tile::blocks_across(frame.width);
    Acc total = 0;
    if (column < frame.width) {
#pragma unroll 8
      for (int part = warp; part < parts; part += kFinishWarps) {
        total += sums.partial(part, sum)[column + sums.part_phase(part)];
      }
    }
    by_warp[warp][lane] = total;
    __syncthreads();
    if (warp == 0 && column < frame.width) {
      total = fold<Sum>(generate<kFinishWarps>([&](int i) { return by_warp[i][lane]; }));
      int next = 0;
      const auto store = [&]<class Tensor>(const Tensor& output) {
        if constexpr (Tensor::kPresent) {
          if (next++ == sum) {
            store_scalar(output.data + column, total);
          }
        }
      };
      (store(outputs), ...);
    }
  }

 private:
  static constexpr int kFinishWarps = 16;
  static constexpr int kCount = (int{Outputs::kPresent} + ...);
  static constexpr int kQuadLength = kVectorBytes / sizeof(Acc);
  static constexpr int kQuads = Tile::kVector / kQuadLength;

  struct alignas(kVectorBytes) Quad {
    Acc values[kQuadLength];
  };

  ColumnSums(const Frame& frame, decltype(nullptr)) : frame_(frame) {}

  static constexpr int wanted_before(int position) {
    int i = 0;
    int count = 0;
    ((count += i++ < position && Outputs::kPresent), ...);
    return count;
  }

  static Quad* shared() {
    return shared_memory<Quad>(Tile::kStagedBytes + Tile::kStagedStoreBytes);
  }

  // Threads are innermost, so a warp's 16-byte accesses never share a bank.
  static int shared_index(int sum, int slot, int quad, int thread) {
    return (sum * kQuads + quad) * Tile::kSlots + slot * Tile::kThreads + thread;
  }

  // A group's sum at `position` along the tile.
  static Acc shared_value(int sum, int group, Word position) {
    const Word chunk = position / Tile::kVector;
    const int thread = group * Tile::kLanes + chunk % Tile::kLanes;
    const int quad = position % Tile::kVector / kQuadLength;
    return shared()[shared_index(sum, chunk / Tile::kLanes, quad, thread)]
        .values[position % kQuadLength];
  }

  Index pitch() const { return Tile::padded(frame_.width); }

  Acc* partial(Index part, int sum) const {
    return static_cast<Acc*>(frame_.scratch) + (part * kCount + sum) * pitch();
  }

  // A block with one group leaves its partial sum shifted, as its chunks were.
  int part_phase(Index part) const {
    return Tile::kGroups == 1 ? Tile::phase(part, frame_.width) : 0;
  }

  const Frame& frame_;
};

template <class Tile, class... Outputs>
ColumnSums<Tile, Outputs...> column_sums(const Frame& frame, const Outputs&... outputs) {
  return ColumnSums<Tile, Outputs...>(frame, outputs...);
}

template <class Tile, class... Outputs>
void finish_column_sums(const Frame& frame, const Outputs&... outputs) {
  ColumnSums<Tile, Outputs...>::finish(frame, outputs...);
}

}  // namespace opweld
