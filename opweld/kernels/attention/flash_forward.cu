// Flash attention's forward, on mma.sync.
//
// A block takes kQueries queries of one head and walks over its keys, kKeys at a time. Each warp
// owns kBands bands of 16 queries outright, so the softmax needs no barrier. Two bands share every
// key and value fragment, which halves the reads of shared memory that would otherwise bind.
//
// With few queries, kPacksGqa puts the heads that share their keys into one tile, and kSplits
// divides the keys among several blocks, whose results `combine` then joins.
#include "masking.cuh"
#include "softmax.cuh"

namespace opweld::attention {

// Which query each row of a block's tile holds.
template <class Params, class Arguments>
struct QueryRows {
  static constexpr bool kPacksGqa = Config<Params>::kPacksGqa;

  const Arguments& a;
  Word first_head;
  int first_query;
  Sequence sequence;

  int count() const {
    return kPacksGqa ? a.grouped.members * a.queries : sequence.queries - first_query;
  }

  Word head(int row) const {
    return first_head + (kPacksGqa ? a.grouped.rows.quotient(Word(row)) : 0);
  }

  int query(int row) const {
    return kPacksGqa ? a.grouped.rows.remainder(Word(row)) : first_query + row;
  }

  // Its place in a contiguous tensor with one element for each query of each head.
  Index flat(int row) const { return first_flat<Params>(a, head(row), sequence) + query(row); }

  template <class Tensor, class Layout>
  auto in(const Tensor& tensor, const Layout& layout) const {
    if constexpr (kPacksGqa) {
      return [&](int row, int column, int further) {
        return &matrix(tensor, layout, head(row + further))(query(row + further)) + column;
      };
    } else {
      return by_query(tensor, layout, first_head, sequence).rows_from(first_query);
    }
  }
};

// What a split leaves for one query: its sum of weighted values, and its softmax so far.
template <int kValueWidth>
struct alignas(8) PartialRow {
  float values[kValueWidth];
  RowEnd<float> end;
};

template <class Params, class Arguments>
class FlashForward {
  using C = Config<Params>;
  using T = Element<Params>;

  static constexpr int kThreads = C::kWarps * kWarpSize;
  static constexpr int kBands = C::kQueries / C::kWarps / kBandRows;
  static constexpr int kDepth = round_up(C::kWidth, 16);
  static constexpr int kValueDepth = round_up(C::kValueWidth, 16);

  using QueryTile = TileOf<T, C::kQueries, kDepth>;
  using KeyTile = TileOf<T, C::kKeys, kDepth>;
  using ValueTile = TileOf<T, C::kKeys, kValueDepth>;
  using OutTile = TileOf<T, C::kQueries, kValueDepth>;  // Over the others, once they are done.
  using QueryCopy = CopyOf<T, kThreads, C::kQueries>;
  using KeyCopy = CopyOf<T, kThreads, C::kKeys>;
  using Scores = Vec<Band<C::kKeys>, kBands>;
  using Source = Choose<C::kPaged, PagedMatrix<const T>, Matrix<const T>>;

  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;

 public:
  FlashForward(const Params& p, const Arguments& a, Word head, int query_tile)
      : p_(p),
        a_(a),
        rows_{a, head, query_tile * C::kQueries, sequence_of(p, a, head)},
        masking_(p, a, head),
        dropout_(p, a),
        key_(keys_of(p, a, head, rows_.sequence)),
        value_(values_of(p, a, head, rows_.sequence)) {}

  void attend(TileWalk<Params> walk) {
    QueryCopy::template load<C::kWidth>(queries(), QueryCopy::passes_within(rows_.count()),
                                        rows_.in(p_.query, a_.query));
    if constexpr (C::kStages == 1) {
      attend_in_turns(walk);
    } else {
      attend_in_stages(walk);
    }
    finish_copies();
  }

  void store() {
    const OutTile tile = {start_};
    scale_rows(out_, softmax_.normalize([&](auto& end, int band, int half) {
      return end.close(p_, a_,
                       rows_.head(C::kPacksGqa ? min(row(band, half), rows_.count() - 1) : 0),
                       rows_.sequence);
    }));
    unroll<kBands>([&](int band) {
      store_band<T>(tile, first_row_ + band * kBandRows, 0, out_[band]);
      each_row(band, [&](int half, Index flat) {
        if (lane_column() == 0) {
          softmax_.end(band, half).store(p_, flat);
        }
      });
    });
    __syncthreads();
    QueryCopy::template store<C::kValueWidth>(tile, QueryCopy::passes_within(rows_.count()),
                                              rows_.in(C::out_of(p_), a_.out));
  }

  void store_partial(int split) {
    auto* const partials = scratch<PartialRow<C::kValueWidth>>(p_, a_.split.offset);
    scale_rows(out_, softmax_.finish());
    unroll<kBands>([&](int band) {
      each_row(band, [&](int half, Index flat) {
        auto& partial = partials[flat * a_.split.count.value + split];
        unroll<C::kValueWidth / 8>([&](int j) {
          *reinterpret_cast<float2*>(&partial.values[8 * j + lane_column()]) = {
              out_[band][4 * j + 2 * half], out_[band][4 * j + 2 * half + 1]};
        });
        if (lane_column() == 0) {
          partial.end = softmax_.end(band, half);
        }
      });
    });
  }

 private:
  // The values load while the scores are computed, and the next keys while the values are used.
  void attend_in_turns(TileWalk<Params>& walk) {
    Step step = walk.next();
    if (walk.has(step)) {
      find_pages(step.tile);
      load_keys(step, 0);
    }
    while (walk.has(step)) {
      const Step next = walk.next();
      finish_copies();
      load_values(step, 0);
      Scores scores = score(0);
      finish_copies();
      if (walk.has(next)) {
        load_keys(next, 0);
      }
      add_values(scores, step, 0);
      step = next;
    }
  }

  // The next tiles of both load throughout, kStages - 1 at a time, and a barrier is saved.
  void attend_in_stages(TileWalk<Params>& walk) {
    constexpr int kAhead = C::kStages - 1;
    const auto start = [&](Step step, int stage) {
      if (walk.has(step)) {
        load_keys(step, stage);
        load_values(step, stage);
      }
      commit_copies();
    };
    auto steps = generate<kAhead>([&](int) { return walk.next(); });
    find_pages(steps[0].tile);
    unroll<kAhead>([&](int i) { start(steps[i], i); });
    for (int stage = 0; walk.has(steps[0]); stage = (stage + 1u) % C::kStages) {
      const Step step = steps[0];
      steps = generate<kAhead>([&](int i) { return i + 1 < kAhead ? steps[i + 1] : walk.next(); });
      finish_copies_but<kAhead - 1>();
      start(steps[kAhead - 1], Word(stage + kAhead) % C::kStages);
      Scores scores = score(stage);
      add_values(scores, step, stage);
    }
  }

  // Among few queries, most warps have none. They only help to load.
  bool is_idle() const { return C::kPacksGqa && first_row_ >= rows_.count(); }

  Scores score(int stage) const {
    Scores scores = {};
    if (!is_idle()) {
      multiply<T, kDepth>(scores, operand<Side::kLeft, Depth::kAlongRows>(queries(), first_row_),
                          operand<Side::kRight, Depth::kAlongRows>(keys(stage), 0));
    }
    return scores;
  }

  QueryTile queries() const { return {start_}; }
  KeyTile keys(int stage) const { return {queries().end() + stage * kStageBytes}; }
  ValueTile values(int stage) const { return {keys(stage).end()}; }
  int row(int band, int half) const { return first_row_ + band * kBandRows + lane_row(half); }

  template <class F>
  void each_row(int band, F f) const {
    unroll<2>([&](int half) {
      if (row(band, half) < rows_.count()) {
        f(half, rows_.flat(row(band, half)));
      }
    });
  }

  void load_keys(Step step, int stage) const { load<C::kWidth>(keys(stage), key_, step); }
  void load_values(Step step, int stage) {
    load<C::kValueWidth>(values(stage), value_, step);
    find_pages(step.tile + 1);
  }

  template <int kWidth, class Tile>
  void load(Tile tile, const Source& source, Step step) const {
    const int key = step.tile * C::kKeys;
    const Word passes = masking_.template visible_passes<KeyCopy>(key, step.changed);
    if constexpr (C::kPaged) {
      KeyCopy::template load<kWidth, C::kReadsOnce>(
          tile, passes, [&](int row, int column, int further) {
            return &source.at(pages_[further / KeyCopy::kRowsPerPass], key + row + further, column);
          });
    } else {
      KeyCopy::template load<kWidth, C::kReadsOnce>(tile, passes, source.rows_from(key));
    }
  }

  // The table is read a tile ahead, so that no copy waits for it.
  void find_pages(int tile) {
    if constexpr (C::kPaged) {
      static_assert(!kMasked<Params>, "a mask may skip the next tile");
      const Word passes = masking_.template visible_passes<KeyCopy>(tile * C::kKeys, false);
      unroll<KeyCopy::kPasses>([&](int pass) {
        const int index = key_.table.index_of(tile * C::kKeys + KeyCopy::row(pass));
        pages_[pass] = passes >> pass & 1 ? key_.table[index] : 0;
      });
    }
  }

  void add_values(Scores& scores, Step step, int stage) {
    if (is_idle()) {
      return;
    }
    const int key = step.tile * C::kKeys;
    const bool edge = masking_.meets_edge(rows_.first_query, key,
                                          C::kPacksGqa ? a_.queries : C::kQueries, C::kKeys);
    masking_.apply(
        scores, [&](int band, int half) { return rows_.query(row(band, half)); }, key, step.changed,
        edge);
    softmax_.advance(scores, [&](const auto& decay) { scale_rows(out_, decay); });
    const auto weights = [&](int band, int block) {
      const int query = rows_.first_query + first_row_ + band * kBandRows;
      return drop(round_block<T>(scores[band], block),
                  dropout_.keep(rows_.first_head, query, key + 16 * block));
    };
    multiply<T, C::kKeys>(out_, weights,
                          operand<Side::kRight, Depth::kDownColumns>(values(stage), 0));
  }

  const Params& p_;
  const Arguments& a_;
  const QueryRows<Params, Arguments> rows_;
  const Masking<Params, Arguments> masking_;
  const DropoutFor<Params> dropout_;
  const Source key_;
  const Source value_;
  Vec<int, KeyCopy::kPasses> pages_;
  const Word start_ = shared_address(dynamic_shared());
  const int first_row_ = warp_index() * kBands * kBandRows;
  OnlineSoftmax<kBands, false, kIsExact<Params>> softmax_{pending_scale<Params>(a_)};
  Vec<Band<kValueDepth>, kBands> out_ = {};
};

}  // namespace opweld::attention

using namespace opweld;
using namespace opweld::attention;

template <class Params, class Arguments>
void forward(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  const Work work = scheduled(a.schedule, blockIdx.x);
  const int rank = C::kSplits ? a.split.count.quotient(Word(work.rank)) : work.rank;
  const Word first_head = C::kPacksGqa ? work.head * a.grouped.members : work.head;
  const Tile tile = tile_of_queries(p, a, first_head, int(a.query_tiles.value) - 1 - rank);
  if (!exists<Params>(tile)) {
    return;
  }
  const auto [head, query_tile] = tile;
  const int split = C::kSplits ? a.split.count.remainder(Word(work.rank)) : 0;
  FlashForward block(p, a, head, query_tile);
  auto walk = TileWalk<Params>::across(p, a, head, query_tile);
  if (C::kSplits && C::kCached) {
    walk.narrow_to_part(split, a.split.count);
  } else if (C::kSplits) {
    walk.narrow_to(split * a.split.tiles, a.split.tiles);
  }
  block.attend(walk);
  if constexpr (C::kSplits) {
    block.store_partial(split);
  } else {
    block.store();
  }
}

// One block for each query, and one thread for each column of its output.
template <class Params, class Arguments>
void combine(const Params& p, const Arguments& a) {
  constexpr int kValueWidth = Config<Params>::kValueWidth;
  const int splits = a.split.count.value;
  const auto* partials =
      scratch<PartialRow<kValueWidth>>(p, a.split.offset) + Index(blockIdx.x) * splits;
  float row_max = -infinity();
  float row_sum = 0;
  float value = 0;
  // The loads of a batch are in flight together. Past the last split they repeat it, with no
  // weight.
  constexpr int kBatch = 16;
  for (int first = 0; first < splits; first += kBatch) {
    const auto partial = [&](int i) -> auto& { return partials[min(first + i, splits - 1)]; };
    const auto maxima = generate<kBatch>([&](int i) { return partial(i).end.max; });
    const auto sums = generate<kBatch>([&](int i) { return partial(i).end.sum; });
    const auto values = generate<kBatch>([&](int i) { return partial(i).values[threadIdx.x]; });
    float top = row_max;
    unroll<kBatch>([&](int i) { top = Max::combine(top, maxima[i]); });
    const auto decay = [base = top == -infinity() ? 0 : top](float from) {
      return approximate_exp2((from - base) * kLog2E);
    };
    row_sum *= decay(row_max);
    value *= decay(row_max);
    row_max = top;
    unroll<kBatch>([&](int i) {
      row_sum += first + i < splits ? decay(maxima[i]) * sums[i] : 0;
      value += first + i < splits ? decay(maxima[i]) * values[i] : 0;
    });
  }
  const Word head = a.all_queries.quotient(blockIdx.x);
  RowEnd<float> end = {row_max, row_sum};
  const float factor = end.close(p, a, head, sequence_of(p, a, head));
  const auto out = matrix(Config<Params>::out_of(p), a.out, head);
  out(a.all_queries.remainder(blockIdx.x), threadIdx.x) = narrow<Element<Params>>(value * factor);
  if (threadIdx.x == 0) {
    end.store(p, blockIdx.x);
  }
}
