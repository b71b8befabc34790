// Attention's forward on Hopper.
//
// A job is 64 queries for each computing warpgroup, against tiles of 128 keys, or of 64 for wide
// heads. One warp loads the queries and keys, and another the values, so that neither waits for the
// other's buffers.
//
// The exponentials take half as long as the products, or at a head size of 64 just as long, so they
// are overlapped twice. A warpgroup works out one tile's softmax while the tile before is being
// multiplied by its values; and the warpgroups take turns to start their products. Dropout is drawn
// among the exponentials.
#include "hopper.cuh"
#include "softmax.cuh"

namespace opweld::attention {

template <class Params, class Arguments, class Maps>
class HopperForward {
  using C = Config<Params>;
  using T = Element<Params>;

  static constexpr int kWarps = C::kQueries / kBandRows;
  static constexpr int kDepth = round_up(C::kWidth, 16);
  static constexpr int kValueDepth = product_columns(C::kValueWidth);
  static constexpr int kBlocks = C::kKeys / 16;
  static constexpr int kJobStages = C::kJobStages;

  using QueryTile = SharedTile<C::kQueries, kDepth>;
  using KeyTile = SharedTile<C::kKeys, kDepth>;
  using ValueTile = SharedTile<C::kKeys, kValueDepth>;
  using OutTile = SharedTile<kBandRows, C::kOutColumns>;
  using Scores = Vec<Band<C::kKeys>, 1>;
  using Weights = Vec<Block, kBlocks>;
  using Softmax = OnlineSoftmax<1, true>;
  using Out = Vec<Band<kValueDepth>, 1>;

  static constexpr int kKeysOffset = kJobStages * QueryTile::kBytes;
  static constexpr int kValuesOffset = kKeysOffset + C::kStages * KeyTile::kBytes;
  static constexpr int kOutOffset = kValuesOffset + C::kStages * ValueTile::kBytes;
  static constexpr int kRingsOffset = kOutOffset + kWarps * OutTile::kBytes;

  struct Rings {
    Ring<kJobStages, Job> queries;
    Ring<C::kStages, Visit> keys;
    Ring<C::kStages> values;
    Barrier landed;
  };
  static_assert(kRingsOffset + sizeof(Rings) <= C::kSharedBytes);

 public:
  static constexpr int kGroups = kWarps / kGroupWarps;

  HopperForward(const Params& p, const Arguments& a, const Maps& maps)
      : p_(p), a_(a), maps_(maps) {}

  void init() const {
    prefetch(maps_.query);
    prefetch(maps_.key);
    prefetch(maps_.value);
    prefetch(maps_.out);
    rings_.queries.init(kWarps + 1);  // The values' loader reads the notes.
    rings_.keys.init(kWarps);
    rings_.values.init(kWarps);
    rings_.landed.init(1);
  }

  void load_queries_and_keys() {
    each_job_of_queries(p_, a_, a_.forward, a_.schedule, [&](Job job, const Sequence& sequence) {
      load(rings_.queries.claim(job_turn_, job), queries(),
           row_in(maps_.query, a_.query, job.head, sequence.first_query + job.tile * C::kQueries));
      ++job_turn_;
      return [&, source = row_in(maps_.key, a_.key, job.head, 0)](Visit visit, Step step) mutable {
        source.row = sequence.first_key + step.tile * C::kKeys;
        load(rings_.keys.claim(turn_, visit), keys(turn_), source);
        ++turn_;
      };
    });
    rings_.queries.claim(job_turn_, {0, -1, false}).arrive();
  }

  void load_values() {
    Loader loader(p_, a_, rings_.landed);
    for (Job job; (job = next_job()).tile >= 0;) {
      rings_.queries.release(job_turn_++);
      const Sequence sequence = sequence_of(p_, a_, job.head);
      auto walk = TileWalk<Params>::across(p_, a_, job.head, job.tile);
      RowIn source = row_in(maps_.value, a_.value, job.head, 0);
      for (Step step = walk.next(); walk.has(step); step = walk.next(), ++turn_) {
        source.row = sequence.first_key + step.tile * C::kKeys;
        const auto start = [&](Barrier& barrier) { start_load(values(turn_), source, barrier); };
        loader.load_keys(rings_.values.claim(turn_), job.head, sequence, step, start,
                         values(turn_));
      }
    }
  }

  void compute(int warp) {
    const int group = warp / kGroupWarps;
    const Outlet outlet(start_ + kOutOffset + warp * OutTile::kBytes);
    const DropoutFor<Params> dropout(p_, a_);
    if (group == kGroups - 1) {
      pass_turn(group);
    }
    for (Job job; (job = next_job()).tile >= 0;) {
      const int query = job.tile * C::kQueries + warp * kBandRows;
      if (job.tile * C::kQueries + group * kGroupRows >= sequence_of(p_, a_, job.head).queries) {
        sit_out(job, group);
        continue;
      }
      Softmax softmax(pending_scale<Params>(a_));
      Out out = {};
      if (job.has_visits) {
        attend(job.head, query, group, dropout, softmax, out);
      } else {
        rings_.queries.release(job_turn_++);
      }
      store(outlet, job.head, query, softmax, out);
    }
    if (group == 0) {
      await_turn(group);  // Leaves no barrier half full.
    }
    outlet.drain();
  }

 private:
  QueryTile queries() const { return {start_ + job_turn_ % kJobStages * QueryTile::kBytes}; }
  KeyTile keys(Word turn) const {
    return {start_ + kKeysOffset + turn % C::kStages * KeyTile::kBytes};
  }
  ValueTile values(Word turn) const {
    return {start_ + kValuesOffset + turn % C::kStages * ValueTile::kBytes};
  }

  Job next_job() const { return uniform(rings_.queries.await(job_turn_)); }

  template <class Staged>
  static void load(Barrier& full, Staged tile, const RowIn& source) {
    if (lane_index() == 0) {
      full.expect(Staged::kBytes);
      start_load(tile, source, full);
    }
  }

  static void await_turn(int group) { sync_at(1 + group, 2 * kGroupThreads); }
  static void pass_turn(int group) { arrive_at(1 + (group + 1) % kGroups, 2 * kGroupThreads); }

  void store(const Outlet& outlet, Word head, int query, Softmax& softmax, Out& out) const {
    const Sequence sequence = sequence_of(p_, a_, head);
    scale_rows(out, softmax.normalize(
                        [&](auto& end, int, int) { return end.close(p_, a_, head, sequence); }));
    if (C::kPacked && query + kBandRows > sequence.queries) {
      const auto target = by_query(C::out_of(p_), a_.out, head, sequence);
      store_rows<C::kValueWidth>(target, query, sequence.queries, out[0]);
    } else {
      RowIn target = row_in(maps_.out, a_.out, head, sequence.first_query + query);
      unroll<ceil_div(kValueDepth, C::kOutColumns)>([&](int piece) {
        constexpr int kHeld = C::kOutColumns / 2;
        const auto part = generate<kHeld>([&](int i) {
          return 2 * (piece * kHeld + i) < kValueDepth ? out[0][piece * kHeld + i] : 0;
        });
        target.column = piece * C::kOutColumns;
        outlet.store<OutTile>(target, [&](OutTile tile) { store_band<T>(tile, 0, 0, part); });
      });
    }
    unroll<2>([&](int half) {
      if (lane_column() == 0 && query + lane_row(half) < sequence.queries) {
        softmax.end(0, half).store(p_,
                                   first_flat<Params>(a_, head, sequence) + query + lane_row(half));
      }
    });
  }

  // A warpgroup with no queries only passes on its buffers and its turns.
  void sit_out(Job job, int group) {
    rings_.queries.release(job_turn_++);
    for (bool more = job.has_visits; more;) {
      more = !uniform(rings_.keys.await(turn_)).last();
      rings_.keys.release(turn_);
      rings_.values.await(turn_);
      rings_.values.release(turn_++);
      if (more) {
        await_turn(group);
        pass_turn(group);
      }
    }
  }

  // Takes a warp's band, from `query` on, through every tile of its job.
  void attend(Word head, int query, int group, const DropoutFor<Params>& dropout, Softmax& softmax,
              Out& out) {
    const Masking masking(p_, a_, head);
    Scores scores;
    Weights weights, keep;
    Visit visit;
    const auto start_scores = [&] {
      start_product<T, kDepth>(scores[0], in_tile<Depth::kAlongRows>(queries(), group * kGroupRows),
                               in_tile<Depth::kAlongRows>(keys(turn_)));
    };
    const auto start_values = [&] {
      rings_.values.await(turn_ - 1);
      start_adding<T>(out[0], weights, in_tile<Depth::kDownColumns>(values(turn_ - 1)));
    };
    const auto exponentiate = [&](auto rescale) {
      const int key = visit.tile() * C::kKeys;
      masking.apply(
          scores, [&](int, int half) { return query + lane_row(half); }, key, visit.changed(),
          masking.meets_edge(query, key, kBandRows, C::kKeys));
      softmax.advance(scores, rescale);
    };
    const auto draw = [&] {
      if constexpr (C::kRandom) {
        keep = generate<kBlocks>([&](int block) {
          return dropout.keep(head, query, visit.tile() * C::kKeys + 16 * block);
        });
        pin(keep);
      }
    };
    const auto round_weights = [&] {
      weights = round_band<T>(scores[0]);
      if constexpr (C::kRandom) {
        unroll<kBlocks>([&](int block) { weights[block] = drop(weights[block], keep[block]); });
      }
    };

    visit = uniform(rings_.keys.await(turn_));
    start_scores();
    draw();
    await_products<0>(scores);
    rings_.keys.release(turn_);
    exponentiate([](const auto&) {});
    round_weights();
    for (++turn_; !visit.last(); ++turn_) {
      visit = uniform(rings_.keys.await(turn_));
      await_turn(group);
      start_scores();
      start_values();
      pass_turn(group);
      await_products<1>(scores);
      rings_.keys.release(turn_);
      // Only the whole warpgroup may wait for a product, so the rescaling is put off until it has.
      bool rescales = false;
      Softmax::Rows decay;
      exponentiate([&](const auto& factors) {
        rescales = true;
        decay = factors;
      });
      draw();
      rings_.values.settle(turn_ - 1, scores);
      await_products<0>(out);
      rings_.values.release(turn_ - 1);
      if (rescales) {
        scale_rows(out, decay);
      }
      round_weights();
    }
    rings_.queries.release(job_turn_++);
    start_values();
    await_products<0>(out);
    rings_.values.release(turn_ - 1);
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
void forward(const Params& p, const Arguments& a, const Maps& maps) {
  HopperForward block(p, a, maps);
  constexpr int kGroups = decltype(block)::kGroups;
  specialize<kGroups, kGroups == 2 ? 56 : 32>([&] { block.init(); },
                                              [&](int warp) {
                                                if (warp == 0) {
                                                  block.load_queries_and_keys();
                                                } else if (warp == 1) {
                                                  block.load_values();
                                                }
                                              },
                                              [&](int warp) { block.compute(warp); });
}
