// Attention's backward on Hopper, in two passes that each sum in a fixed order.
//
// Past a head size of 128, a warpgroup's registers hold only one gradient. So in the first pass
// both warpgroups take the same 64 keys, and neither waits for the other:
//
//   dV += P^T dO    by the first
//   dK += dS^T Q    by the second
//
// The second pass is shaped like the forward. Each warpgroup keeps 64 queries, and the keys stream:
//
//   dQ += dS K
//
// That is eight products where one pass has five, but no float32 sums travel to memory.
#include "hopper_key_jobs.cuh"
#include "math_gradients.cuh"

namespace opweld::attention {

template <class Params, class Arguments, class Maps>
class KeyPass {
  using C = Config<Params>;
  using T = Element<Params>;

 public:
  KeyPass(const Params& p, const Arguments& a, const Maps& maps)
      : p_(p), a_(a), jobs_(p, a, maps) {}

  void init() const { jobs_.init(); }
  void load() { jobs_.load(); }

  void compute(int warp) {
    const float gain = dropout_gain<float>(p_);
    if (warp < kGroupWarps) {
      sum<false, C::kValueWidth>(warp, p_.value_grad, gain);
    } else {
      sum<true, C::kWidth>(warp - kGroupWarps, p_.key_grad, gain * float(a_.scale));
    }
  }

 private:
  template <bool kForKeys, int kWidth, class Tensor>
  void sum(int band, const Tensor& grad, float factor) {
    const DropoutFor<Params> dropout(p_, a_);
    for (Job job; (job = jobs_.next_job()).tile >= 0;) {
      const int key = job.tile * C::kKeys + band * kBandRows;
      Band<product_columns(kWidth)> sums = {};
      jobs_.each_visit(job, [&](Visit visit) {
        Vec<Band<kGroupRows>, 1> scores, grads;
        rebuild_transposed<kForKeys>(p_, a_, jobs_, visit, key, 0, dropout, scores, grads);
        auto left = round_band<T>(kForKeys ? grads[0] : scores[0]);
        if constexpr (kForKeys) {
          start_adding<T>(sums, left, in_tile<Depth::kDownColumns>(jobs_.queries()));
        } else {
          start_adding<T>(sums, left, in_tile<Depth::kDownColumns>(jobs_.out_grads()));
        }
        await_products<0>(sums);
      });
      if constexpr (C::kSplits) {
        store_partial_keys(p_, a_, job.head, key, 0, !kForKeys, sums);
      } else if constexpr (kPresent<Tensor>) {
        const Word head = head_in_part<Params>(a_, job.head, 0);
        const Sequence sequence = sequence_of(p_, a_, head);
        const auto target = [&] {
          if constexpr (kForKeys) {
            return by_key(grad, a_.key_grad, head, sequence);
          } else {
            return by_key(grad, a_.value_grad, head, sequence);
          }
        };
        store_rows<kWidth>(target(), key, sequence.all_keys, sums * factor);
      }
    }
  }

  const Params& p_;
  const Arguments& a_;
  KeyJobs<Params, Arguments, Maps, kGroupRows, C::kWidth, C::kValueWidth, 0> jobs_;
};

template <class Params, class Arguments, class Maps>
class QueryPass {
  using C = Config<Params>;
  using T = Element<Params>;

  using QueryTile = SharedTile<kGroupRows, C::kWidth>;
  using OutGradTile = SharedTile<kGroupRows, C::kValueWidth>;
  using KeyTile = SharedTile<C::kKeys, C::kWidth>;
  using ValueTile = SharedTile<C::kKeys, C::kValueWidth>;
  using Facts = FactsOf<Params>;
  using Sums = Band<product_columns(C::kWidth)>;

  static constexpr int kGroupBytes = QueryTile::kBytes + OutGradTile::kBytes;
  static constexpr int kValuesOffset = 2 * kGroupBytes + C::kKeyStages * KeyTile::kBytes;
  static constexpr int kRingsOffset = kValuesOffset + C::kValueStages * ValueTile::kBytes;

  struct Rings {
    Facts facts;
    Ring<1, Job> queries;
    Ring<C::kKeyStages, Visit> keys;
    Ring<C::kValueStages> values;
    Barrier landed;
  };
  static_assert(kRingsOffset + sizeof(Rings) <= C::kSharedBytes);

 public:
  QueryPass(const Params& p, const Arguments& a, const Maps& maps) : p_(p), a_(a), maps_(maps) {}

  void init() const {
    rings_.queries.init(kBackwardWarps);
    rings_.keys.init(kBackwardWarps);
    rings_.values.init(kBackwardWarps);
    rings_.landed.init(1);
  }

  void load() {
    Loader loader(p_, a_, rings_.landed);
    const auto begin = [&](Job job, const Sequence& sequence) {
      load_queries(job, sequence);
      return [&](Visit visit, Step step) {
        const auto load_keys = [&](Barrier& full, auto to, const TensorMap& map,
                                   const auto& layout) {
          const int row = sequence.first_key + step.tile * C::kKeys;
          const auto start = [&](Barrier& barrier) {
            start_load(to, row_in(map, layout, visit.head, row), barrier);
          };
          loader.load_keys(full, visit.head, sequence, step, start, to);
        };
        load_keys(rings_.keys.claim(turn_, visit), keys(), maps_.key, a_.key);
        load_keys(rings_.values.claim(turn_), values(), maps_.value, a_.value);
        ++turn_;
      };
    };
    each_job_of_queries(p_, a_, a_.query_gradient, a_.query_schedule, begin);
    rings_.queries.claim(job_turn_, {0, -1, false}).arrive();
  }

  void compute(int warp) {
    const DropoutFor<Params> dropout(p_, a_);
    for (Job job; (job = uniform(rings_.queries.await(job_turn_))).tile >= 0;) {
      const int query = job.tile * C::kQueries + warp * kBandRows;
      const Masking masking(p_, a_, job.head);
      const bool large = rings_.facts.has_large_row();
      Sums sums = {};
      for (bool more = job.has_visits; more; ++turn_) {
        const Visit visit = uniform(rings_.keys.await(turn_));
        add_visit(visit, warp, query, large, masking, dropout, sums);
        more = !visit.last();
      }
      rings_.queries.release(job_turn_++);
      const Sequence& sequence = masking.sequence();
      store_rows<C::kWidth>(by_query(p_.query_grad, a_.query_grad, job.head, sequence), query,
                            sequence.queries, sums * (dropout_gain<float>(p_) * float(a_.scale)));
    }
  }

 private:
  QueryTile queries(int group) const { return {start_ + group * kGroupBytes}; }
  OutGradTile out_grads(int group) const { return {queries(group).end()}; }
  KeyTile keys() const { return {queries(2).start + turn_ % C::kKeyStages * KeyTile::kBytes}; }
  ValueTile values() const {
    return {start_ + kValuesOffset + turn_ % C::kValueStages * ValueTile::kBytes};
  }

  // Rows of the next sequence may come with them, but each row's gradient is its own.
  void load_queries(Job job, const Sequence& sequence) {
    Barrier& full = rings_.queries.claim(job_turn_++, job);
    if (lane_index() == 0) {
      full.expect(2 * kGroupBytes + sizeof(Facts));
      unroll<2>([&](int group) {
        const int row = sequence.first_query + job.tile * C::kQueries + group * kGroupRows;
        start_load(queries(group), row_in(maps_.query, a_.query, job.head, row), full);
        start_load(out_grads(group), row_in(maps_.out_grad, a_.out_grad, job.head, row), full);
      });
      start_load(&rings_.facts, row_facts(p_, a_, job.head, job.tile), full);
    }
  }

  void add_visit(Visit visit, int warp, int query, bool large,
                 const Masking<Params, Arguments>& masking, const DropoutFor<Params>& dropout,
                 Sums& sums) {
    constexpr Depth kAlong = Depth::kAlongRows;
    constexpr int kBlocks = C::kKeys / 16;
    const int group = warp / kGroupWarps;
    const int key = visit.tile() * C::kKeys;
    Vec<Band<C::kKeys>, 1> scores, grads;
    start_product<T, round_up(C::kWidth, 16)>(scores[0], in_tile<kAlong>(queries(group)),
                                              in_tile<kAlong>(keys()));
    rings_.values.await(turn_);
    start_product<T, round_up(C::kValueWidth, 16)>(grads[0], in_tile<kAlong>(out_grads(group)),
                                                   in_tile<kAlong>(values()));
    Vec<KeepBits<kBlocks>, 1> keep = {
        dropout.template keep_bits<kBlocks, false>(visit.head, query, key)};
    if constexpr (C::kRandom) {
      rings_.keys.settle(turn_, keep[0].words);
    }
    await_products<1>(scores);
    const auto row_of = [&](int, int i) { return warp * kBandRows + lane_row(half_of(i)); };
    const auto pair_of = [&](int, int i) {
      return Pair{query + lane_row(half_of(i)), key + lane_column() + column_of(i)};
    };
    const auto mask = [&] {
      masking.apply(
          scores, [&](int, int half) { return query + lane_row(half); }, key, visit.changed(),
          masking.meets_edge(query, key, kBandRows, C::kKeys));
    };
    const auto await_grads = [&] {
      rings_.keys.settle(turn_, scores);
      await_products<0>(grads);
      rings_.values.release(turn_);
      return keep;
    };
    differentiate<false>(p_, a_, visit.head, rings_.facts, large, scores, grads, row_of, pair_of,
                         mask, await_grads);
    auto left = round_band<T>(grads[0]);
    start_adding<T>(sums, left, in_tile<Depth::kDownColumns>(keys()));
    await_products<0>(sums);
    rings_.keys.release(turn_);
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
  run_backward(KeyPass(p, a, maps));
}

template <class Params, class Arguments, class Maps>
void query_gradient(const Params& p, const Arguments& a, const Maps& maps) {
  run_backward(QueryPass(p, a, maps));
}
