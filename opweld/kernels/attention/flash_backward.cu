// Flash attention's backward, on mma.sync.
//
// A block keeps kKeys keys and values in shared memory, and walks over the queries that see them.
// For each tile of kQueries it rebuilds the weights P and their gradient dS, rounds both into
// shared memory, and then multiplies three times:
//
//   dV += P^T dO    by half of the warps
//   dK += dS^T Q    by the other half
//   dQ += dS K      by all, added to float32 sums in global memory
//
// Reads of shared memory bind before the tensor cores do, so each warp's part of each product is
// as near a square as it can be. Giving dV and dK to different warps doubles the area of those.
//
// Atomic sums have no fixed order. For a gradient that repeats bit for bit, `query_gradient` walks
// over the keys instead, at the price of rebuilding dS.
#include "key_partials.cuh"
#include "math_gradients.cuh"
#include "prepare.cuh"
#include "score_gradients.cuh"

namespace opweld::attention {

// One warp's part of a kRows x kColumns product, among kDown x kAcross warps. With kInterleaved,
// neighbouring warps take turns at blocks of 16 columns, which suits any width.
template <int kRows, int kColumns, int kDown, int kAcross, bool kInterleaved>
struct WarpPart {
  static constexpr int kBands = kRows / kDown / kBandRows;
  static constexpr int kBlocks = kColumns / kAcross / 16;
  static constexpr int kStride = kInterleaved ? 16 * kAcross : 16;
  static_assert(kRows % (kDown * kBandRows) == 0 && kColumns % (kAcross * 16) == 0);

  using Bands = Vec<Band<16 * kBlocks>, kBands>;

  static int row(int warp) { return Word(warp) / kAcross % kDown * kBands * kBandRows; }
  static int column(int warp) { return Word(warp) % kAcross * (kInterleaved ? 16 : 16 * kBlocks); }

  template <class T, class Tile>
  static void store(Tile tile, int warp, Bands bands, float factor) {
    unroll<kBands>([&](int b) {
      store_band<T, kStride>(tile, row(warp) + b * kBandRows, column(warp), bands[b] * factor);
    });
  }
};

inline void add_four_atomically(float4* target, const float* values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(target + threadIdx.x), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3]));
#else
  // Neighbouring lanes add to neighbouring words.
  unroll<4>([&](int i) {
    atomicAdd(reinterpret_cast<float*>(target) + i * blockDim.x + threadIdx.x, values[i]);
  });
#endif
}

inline Vec<float, 4> read_sums(const float4* source) {
#if __CUDA_ARCH__ >= 900
  const float4 sums = source[threadIdx.x];
  return {sums.x, sums.y, sums.z, sums.w};
#else
  return generate<4>(
      [&](int i) { return reinterpret_cast<const float*>(source)[i * blockDim.x + threadIdx.x]; });
#endif
}

template <class Params, class Arguments>
class FlashBackward {
  using C = Config<Params>;
  using T = Element<Params>;

  static constexpr int kThreads = C::kWarps * kWarpSize;
  static constexpr int kQueryAcross = C::kWarps == 8 && C::kDepth % 128 == 0 ? 4 : 2;

  using ScorePart = WarpPart<C::kQueries, C::kKeys, 2, C::kWarps / 2, false>;
  using KeyPart = WarpPart<C::kKeys, C::kDepth, C::kWarps / 4, 2, true>;
  using QueryPart = WarpPart<C::kQueries, C::kDepth, C::kWarps / kQueryAcross, kQueryAcross, true>;

  using QueryTile = TileOf<T, C::kQueries, C::kDepth>;
  using KeyTile = TileOf<T, C::kKeys, C::kDepth>;
  using ScoreTile = TileOf<T, C::kQueries, C::kKeys>;
  using Facts = FactsOf<Params>;
  using QueryCopy = CopyOf<T, kThreads, C::kQueries>;
  using KeyCopy = CopyOf<T, kThreads, C::kKeys>;
  using QueryGrads = typename QueryPart::Bands;

  // Keys, values, P, dS, each stage's queries and out_grad, and each stage's facts.
  static constexpr int kFactsOffset =
      2 * (KeyTile::kBytes + ScoreTile::kBytes + C::kStages * QueryTile::kBytes);

 public:
  FlashBackward(const Params& p, const Arguments& a) : p_(p), a_(a), dropout_(p, a) {}

  void key_gradients(Word part, int key_tile) const {
    const int key = key_tile * C::kKeys;
    const bool for_keys = warp_ >= C::kWarps / 2;
    typename KeyPart::Bands grads = {};
    for (int member = 0; member < int(a_.parts.members); ++member) {
      const Head head(p_, a_, head_in_part<Params>(a_, part, member));
      auto walk = TileWalk<Params>::down(p_, a_, head.index, key_tile);
      Step step = walk.next();
      if (!walk.has(step)) {
        continue;
      }
      // Each head may have padding of its own.
      if (kMasked<Params> || member == 0) {
        load_keys(head, {key_tile, step.changed});
      }
      load_queries(head, step.tile, 0);
      for (int stage = 0; walk.has(step); stage ^= C::kStages - 1) {
        const Step next = walk.next();
        finish_copies();
        if (C::kStages == 2 && walk.has(next)) {
          load_queries(head, next.tile, stage ^ 1);
        }
        rebuild_scores<true>(head, step.tile * C::kQueries, key, step.changed, stage);
        __syncthreads();
        const ScoreTile left = for_keys ? score_grads() : weights();
        const QueryTile right = for_keys ? queries(stage) : out_grads(stage);
        multiply<T, C::kQueries>(
            grads, operand<Side::kLeft, Depth::kDownColumns>(left, KeyPart::row(warp_)),
            operand<Side::kRight, Depth::kDownColumns, KeyPart::kStride>(right,
                                                                         KeyPart::column(warp_)));
        if (C::kStages == 1 && walk.has(next)) {
          __syncthreads();
          load_queries(head, next.tile, 0);
        }
        if constexpr (C::kSumsQueries) {
          QueryGrads query_grads = {};
          add_query_grads(query_grads);
          each_vector(query_grads, query_sums(p_, a_, head.index, step.tile),
                      [](float4* sums, const float* terms) { add_four_atomically(sums, terms); });
        }
        step = next;
      }
      __syncthreads();
    }
    if constexpr (C::kSplits) {
      unroll<KeyPart::kBands>([&](int b) {
        store_partial_keys<KeyPart::kStride>(p_, a_, part,
                                             key + KeyPart::row(warp_) + b * kBandRows,
                                             KeyPart::column(warp_), !for_keys, grads[b]);
      });
    } else {
      round_key_grads(grads, for_keys, head_in_part<Params>(a_, part, 0), key);
    }
  }

  void query_gradient(Word head_index, int query_tile) const {
    const Head head(p_, a_, head_index);
    const int query = query_tile * C::kQueries;
    auto walk = TileWalk<Params>::across(p_, a_, head_index, query_tile);
    load_queries(head, query_tile, 0);
    QueryGrads grads = {};
    for (Step step = walk.next(); walk.has(step); step = walk.next()) {
      load_keys(head, step);
      finish_copies();
      rebuild_scores<false>(head, query, step.tile * C::kKeys, step.changed, 0);
      __syncthreads();
      add_query_grads(grads);
      __syncthreads();
    }
    finish_copies();
    round_query_grads(grads, head_index, query_tile);
  }

  void round_query_sums(Word head, int query_tile) const {
    QueryGrads grads;
    each_vector(grads, query_sums(p_, a_, head, query_tile), [](const float4* sums, float* into) {
      const auto read = read_sums(sums);
      unroll<4>([&](int i) { into[i] = read[i]; });
    });
    round_query_grads(grads, head, query_tile);
  }

 private:
  struct Head {
    Head(const Params& p, const Arguments& a, Word index)
        : index(index),
          masking(p, a, index),
          query(by_query(p.query, a.query, index, masking.sequence())),
          out_grad(by_query(C::out_grad_of(p), a.out_grad, index, masking.sequence())) {}

    Word index;
    Masking<Params, Arguments> masking;
    Matrix<const T> query;
    Matrix<const T> out_grad;
  };

  KeyTile keys() const { return {start_}; }
  KeyTile values() const { return {keys().end()}; }
  ScoreTile weights() const { return {values().end()}; }
  ScoreTile score_grads() const { return {weights().end()}; }
  QueryTile queries(int stage) const {
    return {score_grads().end() + stage * 2 * QueryTile::kBytes};
  }
  QueryTile out_grads(int stage) const { return {queries(stage).end()}; }
  const Facts& facts(int stage) const { return dynamic_shared<Facts>(kFactsOffset)[stage]; }

  void load_keys(const Head& head, Step step) const {
    const int key = step.tile * C::kKeys;
    const Word passes = head.masking.template visible_passes<KeyCopy>(key, step.changed);
    const auto rows = [&](const auto& tensor, const auto& layout) {
      return by_key(tensor, layout, head.index, head.masking.sequence()).rows_from(key);
    };
    KeyCopy::template load<C::kWidth>(keys(), passes, rows(p_.key, a_.key));
    KeyCopy::template load<C::kValueWidth>(values(), passes, rows(p_.value, a_.value));
  }

  void load_queries(const Head& head, int query_tile, int stage) const {
    const int query = query_tile * C::kQueries;
    const Word passes = QueryCopy::passes_within(head.masking.sequence().queries - query);
    QueryCopy::template load<C::kWidth>(queries(stage), passes, head.query.rows_from(query));
    QueryCopy::template load<C::kValueWidth>(out_grads(stage), passes,
                                             head.out_grad.rows_from(query));
    if (threadIdx.x < sizeof(Facts) / kVectorBytes) {
      const auto* source =
          reinterpret_cast<const uint4*>(row_facts(p_, a_, head.index, query_tile));
      copy_async(shared_address(&facts(stage)) + threadIdx.x * kVectorBytes, source + threadIdx.x);
    }
  }

  // Leaves dS in shared memory, and with kWeights the dropped P too, and the gradients that
  // are scattered.
  template <bool kWeights>
  void rebuild_scores(const Head& head, int query, int key, bool changed, int stage) const {
    const int first_row = ScorePart::row(warp_);
    const int first_column = ScorePart::column(warp_);
    const auto product = [&](QueryTile left, KeyTile right) {
      typename ScorePart::Bands bands = {};
      multiply<T, C::kDepth>(bands, operand<Side::kLeft, Depth::kAlongRows>(left, first_row),
                             operand<Side::kRight, Depth::kAlongRows>(right, first_column));
      return bands;
    };
    const auto row = [&](int b, int half) { return first_row + b * kBandRows + lane_row(half); };
    const auto row_of = [&](int b, int i) { return row(b, half_of(i)); };
    const bool large = facts(stage).has_large_row();
    auto scores = product(queries(stage), keys());
    decltype(scores) grads;
    const auto pair_of = [&](int b, int i) {
      return Pair{query + row_of(b, i), key + first_column + lane_column() + column_of(i)};
    };
    const auto mask = [&] {
      head.masking.apply(
          scores, [&](int b, int half) { return query + row(b, half); }, key + first_column,
          changed, head.masking.meets_edge(query, key, C::kQueries, C::kKeys));
    };
    const auto await_grads = [&] {
      grads = product(out_grads(stage), values());
      return generate<ScorePart::kBands>([&](int b) {
        return dropout_.template keep_bits<ScorePart::kBlocks, false>(
            head.index, query + first_row + b * kBandRows, key + first_column);
      });
    };
    differentiate<kWeights>(p_, a_, head.index, facts(stage), large, scores, grads, row_of, pair_of,
                            mask, await_grads);
    const auto write_weights = block_writer(weights(), first_row, first_column);
    const auto write_grads = block_writer(score_grads(), first_row, first_column);
    unroll<ScorePart::kBands>([&](int b) {
      unroll<ScorePart::kBlocks>([&](int block) {
        if (kWeights) {
          write_weights(b * kBandRows, 16 * block, round_block<T>(scores[b], block));
        }
        write_grads(b * kBandRows, 16 * block, round_block<T>(grads[b], block));
      });
    });
  }

  void add_query_grads(QueryGrads& grads) const {
    multiply<T, C::kKeys>(
        grads, operand<Side::kLeft, Depth::kAlongRows>(score_grads(), QueryPart::row(warp_)),
        operand<Side::kRight, Depth::kDownColumns, QueryPart::kStride>(keys(),
                                                                       QueryPart::column(warp_)));
  }

  // Calls f(the block's sums for it, its elements) on each four elements of a thread.
  template <class F>
  static void each_vector(QueryGrads& grads, float4* sums, F f) {
    constexpr int kVectors = 2 * QueryPart::kBlocks;
    unroll<QueryPart::kBands * kVectors>(
        [&](int v) { f(sums + v * kThreads, &grads[v / kVectors][v % kVectors * 4]); });
  }

  void round_key_grads(const typename KeyPart::Bands& grads, bool for_keys, Word head,
                       int key) const {
    const float gain = dropout_gain<float>(p_);
    KeyPart::template store<T>(for_keys ? keys() : values(), warp_, grads,
                               for_keys ? gain * float(a_.scale) : gain);
    __syncthreads();
    const Sequence sequence = sequence_of(p_, a_, head);
    const Word passes = KeyCopy::passes_within(sequence.all_keys - key);
    if constexpr (kPresent<decltype(p_.key_grad)>) {
      KeyCopy::template store<C::kWidth>(
          keys(), passes, by_key(p_.key_grad, a_.key_grad, head, sequence).rows_from(key));
    }
    if constexpr (kPresent<decltype(p_.value_grad)>) {
      KeyCopy::template store<C::kValueWidth>(
          values(), passes, by_key(p_.value_grad, a_.value_grad, head, sequence).rows_from(key));
    }
  }

  void round_query_grads(const QueryGrads& grads, Word head, int query_tile) const {
    const QueryTile tile = {start_};
    QueryPart::template store<T>(tile, warp_, grads, dropout_gain<float>(p_) * float(a_.scale));
    store_query_grads<kThreads>(p_, a_, tile, head, query_tile);
  }

  const Params& p_;
  const Arguments& a_;
  const DropoutFor<Params> dropout_;
  const Word start_ = shared_address(dynamic_shared());
  const int warp_ = warp_index();
};

}  // namespace opweld::attention

using namespace opweld::attention;

template <class Params, class Arguments>
void key_gradients(const Params& p, const Arguments& a) {
  const Work work = scheduled(a.schedule, blockIdx.x);
  if (const Tile tile = tile_of_keys(p, a, work.head, work.rank); exists<Params>(tile)) {
    FlashBackward(p, a).key_gradients(tile.head, tile.index);
  }
}

template <class Params, class Arguments>
void query_gradient(const Params& p, const Arguments& a) {
  const Work work = scheduled(a.query_schedule, blockIdx.x);
  const Tile tile = tile_of_queries(p, a, work.head, a.query_tiles.value - 1 - work.rank);
  if (exists<Params>(tile)) {
    FlashBackward(p, a).query_gradient(tile.head, tile.index);
  }
}

template <class Params, class Arguments>
void round_query_sums(const Params& p, const Arguments& a) {
  if (const Tile tile = own_tile(p, a); exists<Params>(tile)) {
    FlashBackward(p, a).round_query_sums(tile.head, tile.index);
  }
}
