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
// reads and computes them again. A float is read as an Acc, an integer as an Index, and a bool as
// it is; any of them is stored to any dtype.
#pragma once

#include "opweld/parts.cuh"
#include "opweld/staged_store.cuh"
#include "opweld/totals.cuh"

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
    index_ = RowIndex(frame.block() / across) * Tile::kGroups + group();
    step_ = RowIndex(frame.grid() / across) * Tile::kGroups;
    origin_ = Column(frame.block() % across) * Tile::kSpan + lane() * kVector -
              Tile::phase(index_, width_);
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
    is_first_pass_ = true;
    finished_ = !Tile::kPersistent;
  }

  // For a kernel that takes its rows in an order of its own: `leave_warp` once, and then `seek`
  // each row. `next` is the one after it, or past the last.
  void leave_warp() { reducer_.leave_warp(); }
  void seek(RowIndex index, RowIndex next) {
    index_ = index;
    step_ = next - index;
    is_first_pass_ = true;
  }

  RowIndex index() const { return index_; }
  RowIndex step() const { return step_; }
  // Whether this is the first of the row's threads.
  bool leads() const { return lane() == 0 && (Tile::kSweep != Sweep::kSplit || origin_ <= 0); }
  Acc width() const { return width_; }

  // An input that all rows share. Every thread calls this, before the loop over rows.
  // An absent input reads as `absent`: -0, unlike 0, is an addition that the compiler can drop.
  // It has the type of `absent` if that is an Index or a bool.
  template <class Tensor, class Absent = Acc>
  auto weight(const Tensor& tensor, Absent absent = -Acc(0)) {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else if constexpr (Tile::kStagedBytes > 0) {
      return stage(tensor);
    } else {
      return [&tensor](const Chunk<Tile>& c) {
        return widen(unpack(read_chunk<Reuse::kOften>(tensor, tensor.data, c)));
      };
    }
  }

  // An input's row. Its loads are all issued here, so call this for each input before using any.
  template <class Tensor, class Absent = Acc>
  auto load(const Tensor& tensor, Absent absent = -Acc(0)) const {
    return load_where(tensor, absent, [](const Chunk<Tile>&) { return true; });
  }

  // The same, for a kernel that ignores the columns from `bound` on. Their chunks read as 0.
  template <class Tensor>
  auto load_before(const Tensor& tensor, Column bound) const {
    return load_where(tensor, -Acc(0),
                      [bound](const Chunk<Tile>& c) { return Column(c.column) < bound; });
  }

  // An input's row, to `load` through windows, in a kernel whose plan has `parts`.
  template <class Tensor>
  auto of(const Tensor& tensor) const {
    if constexpr (Tensor::kPresent) {
      return InputRow<Tensor>{tensor, tensor.row(index_)};
    } else {
      return InputRow<Tensor>{tensor};
    }
  }

  template <class Tensor, int kStep, int kRepeat, class Absent = Acc>
  auto load(const InputRow<Tensor>& row, Window<kStep, kRepeat> window,
            Absent absent = -Acc(0)) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      const Tensor& tensor = row.tensor;
      const auto* start = static_cast<const typename Tensor::Element*>(row.start);
      const auto raw = hold([&tensor, start, window](const Chunk<Tile>& c) {
        if (kLooksAhead && window.holds(window.column(c.column + Tile::kSpan))) {
          prefetch_column(tensor, start, window.column(c.column + Tile::kSpan));
        }
        return window.read(tensor, start, c);
      });
      prefetch_next_row(tensor, [&](const Chunk<Tile>& c, const auto* next) {
        if (window.holds(window.column(c.column))) {
          prefetch_to_l2(next + window.column(c.column));
        }
      });
      loading_ = true;
      return [raw, window](const Chunk<Tile>& c) {
        return widen(window.template values<kVector>(raw(c)));
      };
    }
  }

  // The row of an input that many rows share. It is read from the cache wherever it is used.
  template <class Tensor, class Absent = Acc>
  auto broadcast(const Tensor& tensor, Absent absent = -Acc(0)) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      return [&tensor, start = tensor.row(index_)](const Chunk<Tile>& c) {
        return widen(unpack(read_chunk<Reuse::kOften>(tensor, start, c)));
      };
    }
  }

  // One column of an input's row, which is `width` wide. Outside the row it is 0.
  template <class Tensor, class Absent = Acc>
  auto element(const Tensor& tensor, Index column, Index width, Absent absent = 0) const {
    if constexpr (Tensor::kPresent) {
      using Value = Widened<typename Tensor::Element, Acc>;
      const auto* address = tensor.row(index_) + column * tensor.layout.column_stride;
      return 0 <= column && column < width ? Value(load_scalar(address)) : Value(0);
    } else {
      return ValueOf<Absent>(absent);
    }
  }

  // An input with one value for each row. `scalar` reads a bool as a number, and `flag` does not.
  bool flag(const auto& tensor, bool absent = false) const { return scalar(tensor, absent) != 0; }
  template <class Tensor, class Absent = Acc>
  auto scalar(const Tensor& tensor, Absent absent = 0) const {
    if constexpr (Tensor::kPresent) {
      if (Tile::kPrefetch > 0 && Tensor::kFlat && index_ + ahead() < rows_) {
        prefetch_to_l2(tensor.row(index_ + ahead()));
      }
      using Value = Choose<kIsInteger<typename Tensor::Element>, Index, Acc>;
      return Value(load_scalar(tensor.row(index_)));
    } else {
      return ValueOf<Absent>(absent);
    }
  }

  // Calls f on each of this thread's chunks.
  template <class F>
  void each(F f) const {
    end_loading();
    if constexpr (kStreamed) {
      constexpr int kReach = ((Tile::kChunks - 1) * Tile::kLanes + 2 * Tile::kRagged) * kVector;
      for (Column origin = origin_; origin < width_; origin += Tile::kSpan) {
        // With no test between them, the loads of a whole tile are in flight together.
        if (origin >= 0 && origin + kReach < width_) {
          each_in_tile<true>(origin, f);
        } else {
          each_in_tile(origin, f);
        }
      }
      is_first_pass_ = false;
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

  // Gives every thread of the row the whole row's result, in one of the types of totals.cuh.
  void combine(auto& totals) {
    static_assert(Tile::kReduces,
                  "a kernel with a reduction needs a plan with `held` of 1 or more");
    totals.combine(reducer_);
  }

  // Rounds and stores a chunk, to an output or to a `part` of one. An absent output is skipped.
  template <class T, class Value>
  void store(const Part<T>& part, const Chunk<Tile>& c,
             const Vec<Value, Tile::kVector>& values) const {
    part.store(index_, c, values);
  }
  template <class Tensor, class Value = Acc>
  void store(const Tensor& tensor, const Chunk<Tile>& c,
             const Vec<Value, Tile::kVector>& values) const {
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
  template <class Tensor, class Value>
  void store(const Tensor& tensor, Value value) const {
    if constexpr (Tensor::kPresent) {
      if (leads()) {
        store_scalar(tensor.data + index_, ValueOf<Value>(value));
      }
    }
  }

 private:
  static constexpr int kVector = Tile::kVector;
  static constexpr bool kStreamed = Tile::kSweep == Sweep::kStreamed;
  static constexpr bool kLooksAhead = kStreamed && !Tile::kRereads;
  static constexpr Reuse kRowReuse =
      Tile::kRagged && Tile::kLanes <= kWarpSize ? Reuse::kAtEnds : Reuse::kOnce;

  static int lane() { return Tile::kGroups == 1 ? threadIdx.x : threadIdx.x % Tile::kLanes; }
  static int group() { return Tile::kGroups == 1 ? 0 : threadIdx.x / Tile::kLanes; }
  RowIndex ahead() const { return Tile::kPersistent ? step_ : Tile::kPrefetch; }

  // Any other number, such as the literal 1, is a float.
  template <class T>
  using ValueOf = Choose<kSame<T, Index> || kSame<T, bool>, T, Acc>;

  static auto widen(const auto& values) {
    return map([]<class T>(T value) { return Widened<T, Acc>(value); }, values);
  }

  template <class T>
  static auto constant(T value) {
    return [value](const Chunk<Tile>&) {
      return generate<kVector>([&](int) { return ValueOf<T>(value); });
    };
  }

  template <bool kWhole = false, class F>
  void each_in_tile(Column origin, F f) const {
    const Column left = width_ - origin;
    const int remaining = Tile::kSweep == Sweep::kResident ? left : min(left, Column(Tile::kSpan));
    const int first = Tile::kRagged && !kWhole && origin < 0 ? -origin : 0;
    const Index element = Index(index_) * width_ + origin;
#pragma unroll
    for (int slot = 0; slot < Tile::kChunks; ++slot) {
      const int offset = slot * Tile::kLanes * kVector;
      const bool inner = kWhole || slot < Tile::kInnerChunks;
      if (inner || offset < remaining) {
        // A constant wherever it can be, so that the tests for a row's end compile away.
        const bool followed = kWhole || slot + 1 < Tile::kInnerChunks;
        const int last = followed                  ? 2 * kVector
                         : inner || !Tile::kRagged ? kVector
                                                   : remaining - offset;
        f(Chunk<Tile>{slot, Index(origin) + offset, element + offset, slot == 0 ? first : 0, last});
      }
    }
  }

  template <class F>
  auto hold(F f) const {
    if constexpr (kStreamed) {
      return f;
    } else {
      Vec<decltype(f(Chunk<Tile>{})), Tile::kChunks> held;
      each_in_tile(origin_, [&](const Chunk<Tile>& c) { held[c.slot] = f(c); });
      return [held](const Chunk<Tile>& c) { return held[c.slot]; };
    }
  }

  template <class Tensor, class Absent, class Wanted>
  auto load_where(const Tensor& tensor, Absent absent, Wanted wanted) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      using Raw = Packed<typename Tensor::Element, kVector>;
      const auto* start = tensor.row(index_);
      const auto raw = hold([this, &tensor, start, wanted](const Chunk<Tile>& c) {
        if (Tile::kRereads && is_first_pass_) {
          return wanted(c) ? read_chunk<Reuse::kAgain>(tensor, start, c) : Raw{};
        }
        if (kLooksAhead && c.column + Tile::kSpan < width_ && wanted(c)) {
          prefetch_column(tensor, start, c.column + Tile::kSpan);
        }
        return wanted(c) ? read_chunk<kRowReuse>(tensor, start, c) : Raw{};
      });
      prefetch_next_row(tensor, [&](const Chunk<Tile>& c, const auto* next) {
        if (wanted(c)) {
          prefetch_to_l2(next + c.column);
        }
      });
      loading_ = true;
      return [raw](const Chunk<Tile>& c) { return widen(unpack(raw(c))); };
    }
  }

  // A row that is streamed once asks for its next tile while it works on this one.
  template <class Tensor>
  static void prefetch_column(const Tensor&, const auto* start, Index column) {
    if constexpr (Tensor::kAccess != Access::kStrided) {
      prefetch_to_l2(start + column);
    }
  }

  // Where one row fills a multiprocessor, nothing else would load while it computes.
  template <class Tensor, class F>
  void prefetch_next_row(const Tensor& tensor, F prefetch) const {
    if constexpr (Tile::kPrefetch > 0 && Tensor::kFlat && Tensor::kAccess == Access::kAligned) {
      if (index_ + ahead() < rows_) {
        const auto* next = tensor.row(index_ + ahead());
        each_in_tile(origin_, [&](const Chunk<Tile>& c) { prefetch(c, next); });
      }
    }
  }

  // To save registers, the assembler sinks each load down to its first use, and the loads then wait
  // on one another. It will not move them past a branch, so here is one that is never taken.
  void end_loading() const {
    if (!kStreamed && loading_ && static_cast<int>(frame_.blocks) == 0) {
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
      return widen(unpack(staged.raw));
    };
  }

  template <class Op, class... F>
  auto reduce(F... f) {
    Totals<Op, Acc, sizeof...(F)> totals;
    each([&](const Chunk<Tile>& c) {
      int i = 0;
      (totals.add(i++, c.inside(), f(c)), ...);
    });
    combine(totals);
    if constexpr (sizeof...(F) == 1) {
      return totals[0];
    } else {
      return totals.values;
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
  mutable bool is_first_pass_ = true;
  mutable bool loading_ = false;
  mutable StagedStore<Tile>* staged_store_ = nullptr;
  int staged_bytes_ = 0;
};

}  // namespace opweld
