// Attention's backward on Hopper, in one pass, for head sizes up to 128.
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
#include "hopper_key_jobs.cuh"
#include "hopper_query_grads.cuh"
#include "math_gradients.cuh"

namespace opweld::attention {

template <class Params, class Arguments, class Maps>
class HopperBackward {
  using C = Config<Params>;
  using T = Element<Params>;
  using Part = QueryBand<C>;

  using ScoreTile = SharedTile<C::kKeys, C::kQueries>;
  using GradTile = SharedTile<kBandRows, C::kDepth>;
  using Scores = Vec<Band<C::kQueries>, 1>;

  static constexpr int kBlocks = C::kQueries / 16;
  static constexpr int kOutletBytes = Part::kVectors * kVectorBytes;

  using Jobs = KeyJobs<Params, Arguments, Maps, C::kQueries, C::kDepth, C::kDepth,
                       ScoreTile::kBytes + kBackwardWarps * kOutletBytes>;

  static constexpr bool kSparesCache = Jobs::kSparesCache;

 public:
  HopperBackward(const Params& p, const Arguments& a, const Maps& maps)
      : p_(p), a_(a), maps_(maps), jobs_(p, a, maps) {}

  void init() const { jobs_.init(); }
  void load() { jobs_.load(); }

  void compute(int warp) {
    const Outlet outlet(score_grads().end() + warp * kOutletBytes);
    const DropoutFor<Params> dropout(p_, a_);
    for (Job job; (job = jobs_.next_job()).tile >= 0;) {
      Band<C::kDepth> key_grads = {};
      Band<C::kDepth> value_grads = {};
      jobs_.each_visit(job, [&](Visit visit) {
        add_visit(visit, job.tile, warp, dropout, outlet, key_grads, value_grads);
      });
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
  ScoreTile score_grads() const { return {jobs_.own_memory()}; }
  Barrier& score_grads_read() const { return jobs_.own_barrier(); }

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
    const bool first = uniform(jobs_.facts().first_key_tile) == key_tile;
    if (uniform(jobs_.facts().last_key_tile) == key_tile) {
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
    constexpr Depth kDown = Depth::kDownColumns;
    Scores scores, grads;
    rebuild_transposed<true>(p_, a_, jobs_, visit, key_tile * C::kKeys + warp * kBandRows,
                             warp / kGroupWarps * kGroupRows, dropout, scores, grads);
    auto weights = round_band<T>(scores[0]);
    auto rounded_grads = round_band<T>(grads[0]);
    pin(rounded_grads);
    start_adding<T>(value_grads, weights, in_tile<kDown>(jobs_.out_grads()));

    if constexpr (C::kSumsQueries) {
      score_grads_read().wait(jobs_.turn() + 1);
      const auto write = block_writer(score_grads(), warp * kBandRows, 0);
      unroll<kBlocks>([&](int block) { write(0, 16 * block, rounded_grads[block]); });
      publish_to_async();
      sync_at(1, kBackwardWarps * kWarpSize);
      typename Part::Grads query_grads;
      start_product<T, C::kKeys>(query_grads, in_tile<kDown>(score_grads(), Part::row(warp)),
                                 in_tile<kDown>(jobs_.keys(), Part::column(warp)));
      start_adding<T>(key_grads, rounded_grads, in_tile<kDown>(jobs_.queries()));
      await_products<1>(query_grads);
      score_grads_read().arrive();
      if constexpr (C::kWholeHeads) {
        add_to_own_sums(outlet, visit, key_tile, warp, query_grads);
      } else {
        outlet.add(Part::sums(p_, a_, visit.head, visit.tile(), warp), query_grads);
      }
    } else {
      start_adding<T>(key_grads, rounded_grads, in_tile<kDown>(jobs_.queries()));
    }
    await_products<0>(key_grads, value_grads);
  }

  const Params& p_;
  const Arguments& a_;
  const Maps& maps_;
  Jobs jobs_;
};

}  // namespace opweld::attention

using namespace opweld::attention;

template <class Params, class Arguments, class Maps>
void key_gradients(const Params& p, const Arguments& a, const Maps& maps) {
  run_backward(HopperBackward(p, a, maps));
}
