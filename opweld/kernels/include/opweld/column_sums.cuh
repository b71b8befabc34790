// Sums over rows, for the gradients of weights. There are no atomics: rows are dealt to blocks in
// a fixed order, each block writes one partial sum, and a second kernel adds those in a fixed
// order. So the result repeats bit for bit.
//
// A thread meets the same columns in every row, and adds into slots of its own. They are in shared
// memory, which leaves the registers to the rows in flight; where that is too small, they are the
// block's partial sum itself.
#pragma once

#include "opweld/parts.cuh"
#include "opweld/reduce.cuh"

namespace opweld {

// The slots in which one thread adds up one chunk.
template <class Tile>
struct SumSlots {
  using Acc = typename Tile::Acc;
  static constexpr int kMost = kVectorBytes / sizeof(Acc);
  static constexpr int kQuadLength = Tile::kVector < kMost ? Tile::kVector : kMost;
  static constexpr int kQuads = Tile::kVector / kQuadLength;

  struct alignas(kQuadLength * sizeof(Acc)) Quad {
    Acc values[kQuadLength];
  };

  Quad* first;
  int stride;

  // Threads are innermost, so a warp's 16-byte accesses never share a bank.
  static SumSlots shared(int sum, int slot, int thread) {
    Quad* all = shared_memory<Quad>(Tile::kStagedBytes + Tile::kStagedStoreBytes);
    return {all + sum * kQuads * Tile::kSlots + slot * Tile::kThreads + thread, Tile::kSlots};
  }
  static SumSlots global(Acc* address) { return {reinterpret_cast<Quad*>(address), 1}; }

  Acc at(int i) const { return first[i / kQuadLength * stride].values[i % kQuadLength]; }

  Vec<Acc, Tile::kVector> values() const {
    const auto quads = generate<kQuads>([&](int q) { return first[q * stride]; });
    return generate<Tile::kVector>(
        [&](int i) { return quads[i / kQuadLength].values[i % kQuadLength]; });
  }

  void clear() const {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      first[q * stride] = {};
    }
  }

  void add(const Vec<Acc, Tile::kVector>& values) const {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      Quad quad = first[q * stride];
#pragma unroll
      for (int i = 0; i < kQuadLength; ++i) {
        quad.values[i] += values[q * kQuadLength + i];
      }
      first[q * stride] = quad;
    }
  }
};

// `Outputs` are the gradients or their parts, in order. An absent one costs nothing.
template <class Tile, class... Outputs>
class ColumnSums {
 public:
  using Acc = typename Tile::Acc;

  explicit ColumnSums(const Frame& frame, const Outputs&...) : frame_(frame) {
    if constexpr (kCount > 0 && Tile::kSharedSums) {
      for (int i = threadIdx.x; i < kCount * Slots::kQuads * Tile::kSlots; i += Tile::kThreads) {
        Slots::shared(0, 0, 0).first[i] = {};
      }
    } else if constexpr (kCount > 0) {
      static_assert(Tile::kGroups == 1 && Tile::kSweep != Sweep::kSplit);
      for (Index i = threadIdx.x; i < kCount * pitch(); i += Tile::kThreads) {
        partial(frame_.block(), 0)[i] = 0;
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
      if constexpr (Tile::kSharedSums) {
        Slots::shared(kSum, c.slot, threadIdx.x).add(values);
      } else {
        Slots::global(partial(frame_.block(), kSum) + c.column + part_phase(frame_.block()))
            .add(values);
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
      const Index part = frame_.block() / across;
      const Index origin = Index(frame_.block() % across) * Tile::kSpan;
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
    const int sum = frame.block() % kCount;
    const Index column = Index(frame.block() / kCount) * kWarpSize + lane;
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
          if (next++ == sum && column < as_part(output, frame.width).width) {
            store_scalar(output.data + column, total);
          }
        }
      };
      (store(outputs), ...);
    }
  }

 private:
  using Slots = SumSlots<Tile>;
  static constexpr int kFinishWarps = 16;
  static constexpr int kCount = (int{Outputs::kPresent} + ...);

  ColumnSums(const Frame& frame, decltype(nullptr)) : frame_(frame) {}

  static constexpr int wanted_before(int position) {
    int i = 0;
    int count = 0;
    ((count += i++ < position && Outputs::kPresent), ...);
    return count;
  }

  // A group's sum at `position` along the tile.
  static Acc shared_value(int sum, int group, Word position) {
    const Word chunk = position / Tile::kVector;
    const int thread = group * Tile::kLanes + chunk % Tile::kLanes;
    return Slots::shared(sum, chunk / Tile::kLanes, thread).at(position % Tile::kVector);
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
