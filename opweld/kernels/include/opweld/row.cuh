// Kernels that work a row at a time. kernels/rows.py plans their launch.
//
// A kernel names its values as functions of a Chunk, and is written once for every width:
//
//   Row<typename V::Tile> row(p.frame);
//   const auto scale = row.weight(p.scale);
//   for (; row.exists(); row.advance()) {
//     const auto x = row.load(p.x);
//     const auto mean = row.sum(x) / row.width();
//     row.each([&](auto c) { row.store(p.y, c, (x(c) - mean) * scale(c)); });
//   }
//
// If the row fits in registers, `load` and `keep` hold their values there. If not, each pass
// reads and computes them again.
#pragma once

#include "opweld/reduce.cuh"
#include "opweld/staged_store.cuh"
#include "opweld/tile.cuh"

namespace opweld {

template <class Tile>
class Row {
 public:
  using Acc = typename Tile::Acc;
  using Column = typename Tile::Column;
  using RowIndex = typename Tile::RowIndex;
  using Values = Vec<Acc, Tile::kVector>;

  explicit Row(const Frame& frame) : frame_(frame), rows_(frame.rows), width_(frame.width) {
    const Word across = Tile::blocks_across(width_);
    index_ = RowIndex(blockIdx.x / across) * Tile::kGroups + group();
    step_ = RowIndex(gridDim.x / across) * Tile::kGroups;
    origin_ =
        Column(blockIdx.x % across) * Tile::kSpan + lane() * kVector - Tile::phase(index_, width_);
  }

  bool exists() {
    if (finished_) {
      return false;
    }
    if constexpr (Tile::kReduces && Tile::kPersistent && Tile::kLanes < kWarpSize) {
      // Groups that run out of rows do not exit, so the rest of their warp must not wait for them.
      reducer_.keep_only(index_ < rows_);
    }
    return index_ < rows_;
  }

  void advance() {
    index_ += step_;
    finished_ = !Tile::kPersistent;
  }

  RowIndex index() const { return index_; }
  Acc width() const { return width_; }

  // An input that all rows share. Every thread calls this, before the loop over rows.
  // An absent input reads as `absent`: -0, unlike 0, is an addition that the compiler can drop.
  template <class Tensor>
  auto weight(const Tensor& tensor, Acc absent = -Acc(0)) {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else if constexpr (Tile::kStagedBytes > 0) {
      return stage(tensor);
    } else {
      return [&tensor](const Chunk<Tile>& c) {
        return widen(read_chunk<Reuse::kOften>(tensor, tensor.data, c));
      };
    }
  }

  // An input's row. Its loads are all issued here, so call this for each input before using any.
  template <class Tensor>
  auto load(const Tensor& tensor, Acc absent = -Acc(0)) const {
    return load_where(tensor, absent, [](const Chunk<Tile>&) { return true; });
  }

  // The same, for a kernel that ignores the columns from `bound` on. Their chunks read as 0.
  template <class Tensor>
  auto load_before(const Tensor& tensor, Column bound) const {
    return load_where(tensor, -Acc(0),
                      [bound](const Chunk<Tile>& c) { return Column(c.column) < bound; });
  }

  // An input with one value for each row.
  template <class Tensor>
  Acc scalar(const Tensor& tensor, Acc absent = 0) const {
    if constexpr (Tensor::kPresent) {
      if (Tile::kPrefetch > 0 && Tensor::kFlat && index_ + ahead() < rows_) {
        prefetch_to_l2(tensor.row(index_ + ahead()));
      }
      return load_scalar(tensor.row(index_));
    } else {
      return absent;
    }
  }

  // Calls f on each of this thread's chunks.
  template <class F>
  void each(F f) const {
    end_loading();
    if constexpr (Tile::kSweep == Sweep::kStreamed) {
      for (Column origin = origin_; origin < width_; origin += Tile::kSpan) {
        each_in_tile(origin, f);
      }
    } else if constexpr (Tile::kStagedStores > 0) {
      static_assert(Tile::kInnerChunks > 0, "every lane must learn which outputs there are");
      StagedStore<Tile> staged_store(index_, rows_, width_);
      staged_store_ = &staged_store;
      each_in_tile(origin_, [&](const Chunk<Tile>& c) {
        staged_store.start_chunk();
        f(c);
      });
      staged_store.send();
    } else {
      each_in_tile(origin_, f);
    }
  }

  // The values of f, computed once if the row is in registers.
  template <class F>
  auto keep(F f) const {
    end_loading();
    return hold(f);
  }

  // Reductions over the row. Several functions are reduced in one pass, and give a Vec. Each is
  // called once for each chunk.
  template <class... F>
  auto sum(F... f) {
    return reduce<Sum>(f...);
  }
  template <class... F>
  auto max(F... f) {
    return reduce<Max>(f...);
  }

  // Rounds and stores a chunk. An absent output is skipped.
  template <class Tensor>
  void store(const Tensor& tensor, const Chunk<Tile>& c, const Values& values) const {
    if constexpr (Tensor::kPresent) {
      const auto packed = pack<typename Tensor::Element>(values);
      if constexpr (Tile::kStagedStores > 0 &&
                    kSame<typename Tensor::Element, typename Tile::Element>) {
        staged_store_->put(tensor.data, c, packed);
      } else {
        write_chunk(tensor.data, c, packed);
      }
    }
  }

  // Stores the row's one value.
  template <class Tensor>
  void store(const Tensor& tensor, Acc value) const {
    if constexpr (Tensor::kPresent) {
      if (lane() == 0) {
        store_scalar(tensor.data + index_, value);
      }
    }
  }

 private:
  static constexpr int kVector = Tile::kVector;
  static constexpr Reuse kRowReuse =
      Tile::kRagged && Tile::kLanes <= kWarpSize ? Reuse::kAtEnds : Reuse::kOnce;

  static int lane() { return Tile::kGroups == 1 ? threadIdx.x : threadIdx.x % Tile::kLanes; }
  static int group() { return Tile::kGroups == 1 ? 0 : threadIdx.x / Tile::kLanes; }
  RowIndex ahead() const { return Tile::kPersistent ? step_ : Tile::kPrefetch; }

  template <class T>
  static auto widen(const Packed<T, kVector>& raw) {
    return map([](auto value) { return Choose<kSame<T, bool>, bool, Acc>(value); }, unpack(raw));
  }

  static auto constant(Acc value) {
    return [value](const Chunk<Tile>&) { return generate<kVector>([&](int) { return value; }); };
  }

  template <class F>
  void each_in_tile(Column origin, F f) const {
    const Column left = width_ - origin;
    const int remaining = Tile::kSweep == Sweep::kResident ? left : min(left, Column(Tile::kSpan));
    const int first = Tile::kRagged && origin < 0 ? -origin : 0;
    const Index element = Index(index_) * width_ + origin;
#pragma unroll
    for (int slot = 0; slot < Tile::kChunks; ++slot) {
      const int offset = slot * Tile::kLanes * kVector;
      const bool inner = slot < Tile::kInnerChunks;
      if (inner || offset < remaining) {
        // A constant wherever it can be, so that the tests for a row's end compile away.
        const bool followed = slot + 1 < Tile::kInnerChunks;
        const int last = followed                  ? 2 * kVector
                         : inner || !Tile::kRagged ? kVector
                                                   : remaining - offset;
        f(Chunk<Tile>{slot, Index(origin) + offset, element + offset, slot == 0 ? first : 0, last});
      }
    }
  }

  template <class F>
  auto hold(F f) const {
    if constexpr (Tile::kSweep == Sweep::kStreamed) {
      return f;
    } else {
      Vec<decltype(f(Chunk<Tile>{})), Tile::kChunks> held;
      each_in_tile(origin_, [&](const Chunk<Tile>& c) { held[c.slot] = f(c); });
      return [held](const Chunk<Tile>& c) { return held[c.slot]; };
    }
  }

  template <class Tensor, class Wanted>
  auto load_where(const Tensor& tensor, Acc absent, Wanted wanted) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      using Raw = Packed<typename Tensor::Element, kVector>;
      const auto* start = tensor.row(index_);
      const auto raw = hold([&tensor, start, wanted](const Chunk<Tile>& c) {
        return wanted(c) ? read_chunk<kRowReuse>(tensor, start, c) : Raw{};
      });
      if constexpr (Tile::kPrefetch > 0 && Tensor::kFlat && Tensor::kAccess == Access::kAligned) {
        // Where one row fills a multiprocessor, nothing else would load while it computes.
        if (index_ + ahead() < rows_) {
          const auto* next = tensor.row(index_ + ahead());
          each_in_tile(origin_, [&](const Chunk<Tile>& c) {
            if (wanted(c)) {
              prefetch_to_l2(next + c.column);
            }
          });
        }
      }
      loading_ = true;
      return [raw](const Chunk<Tile>& c) { return widen(raw(c)); };
    }
  }

  // To save registers, the assembler sinks each load down to its first use, and the loads then wait
  // on one another. It will not move them past a branch, so here is one that is never taken.
  void end_loading() const {
    if (Tile::kSweep != Sweep::kStreamed && loading_ && static_cast<int>(frame_.blocks) == 0) {
      __trap();
    }
    loading_ = false;
  }

  // Copies a weight to shared memory, once for each phase, so that rows need not shift it.
  template <class Tensor>
  auto stage(const Tensor& tensor) {
    using Raw = Packed<typename Tensor::Element, kVector>;
    struct alignas(kVectorBytes) Staged {
      Raw raw;
    };
    constexpr int kOwners = (Tile::kGroups < kVector ? Tile::kGroups : kVector) * Tile::kLanes;
    Staged* own = shared_memory<Staged>(staged_bytes_) + threadIdx.x % kOwners;
    staged_bytes_ += min(kOwners * Tile::kChunks, Tile::kSlots) * sizeof(Staged);
    if (threadIdx.x < kOwners) {
      each_in_tile(origin_, [&](const Chunk<Tile>& c) {
        own[c.slot * kOwners] = {read_chunk<Reuse::kOften>(tensor, tensor.data, c)};
      });
    }
    __syncthreads();
    return [own](const Chunk<Tile>& c) {
      const Staged staged = own[c.slot * kOwners];
      return widen(staged.raw);
    };
  }

  template <class Op, class... F>
  auto reduce(F... f) {
    static_assert(Tile::kReduces,
                  "a kernel with a reduction needs a plan with `held` of 1 or more");
    using Totals = Vec<Acc, sizeof...(F)>;
    const Acc identity = Op::identity();
    Totals totals = generate<sizeof...(F)>([&](int) { return identity; });
    each([&](const Chunk<Tile>& c) {
      const Totals folded = {fold<Op>(where(c.inside(), f(c), identity))...};
      totals = map([](Acc a, Acc b) { return Op::combine(a, b); }, totals, folded);
    });
    totals = reducer_.template reduce<Op>(totals);
    if constexpr (sizeof...(F) == 1) {
      return totals[0];
    } else {
      return totals;
    }
  }

  const Frame& frame_;
  const RowIndex rows_;
  const Column width_;
  RowIndex index_;
  RowIndex step_;
  Column origin_;  // The column of this thread's first chunk.
  GroupReducer<Tile::kLanes, Tile::kGroups> reducer_;
  // The compiler folds these away.
  bool finished_ = false;
  mutable bool loading_ = false;
  mutable StagedStore<Tile>* staged_store_ = nullptr;
  int staged_bytes_ = 0;
};

}  // namespace opweld
