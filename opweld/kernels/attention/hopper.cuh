// What the Hopper kernels share. Their blocks are persistent, one to a multiprocessor. The first
// warpgroup takes jobs and loads their tiles, and gives its registers to the others, which compute.
// Those learn what to do from notes that come with the tiles.
#pragma once

#include "masking.cuh"
#include "opweld/pipeline.cuh"

namespace opweld::attention {

// A tile that stays in shared memory while others stream past it.
struct alignas(16) Job {
  Word head;  // In the backward, a part of the heads that read some keys.
  int tile;   // -1 ends the block.
  int has_visits;
};

// One of those that stream.
struct alignas(8) Visit {
  Word head;
  int bits;

  Visit() = default;
  Visit(Word head, Step step, bool last)
      : head(head), bits(step.tile << 2 | step.changed << 1 | last) {}

  int tile() const { return bits >> 2; }
  bool changed() const { return bits & 2; }
  bool last() const { return bits & 1; }
};

// A note is the same in every lane, but the assembler must be shown that.
template <class T>
T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

inline Job uniform(Job job) {
  return {uniform(job.head), uniform(job.tile), uniform(job.has_visits)};
}

inline Visit uniform(Visit visit) {
  visit.head = uniform(visit.head);
  visit.bits = uniform(visit.bits);
  return visit;
}

// A plan has up to two launches that queue for their jobs.
template <class Params, class Arguments>
void open_queues(const Params& p, const Arguments& a) {
  *scratch<uint2>(p, a.queues_offset) = {};
}

// Calls f(work) on each of this block's jobs. Jobs whose lengths vary widely are queued for. Others
// are dealt out, each round from one place further on, so that no block gets every last tile.
template <class Params, class Arguments, class Jobs, class Schedule, class F>
void each_job(const Params& p, const Arguments& a, const Jobs& jobs, const Schedule& schedule,
              F f) {
  for (Word index = blockIdx.x, place = index; index < Word(jobs.count);) {
    f(scheduled(schedule, index));
    if constexpr (Config<Params>::kQueues) {
      Word* const taken = scratch<Word>(p, a.queues_offset) + jobs.queue;
      index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(taken, 1) : 0);
    } else {
      const Word round = index - place + gridDim.x;
      place = place + 1 < gridDim.x ? place + 1 : 0;
      index = round + place;
    }
  }
}

// Walks each of this block's tiles of queries over the keys that it may see. `begin(job, sequence)`
// opens one, and gives the function of (visit, step) to call on each tile of keys.
template <class Params, class Arguments, class Jobs, class Schedule, class Begin>
void each_job_of_queries(const Params& p, const Arguments& a, const Jobs& jobs,
                         const Schedule& schedule, Begin begin) {
  each_job(p, a, jobs, schedule, [&](Work work) {
    const Tile tile = tile_of_queries(p, a, work.head, int(a.query_tiles.value) - 1 - work.rank);
    if (!exists<Params>(tile)) {
      return;
    }
    const Sequence sequence = sequence_of(p, a, tile.head);
    auto walk = TileWalk<Params>::across(p, a, tile.head, tile.index);
    Step step = walk.next();
    auto visit = begin(Job{tile.head, tile.index, walk.has(step)}, sequence);
    while (walk.has(step)) {
      const Step next = walk.next();
      visit(Visit{tile.head, step, !walk.has(next)}, step);
      step = next;
    }
  });
}

// Where a head's matrix is in a tensor map. An axis that broadcasts stays at 0.
template <class Layout>
RowIn row_in(const TensorMap& map, const Layout& layout, Word head, int row, bool once = false) {
  const auto& axes = layout.axes;
  const Word outer = axes.inner.quotient(head);
  const Vec<Word, 3> index = {axes.inner.remainder(head), axes.middle.remainder(outer),
                              axes.middle.quotient(outer)};
  const auto matrix = generate<3>([&](int i) { return axes.moving >> i & 1 ? int(index[i]) : 0; });
  return {map, row, matrix, once};
}

// Stores a band's rows from `row` up to `rows`. A tensor map would not stop at a sequence's end.
template <int kWidth, class T, int N>
void store_rows(const Matrix<T>& target, int row, int rows, const Vec<float, N>& band) {
  unroll<2>([&](int half) {
    if (row + lane_row(half) < rows) {
      auto* const pairs = reinterpret_cast<Word*>(&target(row + lane_row(half)) + lane_column());
      unroll<kWidth / 8>([&](int j) {
        pairs[4 * j] = round_pair<T>(band[4 * j + 2 * half], band[4 * j + 2 * half + 1]);
      });
    }
  });
}

// Fills tiles, as a whole warp. Some of their rows may hold anything: padding, or the next
// sequence. It then waits for the tiles itself, and zeroes those rows before it passes the tiles
// on.
template <class Params, class Arguments>
class Loader {
  using C = Config<Params>;

 public:
  Loader(const Params& p, const Arguments& a, Barrier& landed) : p_(p), a_(a), landed_(landed) {}

  // `start(barrier)` starts the loads.
  template <class Start, class... Tiles>
  void load_keys(Barrier& full, Word head, const Sequence& s, Step step, Start start,
                 Tiles... tiles) {
    const int first = step.tile * C::kKeys;
    const bool cleans = C::kPacked ? first + C::kKeys > s.keys : kPadded<Params> && step.changed;
    const auto is_foreign = [&](int row) {
      const MaskFor<Params, Arguments> mask(p_, a_, head);
      return C::kPacked ? first + row >= s.keys : hides(mask(0, min(first + row, s.keys - 1)));
    };
    load<C::kKeys>(full, 0, cleans, is_foreign, start, tiles...);
  }

  // `bytes` more land beside the tiles.
  template <int kRows, class Start, class... Tiles>
  void load_queries(Barrier& full, int bytes, const Sequence& s, int first, Start start,
                    Tiles... tiles) {
    const auto is_foreign = [&](int row) { return first + row >= s.queries; };
    load<kRows>(full, bytes, C::kPacked && is_foreign(kRows - 1), is_foreign, start, tiles...);
  }

 private:
  template <int kRows, class IsForeign, class Start, class... Tiles>
  void load(Barrier& full, int bytes, bool cleans, IsForeign is_foreign, Start start,
            Tiles... tiles) {
    Barrier& barrier = cleans ? landed_ : full;
    if (lane_index() == 0) {
      barrier.expect((Tiles::kBytes + ... + bytes));
      start(barrier);
    }
    if (cleans) {
      Word foreign = 0;
      unroll<kRows / kWarpSize>(
          [&](int i) { foreign |= is_foreign(i * kWarpSize + lane_index()) << i; });
      landed_.wait(cleaned_++);
#pragma unroll 1
      for (; foreign; foreign &= foreign - 1) {
        (zero_row(tiles, (__ffs(foreign) - 1) * kWarpSize + lane_index()), ...);
      }
      publish_to_async();
      full.arrive();
    }
  }

  template <class Staged>
  static void zero_row(Staged tile, int row) {
    unroll<Staged::kPanels * kPanelColumns / kChunkColumns>([&](int chunk) {
      asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};"
                   :
                   : "r"(tile.at(row, 0).step(0, chunk * kChunkColumns))
                   : "memory");
    });
  }

  const Params& p_;
  const Arguments& a_;
  Barrier& landed_;
  Word cleaned_ = 0;
};

// Runs `load(warp)` in the first warpgroup, and `compute(warp)` in the kGroups others.
template <int kGroups, int kLoaderRegisters, class Init, class Load, class Compute>
void specialize(Init init, Load load, Compute compute) {
  constexpr int kAtLaunch = 512 / (kGroups + 1) / 8 * 8;
  constexpr int kRegisters = (kAtLaunch * (kGroups + 1) - kLoaderRegisters) / kGroups / 8 * 8;
  if (threadIdx.x == 0) {
    init();
    publish_to_async();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    give_up_registers<kLoaderRegisters>();
    load(warp);
  } else {
    take_registers<kRegisters>();
    compute(warp - kGroupWarps);
  }
}

// A backward's block has two computing warpgroups, and one warp that loads.
constexpr int kBackwardWarps = 2 * kGroupWarps;

template <class Block>
void run_backward(Block block) {
  const auto load = [&](int warp) {
    if (warp == 0) {
      block.load();
    }
  };
  specialize<2, 24>([&] { block.init(); }, load, [&](int warp) { block.compute(warp); });
}

}  // namespace opweld::attention
