// Kernels that work a row at a time. kernels/rows.py chooses the tile.
//
// A row is cut into 16-byte chunks, dealt in turn to a group of kLanes threads; each thread takes
// kChunks of them. The cuts follow the *output's* 16-byte boundaries and not the row's start, so
// an odd width still moves as whole vectors: only a row's first and last chunks are partial.
//
// A kernel names its values as functions of a Chunk, and is written once for every width:
//
//   for (Row<Tile> row(p.frame); row.exists(); row.advance()) {
//     const auto x = row.load(p.x);
//     const auto mean = row.sum(x) / row.width();
//     row.each([&](auto c) { row.store(p.y, c, x(c) - mean); });
//   }
//
// If the row fits in registers, `load` and `keep` hold their values there. If not, each pass
// reads and computes them again.
#pragma once

#include "opweld/packed.cuh"
#include "opweld/reduce.cuh"

namespace opweld {

enum class Sweep {
  kResident,  // One tile covers the row.
  kSplit,     // Each tile of the row has its own block. For kernels with no reduction.
  kStreamed,  // One block walks the row's tiles, once for each pass.
};

struct TileShape {
  int lanes;
  int chunks;
  int inner_chunks;  // How many of those are sure to end well inside the row, and need no test.
  int groups;  // Rows that a block works on at once.
  Sweep sweep;
  bool ragged;       // The width is not a whole number of chunks.
  bool persistent;   // A block loops over rows.
  bool shared_sums;  // Column sums are gathered in shared memory.
  int prefetch;
};

template <class T, TileShape kShape>
struct RowTile {
  using Element = T;
  using Acc = Accumulator<T>;
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kLanes = kShape.lanes;
  static constexpr int kChunks = kShape.chunks;
  static constexpr int kInnerChunks = kShape.inner_chunks;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kThreads = kLanes * kGroups;
  static constexpr int kSpan = kLanes * kChunks * kVector;  // The columns in a tile.
  static constexpr Sweep kSweep = kShape.sweep;
  static constexpr bool kRagged = kShape.ragged;
  static constexpr bool kPersistent = kShape.persistent;
  static constexpr bool kSharedSums = kShape.shared_sums;
  static constexpr int kPrefetch = kShape.prefetch;

  // How far a row's start is into its first chunk.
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

template <class Tile>
struct Chunk {
  int slot;       // Which of the thread's chunks in this tile.
  Index column;   // Of element 0. It is negative if that belongs to the row before.
  Index element;  // The index of element 0 in the whole, contiguous tensor.
  int first;      // Elements [first, last) are in the row. `last` may pass the chunk's end.
  int last;

  bool whole() const { return !Tile::kRagged || (first == 0 && last >= Tile::kVector); }

  // Whether each element's column is below `bound`.
  Vec<bool, Tile::kVector> before(Index bound) const {
    const int count = max(Index(0), min(bound - column, Index(Tile::kVector)));
    return generate<Tile::kVector>([&](int i) { return i < count; });
  }
};

// One row of an input, read when a chunk is asked for.
template <class Tile, class Tensor, Reuse kReuse>
struct RowReader {
  using Element = typename Tensor::Element;
  using Raw = Packed<Element, Tile::kVector>;
  static constexpr int kVector = Tile::kVector;

  const Tensor& tensor;
  const Element* start;

  Raw read(const Chunk<Tile>& c) const {
    if constexpr (Tensor::kAccess == Access::kStrided) {
      const Index stride = tensor.layout.column_stride;
      return gather<kVector>(start + c.column * stride, stride, c.first, c.last);
    } else if constexpr (Tensor::kAccess == Access::kAligned && !Tile::kRagged) {
      return load_aligned<kVector, kReuse>(start + c.column);
    } else {
      // A vector may take in a neighbouring row, but never what lies past the tensor's end.
      constexpr bool kShifted = Tensor::kAccess == Access::kShifted;
      constexpr int kWindow = kVector + (kShifted ? Raw::kGranule / sizeof(Element) : 0);
      const Element* address = start + c.column;
      if (c.last < kWindow && address + kWindow > tensor.data + tensor.layout.reach) {
        return gather<kVector>(address, 1, c.first, c.last);
      }
      if constexpr (kShifted) {
        return load_shifted<kVector>(address, c.first);
      } else {
        return load_aligned<kVector, kReuse>(address);
      }
    }
  }

  auto operator()(const Chunk<Tile>& c) const { return unpack(read(c)); }
};

template <class Tile>
class Row {
 public:
  using Acc = typename Tile::Acc;
  using Values = Vec<Acc, Tile::kVector>;

  explicit Row(const Frame& frame) : frame_(frame) {
    const Word across = Tile::blocks_across(frame.width);
    index_ = Index(blockIdx.x / across) * Tile::kGroups + group();
    step_ = Index(gridDim.x / across) * Tile::kGroups;
    // A persistent plan steps by a multiple of the phase's period, so these hold for every row.
    origin_ = Index(blockIdx.x % across) * Tile::kSpan + lane() * kVector - Tile::phase(index_, frame.width);
  }

  bool exists() {
    if (finished_) {
      return false;
    }
    if constexpr (Tile::kPersistent && Tile::kLanes < kWarpSize) {
      // Groups that run out of rows do not exit, so the rest of their warp must not wait for them.
      reducer_.keep_only(index_ < frame_.rows);
    }
    return index_ < frame_.rows;
  }

  void advance() {
    index_ += step_;
    finished_ = !Tile::kPersistent;
  }

  Index index() const { return index_; }
  Acc width() const { return frame_.width; }

  // Calls f on each of this thread's chunks.
  template <class F>
  void each(F f) const {
    if constexpr (Tile::kSweep == Sweep::kStreamed) {
      for (Index origin = origin_; origin < frame_.width; origin += Tile::kSpan) {
        each_in_tile(origin, f);
      }
    } else {
      each_in_tile(origin_, f);
    }
  }

  // The values of f, computed once if the row is in registers.
  template <class F>
  auto keep(F f) const {
    if constexpr (Tile::kSweep == Sweep::kStreamed) {
      return f;
    } else {
      Vec<decltype(f(Chunk<Tile>{})), Tile::kChunks> kept;
      each([&](const Chunk<Tile>& c) { kept[c.slot] = f(c); });
      return [kept](const Chunk<Tile>& c) { return kept[c.slot]; };
    }
  }

  // An input's row. Its loads are all issued here, so call this for each input before using any.
  // An absent input reads as `absent`: -0, unlike 0, is an addition that the compiler can drop.
  template <class Tensor>
  auto load(const Tensor& tensor, Acc absent = -Acc(0)) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      const RowReader<Tile, Tensor, Reuse::kOnce> reader{tensor, tensor.row(index_)};
      const auto raw = keep([reader](const Chunk<Tile>& c) { return reader.read(c); });
      prefetch(reader);
      return [raw](const Chunk<Tile>& c) { return unpack(raw(c)); };
    }
  }

  // The same, for a kernel that ignores the columns from `bound` on. Their chunks are not read.
  template <class Tensor>
  auto load_before(const Tensor& tensor, Index bound) const {
    using Reader = RowReader<Tile, Tensor, Reuse::kOnce>;
    const Reader reader{tensor, tensor.row(index_)};
    const auto raw = keep([=](const Chunk<Tile>& c) { return c.column < bound ? reader.read(c) : typename Reader::Raw{}; });
    return [raw](const Chunk<Tile>& c) { return unpack(raw(c)); };
  }

  // An input that many rows share, such as a weight. It is read from the cache where it is used.
  template <class Tensor>
  auto weight(const Tensor& tensor, Acc absent = -Acc(0)) const {
    if constexpr (!Tensor::kPresent) {
      return constant(absent);
    } else {
      return RowReader<Tile, Tensor, Reuse::kOften>{tensor, tensor.data};
    }
  }

  // An input with one value for each row.
  template <class Tensor>
  Acc scalar(const Tensor& tensor) const {
    if constexpr (Tensor::kPresent) {
      return load_scalar(tensor.row(index_));
    } else {
      return 0;
    }
  }

  // Rounds and stores a chunk. An absent output is skipped.
  template <class Tensor>
  void store(const Tensor& tensor, const Chunk<Tile>& c, const Values& values) const {
    if constexpr (Tensor::kPresent) {
      const auto packed = pack<typename Tensor::Element>(values);
      if (c.whole()) {
        store_aligned(tensor.data + c.element, packed);
      } else {
        scatter(tensor.data + c.element, packed, c.first, c.last);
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

  // Reductions over the row. Several functions are reduced in one pass, and give a Vec.
  template <class... F>
  auto sum(F... f) {
    return reduce<Sum>(f...);
  }
  template <class... F>
  auto max(F... f) {
    return reduce<Max>(f...);
  }

 private:
  static constexpr int kVector = Tile::kVector;

  static int lane() { return Tile::kGroups == 1 ? threadIdx.x : threadIdx.x % Tile::kLanes; }
  static int group() { return Tile::kGroups == 1 ? 0 : threadIdx.x / Tile::kLanes; }

  static auto constant(Acc value) {
    return [value](const Chunk<Tile>&) { return generate<kVector>([&](int) { return value; }); };
  }

  template <class F>
  void each_in_tile(Index origin, F f) const {
    const Index left = frame_.width - origin;
    const int remaining = Tile::kSweep == Sweep::kResident ? left : min(left, Index(Tile::kSpan));
    const int first = Tile::kRagged && origin < 0 ? -origin : 0;
#pragma unroll
    for (int slot = 0; slot < Tile::kChunks; ++slot) {
      const int offset = slot * Tile::kLanes * kVector;
      const bool inner = slot < Tile::kInnerChunks;
      if (inner || offset < remaining) {
        const Index column = origin + offset;
        const int last = !Tile::kRagged ? kVector : inner ? 2 * kVector : remaining - offset;
        f(Chunk<Tile>{slot, column, index_ * frame_.width + column, slot == 0 ? first : 0, last});
      }
    }
  }

  // Starts this group's next row on its way to L2, which takes no registers.
  template <class Tensor>
  void prefetch(const RowReader<Tile, Tensor, Reuse::kOnce>& reader) const {
    if constexpr (Tile::kPrefetch > 0 && Tensor::kFlat && Tensor::kAccess == Access::kAligned) {
      const Index ahead = Tile::kPersistent ? step_ : Tile::kPrefetch;
      if (index_ + ahead < frame_.rows) {
        const auto* next = reader.start + ahead * reader.tensor.layout.outer_stride;
        each([&](const Chunk<Tile>& c) { prefetch_to_l2(next + c.column); });
      }
    }
  }

  template <class Op>
  static Acc fold_chunk(const Chunk<Tile>& c, Values values) {
    if (!c.whole()) {
      values = generate<kVector>([&](int i) { return c.first <= i && i < c.last ? values[i] : Op::identity(); });
    }
    return fold<Op>(values);
  }

  template <class Op, class... F>
  auto reduce(F... f) {
    static_assert(Tile::kSweep != Sweep::kSplit, "plan this kernel with `reduces=True`");
    using Totals = Vec<Acc, sizeof...(F)>;
    Totals totals = generate<sizeof...(F)>([](int) { return Acc(Op::identity()); });
    each([&](const Chunk<Tile>& c) {
      totals = map([](Acc a, Acc b) { return Op::combine(a, b); }, totals, Totals{fold_chunk<Op>(c, f(c))...});
    });
    totals = reducer_.template reduce<Op>(totals);
    if constexpr (sizeof...(F) == 1) {
      return totals[0];
    } else {
      return totals;
    }
  }

  const Frame& frame_;
  Index index_;
  Index step_;
  Index origin_;  // The column of this thread's first chunk.
  bool finished_ = false;
  GroupReducer<Tile::kLanes, Tile::kGroups> reducer_;
};

}  // namespace opweld
