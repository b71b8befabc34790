// The loads of a Hopper backward whose jobs are tiles of keys and values. Those stay in shared
// memory while the queries that see them stream past, with their out_grad and their RowFacts.
#pragma once

#include "hopper.cuh"
#include "key_partials.cuh"
#include "prepare.cuh"
#include "score_gradients.cuh"

namespace opweld::attention {

// A visit brings kRows queries, which may be a part of a tile. The computing warps have kOwnBytes
// of shared memory for themselves.
template <class Params, class Arguments, class Maps, int kRows, int kDepth, int kValueDepth,
          int kOwnBytes>
class KeyJobs {
  using C = Config<Params>;

  static constexpr int kParts = C::kQueries / kRows;

 public:
  using KeyTile = SharedTile<C::kKeys, kDepth>;
  using ValueTile = SharedTile<C::kKeys, kValueDepth>;
  using QueryTile = SharedTile<kRows, kDepth>;
  using OutGradTile = SharedTile<kRows, kValueDepth>;
  using Facts = FactsOf<Params>;

  // Whole heads need all of the L2 cache for their queries and sums.
  static constexpr bool kSparesCache = C::kWholeHeads;

 private:
  static constexpr int kJobBytes = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr int kVisitBytes = QueryTile::kBytes + OutGradTile::kBytes;
  static constexpr int kQueriesOffset = C::kJobStages * kJobBytes;
  static constexpr int kOwnOffset = kQueriesOffset + C::kStages * kVisitBytes;

  struct Rings {
    Facts facts[C::kStages];
    Ring<C::kJobStages, Job> keys;
    Ring<C::kStages, Visit> queries;
    Barrier landed;
    Barrier own;
  };
  static_assert(kOwnOffset + kOwnBytes + sizeof(Rings) <= C::kSharedBytes);

  // The queries that see a tile of keys, in every head that shares those keys.
  class Visits {
   public:
    Visits(const Params& p, const Arguments& a, Tile keys) : p_(p), a_(a), keys_(keys) {}

    bool next(Word& head, Step& step) {
      if constexpr (kParts == 1) {
        return next_tile(head, step);
      } else {
        for (++step.tile; step.tile >= parts_end_;) {
          if (!next_tile(head, step)) {
            return false;
          }
          const Sequence s = sequence_of(p_, a_, head);
          const int key = keys_.index * C::kKeys;
          const int end = ceil_div(query_end_of<Params>(s, key + C::kKeys - 1), kRows);
          parts_end_ = min((step.tile + 1) * kParts, end);
          step.tile = max(step.tile * kParts, query_begin_of<Params>(s, key) / kRows);
        }
        return true;
      }
    }

   private:
    bool next_tile(Word& head, Step& step) {
      while (!walk_.has(step = walk_.next())) {
        if (++member_ >= int(a_.parts.members)) {
          return false;
        }
        walk_ = walk();
      }
      head = head_;
      return true;
    }

    TileWalk<Params> walk() {
      head_ = head_in_part<Params>(a_, keys_.head, member_);
      return TileWalk<Params>::down(p_, a_, head_, keys_.index);
    }

    const Params& p_;
    const Arguments& a_;
    const Tile keys_;
    int member_ = 0;
    int parts_end_ = 0;
    Word head_;
    TileWalk<Params> walk_ = walk();
  };

 public:
  KeyJobs(const Params& p, const Arguments& a, const Maps& maps) : p_(p), a_(a), maps_(maps) {}

  void init() const {
    prefetch(maps_.key);
    prefetch(maps_.value);
    prefetch(maps_.query);
    prefetch(maps_.out_grad);
    rings_.keys.init(kBackwardWarps);
    rings_.queries.init(kBackwardWarps);
    rings_.landed.init(1);
    rings_.own.init(kBackwardWarps);
  }

  void load() {
    Loader loader(p_, a_, rings_.landed);
    const auto load_job = [&](Tile tile) {
      Visits visits(p_, a_, tile);
      Word head = 0;
      Step step = {};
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
    each_job(p_, a_, a_.key_gradients, a_.schedule, [&](Work work) {
      if (Tile tile = tile_of_keys(p_, a_, work.head, work.rank); exists<Params>(tile)) {
        do {
          load_job(tile);
        } while (C::kWholeHeads && ++tile.index * C::kKeys < int(a_.all_keys.value));
      }
    });
    rings_.keys.claim(job_turn_, {0, -1, false}).arrive();
  }

  // The rest is for the computing warps.

  Job next_job() const { return uniform(rings_.keys.await(job_turn_)); }

  // Calls f(visit) on each of a job's visits, and then gives up the job's tiles.
  template <class F>
  void each_visit(Job job, F f) {
    for (bool more = job.has_visits; more; ++turn_) {
      const Visit visit = uniform(rings_.queries.await(turn_));
      f(visit);
      rings_.queries.release(turn_);
      more = !visit.last();
    }
    rings_.keys.release(job_turn_++);
  }

  template <class Values>
  void settle(Values& values) const {
    rings_.queries.settle(turn_, values);
  }

  KeyTile keys() const { return {start_ + job_turn_ % C::kJobStages * kJobBytes}; }
  ValueTile values() const { return {keys().end()}; }
  QueryTile queries() const { return {start_ + kQueriesOffset + turn_ % C::kStages * kVisitBytes}; }
  OutGradTile out_grads() const { return {queries().end()}; }
  Facts& facts() const { return rings_.facts[turn_ % C::kStages]; }
  Word turn() const { return turn_; }
  Word own_memory() const { return start_ + kOwnOffset; }
  Barrier& own_barrier() const { return rings_.own; }

 private:
  void load_queries(Loader<Params, Arguments>& loader, Visit visit, bool once) {
    const Sequence sequence = sequence_of(p_, a_, visit.head);
    const int first = visit.tile() * kRows;
    const auto start = [&](Barrier& barrier) {
      const int row = sequence.first_query + first;
      start_load(queries(), row_in(maps_.query, a_.query, visit.head, row, once), barrier);
      start_load(out_grads(), row_in(maps_.out_grad, a_.out_grad, visit.head, row, once), barrier);
      start_load(&facts(), row_facts(p_, a_, visit.head, Word(visit.tile()) / kParts), barrier);
    };
    loader.template load_queries<kRows>(rings_.queries.claim(turn_, visit), sizeof(Facts), sequence,
                                        first, start, queries(), out_grads());
    ++turn_;
  }

  const Params& p_;
  const Arguments& a_;
  const Maps& maps_;
  const Word start_ = shared_address(dynamic_shared());
  Rings& rings_ = *dynamic_shared<Rings>(kOwnOffset + kOwnBytes);
  Word job_turn_ = 0;
  Word turn_ = 0;
};

// A visit's weights and their gradient, transposed: a warp's rows are the keys from `key` on. The
// gradient is left out unless kDifferentiates.
template <bool kDifferentiates, class Params, class Arguments, class Jobs, class Scores>
void rebuild_transposed(const Params& p, const Arguments& a, const Jobs& jobs, Visit visit, int key,
                        int group_row, const DropoutFor<Params>& dropout, Scores& scores,
                        Scores& grads) {
  using C = Config<Params>;
  using T = Element<Params>;
  constexpr Depth kAlong = Depth::kAlongRows;
  constexpr int kRows = Jobs::QueryTile::kRows;
  constexpr int kBlocks = kRows / 16;
  const int query = visit.tile() * kRows;
  const auto row_of = [first = Word(query) % C::kQueries](int, int i) {
    return (kRows < C::kQueries ? first : 0) + lane_column() + column_of(i);
  };

  start_product<T, round_up(C::kWidth, 16)>(scores[0], in_tile<kAlong>(jobs.keys(), group_row),
                                            in_tile<kAlong>(jobs.queries()));
  if constexpr (kDifferentiates) {
    start_product<T, round_up(C::kValueWidth, 16)>(
        grads[0], in_tile<kAlong>(jobs.values(), group_row), in_tile<kAlong>(jobs.out_grads()));
  }
  const Masking masking(p, a, visit.head);
  const bool large = jobs.facts().has_large_row();
  Vec<KeepBits<kBlocks>, 1> keep = {
      dropout.template keep_bits<kBlocks, true>(visit.head, query, key)};
  if constexpr (C::kRandom) {
    jobs.settle(keep[0].words);
  }
  await_products<kDifferentiates>(scores);
  const auto pair_of = [&](int, int i) {
    return Pair{query + lane_column() + column_of(i), key + lane_row(half_of(i))};
  };
  const auto mask = [&] {
    masking.apply_transposed(scores, query, key, visit.changed(),
                             masking.meets_edge(query, key, kRows, kBandRows));
  };
  const auto await_grads = [&] {
    if constexpr (kDifferentiates) {
      jobs.settle(scores);
      await_products<0>(grads);
    } else {
      grads = {};
    }
    return keep;
  };
  differentiate<kDifferentiates>(p, a, visit.head, jobs.facts(), large, scores, grads, row_of,
                                 pair_of, mask, await_grads);
}

}  // namespace opweld::attention
