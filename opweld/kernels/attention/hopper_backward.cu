// Attention's backward on Hopper.
//
// A job is 128 keys and values, 64 for each of two computing warpgroups, against tiles of 64
// queries, or of 128 at a head size up to 64. The scores are worked out transposed, so that the
// weights P and their gradient dS are already left operands in registers:
//
//   dV += P^T dO
//   dK += dS^T Q
//   dQ += dS K      through shared memory, as it sums over both warpgroups' keys
//
// Each warpgroup makes 64 x 64 of dQ, and sends it off while dK is being multiplied.
#include "hopper_query_grads.cuh"
#include "key_partials.cuh"
#include "math_gradients.cuh"
#include "score_gradients.cuh"

namespace opweld::attention {

template <class Params, class Arguments, class Maps>
class HopperBackward {
  using C = Config<Params>;
  using T = Element<Params>;
  using Part = QueryBand<C>;

  static constexpr int kWarps = Part::kWarps;
  static constexpr int kBlocks = C::kQueries / 16;
  // Whole heads need all of the L2 cache for their queries and sums.
  static constexpr bool kSparesCache = C::kWholeHeads;

  using QueryTile = SharedTile<C::kQueries, C::kDepth>;
  using KeyTile = SharedTile<C::kKeys, C::kDepth>;
  using ScoreTile = SharedTile<C::kKeys, C::kQueries>;
  using GradTile = SharedTile<kBandRows, C::kDepth>;
  using Facts = RowFacts<C::kQueries>;
  using Scores = Vec<Band<C::kQueries>, 1>;

  static constexpr int kOutletBytes = Part::kVectors * kVectorBytes;
  static constexpr int kQueriesOffset = C::kJobStages * 2 * KeyTile::kBytes;
  static constexpr int kScoresOffset = kQueriesOffset + C::kStages * 2 * QueryTile::kBytes;
  static constexpr int kOutletOffset = kScoresOffset + ScoreTile::kBytes;
  static constexpr int kRingsOffset = kOutletOffset + kWarps * kOutletBytes;

  struct Rings {
    Facts facts[C::kStages];
    Ring<C::kJobStages, Job> keys;
    Ring<C::kStages, Visit> queries;
    Barrier landed;
    Barrier score_grads_read;
  };
  static_assert(kRingsOffset + sizeof(Rings) <= C::kSharedBytes);

  // The tiles of queries that see a tile of keys, in every head that shares those keys.
  class Visits {
   public:
    Visits(const Params& p, const Arguments& a, Tile keys) : p_(p), a_(a), keys_(keys) {}

    bool next(Word& head, Step& step) {
      while (!walk_.has(step = walk_.next())) {
        if (++member_ >= int(a_.parts.members)) {
          return false;
        }
        walk_ = walk();
      }
      head = head_;
      return true;
    }

   private:
    TileWalk<Params> walk() {
      head_ = head_in_part<Params>(a_, keys_.head, member_);
      return TileWalk<Params>::down(p_, a_, head_, keys_.index);
    }

    const Params& p_;
    const Arguments& a_;
    const Tile keys_;
    int member_ = 0;
    Word head_;
    TileWalk<Params> walk_ = walk();
  };

 public:
  HopperBackward(const Params& p, const Arguments& a, const Maps& maps)
      : p_(p), a_(a), maps_(maps) {}

  void init() const {
    prefetch(maps_.key);
    prefetch(maps_.value);
    prefetch(maps_.query);
    prefetch(maps_.out_grad);
    rings_.keys.init(kWarps);
    rings_.queries.init(kWarps);
    rings_.landed.init(1);
    rings_.score_grads_read.init(kWarps);
  }

  void load() {
    Loader loader(p_, a_, rings_.landed);
    const auto load_job = [&](Tile tile) {
      Visits visits(p_, a_, tile);
      Word head = 0;
      Step step;
      bool more = visits.next(head, step);
      const Sequence sequence = sequence_of(p_, a_, head);
      Barrier& full = rings_.keys.claim(job_turn_, {tile.head, tile.index, more});
      if (more) {
        const int key = sequence.first_key + tile.index * C::kKeys;
        const auto start = [&](Barrier& barrier) {
          start_load(keys(), row_in(maps_.key, a_.key, head, key, kSparesCache), barrier);
          start_load(values(), row_in(maps_.value, a_.value, head, key, kSparesCache), barrier);
        };
        loader.load_keys(full, head, sequence, {tile.index, step.changed}, start, keys(), values());
      } else {
        full.arrive();
      }
      ++job_turn_;
      while (more) {
        Visit visit(head, step, false);
        more = visits.next(head, step);
        visit.bits |= !more;
        load_queries(loader, visit, kSparesCache && (tile.index + 1) * C::kKeys >= int(a_.keys));
      }
    };
    each_job(p_, a_, [&](Work work) {
      if (Tile tile = tile_of_keys(p_, a_, work.head, work.rank); exists<Params>(tile)) {
        do {
          load_job(tile);
        } while (C::kWholeHeads && ++tile.index * C::kKeys < int(a_.all_keys.value));
      }
    });
    rings_.keys.claim(job_turn_, {0, -1, false}).arrive();
  }

  void compute(int warp) {
    const Outlet outlet(start_ + kOutletOffset + warp * kOutletBytes);
    const DropoutFor<Params> dropout(p_, a_);
    for (Job job; (job = uniform(rings_.keys.await(job_turn_))).tile >= 0;) {
      Band<C::kDepth> key_grads = {};
      Band<C::kDepth> value_grads = {};
      for (bool more = job.has_visits; more; ++turn_) {
        const Visit visit = uniform(rings_.queries.await(turn_));
        add_visit(visit, job.tile, warp, dropout, outlet, key_grads, value_grads);
        more = !visit.last();
      }
      rings_.keys.release(job_turn_++);
      const int key = job.tile * C::kKeys + warp * kBandRows;
      if constexpr (C::kSplits) {
        store_partial_keys(p_, a_, job.head, key, 0, true, value_grads);
        store_partial_keys(p_, a_, job.head, key, 0, false, key_grads);
      } else {
        round_key_grads(outlet, head_in_part<Params>(a_, job.head, 0), key, key_grads, value_grads);
      }
    }
    outlet.drain();
  }

 private:
  KeyTile keys() const { return {start_ + job_turn_ % C::kJobStages * 2 * KeyTile::kBytes}; }
  KeyTile values() const { return {keys().end()}; }
  QueryTile queries() const {
    return {start_ + kQueriesOffset + turn_ % C::kStages * 2 * QueryTile::kBytes};
  }
  QueryTile out_grads() const { return {queries().end()}; }
  ScoreTile score_grads() const { return {start_ + kScoresOffset}; }
  Facts& facts() const { return rings_.facts[turn_ % C::kStages]; }

  void load_queries(Loader<Params, Arguments>& loader, Visit visit, bool once) {
    const Sequence sequence = sequence_of(p_, a_, visit.head);
    const int first = visit.tile() * C::kQueries;
    const auto start = [&](Barrier& barrier) {
      const int row = sequence.first_query + first;
      start_load(queries(), row_in(maps_.query, a_.query, visit.head, row, once), barrier);
      start_load(out_grads(), row_in(maps_.out_grad, a_.out_grad, visit.head, row, once), barrier);
      start_load(&facts(), row_facts(p_, a_, visit.head, visit.tile()), barrier);
    };
    loader.load_queries(rings_.queries.claim(turn_, visit), sizeof(Facts), sequence, first, start,
                        queries(), out_grads());
    ++turn_;
  }

  void round_key_grads(const Outlet& outlet, Word head, int key, const Band<C::kDepth>& key_grads,
                       const Band<C::kDepth>& value_grads) const {
    const Sequence sequence = sequence_of(p_, a_, head);
    const bool is_cut = C::kPacked && key + kBandRows > sequence.all_keys;
    const auto store = [&](const TensorMap& map, const auto& layout, const auto& grads) {
      outlet.store<GradTile>(row_in(map, layout, head, sequence.first_key + key, kSparesCache),
                             [&](GradTile tile) { store_band<T>(tile, 0, 0, grads); });
    };
    const float gain = dropout_gain<float>(p_);
    if constexpr (kPresent<decltype(p_.value_grad)>) {
      const auto grads = value_grads * gain;
      const auto target = by_key(p_.value_grad, a_.value_grad, head, sequence);
      is_cut ? store_rows<C::kValueWidth>(target, key, sequence.all_keys, grads)
             : store(maps_.value_grad, a_.value_grad, grads);
    }
    if constexpr (kPresent<decltype(p_.key_grad)>) {
      const auto grads = key_grads * (gain * float(a_.scale));
      const auto target = by_key(p_.key_grad, a_.key_grad, head, sequence);
      is_cut ? store_rows<C::kWidth>(target, key, sequence.all_keys, grads)
             : store(maps_.key_grad, a_.key_grad, grads);
    }
  }

  void add_to_own_sums(const Outlet& outlet, Visit visit, int key_tile, int warp,
                       typename Part::Grads grads) const {
    float4* const sums = Part::sums(p_, a_, blockIdx.x, visit.tile(), warp);
    const bool first = uniform(facts().first_key_tile) == key_tile;
    if (uniform(facts().last_key_tile) == key_tile) {
      if (!first) {
        grads = grads + Part::read(sums);
      }
      const int query = visit.tile() * C::kQueries + Part::row(warp);
      RowIn target = row_in(maps_.query_grad, a_.query_grad, visit.head, query, kSparesCache);
      target.column = Part::column(warp);
      const float factor = dropout_gain<float>(p_) * float(a_.scale);
      outlet.store<SharedTile<kBandRows, kPanelColumns>>(
          target, [&](auto tile) { store_band<T>(tile, 0, 0, grads * factor); });
    } else if (first) {
      Part::write(sums, grads);
    } else {
      Part::add(sums, grads);
    }
  }

  void add_visit(Visit visit, int key_tile, int warp, const DropoutFor<Params>& dropout,
                 const Outlet& outlet, Band<C::kDepth>& key_grads, Band<C::kDepth>& value_grads) {
    constexpr Depth kAlong = Depth::kAlongRows;
    constexpr Depth kDown = Depth::kDownColumns;
    const int group_row = warp / kGroupWarps * kGroupRows;
    const int query = visit.tile() * C::kQueries;
    const int key = key_tile * C::kKeys + warp * kBandRows;
    const auto row_of = [](int, int i) { return lane_column() + column_of(i); };

    Scores scores, grads;
    start_product<T, round_up(C::kWidth, 16)>(scores[0], in_tile<kAlong>(keys(), group_row),
                                              in_tile<kAlong>(queries()));
    start_product<T, round_up(C::kValueWidth, 16)>(grads[0], in_tile<kAlong>(values(), group_row),
                                                   in_tile<kAlong>(out_grads()));
    const Masking masking(p_, a_, visit.head);
    const bool large = facts().has_large_row();
    Vec<KeepBits<kBlocks>, 1> keep = {
        dropout.template keep_bits<kBlocks, true>(visit.head, query, key)};
    if constexpr (C::kRandom) {
      rings_.queries.settle(turn_, keep[0].words);
    }
    await_products<1>(scores);
    const auto pair_of = [&](int, int i) {
      return Pair{query + row_of(0, i), key + lane_row(half_of(i))};
    };
    const auto mask = [&] {
      masking.apply_transposed(scores, query, key, visit.changed(),
                               masking.meets_edge(query, key, C::kQueries, kBandRows));
    };
    const auto await_grads = [&] {
      rings_.queries.settle(turn_, scores);
      await_products<0>(grads);
      return keep;
    };
    differentiate<true>(p_, a_, visit.head, facts(), large, scores, grads, row_of, pair_of, mask,
                        await_grads);
    auto weights = round_band<T>(scores[0]);
    auto rounded_grads = round_band<T>(grads[0]);
    pin(rounded_grads);
    start_adding<T>(value_grads, weights, in_tile<kDown>(out_grads()));

    if constexpr (C::kSumsQueries) {
      rings_.score_grads_read.wait(turn_ + 1);
      const auto write = block_writer(score_grads(), warp * kBandRows, 0);
      unroll<kBlocks>([&](int block) { write(0, 16 * block, rounded_grads[block]); });
      publish_to_async();
      sync_at(1, kWarps * kWarpSize);
      typename Part::Grads query_grads;
      start_product<T, C::kKeys>(query_grads, in_tile<kDown>(score_grads(), Part::row(warp)),
                                 in_tile<kDown>(keys(), Part::column(warp)));
      start_adding<T>(key_grads, rounded_grads, in_tile<kDown>(queries()));
      await_products<1>(query_grads);
      rings_.score_grads_read.arrive();
      if constexpr (C::kWholeHeads) {
        add_to_own_sums(outlet, visit, key_tile, warp, query_grads);
      } else {
        outlet.add(Part::sums(p_, a_, visit.head, visit.tile(), warp), query_grads);
      }
    } else {
      start_adding<T>(key_grads, rounded_grads, in_tile<kDown>(queries()));
    }
    await_products<0>(key_grads, value_grads);
    rings_.queries.release(turn_);
  }

  const Params& p_;
  const Arguments& a_;
  const Maps& maps_;
  const Word start_ = shared_address(dynamic_shared());
  Rings& rings_ = *dynamic_shared<Rings>(kRingsOffset);
  Word job_turn_ = 0;
  Word turn_ = 0;
};

}  // namespace opweld::attention

using namespace opweld::attention;

template <class Params, class Arguments, class Maps>
void key_gradients(const Params& p, const Arguments& a, const Maps& maps) {
  HopperBackward block(p, a, maps);
  const auto load = [&](int warp) {
    if (warp == 0) {
      block.load();
    }
  };
  specialize<2, 24>([&] { block.init(); }, load, [&](int warp) { block.compute(warp); });
}
